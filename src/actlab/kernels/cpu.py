"""CPU kernels: a formula emitted into a vector loop, built by the system's C++ compiler, run by ctypes."""

import ctypes
import math
import os
import platform
import re
import shlex
import shutil
import struct
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from actlab.kernels import cache as disk
from actlab.kernels.calculus import EXPANSIONS, short_erf, small_expm1
from actlab.kernels.expr import node
from actlab.kernels.program import DTYPES, INFIX, Kernel, KernelSpec, emit

_TILE = 16384
_SLEEF = ("log", "sin", "cos")
_SYNTAX = INFIX | {name: f"sleef_{name}({{}})" for name in _SLEEF}
_SYNTAX |= {"where": "{} ? {} : {}", "abs": "absolute({})", "sqrt": "root({})"}
_SYNTAX |= {"fma": "fused({}, {}, {})", "ldexp": "scaled({}, {})"}


def _exp(x: Any) -> Any:
    """2^k · e^r, with k whole and r small. ln 2 is taken in two parts, the first exact in fp32."""
    x = x.clamp(-105, 89)
    rounder, coarse = 1.5 * 2**23, 355 / 512
    k = node("fma", x, 1 / math.log(2), rounder) - rounder
    r = node("fma", k, coarse - math.log(2), node("fma", k, -coarse, x))
    return node("ldexp", small_expm1(r) + 1, k)


_RULES = {**EXPANSIONS, "exp": _exp, "erf": short_erf}


@cache
def compiler() -> list[str]:
    """The command that runs the C++ compiler; empty without one."""
    for candidate in (os.environ.get("CXX", ""), "c++", "g++", "clang++"):
        command = shlex.split(candidate)
        if command and shutil.which(command[0]):
            return command
    return []


def missing() -> str | None:
    return None if compiler() else "no C++ compiler was found; install g++ or set CXX"


def _lanes() -> int:
    """How many fp32 values a vector holds."""
    return {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 4)


def _flags() -> list[str]:
    # Not -march=native, since machines can share a home folder. No contraction, so that an element's result
    # does not depend on its place in a row.
    common = ["-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno"]
    common += ["-fno-exceptions", "-fPIC", "-shared", "-nostdlib"]
    avx2, avx512 = ["-mavx2", "-mfma", "-mf16c"], ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    return common + {4: [], 8: avx2, 16: avx2 + avx512}[_lanes()]


def _constant(value: float) -> str:
    special = {"inf": "__builtin_inff()", "-inf": "-__builtin_inff()", "nan": '__builtin_nanf("")'}
    return f"all({special.get(repr(value)) or value.hex() + 'f'})"


def _interleave(body: list[str], ways: int) -> list[str]:
    """The body for several vectors at once, line by line: a long formula otherwise waits on itself."""
    local = "|".join(["col", *re.findall(r"const \w+ (\w+) =", "".join(body))])
    lines = [f"const long col_{way} = col + {way} * LANES;" for way in range(ways)]
    return lines + [
        re.sub(rf"(?<![.\w])({local})\b", rf"\1_{way}", line) for line in body for way in range(ways)
    ]


def source(spec: KernelSpec) -> str:
    program = emit(spec, _RULES, _SYNTAX, _constant, "const auto {} = {};")
    tensors, parameters = spec.inputs + spec.outputs, [f"p{index}" for index in range(spec.parameters)]

    def address(tensor: str, half: int) -> str:
        return f"a.{tensor} + row * a.{tensor}_step + {half} * a.cols + col"

    setup, before, after = [], [], []
    body = [f"const Floats {name} = load<N>({address(of, half)});" for name, of, half in program.loads]
    if spec.per_column:
        body += [f"const Floats {name} = load<N>(a.{name} + col);" for name in parameters]
    else:
        setup += [f"const Floats {name} = all(a.{name}->bits);" for name in parameters]
    body += program.body
    body += [f"store<N>({address(tensor, half)}, {name});" for name, tensor, half in program.stores]
    for index, name in enumerate(program.sums):
        if spec.per_column:
            before += [f"double* sum{index} = a.sums + ({index} * (a.tiles / a.across) + band) * a.cols;"]
            before += [f"for (long col = left; col < right; col++) sum{index}[col] = 0;"]
            body += [f"add<N>(sum{index} + col, {name});"]
        else:
            before += [f"Doubles sum{index} = {{}};"]
            body += [f"add<N>(sum{index}, {name});"]
            after += [f"a.sums[{index} * a.tiles + tile] = total(sum{index});"]
    arguments = [f"{DTYPES[spec.dtype]}* {name};" for name in tensors]
    arguments += [f"long {name}_step;" for name in tensors] + [f"fp32* {name};" for name in parameters]
    ways = 4 if len(program.body) > 20 else 1
    parts = {"arguments": arguments, "setup": setup + program.setup, "before": before, "after": after}
    return fill(
        Path(__file__).with_name("loop.cpp.in"),
        spec.dtype,
        **{key: "\n".join(lines) for key, lines in {**parts, "body": body}.items()},
        interleaved="\n".join(_interleave(body, ways)),
        ways=ways,
    )


