"""Workers on this machine: this process for one device, else a process for each."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from actlab.errors import UsageError
from actlab.lab.jobs import Job, Runner
from actlab.lab.packing import pack
from actlab.lab.pool import Worker
from actlab.results import Record
from actlab.tasks.devices import local_devices


def local_workers(device: str | None, count: int | None) -> list[Worker]:
    """One worker for each GPU, or `count` that share the processor's cores."""
    devices = local_devices(device)
    if count and devices != ["cpu"]:
        if count > len(devices):
            raise UsageError(f"A GPU runs one trial at a time, so --workers is at most {len(devices)} here.")
        devices = devices[:count]
    elif count and count > 1:
        threads = str(max(torch.get_num_threads() // count, 1))
        return [
            Process("cpu", {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}) for _ in range(count)
        ]
    if len(devices) == 1:
        return [Inline(devices[0])]
    # Each process sees one card, so that a function which says "cuda:0" gets its own too.
    return [Process("cuda:0", {"CUDA_VISIBLE_DEVICES": _card(name)}) for name in devices]


def _card(device: str) -> str:
    """What CUDA_VISIBLE_DEVICES calls this device: an index, or a UUID under most schedulers."""
    index = torch.device(device).index
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)


class Inline:
    """Runs a job at once, here, where a debugger or a notebook can see it."""

    def __init__(self, device: str) -> None:
        self.device = device

    def start(self, runner: Runner) -> Future[Any]:
        self.runner = runner
        return _done(None)

    def submit(self, job: Job, progress: Callable[[float], None]) -> Future[Record]:
        return _done(self.runner.run(job, self.device, progress))

    def stop(self) -> None:
        pass


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class Process:
    """A fresh interpreter. Unlike multiprocessing's, it does not run the user's script again."""

    def __init__(self, device: str, environment: dict[str, str]) -> None:
        self.device, self.environment = device, environment
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, runner: Runner) -> Future[Any]:
        message = pickle.dumps((sys.path, self.device, pack(runner)))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "actlab.lab.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | self.environment,
        )
        self.thread = ThreadPoolExecutor(1)
        return self.thread.submit(_ask, self.process, message, lambda done: None)

    def submit(self, job: Job, progress: Callable[[float], None]) -> Future[Record]:
        assert self.process
        return self.thread.submit(_ask, self.process, pickle.dumps(job), progress)

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            self.thread.shutdown()
            with suppress(OSError), process:  # closes its pipes, and waits for it
                pass


def _ask(process: subprocess.Popen[bytes], message: bytes, progress: Callable[[float], None]) -> Any:
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(message)
        process.stdin.flush()
        while isinstance(reply := pickle.load(process.stdout), float):
            progress(reply)
    except (EOFError, OSError, pickle.UnpicklingError):
        raise ChildProcessError(f"its process ended with code {process.wait()}") from None
    return reply
