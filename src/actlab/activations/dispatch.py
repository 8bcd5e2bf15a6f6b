"""Chooses the path for a call."""

from torch import Tensor

from actlab.activations.definition import Activation


def apply(activation: Activation, x: Tensor, dim: int = -1, *values: Tensor) -> Tensor:
    return activation.plain(x, dim, *values)