def fill(template: Path, dtype: torch.dtype, **values: object) -> str:
    """A template with its `$names` filled in, after the vector types and functions for `dtype`."""
    files = (Path(__file__).with_name("vectors.cpp.in"), template)
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return Template(text).substitute(values, lanes=_lanes(), half=int(dtype == torch.float16))


def variant(rows: int, cols: int, tensors: list[Tensor], steps: list[int]) -> None:
    """One CPU kernel serves every shape."""


def prepare(spec: KernelSpec, variant: None) -> tuple[Kernel | None, Callable[[], Kernel]]:
    """The kernel if it is on disk, and the slow step that makes it."""
    code = source(spec)

    def build() -> Kernel:
        return Loop(spec, load(code))

    return build() if disk.is_intact(_path(code)) else None, build


def _path(code: str) -> Path:
    return disk.path_for(f"{platform.machine()} {_flags()}\n{code}", ".so")


def load(code: str) -> ctypes.CDLL:
    """The library for a source from `fill`, linked to PyTorch's. It is compiled unless it is on disk."""

    def write(draft: Path) -> None:
        command = [*compiler(), *_flags(), "-x", "c++", "-", "-lgcc", "-o", str(draft)]
        done = subprocess.run(command, input=code, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError(f"{command[0]} failed: {errors[0] if errors else done.stderr[-200:]}")
        disk.seal(draft)

    if not disk.is_intact(path := _path(code)):
        disk.publish(path, write)
    library = ctypes.CDLL(str(path))
    pytorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    borrowed = {"torch_parallel_for": "torch_parallel_for"}
    for name in _SLEEF:
        if f"sleef_{name}(" in code:
            borrowed[f"sleef_{name}"] = f"Sleef_{name}f{_lanes()}_u10"
    for ours, theirs in borrowed.items():
        ctypes.c_void_p.in_dll(library, ours).value = ctypes.cast(pytorch[theirs], ctypes.c_void_p).value
    return library


class Loop:
    """A loaded kernel."""

    def __init__(self, spec: KernelSpec, library: ctypes.CDLL) -> None:
        self._run = library.run
        self._pack = struct.Struct(f"{7 + 2 * len(spec.inputs + spec.outputs) + spec.parameters}q").pack
        self._sums = spec.parameters * spec.backward
        self._per_column = spec.per_column

    def __call__(
        self, rows: int, cols: int, tensors: list[Tensor], steps: list[int], values: list[Tensor]
    ) -> Tensor | None:
        tile_cols = min(cols, _TILE)
        tile_rows = max(_TILE // tile_cols, 32 if self._per_column else 1)
        bands, across = -(-rows // tile_rows), -(-cols // tile_cols)
        sums = None
        if self._sums:
            shape = (self._sums, bands, cols) if self._per_column else (self._sums, bands * across, 1)
            sums = tensors[0].new_empty(shape, dtype=torch.float64)
        shared = (rows, cols, tile_rows, tile_cols, across, bands * across)
        pointers = [0 if sums is None else sums.data_ptr(), *map(Tensor.data_ptr, tensors)]
        if self._run(self._pack(*shared, *pointers, *steps, *map(Tensor.data_ptr, values))):
            raise RuntimeError("PyTorch's thread pool could not run an activation kernel.")
        return sums
