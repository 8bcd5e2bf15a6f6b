"""The activations without parameters, as functions."""

from torch import Tensor

from actlab.activations.dispatch import apply
from actlab.activations.formulas import BUILTIN


def relu2(x: Tensor) -> Tensor:
    """`relu(x) ** 2`"""
    return apply(BUILTIN["relu2"], x)


def concat_relu(x: Tensor, dim: int = -1) -> Tensor:
    """`relu(cat([x, -x], dim))`"""
    return apply(BUILTIN["concat_relu"], x, dim)


def concat_relu2(x: Tensor, dim: int = -1) -> Tensor:
    """`relu(cat([x, -x], dim)) ** 2`"""
    return apply(BUILTIN["concat_relu2"], x, dim)


def sign_square(x: Tensor) -> Tensor:
    """`sign(x) * x ** 2`"""
    return apply(BUILTIN["sign_square"], x)


def leaky_relu2(x: Tensor) -> Tensor:
    """`leaky_relu(x, 0.5) ** 2`"""
    return apply(BUILTIN["leaky_relu2"], x)


def smelu(x: Tensor) -> Tensor:
    """0 below -1, `(x + 1) ** 2 / 4` up to 1, then `x`."""
    return apply(BUILTIN["smelu"], x)


for _function in (relu2, concat_relu, concat_relu2, sign_square, leaky_relu2, smelu):
    _function.activation = BUILTIN[_function.__name__]  # type: ignore[union-attr]
