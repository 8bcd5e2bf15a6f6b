"""How a built-in task's runs share a processor. Several runs at once use it better than one on all cores.

A score depends on its run's threads. So they follow from the command and the machine's size alone: never
from the load, the free memory or the runs that are left.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from actlab.lab.spec import RunSpec
from actlab.tasks.base import Task

PROCESS_BYTES = 2**30
"""A worker with PyTorch loaded, before any data."""


def usable_cores() -> int:
    """PyTorch's threads, within this process's affinity and CPU quota."""
    from joblib import cpu_count  # Slow to import.

    return min(torch.get_num_threads(), cpu_count())


def total_memory(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's bytes, or less under the limit of a container or a Slurm job (cgroups v2 and v1)."""
    limits = [psutil.virtual_memory().total]
    for line in own.read_text().splitlines() if own.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for each in (group, *group.parents):
            for file in (each / "memory.max", "memory" / each / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    limits.append(int((cgroups / file).read_text()))
    return min(limits)


def worker_bytes(spec: RunSpec, data_bytes: int) -> int:
    """A generous estimate of a worker's memory: its copies of the data, and a step's fp32 tensors."""
    setup, recipe = spec.setup, spec.config["recipe"]
    if setup["task"] == "vision":
        pixels = setup["image_size"] ** 2
        maps = 72 + 4 * recipe["width1"] + recipe["width2"] + recipe["width3"] // 4
        floats = pixels * (recipe["batch"] * maps + 12 * (setup["train_images"] + setup["test_images"]))
    else:
        width, layers = recipe["width"], recipe["layers"]
        per_token = layers * width * (16 + 4 * recipe["expansion"]) + 1024
        weights = layers * width**2 * (4 + 3 * recipe["expansion"])
        floats = recipe["batch"] * recipe["context"] * per_token + 6 * weights
    return int(PROCESS_BYTES + 3 * data_bytes + 4 * floats)


def _pickled_bytes(task: Task) -> int:
    """What a worker is sent. Arrays are counted without being copied."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(task, protocol=5, buffer_callback=arrays.append)
    return len(rest) + sum(memoryview(array).nbytes for array in arrays)


def share_cores(arms: Sequence[RunSpec], seeds: int, task: Task) -> tuple[int, int]:
    """The workers, and the threads of each, for a command that starts with this many seeds of each arm.

    Each run gets a core, or an equal share of them if fewer runs are asked for or fit in half the memory.
    Preset tiny stays in one process, as its runs are shorter than a worker's start.
    """
    cores = usable_cores()
    if arms[0].setup["preset"] == "tiny":
        return 1, cores
    data_bytes = _pickled_bytes(task)
    fit = max(total_memory() // 2 // max(worker_bytes(arm, data_bytes) for arm in arms), 1)
    threads = max(cores // min(len(arms) * seeds, fit), 1)
    return min(cores // threads, fit), threads
