"""The built-in formulas. Modules, derivatives, kernels, names and tests all follow from this file.

Squares are products, because CUDA autocast runs `x ** 2` in fp32.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.activations.definition import Activation, Formula

BUILTIN: dict[str, Activation] = {}


def _builtin(description: str, name: str = "", **traits: Any) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        key = name or formula.__name__
        BUILTIN[key] = Activation(key, formula, description=description, builtin=True, **traits)
        return formula

    return register


@_builtin("relu(cat([x, -x]))², twice as wide as its input", "concat_relu2", expansion=2, fuse_from=1 << 13)
@_builtin("relu(x)², the squared ReLU of Primer", fuse_from=1 << 16)
def relu2(x: Tensor) -> Tensor:
    positive = torch.relu(x)
    return positive * positive


@_builtin("sign(x)·x²", fuse_from=1 << 16)
def sign_square(x: Tensor) -> Tensor:
    return x * x.abs()


@_builtin(
    "scale·relu(x)² + bias, both learned (StarReLU)", learn={"scale": 1.0, "bias": 0.0}, fuse_from=3 << 14
)
def star_relu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return scale * relu2(x) + bias


@_builtin("leaky_relu(x, 0.5)²", fuse_from=1 << 16)
def leaky_relu2(x: Tensor) -> Tensor:
    leaky = F.leaky_relu(x, 0.5)
    return leaky * leaky


@_builtin(
    "x² above zero and beta·x² below, beta learned (ASQU)",
    learn={"beta": 0.25},
    per_channel=True,
    fuse_from=3 << 12,
)
def asqu(x: Tensor, beta: Tensor) -> Tensor:
    return x * torch.where(x > 0, x, beta * x)


@_builtin("0 below -1, (x + 1)²/4 up to 1, then x (SmeLU)", fuse_from=1 << 11)
def smelu(x: Tensor) -> Tensor:
    shifted = x.clamp(-1, 1) + 1
    return torch.where(x >= 1, x, 0.25 * shifted * shifted)


# Both coefficients start at 0.8. They are stored before a softplus, which keeps them above 0 and 0.5.
@_builtin(
    "a·x² + x/2 above zero and b·(eˣ - 1 - x) + x/2 below, a and b learned (xIELU)",
    learn={"alpha_p": round(math.log(math.expm1(0.8)), 9), "alpha_n": round(math.log(math.expm1(0.3)), 9)},
    fuse_from=1 << 11,
)
def xielu(x: Tensor, alpha_p: Tensor, alpha_n: Tensor) -> Tensor:
    above, below = torch.relu(x), torch.where(x > 0, 0.0, x)
    excess = F.softplus(alpha_n)
    return above * (F.softplus(alpha_p) * above + 0.5) + (
        (excess + 0.5) * torch.expm1(below) - excess * below
    )


@_builtin("gelu(cat([x, -x])), twice as wide as its input", "concat_gelu", expansion=2)
@_builtin("x·Φ(x), the usual baseline", fuse_from=1 << 20, native=True)
def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


@_builtin("relu(cat([x, -x])), twice as wide as its input", "concat_relu", expansion=2)
@_builtin("max(x, 0)", fuse_from=sys.maxsize, native=True)  # PyTorch's needs only its output for backward.
def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@_builtin("x·sigmoid(x), also called Swish", fuse_from=1 << 18, native=True)
def silu(x: Tensor) -> Tensor:
    return F.silu(x)
