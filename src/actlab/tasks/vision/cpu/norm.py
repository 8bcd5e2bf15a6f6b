"""What lies between two convolutions as one kernel: batch norm or whitening, a residual, and the activation.

The activation is compiled in from its traced formula. One that has none is applied afterwards, by its module.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actlab.activations import Activation, ActivationModule
from actlab.activations.fused import graph_of
from actlab.kernels.cpu import fill, inline_function
from actlab.kernels.expr import Expr, evaluate, symbol
from actlab.kernels.library import Library, lanes
from actlab.kernels.program import DTYPES, KernelSpec
from actlab.tasks.vision.cpu.maps import channels_first, channels_last
from actlab.tasks.vision.network import Norm, Whitening

WAYS = 4
BLOCK = 256
"""Rows in a thread's task. Their sums are in fp32, and the sum of those is in fp64."""


class Formula(NamedTuple):
    graph: Expr = symbol("x")
    halves: int = 1
    parameters: int = 0


def formula_of(act: nn.Module | None, channels: int) -> tuple[Formula | None, list[Tensor]]:
    """With its learned values. None if the module cannot be fused."""
    if isinstance(act, ActivationModule) and (graph := graph_of(act.activation)) is not None:
        values = [getattr(act, name) for name in act.activation.learn]
        if all(len(value) in (1, channels) for value in values) and _is_faithful(graph, act.activation):
            return Formula(graph, act.activation.expansion, len(values)), values
    return None, []


@lru_cache(maxsize=64)
def _is_faithful(graph: Expr, activation: Activation) -> bool:
    """Whether a formula does to a tensor, and to its gradient, what it did to the symbol that traced it."""
    x = torch.linspace(-4, 4, 258, requires_grad=True)
    values = {name: torch.tensor([0.75 + place / 8]) for place, name in enumerate(activation.learn)}
    with torch.enable_grad():
        results = evaluate(graph, x, **values), activation.plain(x, 0, *values.values())[: len(x)]
        traced, real = (torch.cat([y, *torch.autograd.grad((y + x).sum(), x)]) for y in results)
    return torch.allclose(traced, real, rtol=1e-4, atol=1e-4, equal_nan=True)


@cache
def library(formula: Formula | None, dtype: torch.dtype, width: int) -> Library:
    graph, halves, parameters = formula or Formula()
    spec = KernelSpec(graph, dtype, halves, parameters)
    functions = (
        inline_function("activate", spec, WAYS),
        inline_function("differentiate", spec._replace(forward=False, backward=True), WAYS),
    )
    sizes = {"ways": WAYS, "halves": halves, "parameters": parameters}
    code = fill(Path(__file__).with_name("norm.cpp.in"), dtype, **sizes, functions="\n".join(functions))
    return Library(code, width)


def normalise_and_activate(
    y: Tensor, norm: Norm, act: nn.Module | None = None, residual: Tensor | None = None
) -> Tensor:
    """`act(norm(y) + residual)`."""
    if lanes(norm.num_features) < 4 or y.dtype not in DTYPES:
        z = norm(y) if residual is None else norm(y) + residual
        return z if act is None else act(z)
    return _apply(y, norm, act, None if residual is None else channels_last(residual).to(y.dtype), y.dtype)


def whiten_and_activate(images: Tensor, whiten: Whitening, act: nn.Module, dtype: torch.dtype) -> Tensor:
    """`act(whiten(images.to(dtype)))`, from fp32 images that need no gradient."""
    return _apply(images, whiten, act, None, dtype)


def _apply(
    x: Tensor, layer: Norm | Whitening, act: nn.Module | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    formula, values = formula_of(act, len(layer.bias))
    out = channels_first(_Fused.apply(layer, formula, dtype, channels_last(x), residual, layer.bias, *values))
    return out if formula or act is None else act(out)


def _sums(rows: int, count: int, like: Tensor) -> Tensor:
    return like.new_zeros(-(-rows // BLOCK), count, len(like))


def _total(sums: Tensor) -> Tensor:
    return sums.sum(0, dtype=torch.float64)


def _statistics(kernels: Library, y: Tensor, norm: Norm, parameters: int) -> tuple[Tensor, Tensor]:
    """The mean and variance to normalise with. In training the batch's, which move the running ones."""
    if not norm.training:
        return norm.running_mean, norm.running_var
    rows, first = y.shape[:3].numel(), y[0, 0, 0].float()  # distances from a typical value lose no digits
    terms, sums = first.new_ones(3 + parameters, len(first)), _sums(rows, 2, first)
    terms[0] = first
    kernels.call("moments", y, None, 0, None, terms, rows, len(first), BLOCK, sums)
    distance, square = _total(sums) / rows
    mean, variance = (first + distance).float(), (square - distance**2).clamp_(min=0).float()
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (rows / (rows - 1)), norm.momentum)
    norm.get_buffer("num_batches_tracked").add_(1)
    return mean, variance


class _Fused(torch.autograd.Function):
    """On maps shaped (count, side, side, channels)."""

    @staticmethod
    def forward(
        ctx: Any, layer: Norm | Whitening, formula: Formula | None, dtype: torch.dtype, x: Tensor,
        residual: Tensor | None, bias: Tensor, *values: Tensor,
    ) -> Tensor:  # fmt: skip
        kernels, channels = library(formula, dtype, lanes(len(bias))), len(bias)
        if isinstance(layer, Whitening):
            filters, side, mean, scale = (
                layer.weight.permute(2, 3, 1, 0).contiguous(),
                x.shape[1] - 1,
                bias,
                bias,
            )
        else:
            mean, variance = _statistics(kernels, x, layer, len(values))
            filters, side, scale = None, x.shape[1], (variance + layer.eps).rsqrt()
        terms = torch.stack([mean, scale, bias, *(value.expand(channels) for value in values)])
        out = x.new_empty(len(x), side, side, channels * (formula or Formula()).halves, dtype=dtype)
        sizes = len(x) * side * side, channels, BLOCK
        kernels.call("forward", x, filters, x.shape[1], residual, terms, *sizes, out)
        ctx.save_for_backward(x, filters, residual, terms, *values)
        ctx.kernels, ctx.sizes, ctx.training = kernels, sizes, layer.training
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:  # type: ignore[override]
        (x, filters, residual, terms, *values), rows = ctx.saved_tensors, ctx.sizes[0]
        inputs = x, filters, x.shape[1], residual, terms, *ctx.sizes
        dx = dz = torch.empty_like(x) if filters is None else None
        sums = _sums(rows, len(values) + 2, terms[0])
        ctx.kernels.call("backward", *inputs, g.contiguous(), dz, sums)
        totals = _total(sums).float()
        if dz is not None:
            dx = dz if residual is None else torch.empty_like(dz)
            ctx.kernels.call("through_norm", *inputs, dz, totals[-2:] * (ctx.training / rows), dx)
        d_values = (total.sum_to_size(value.shape) for total, value in zip(totals, values, strict=False))
        return None, None, None, dx, None if residual is None else dz, totals[-2], *d_values
