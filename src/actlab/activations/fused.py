"""The autograd functions around the fused kernels. Imported on first use.

Whether a call comes here depends on its tensors alone, and what it saves does not depend on whether its
kernel is ready. Activation checkpointing needs that: it runs a forward pass twice and compares the two.
"""

import pickle
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.activations.definition import Definition
from actlab.activations.eligible import has_dispatch_mode, has_kernels, is_plain_tensor, uncompiled
from actlab.kernels import launch, layout
from actlab.kernels.expr import Expr, Untraceable, evaluate, trace
from actlab.kernels.program import DTYPES, KernelSpec

_MOST_GRAPHS = 8
_graphs: WeakKeyDictionary[Definition, dict[Expr, None]] = WeakKeyDictionary()
_refused: WeakSet[Definition] = WeakSet()


def graph_of(activation: Definition) -> Expr | None:
    """The formula's graph; None for one that cannot be fused, with a warning if it is a user's formula.

    A user's formula is traced on every call, since it may read a variable that has changed.
    """
    if activation.make_module or activation in _refused:
        return None
    seen = _graphs.get(activation)
    if seen is None:
        seen = _graphs[activation] = {}
    elif seen and activation.builtin:
        return next(iter(seen))
    try:
        if not seen and not activation.builtin and _draws_random_numbers(activation):
            raise Untraceable("it draws random numbers")
        graph = trace(activation.formula, list(activation.learn))
        if graph not in seen and len(seen) == _MOST_GRAPHS:
            raise Untraceable("its constants keep changing")
    except Untraceable as reason:
        if not activation.builtin:
            launch.warn_once(f"{activation.name} runs as plain PyTorch, because {reason}.")
        if not seen:
            _refused.add(activation)
        return None
    seen[graph] = None
    return graph


def _draws_random_numbers(activation: Definition) -> bool:
    """Whether tracing the formula moves a global generator. Each is put back."""
    ours, python, numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        trace(activation.formula, list(activation.learn))
        return not (
            torch.equal(ours, torch.get_rng_state())
            and python == random.getstate()
            and pickle.dumps(numpy) == pickle.dumps(np.random.get_state())
        )
    finally:
        torch.set_rng_state(ours)
        random.setstate(python)
        np.random.set_state(numpy)


def can_compile(x: Tensor) -> bool:
    if x.dtype not in DTYPES or not has_kernels(x):
        return False
    lacking = launch.backend(x).missing()
    if lacking:
        launch.warn_once(f"activations run as plain PyTorch, because {lacking}.")
    return not lacking


class FusedCall(NamedTuple):
    """One call of an activation: its graph at the time, and how its kernels read the tensors."""

    activation: Definition
    graph: Expr
    dim: int
    per_column: bool
    compiled: bool
    gated: bool = False

    def run(
        self,
        inputs: Sequence[Tensor],
        values: Sequence[Tensor],
        forward: bool = True,
        backward: bool = False,
        reuse_gradient: bool = False,
    ) -> list[Any]:
        """The result if `forward`; then, if `backward`, the gradient of each input and value.

        `inputs` are x, the other factor if gated, and the result's gradient if `backward`. `values` are the
        learned arguments. With `reuse_gradient`, that gradient may be overwritten.
        """
        halves = self.activation.expansion
        spec = KernelSpec(
            self.graph, inputs[0].dtype, halves, len(values), self.per_column, self.gated, forward, backward
        )
        # With gradients on, this is a backward pass that will itself be differentiated.
        simple = not backward or (not torch.is_grad_enabled() and is_plain_tensor(inputs[-1]))
        if self.compiled and simple and not has_dispatch_mode():
            dim = self.dim if halves == 2 or self.per_column else None
            results = launch.launch(spec, inputs, values, dim, self._expected, reuse_gradient)
            if results is not None:
                return results
        return _run_unfused(self._as_called(), self.dim, spec, inputs, values)

    def _expected(self, spec: KernelSpec, inputs: Sequence[Tensor], values: Sequence[Tensor]) -> list[Any]:
        inputs, values = (
            [each.detach().requires_grad_(spec.backward) for each in group] for group in (inputs, values)
        )
        return _run_unfused(self._as_called(), -1, spec, inputs, values)

    def _as_called(self) -> Definition:
        """By the backward pass, a variable that the formula reads may have changed. The graph has not."""
        activation = self.activation
        with suppress(Untraceable):
            if activation.builtin or trace(activation.formula, list(activation.learn)) is self.graph:
                return activation
        return replace(activation, formula=partial(evaluate, self.graph), takes_dim=False, layout=None)


