"""The activations without parameters, as functions."""

from torch import Tensor

from actlab.activations.dispatch import announce, apply, observed
from actlab.activations.formulas import BUILTIN


def relu2(x: Tensor) -> Tensor:
    """`relu(x) ** 2`"""
    return announce(relu2, x) if observed(x) else apply(BUILTIN["relu2"], x)


def concat_gelu(x: Tensor, dim: int = -1) -> Tensor:
    """`gelu(cat([x, -x], dim))`"""
    return announce(concat_gelu, x, dim) if observed(x) else apply(BUILTIN["concat_gelu"], x, dim)


def concat_relu(x: Tensor, dim: int = -1) -> Tensor:
    """`relu(cat([x, -x], dim))`"""
    return announce(concat_relu, x, dim) if observed(x) else apply(BUILTIN["concat_relu"], x, dim)


def concat_relu2(x: Tensor, dim: int = -1) -> Tensor:
    """`relu(cat([x, -x], dim)) ** 2`"""
    return announce(concat_relu2, x, dim) if observed(x) else apply(BUILTIN["concat_relu2"], x, dim)


def sign_square(x: Tensor) -> Tensor:
    """`sign(x) * x ** 2`"""
    return announce(sign_square, x) if observed(x) else apply(BUILTIN["sign_square"], x)


def leaky_relu2(x: Tensor) -> Tensor:
    """`leaky_relu(x, 0.5) ** 2`"""
    return announce(leaky_relu2, x) if observed(x) else apply(BUILTIN["leaky_relu2"], x)


def smelu(x: Tensor) -> Tensor:
    """0 below -1, `(x + 1) ** 2 / 4` up to 1, then `x`."""
    return announce(smelu, x) if observed(x) else apply(BUILTIN["smelu"], x)


for _function in (relu2, concat_gelu, concat_relu, concat_relu2, sign_square, leaky_relu2, smelu):
    _function.activation = BUILTIN[_function.__name__]  # type: ignore[attr-defined]
