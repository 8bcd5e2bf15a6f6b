"""Workers on this machine: this process for one device, else a process for each."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from actlab.errors import UsageError
from actlab.lab.settings import Settings
from actlab.lab.spec import RunSpec
from actlab.lab.workers.cores import share_cores, usable_cores
from actlab.lab.workers.pool import Team
from actlab.lab.workers.runner import Reply, Runner
from actlab.tasks.base import Task
from actlab.tasks.devices import has_bf16, local_devices, pick_device


def local_workers(settings: Settings) -> Team:
    """One worker for each GPU, or as many as were asked for, which share the processor's cores."""
    devices, count = local_devices(settings.device), settings.workers
    if devices == ["cpu"]:
        devices *= count or 1
    elif count and count > len(devices):
        raise UsageError(f"A GPU runs one trial at a time, so --workers is at most {len(devices)} here.")
    devices = devices[:count]
    workers = [LocalWorker(device, len(devices)) for device in devices]
    return Team(pick_device(settings.device), workers, lambda: all(map(has_bf16, devices)))


def on_all_cores(team: Team, arms: list[RunSpec], seeds: int, task: Task) -> Team:
    """The team for a built-in task on this machine's processor."""
    count, threads = share_cores(arms, seeds, task)
    return replace(team, workers=[LocalWorker("cpu", count, threads) for _ in range(count)])


class LocalWorker:
    """A fresh interpreter, which unlike multiprocessing's does not run the user's script again.

    The only worker runs in this process instead, where a debugger can see it, until its GPU fails.
    """

    def __init__(self, device: str, workers: int, threads: int | None = None) -> None:
        self.device, self.workers, self.threads, self.inline = device, workers, threads, workers == 1
        self.process: subprocess.Popen[bytes] | None = None

    def environment(self) -> dict[str, str]:
        """A share of the threads, or one card alone, so that a function which says "cuda:0" gets its own."""
        if not self.device.startswith("cuda"):
            threads = self.threads or max(usable_cores() // self.workers, 1)
            return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + [
            "CUDA_VISIBLE_DEVICES"
        ]  # The first wins.
        visible = next(filter(None, map(os.environ.get, names)), None)  # Indices, or UUIDs.
        index = torch.device(self.device).index or 0
        return dict.fromkeys(names, visible.split(",")[index].strip() if visible else str(index))

    def start(self, runner: Runner) -> Future[Any]:
        if self.inline:
            self.runner = runner
            return _done(None)
        path = [*sys.path, *([str(runner.tracker.folder)] if runner.tracker else [])]
        device = "cuda:0" if self.device.startswith("cuda") else self.device
        message = pickle.dumps((path, device, runner.pack(with_neighbours=False)))
        command = [sys.executable, "-P", "-m", "actlab.lab.workers.process"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | self.environment())
        self.thread = ThreadPoolExecutor(1)
        return self.thread.submit(_ask, self.process, message, lambda done: None)

    def submit(self, spec: RunSpec, progress: Callable[[float], None]) -> Future[Reply]:
        if self.process is None:
            return _done(self.runner.run(spec, self.device, progress))
        return self.thread.submit(_ask, self.process, pickle.dumps(spec), progress)

    def stop(self) -> None:
        process, self.process, self.inline = self.process, None, False
        if process:
            process.kill()
            self.thread.shutdown()
            with suppress(OSError), process:  # Closes its pipes, and waits for it.
                pass


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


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
