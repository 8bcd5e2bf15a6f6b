"""Derivatives of a graph, and its operations in terms of the few that a kernel has."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from actlab.kernels.expr import CONDITIONS, Expr, node, number, ordered, rewrite, where

Rules = Mapping[str, Callable[..., Any]]


def _gaussian(x: Any) -> Any:
    return (-(x * x)).exp()


def _cdf(x: Any) -> Any:
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf()


def _sech_squared(x: Any) -> Any:
    """The slope of tanh. Written as 1 - tanh², it loses its digits as tanh nears 1."""
    fall = (-2 * abs(x)).exp()
    return 4 * fall / ((1 + fall) * (1 + fall))


def _extreme(g: Any, a: Any, b: Any, loses: Any, wins: Any) -> tuple[Any, Any]:
    shared = where(a == b, 0.5 * g, g)
    return where(loses, 0, shared), where(wins, 0, shared)


@cache
def _slope_at_bound(tensor_bound: bool) -> float:
    """The installed PyTorch's slope of `clamp` at a bound: 1 in 2.11; in 2.16, 0, or 1/2 at a tensor."""
    # Hooks of our own keep this probe out of an activation checkpoint's count of saved tensors.
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = x.clamp(min=x.detach()) if tensor_bound else x.clamp(min=0)
        return torch.autograd.grad(y, x)[0].item()


def _clamped(g: Any, x: Any, bound: Any, inside: Any, closed: Any, outside: Any) -> tuple[Any, Any]:
    """`inside` holds where x is strictly within the bound, and `closed` at the bound as well."""
    slope = _slope_at_bound(bound.op != "constant")
    if slope == 0.5:
        return _extreme(g, x, bound, outside, inside)
    return where(closed if slope else inside, g, 0), where(outside, g, 0)


# From the gradient `g` of a result `y`, the gradient of each argument. At kinks these agree with autograd.
_DERIVATIVES: Rules = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * x.sign(),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "pow": lambda g, y, x, n: (g * (n * x ** (float(n.label) - 1)), None),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sin": lambda g, y, x: (g * x.cos(),),
    "cos": lambda g, y, x: (-g * x.sin(),),
    "tanh": lambda g, y, x: (g * _sech_squared(x),),
    "sigmoid": lambda g, y, x: (g * ((1 - y) * y),),
    "softplus": lambda g, y, x: (g * x.sigmoid(),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi) * _gaussian(x)),),
    "silu": lambda g, y, x: (g * x.sigmoid() * (1 + x * (1 - x.sigmoid())),),
    "gelu": lambda g, y, x: (g * (_cdf(x) + x * _gaussian(x * math.sqrt(0.5)) * (2 * math.pi) ** -0.5),),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "clamp_min": lambda g, y, x, low: _clamped(g, x, low, x > low, x >= low, x < low),
    "clamp_max": lambda g, y, x, high: _clamped(g, x, high, x < high, x <= high, x > high),
    "maximum": lambda g, y, a, b: _extreme(g, a, b, a < b, a > b),
    "minimum": lambda g, y, a, b: _extreme(g, a, b, a > b, a < b),
}
_FLAT = ("symbol", "constant", "sign", "detach", *CONDITIONS)


def gradients(results: Sequence[Expr], seeds: Sequence[Expr], inputs: Sequence[Expr]) -> list[Expr]:
    """Reverse-mode differentiation: the gradient of each of `inputs`, when `results` have `seeds`."""
    found: dict[Expr, Any] = {}

    def accumulate(expr: Expr, gradient: Any) -> None:
        found[expr] = found[expr] + gradient if expr in found else gradient

    for result, seed in zip(results, seeds, strict=True):
        accumulate(result, seed)
    for expr in reversed(ordered(results)):
        if expr in found and expr.op not in _FLAT:
            parts = _DERIVATIVES[expr.op](found[expr], expr, *expr.args)
            for arg, part in zip(expr.args, parts, strict=True):
                if part is not None:
                    accumulate(arg, part)
    return [found.get(expr, number(0)) for expr in inputs]


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """By Horner's rule, lowest power first."""
    first, *rest = coefficients
    return node("fma", polynomial(x, rest), x, first) if rest else number(first)


def small_expm1(x: Any) -> Any:
    """The Taylor series, exact to fp32 up to |x| = ln(2) / 2."""
    return node("fma", x * x, polynomial(x, [1 / math.factorial(n) for n in range(2, 8)]), x)


def short_erf(x: Any) -> Any:
    """Abramowitz and Stegun, formula 7.1.26, good to 1.5e-7."""
    t = 1 / node("fma", abs(x), 0.3275911, 1)
    series = polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    size = 1 - t * series * (-(x * x)).exp()
    return where(x < 0, -size, where(x == 0, 0, size))


def _log1p(x: Any) -> Any:
    rounded = 1 + x  # Dividing by what was really added cancels this sum's rounding error.
    return where((rounded == 1) | (x == math.inf), x, rounded.log() * (x / (rounded - 1)))


def _tanh(x: Any) -> Any:
    fall = (-2 * abs(x)).expm1()
    size = -fall / (fall + 2)
    return where(x < 0, -size, size)


def _power(x: Any, exponent: Expr) -> Any:
    n = float(exponent.label)
    factors = [x] * int(abs(n)) + ([x.sqrt()] if n % 1 else [])
    product = math.prod(factors[1:], start=factors[0])
    return product if n > 0 else 1 / product


EXPANSIONS: Rules = {
    "detach": lambda x: x,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "clamp_min": lambda x, low: where(x < low, low, x),
    "clamp_max": lambda x, high: where(x > high, high, x),
    "maximum": lambda a, b: where((a > b) | (a != a), a, b),
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "pow": _power,
    "expm1": lambda x: where(abs(x) < math.log(2) / 2, small_expm1(x), x.exp() - 1),
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "softplus": lambda x: where(x > 20, x, x.exp().log1p()),
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * _cdf(x),
}
"""Operations that no kernel has. Every rule lets NaN through wherever PyTorch does."""


def expand(roots: Sequence[Expr], rules: Rules) -> list[Expr]:
    """`roots` without any of the operations that `rules` define."""
    while any(expr.op in rules for expr in ordered(roots)):
        roots = rewrite(roots, lambda expr: rules[expr.op](*expr.args) if expr.op in rules else expr)
    return list(roots)