def _run_unfused(
    activation: Definition, dim: int, spec: KernelSpec, inputs: Sequence[Tensor], values: Sequence[Tensor]
) -> list[Any]:
    """What the kernel would give, from the plain expression and autograd."""
    if not spec.backward:
        y = widened(activation, dim, inputs, values)
        return [y.clone() if y is inputs[0] else y]
    *inputs, g = inputs
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that autograd stops at them and runs none of the originals' hooks.
        leaves = [each.view_as(each) for each in (*inputs, *values)]
        y = widened(activation, dim, leaves[: len(inputs)], leaves[len(inputs) :])
        wanted = [each for each in leaves if each.requires_grad]
        found: Sequence[Tensor] = [torch.zeros_like(each) for each in wanted if not y.requires_grad]
        if y.requires_grad:
            # Given a gradient to start from, autograd imports SymPy, which stalls a first call.
            start = ((y * g).sum(), None) if is_plain_tensor(g) else (y, g)
            found = torch.autograd.grad(
                start[0], wanted, start[1], create_graph=again, materialize_grads=True
            )
    gradients = iter(found)
    return [y] * spec.forward + [next(gradients) if each.requires_grad else None for each in leaves]


def widened(activation: Definition, dim: int, inputs: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
    """The plain expression, times its gate if it has one, with intermediates in fp32 as in a kernel."""
    x, *gates = inputs
    wide = torch.promote_types(x.dtype, torch.float32)
    y = activation.plain(x.to(wide), dim, *(value.to(wide) for value in values))
    return (y * gates[0] if gates else y).to(x.dtype)


class Activate(torch.autograd.Function):
    """Saves the input, and never writes to it."""

    @staticmethod
    def forward(ctx: Any, call: FusedCall, x: Tensor, *values: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x, *values)
        return call.run((x,), values)[0]

    @staticmethod
    @uncompiled
    def backward(ctx: Any, g: Tensor) -> Any:
        x, *values = ctx.saved_tensors
        return None, *ctx.call.run((x, g), values, False, True)


class ActivateAndProject(torch.autograd.Function):
    """An activation, its gate and the linear layer after them, on matrices.

    The hidden tensor is not saved. The backward kernel writes it again while it reads the pre-activation.
    """

    @staticmethod
    @uncompiled
    def forward(ctx: Any, call: FusedCall, weight: Tensor, bias: Tensor | None, *rest: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(weight, *rest)
        return F.linear(call.run(rest[: 1 + call.gated], rest[1 + call.gated :])[0], weight, bias)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, g: Tensor) -> Any:
        call, (weight, *rest) = ctx.call, ctx.saved_tensors
        _, for_weight, for_bias, *for_rest = ctx.needs_input_grad
        inputs, values = rest[: 1 + call.gated], rest[1 + call.gated :]
        g = g.contiguous()  # Or each product would copy an expanded gradient for itself.
        if any(for_rest):
            results = call.run([*inputs, _product(g, weight)], values, for_weight, True, reuse_gradient=True)
        else:
            results = (call.run(inputs, values) if for_weight else []) + [None] * len(rest)
        for_weights = _product(g.T, results.pop(0)) if for_weight else None
        return None, for_weights, g.sum(0) if for_bias else None, *results


def _product(a: Tensor, b: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not is_plain_tensor(a) or has_dispatch_mode():
        return (a @ b).to(b.dtype)
    return torch.mm(a, b, out=layout.empty(b, (a.shape[0], b.shape[1]), (b.shape[1], 1)))


def call_for(
    activation: Definition, x: Tensor, dim: int, values: Sequence[Tensor], gated: bool = False
) -> FusedCall | None:
    """The fused call; None if the plain expression must run, as when it would raise an error."""
    per_column = False
    if activation.expansion == 2 or values:
        if not -x.dim() <= dim < x.dim():
            return None
        dim %= x.dim()
        per_column = bool(values) and values[0].numel() > 1
        shape = (x.shape[dim] if per_column else 1,)
        if not all(
            is_plain_tensor(each) and each.shape == shape and each.device == x.device for each in values
        ):
            return None
        if per_column and layout.plan(x.shape, (x.stride(),), dim, activation.expansion).cols != shape[0]:
            return None
    graph = graph_of(activation)
    return None if graph is None else FusedCall(activation, graph, dim, per_column, can_compile(x), gated)


@uncompiled
def apply(activation: Definition, x: Tensor, dim: int, values: Sequence[Tensor]) -> Tensor:
    call = call_for(activation, x, dim, values)
    if call is None or not call.compiled:
        return activation.plain(x, dim, *values)
    if torch.is_grad_enabled() and (x.requires_grad or values):
        return Activate.apply(call, x, *values)
    return call.run((x,), values)[0]
