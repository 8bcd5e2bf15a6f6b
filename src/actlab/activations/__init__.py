"""The activations: their formulas (`formulas.py`), their functions and modules, and users' own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from actlab.activations import functional
from actlab.activations.feed_forward import FeedForward
from actlab.activations.formulas import *  # noqa: F403  Type checkers find the classes through this.
from actlab.activations.modules import CLASSES, Activation, ActivationModule, reset_activations
from actlab.activations.original import ORIGINAL
from actlab.activations.registry import ActivationLike, get, names, resolve, restore, split_options
from actlab.activations.user import activation
from actlab.kernels.waiting import compile_seconds, wait_for_kernels

BUILTIN_EXPORTS = [*functional.function_names(), *(kind.__name__ for kind in CLASSES.values())]
"""The built-in functions and classes, which `actlab` exports too."""

__all__ = [
    "ORIGINAL",
    "Activation",
    "ActivationLike",
    "ActivationModule",
    "FeedForward",
    "activation",
    "compile_seconds",
    "get",
    "names",
    "reset_activations",
    "resolve",
    "restore",
    "split_options",
    "wait_for_kernels",
]
__all__ += BUILTIN_EXPORTS
globals().update({name: getattr(functional, name) for name in functional.function_names()})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Tensor]: ...
