"""Workers on a Ray cluster: an actor for each GPU, or without GPUs for each node."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from actlab.errors import UsageError
from actlab.lab.settings import Settings
from actlab.lab.spec import RunSpec
from actlab.lab.workers.pool import Team
from actlab.lab.workers.runner import Reply, Runner
from actlab.tasks.devices import has_bf16


@contextmanager
def ray_workers(settings: Settings) -> Iterator[Team]:
    """The workers of a running cluster. `settings.workers` is for each node."""
    address, device = str(settings.ray), settings.device
    if device not in (None, "cpu", "cuda"):
        raise UsageError(
            f"On a Ray cluster the device is cpu or cuda, not {device!r}. Ray assigns the cards."
        )
    if not find_spec("ray"):
        fix = (
            "Ray has no build for Python 3.15 yet: use 3.14" if sys.version_info >= (3, 15) else "Install it"
        )
        raise UsageError(f"--ray needs Ray 2.61 or later. {fix}, with: pip install 'actlab[ray]'")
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
        yield _team(
            {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"]}, device, settings.workers
        )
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
            "To start one, make a token with `ray get-auth-token --generate`, put it on every node, "
            "export RAY_AUTH_MODE=token, and run `ray start --head --disable-usage-stats`."
        ) from None


def _team(nodes: dict[str, dict[str, float]], device: str | None, count: int | None) -> Team:
    device = device or ("cuda" if any(node.get("GPU") for node in nodes.values()) else "cpu")
    workers, used = [], []
    for name, node in nodes.items():
        cores, gpus = int(node.get("CPU", 0)), int(node.get("GPU", 0))
        share = min(count or gpus, gpus) if device == "cuda" else min(count or 1, cores)
        workers += [Actor(cores // share, gpus=int(device == "cuda")) for _ in range(share)]
        used += [name] * bool(share)
    if not workers:
        raise UsageError(f"The Ray cluster has no {'GPU' if device == 'cuda' else 'CPU'} to run on.")
    return Team(
        device, sorted(workers, key=lambda worker: -worker.cores), partial(_all_have_bf16, used, device)
    )


def _all_have_bf16(nodes: list[str], device: str) -> bool:
    """Asks each node that will train, since the one that runs the command may have other hardware."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ask = ray.remote(num_cpus=0, num_gpus=int(device == "cuda"), max_calls=1)(has_bf16)
    on_each = (ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n, soft=True)) for n in nodes)
    return all(ray.get([each.remote(device) for each in on_each]))


class Actor:
    """After a loss it asks Ray for a new actor, which waits until some node has room for it."""

    def __init__(self, cores: int, gpus: int) -> None:
        self.cores, self.gpus = cores, gpus
        self.handle: Any = None

    def start(self, runner: Runner) -> Future[Any]:
        import ray

        self.handle = ray.remote(num_cpus=self.cores, num_gpus=self.gpus)(_Remote).remote()
        return self.handle.start.remote(runner.pack(with_neighbours=True), Path.cwd(), self.cores).future()

    def submit(self, spec: RunSpec, progress: Callable[[float], None]) -> Future[Reply]:
        return self.handle.run.remote(spec, "cuda:0" if self.gpus else "cpu").future()

    def stop(self) -> None:
        import ray

        if self.handle is not None:
            ray.kill(self.handle)
            self.handle = None


class _Remote:
    def start(self, packed: bytes, folder: Path, cores: int) -> None:
        torch.set_num_threads(max(cores, 1))  # Ray leaves alone an OMP_NUM_THREADS that it inherits
        with suppress(OSError):
            os.chdir(folder)  # on a shared file system, relative paths then mean what they do at home
        self.runner = Runner.unpack(packed)

    def run(self, spec: RunSpec, device: str) -> Reply:
        return self.runner.run(spec, device)
