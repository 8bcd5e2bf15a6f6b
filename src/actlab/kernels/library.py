"""C++ source as a loaded library: built by the system's compiler, kept on disk, called through ctypes."""

import ctypes
import math
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

from actlab.kernels import cache as disk
from actlab.kernels import waiting

SLEEF = ("log", "sin", "cos")


@cache
def compiler() -> list[str]:
    """The command that runs the C++ compiler; empty without one."""
    for candidate in (os.environ.get("CXX", ""), "c++", "g++", "clang++"):
        command = shlex.split(candidate)
        if command and shutil.which(command[0]):
            return command
    return []


@cache
def lanes(row: int = 0) -> int:
    """How many fp32 values the widest vector holds; given a row's length, the widest that divides it."""
    return math.gcd(row, {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 4))


def _flags() -> list[str]:
    # Not -march=native, since machines can share a home folder. No contraction, so that an element's result
    # does not depend on its place in a row.
    common = ["-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno"]
    common += ["-fno-exceptions", "-fPIC", "-shared", "-nostdlib"]
    avx2, avx512 = ["-mavx2", "-mfma", "-mf16c"], ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    return common + {4: [], 8: avx2, 16: avx2 + avx512}[lanes()]


def source_beside(module_file: str, name: str) -> str:
    return Path(module_file).with_name(name).read_text(encoding="utf-8")


class Library:
    """`code`, after vectors.cpp.in with vectors of 4, 8 or 16 values. It is built when first needed."""

    def __init__(self, code: str, width: int) -> None:
        self._code = f"#define LANES {width}\n{source_beside(__file__, 'vectors.cpp.in')}\n{code}"
        self._path = disk.path_for(f"{platform.machine()} {_flags()}\n{self._code}", ".so")
        self._borrowed = {"torch_parallel_for": "torch_parallel_for"}
        self._borrowed |= {f"sleef_{f}": f"Sleef_{f}f{width}_u10" for f in SLEEF if f"sleef_{f}(" in code}
        self._functions: dict[str, Callable[..., int]] = {}

    def is_built(self) -> bool:
        return disk.is_intact(self._path)

    def build(self) -> None:
        def write(draft: Path) -> None:
            command = [*compiler(), *_flags(), "-x", "c++", "-", "-lgcc", "-o", str(draft)]
            done = subprocess.run(command, input=self._code, capture_output=True, text=True, errors="replace")
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise RuntimeError(f"{command[0]} failed: {errors[0] if errors else done.stderr[-200:]}")
            disk.seal(draft)

        disk.publish(self._path, write)

    @cached_property
    def loaded(self) -> ctypes.CDLL:
        if not self.is_built():
            with waiting.blocked():
                self.build()
        library = ctypes.CDLL(str(self._path))
        pytorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        for ours, theirs in self._borrowed.items():
            ctypes.c_void_p.in_dll(library, ours).value = ctypes.cast(pytorch[theirs], ctypes.c_void_p).value
        return library

    def call(self, name: str, *arguments: Tensor | int | None) -> None:
        """Runs a function that takes only pointers and longs, and gives what `parallel` gave."""
        if name not in self._functions:
            signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_long] * len(arguments))
            self._functions[name] = signature((name, self.loaded))
        if self._functions[name](*as_longs(arguments)):
            raise RuntimeError("PyTorch's thread pool could not run a kernel.")

    def address(self, name: str) -> int:
        """A pointer to a function, for another library to call."""
        return ctypes.cast(getattr(self.loaded, name), ctypes.c_void_p).value or 0


def as_longs(arguments: Iterable[Tensor | int | None]) -> list[int]:
    """A tensor becomes its address, so the caller must keep it alive."""
    return [each if isinstance(each, int) else 0 if each is None else each.data_ptr() for each in arguments]


def load_all(libraries: Iterable[Library]) -> None:
    """Builds those that are not on disk side by side. Raises RuntimeError or OSError if one fails."""
    distinct = list(dict.fromkeys(libraries))
    if absent := [library for library in distinct if not library.is_built()]:
        with waiting.blocked(), ThreadPoolExecutor() as pool:
            list(pool.map(Library.build, absent))
    for library in distinct:
        _ = library.loaded
