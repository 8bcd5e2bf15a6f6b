"""Which devices there are, and what each is good at."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from actlab.common.precision import has_bf16 as has_bf16
from actlab.errors import UsageError, unknown


def pick_device(name: str | torch.device | None = None) -> str:
    """`name`, once it is known to exist here; by default the best device there is."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cuda"] * bool(gpus) + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    present += [f"cuda:{index}" for index in range(gpus)]
    if name is None:
        return present[0]
    if (name := str(name)) in present:
        return name
    if re.fullmatch(r"mps|cuda(:\d+)?", name):
        raise UsageError(f"PyTorch finds no device {name!r} here. Choose from: {', '.join(present)}.")
    raise unknown("device", name, present)


def local_devices(name: str | None = None) -> list[str]:
    """The devices to spread trials over: every GPU, unless `name` picks one device."""
    device = pick_device(name)
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]


def describe_hardware(device: str) -> str:
    if torch.device(device).type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device == "mps":
        name = f"Apple GPU ({platform.machine()})"
    else:
        threads = f"{torch.get_num_threads()} of {os.cpu_count()} threads"
        name = f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}), {threads}"
    return f"{name}, torch {torch.__version__}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def has_triton(device: str) -> bool:
    """Whether `torch.compile` can make kernels for this device."""
    from torch.utils._triton import has_triton as installed

    return (
        torch.device(device).type == "cuda"
        and torch.cuda.get_device_capability(device) >= (7, 0)
        and installed()
    )


@contextmanager
def cudnn_search(enabled: bool) -> Iterator[None]:
    """Whether cuDNN times its algorithms for each new shape. Its other settings stay as they are."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize(device)
