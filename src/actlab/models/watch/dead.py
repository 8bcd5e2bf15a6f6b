"""Counting the units of one site that never fire."""

import torch
from torch import Tensor, nn

from actlab.models.inspect.layers import is_weighted, unit_dim, width_of
from actlab.models.inspect.sites import modules_around
from actlab.models.watch.history import silent

MOSTLY_DEAD = 0.9
_SAMPLES = 64
"""A unit is called dead only after this many chances to fire."""


class DeadUnits:
    def __init__(self, model: nn.Module, site: str, output: Tensor) -> None:
        self.dim = _unit_dim(model, site, output)
        self.gathered: tuple[Tensor, Tensor, int] | None = None
        self.suspects: Tensor | None = None

    def add(self, output: Tensor) -> Tensor | None:
        """The share of dead units, once enough has been seen since the last one."""
        output = torch.atleast_2d(output)
        others = [dim for dim in range(output.dim()) if dim != self.dim % output.dim()]
        low, high = output.amin(others), output.amax(others)
        samples = output.numel() // len(low)
        if (before := self.gathered) and before[0].shape == low.shape:
            low, high, samples = low.minimum(before[0]), high.maximum(before[1]), samples + before[2]
        self.gathered = (low, high, samples) if samples < _SAMPLES else None
        if self.gathered:
            return None
        dead = silent(low, high, low.min())
        # A very sparse layer is mostly silent in each batch too, but with different units each time.
        if self.suspects is not None and self.suspects.shape == dead.shape:
            dead &= self.suspects
        share = dead.mean(dtype=torch.float32)
        self.suspects = dead | (share < MOSTLY_DEAD)
        return share


def _unit_dim(model: nn.Module, site: str, output: Tensor) -> int:
    """The axis along which a nearby layer has as many units as the output has entries."""
    for around in modules_around(model, site):
        for layer in filter(is_weighted, around.modules()):
            dim = unit_dim(layer)
            if -dim <= output.dim() and output.shape[dim] == width_of(layer):
                return dim
    return 1 if output.dim() > 3 else -1
