"""Activations as functions: `actlab.relu2`, and what `@actlab.activation` returns."""

from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from actlab.activations.definition import Formula
from actlab.activations.dispatch import announce, apply, observed
from actlab.activations.modules import BUILTIN, CLASSES, Activation


def as_function(activation: Activation) -> Formula:
    """The formula with its own arguments, on the fast path. A concat activation also takes `dim`."""
    # A call names no channel dimension, so the formula gets its input as it is.
    direct = replace(activation, layout=None, takes_dim=False)
    concat = activation.expansion == 2

    @wraps(activation.formula)
    def function(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if observed(x):
            return announce(function, x, *args, **kwargs)
        dim = kwargs.pop("dim", -1) if concat else -1
        if concat and args and direct.builtin:
            dim, args = args[0], args[1:]
        if args or kwargs or direct.learn:  # Kernels are made for the formula as its module calls it.
            starts = {key: x.new_tensor(at) for key, at in list(direct.learn.items())[len(args) :]}
            return direct.formula(torch.cat([x, -x], dim) if concat else x, *args, **(starts | kwargs))
        return apply(direct, x, dim)

    function.activation = activation  # type: ignore[attr-defined]
    return function


def function_names() -> list[str]:
    """The built-in activations that are functions too: those that learn nothing and have no gate."""
    return [name for name in CLASSES if not BUILTIN[name].learn]


@cache
def __getattr__(name: str) -> Formula:
    """A built-in function, under the name by which pickle finds it."""
    if name not in function_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = as_function(BUILTIN[name])
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = __name__, CLASSES[name].__doc__
    return function
