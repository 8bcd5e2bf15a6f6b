"""What one kernel computes for each element, whichever device runs it.

A kernel sees each tensor as rows of `cols` adjacent elements. The tensors are the input `x`, the result `y`,
its gradient `g`, the other factor `u` of a gated block, and the gradients `dx` and `du`. With a concat
activation a row of all but `x` and `dx` has two halves, for `x` and for `-x`. Arithmetic is in fp32.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from actlab.kernels.calculus import Rules, expand, gradients
from actlab.kernels.expr import Expr, node, ordered, rewrite, symbol

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class KernelSpec(NamedTuple):
    """All that decides a kernel's arithmetic."""

    graph: Expr
    dtype: torch.dtype
    halves: int = 1
    parameters: int = 0
    per_column: bool = False
    """Whether a parameter has a value for each column, or just one."""
    gated: bool = False
    forward: bool = True
    backward: bool = False

    @property
    def inputs(self) -> list[str]:
        return ["x"] + ["u"] * self.gated + ["g"] * self.backward

    @property
    def outputs(self) -> list[str]:
        return ["y"] * self.forward + ["dx"] * self.backward + ["du"] * (self.backward and self.gated)


class Kernel(Protocol):
    def __call__(
        self, rows: int, cols: int, tensors: list[Tensor], steps: list[int], values: list[Tensor]
    ) -> Tensor | None:
        """Run on the spec's inputs and outputs, whose rows are `steps` apart, and its parameters' `values`.

        Returns partial sums of the parameters' gradients, shaped (parameters, tiles, values), if it has any.
        """


class Program(NamedTuple):
    """Lines of code, and the variables that they read and leave."""

    setup: list[str]
    """Lines that do not depend on the element."""
    loads: list[tuple[str, str, int]]
    """Variable, tensor and half."""
    body: list[str]
    stores: list[tuple[str, str, int]]
    sums: list[str]
    """Each parameter's gradient, to be summed over the elements."""


def emit(
    spec: KernelSpec,
    rules: Rules,
    syntax: Mapping[str, str],
    constant: Callable[[float], str],
    assignment: str,
) -> Program:
    """The spec in a language that lacks the operations in `rules` and writes the others as in `syntax`."""
    stores, sums = _results(spec)
    roots = expand([*stores.values(), *sums], rules)
    names: dict[Expr, str] = {}
    varies: dict[Expr, bool] = {}
    setup: list[str] = []
    body: list[str] = []
    for expr in ordered(roots):
        if expr.op == "symbol":
            names[expr], varies[expr] = expr.label, spec.per_column or not expr.label.startswith("p")
            continue
        names[expr], varies[expr] = f"v{len(names)}", any(varies[arg] for arg in expr.args)
        if expr.op == "constant":
            code = constant(torch.tensor(float(expr.label), dtype=torch.float32, device="cpu").item())
        else:
            code = syntax[expr.op].format(*(names[arg] for arg in expr.args))
        (body if varies[expr] else setup).append(assignment.format(names[expr], code))
    loads = [("x", "x", 0)]
    loads += [(f"{tensor}{half}", tensor, half) for tensor in spec.inputs[1:] for half in range(spec.halves)]
    stored = [(names[root], *place) for root, place in zip(roots, stores, strict=False)]
    return Program(setup, loads, body, stored, [names[root] for root in roots[len(stores) :]])


def _results(spec: KernelSpec) -> tuple[dict[tuple[str, int], Expr], Sequence[Expr]]:
    x = symbol("x")
    ys = [spec.graph]
    if spec.halves == 2:
        ys += rewrite([spec.graph], lambda expr: node("neg", x) if expr is x else expr)
    us = [symbol(f"u{half}") for half in range(spec.halves * spec.gated)]
    if spec.gated:
        ys = [y * u for y, u in zip(ys, us, strict=True)]
    stores = {("y", half): y for half, y in enumerate(ys) if spec.forward}
    if not spec.backward:
        return stores, []
    seeds = [symbol(f"g{half}") for half in range(spec.halves)]
    dx, *rest = gradients(ys, seeds, [x, *us, *(symbol(f"p{index}") for index in range(spec.parameters))])
    stores |= {("dx", 0): dx} | {("du", half): du for half, du in enumerate(rest[: len(us)])}
    return stores, rest[len(us) :]


INFIX = {
    op: f"{{}} {sign} {{}}"
    for op, sign in {
        **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"},
        **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    }.items()
} | {"neg": "-{}", "not": "~{}"}
"""What C++ vectors and Triton write alike."""
