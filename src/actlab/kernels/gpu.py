"""CUDA kernels: a spec emitted as a Triton function."""

import importlib.util
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from textwrap import indent
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actlab.kernels import cache as disk
from actlab.kernels.calculus import EXPANSIONS, short_erf
from actlab.kernels.expr import Expr
from actlab.kernels.program import DTYPES, INFIX, Kernel, KernelSpec, emit

OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
_TILE = 2048
_RULES = {**EXPANSIONS, "erf": short_erf}
_SYNTAX = INFIX | {name: f"tl.{name}({{}})" for name in ("abs", "sqrt", "exp", "log", "sin", "cos")}
_SYNTAX |= {"where": "tl.where({}, {}, {})", "fma": "{} * {} + {}"}


class Variant(NamedTuple):
    """What a kernel assumes about its tensors."""

    tile_cols: int
    multiple: int
    """Addresses, `cols` and steps are multiples of this many elements, which lets loads be vectors."""
    device: int = 0


@cache
def missing() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def variant(rows: int, cols: int, tensors: list[Tensor], steps: list[int]) -> Variant:
    size = tensors[0].element_size()
    multiple = math.gcd(16 // size, cols, *steps, *(tensor.data_ptr() // size for tensor in tensors))
    tile_cols = _TILE if cols >= 8 * _TILE else min(max(1 << (cols - 1).bit_length(), 16), 128)
    return Variant(tile_cols, multiple, tensors[0].get_device())


def signature(spec: KernelSpec) -> dict[str, str]:
    tensors = spec.inputs + spec.outputs
    return {
        **{f"{name}_at": f"*{DTYPES[spec.dtype]}" for name in tensors},
        **{f"p{index}_at": "*fp32" for index in range(spec.parameters)},
        **({"sums_at": "*fp32"} if spec.parameters and spec.backward else {}),
        **dict.fromkeys(["rows", "cols", *(f"{name}_step" for name in tensors)], "i64"),
    }


def _constant(value: float) -> str:
    return f"tl.full((1, 1), float('{value}'), tl.float32)"


def source(spec: KernelSpec, variant: Variant) -> str:
    program = emit(spec, _RULES, _SYNTAX, _constant, "{} = {}")
    high, wide, multiple = _TILE // variant.tile_cols, variant.tile_cols, variant.multiple

    def address(tensor: str, half: int) -> str:
        return f"{tensor}_at + (row * ({tensor}_step * {multiple}) + {'width + ' * half}col)"

    # `cols` and the steps arrive divided by `multiple`. Multiplying here tells the compiler that they divide.
    lines = [
        "tile = tl.program_id(0)",
        f"width = cols.to(tl.int64) * {multiple}",
        f"across = ((width + {wide - 1}) // {wide}).to(tl.int32)",
        "band = (tile // across).to(tl.int64)",
        f"row = band * {high} + tl.arange(0, {high})[:, None]",
        f"col = (tile % across).to(tl.int64) * {wide} + tl.arange(0, {wide})[None, :]",
        "inside = (row < rows) & (col < width)",
    ]
    for name, tensor, half in program.loads:
        lines += [f"{name} = tl.load({address(tensor, half)}, mask=inside).to(tl.float32)"]
    for index in range(spec.parameters):
        place = "col, mask=col < width" if spec.per_column else "tl.zeros((1, 1), tl.int32)"
        lines += [f"p{index} = tl.load(p{index}_at + {place})"]
    lines += program.setup + program.body
    for name, tensor, half in program.stores:
        lines += [f"tl.store({address(tensor, half)}, {name}.to({tensor}_at.dtype.element_ty), mask=inside)"]
    for index, name in enumerate(program.sums):
        terms = f"tl.where(inside, {name}, 0.0)"
        if spec.per_column:
            place = f"({index} * (tl.num_programs(0) // across) + band) * width + col"
            lines += [f"tl.store(sums_at + {place}, tl.sum({terms}, 0)[None, :], mask=col < width)"]
        else:
            lines += [f"tl.store(sums_at + {index} * tl.num_programs(0) + tile, tl.sum({terms}))"]
    return _definition(", ".join(signature(spec)), lines)


def _definition(arguments: str, lines: list[str]) -> str:
    header = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"
    return f"{header}def activation({arguments}):\n" + indent("\n".join(lines), "    ") + "\n"


def _load(code: str) -> Any:
    """Triton reads a function's source from its file, so one is written."""
    path = disk.path_for(code, ".py")
    if not path.is_file() or path.read_bytes() != code.encode():
        disk.publish(path, lambda draft: draft.write_bytes(code.encode()))
    members: dict[str, Any] = {"__name__": path.stem}
    exec(compile(code, path, "exec"), members)
    return members["activation"]


def function(spec: KernelSpec, variant: Variant) -> Any:
    return _load(source(spec, variant))


@cache
def device_function(graph: Expr, backward: bool) -> Any:
    """A formula with at most two parameters, for other Triton kernels to call on 2-d fp32 tiles.

    It is `f(x, p0, p1) -> y` or, if `backward`, `f(x, dy, p0, p1) -> (dx, dp0, dp1)` with nothing summed.
    """
    spec = KernelSpec(graph, torch.float32, parameters=2, forward=not backward, backward=backward)
    program = emit(spec, _RULES, _SYNTAX, _constant, "{} = {}")
    names = [name for name, _, _ in program.stores] + program.sums
    results = ", ".join(f"tl.broadcast_to({name}, x.shape)" for name in names)
    arguments = "x, g0, p0, p1" if backward else "x, p0, p1"
    return _load(_definition(arguments, [*program.setup, *program.body, f"return {results}"]))


def compile_for(spec: KernelSpec, variant: Variant, capability: int) -> Any:
    """Compile without touching the GPU, so that it is safe on any thread and during graph capture."""
    import triton
    from triton.backends.compiler import GPUTarget

    aligned = [["tt.divisibility", variant.multiple * spec.dtype.itemsize]]
    attributes = {(index,): aligned for index in range(len(spec.inputs + spec.outputs))}
    code = triton.compiler.ASTSource(function(spec, variant), signature(spec), attrs=attributes)
    return triton.compile(code, target=GPUTarget("cuda", capability, 32), options=OPTIONS)


def prepare(spec: KernelSpec, variant: Variant) -> tuple[None, Callable[[], Kernel]]:
    """No kernel at once, as importing Triton is slow even with a warm cache; and the step that makes it."""
    major, minor = torch.cuda.get_device_capability(variant.device) if variant.device >= 0 else (0, 0)

    def build() -> Kernel:
        import triton

        if triton.knobs.runtime.interpret:
            return Grid(spec, variant, function(spec, variant))
        return Grid(spec, variant, compile_for(spec, variant, 10 * major + minor))

    return None, build


class Grid:
    """A kernel, launched without Triton's dispatch on argument types: the variant has settled those."""

    def __init__(self, spec: KernelSpec, variant: Variant, kernel: Any) -> None:
        self._spec, self._variant, self._kernel = spec, variant, kernel

    def __call__(
        self, rows: int, cols: int, tensors: list[Tensor], steps: list[int], values: list[Tensor]
    ) -> Tensor | None:
        spec, (tile_cols, multiple, device) = self._spec, self._variant
        bands, across = -(-rows // (_TILE // tile_cols)), -(-cols // tile_cols)
        sums = []
        if spec.parameters and spec.backward:
            shape = (bands, cols) if spec.per_column else (bands * across, 1)
            sums.append(tensors[0].new_empty((spec.parameters, *shape), dtype=torch.float32))
        sizes = [rows, cols // multiple, *(step // multiple for step in steps)]
        with torch.cuda.device(device) if device >= 0 else nullcontext():
            self._kernel[bands * across, 1, 1](*tensors, *values, *sums, *sizes)
        return sums[0] if sums else None
