"""Workers on a Ray cluster: an actor for each GPU, or without GPUs for each node."""

import logging
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from actlab.errors import UsageError
from actlab.lab.jobs import Job, Runner
from actlab.lab.packing import pack
from actlab.lab.pool import Worker
from actlab.results import Record


@contextmanager
def cluster_workers(
    address: str, device: str | None, count: int | None
) -> Iterator[tuple[str, Sequence[Worker]]]:
    """The cluster's kind of device, and its workers. `count` is for each node."""
    if device not in (None, "cpu", "cuda"):
        raise UsageError(
            f"On a Ray cluster the device is cpu or cuda, not {device!r}. Ray assigns the cards."
        )
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray. Install it with: pip install ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ours = not ray.is_initialized()  # a program that has connected already keeps its connection
    if ours:
        _check_reachable(address)
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UsageError(f"Cannot join the Ray cluster at {address!r}: {error}") from error
    try:
        yield _plan([node["Resources"] for node in ray.nodes() if node["Alive"]], device, count)
    finally:
        if ours:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray would retry a wrong address for minutes, and takes some words as an order to start a cluster."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise UsageError(f"--ray takes HOST:PORT of the cluster's head, or auto, not {address!r}.") from None
    except OSError as error:
        raise UsageError(
            f"No Ray cluster answers at {address!r} ({error.strerror or error}). "
            "Start one with `ray start --head --disable-usage-stats`."
        ) from None


def _plan(
    nodes: list[dict[str, float]], device: str | None, count: int | None
) -> tuple[str, Sequence[Worker]]:
    device = device or ("cuda" if any(node.get("GPU") for node in nodes) else "cpu")
    workers = []
    for node in nodes:
        cores, gpus = int(node.get("CPU", 0)), int(node.get("GPU", 0))
        share = min(count or gpus, gpus) if device == "cuda" else min(count or 1, cores)
        workers += [Actor(cores // share, gpus=int(device == "cuda")) for _ in range(share)]
    if not workers:
        raise UsageError(f"The Ray cluster has no {'GPU' if device == 'cuda' else 'CPU'} to run on.")
    return device, sorted(workers, key=lambda worker: -worker.cores)


class Actor:
    """After a loss it asks Ray for a new actor, which waits until some node has room for it."""

    def __init__(self, cores: int, gpus: int) -> None:
        self.cores, self.gpus = cores, gpus
        self.handle: Any = None

    def start(self, runner: Runner) -> Future[Any]:
        import ray

        self.handle = ray.remote(num_cpus=self.cores, num_gpus=self.gpus)(_Remote).remote()
        return self.handle.start.remote(pack(runner, with_neighbours=True), Path.cwd(), self.cores).future()

    def submit(self, job: Job, progress: Callable[[float], None]) -> Future[Record]:
        return self.handle.run.remote(job, "cuda:0" if self.gpus else "cpu").future()

    def stop(self) -> None:
        import ray

        if self.handle is not None:
            ray.kill(self.handle)
            self.handle = None


class _Remote:
    def start(self, packed: bytes, folder: Path, cores: int) -> None:
        import torch

        torch.set_num_threads(max(cores, 1))  # Ray leaves alone an OMP_NUM_THREADS that it inherits
        with suppress(OSError):
            os.chdir(folder)  # on a shared file system, relative paths then mean what they do at home
        self.runner: Runner = pickle.loads(packed)

    def run(self, job: Job, device: str) -> Record:
        return self.runner.run(job, device)
