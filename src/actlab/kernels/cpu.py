"""CPU kernels: a formula emitted into a vector loop, built by the system's C++ compiler, run by ctypes."""

import ctypes
import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from actlab.kernels import library
from actlab.kernels.calculus import EXPANSIONS, polynomial, short_erf, small_expm1
from actlab.kernels.expr import node, where
from actlab.kernels.program import DTYPES, INFIX, Kernel, KernelSpec, emit

_TILE = 16384
_ROUNDER = 1.5 * 2**23
"""Added to an fp32 value, it leaves the nearest whole number in the last bits."""
_SYNTAX = INFIX | {name: f"sleef_{name}({{}})" for name in library.SLEEF}
_SYNTAX |= {"where": "{} ? {} : {}", "abs": "absolute({})", "sqrt": "root({})"}
_SYNTAX |= {"fma": "fused({}, {}, {})", "ldexp": "scaled({}, {})", "as_exponent": "(Floats)((Bits){} << 23)"}


def _exp(x: Any) -> Any:
    """2^k · e^r, with k whole and r small. ln 2 is taken in two parts, the first exact in fp32."""
    if x.op == "neg" and x.args[0].op == "mul" and x.args[0].args[0] is x.args[0].args[1]:
        return _gaussian(x.args[0])
    x = x.clamp(-105, 89)
    coarse = 355 / 512
    k = node("fma", x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    r = node("fma", k, coarse - math.log(2), node("fma", k, -coarse, x))
    return node("ldexp", small_expm1(r) + 1, k)


def _gaussian(square: Any) -> Any:
    """exp(-square), as GELU needs it, in half the steps: it cannot overflow, and a subnormal result is 0."""
    exponent = node("fma", square, -1 / math.log(2), _ROUNDER + 127)
    r = node("fma", exponent - (_ROUNDER + 127), math.log(2), square)
    series = polynomial(r, [(-1) ** n / math.factorial(n) for n in range(7)])
    return where(square > 87, 0, series * node("as_exponent", exponent))


_RULES = {**EXPANSIONS, "exp": _exp, "erf": short_erf}


def missing() -> str | None:
    return None if library.compiler() else "no C++ compiler was found; install g++ or set CXX"


def constant(value: float) -> str:
    special = {"inf": "__builtin_inff()", "-inf": "-__builtin_inff()", "nan": '__builtin_nanf("")'}
    return f"all({special.get(repr(value)) or value.hex() + 'f'})"


def _interleave(body: list[str], ways: int) -> list[str]:
    """The body for several vectors at once, line by line: a long formula otherwise waits on itself."""
    local = "|".join(re.findall(r"const \w+ (\w+) =", "".join(body)))
    return [
        re.sub(rf"(?<![.\w])({local})\b", rf"\1_{way}", line).replace("WAY", str(way))
        for line in body
        for way in range(ways)
    ]


def source(spec: KernelSpec) -> str:
    program = emit(spec, _RULES, _SYNTAX, constant, "const auto {} = {};")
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
        interleaved="\n".join(_interleave(["const long col = start + WAY * LANES;", *body], ways)),
        ways=ways,
    )


def fill(template: Path, dtype: torch.dtype, **values: object) -> str:
    """A kernel's source with its `$names` filled in. `$dtype` is that type's name in vectors.cpp.in."""
    return Template(template.read_text(encoding="utf-8")).substitute(values, dtype=DTYPES[dtype])


def load(code: str) -> ctypes.CDLL:
    """The library for a source from `fill`, with the widest vectors. It is compiled unless it is on disk."""
    return library.Library(code, library.lanes()).loaded


def inline_function(name: str, spec: KernelSpec, ways: int) -> str:
    """The spec as a function for other kernels to call, on `ways` vectors at once.

    It is `name(xs, gs, ps, results, sums)`. All but the parameters `ps` are indexed by vector first. `gs` and
    a forward `results` then have each half, a backward `results` has dx, and `sums` the gradients of `ps`.
    """
    program = emit(spec._replace(per_column=True), _RULES, _SYNTAX, constant, "const auto {} = {};")
    body = [f"const Floats {x} = {of}s[WAY]{f'[{half}]' * (of == 'g')};" for x, of, half in program.loads]
    body += program.body
    body += [f"results[WAY][{half}] = {value};" for value, _, half in program.stores]
    body += [f"sums[WAY][{index}] = {value};" for index, value in enumerate(program.sums)]
    lines = [f"const Floats p{index} = ps[{index}];" for index in range(spec.parameters)]
    lines += [*program.setup, *_interleave(body, ways)]
    arguments = "const Floats* xs, const G* gs, const Floats* ps, G* results, S* sums"
    return "\n".join([f"template <class G, class S> INLINE void {name}({arguments}) {{", *lines, "}"])


def variant(rows: int, cols: int, tensors: list[Tensor], steps: list[int]) -> None:
    """One CPU kernel serves every shape."""


def prepare(spec: KernelSpec, variant: None) -> tuple[Kernel | None, Callable[[], Kernel]]:
    """The kernel if it is on disk, and the slow step that makes it."""
    code = library.Library(source(spec), library.lanes())

    def build() -> Kernel:
        code.build()
        return Loop(spec, code)

    return Loop(spec, code) if code.is_built() else None, build


class Loop:
    """A loaded kernel."""

    def __init__(self, spec: KernelSpec, code: library.Library) -> None:
        self._run = code.loaded.run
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
