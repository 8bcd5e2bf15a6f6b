"""The activations: formulas, their registry and their modules."""

from actlab.activations.definition import Activation
from actlab.activations.feed_forward import FeedForward
from actlab.activations.functional import (
    concat_gelu,
    concat_relu,
    concat_relu2,
    leaky_relu2,
    relu2,
    sign_square,
    smelu,
)
from actlab.activations.modules import (
    ASQU,
    XIELU,
    ActivationModule,
    ConcatGELU,
    ConcatReLU,
    ConcatReLU2,
    LeakyReLU2,
    ReLU2,
    SignSquare,
    SmeLU,
    StarReLU,
)
from actlab.activations.registry import get, names, resolve
from actlab.activations.user import activation
from actlab.kernels.waiting import compile_seconds, wait_for_kernels

__all__ = [
    "ASQU",
    "XIELU",
    "Activation",
    "ActivationModule",
    "ConcatGELU",
    "ConcatReLU",
    "ConcatReLU2",
    "FeedForward",
    "LeakyReLU2",
    "ReLU2",
    "SignSquare",
    "SmeLU",
    "StarReLU",
    "activation",
    "compile_seconds",
    "concat_gelu",
    "concat_relu",
    "concat_relu2",
    "get",
    "leaky_relu2",
    "names",
    "relu2",
    "resolve",
    "sign_square",
    "smelu",
    "wait_for_kernels",
]
