"""What an activation computes, apart from how it is built or run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from actlab.errors import UsageError

Formula = Callable[..., Tensor]


class Layout(NamedTuple):
    """The inputs that a user's code is written for, such as (4, 1) for (batch, channels, height, width)."""

    rank: int
    channel_dim: int

    def apply(self, function: Formula, x: Tensor, dim: int) -> Tensor:
        """`function` on `x`, whose channels lie along `dim`. The result is arranged as `x` is."""
        real = isinstance(x, Tensor)  # torch.fx passes stand-ins whose rank is unknown.
        if real and (x.dim() == 0 or (x.dim(), dim % x.dim()) == self):
            return function(x)
        last = x.movedim(dim, -1)
        shape = [last.shape[-1] if axis == self.channel_dim else 1 for axis in range(1, self.rank)]
        y = function(last.reshape(-1, *shape)).reshape(last.shape).movedim(-1, dim)
        return y.contiguous() if real and x.is_contiguous() else y


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """A named formula and its traits: all that the kernels and the fingerprint need to know."""

    name: str
    formula: Formula
    expansion: int = 1
    """2 for a concat activation, which applies the formula to `x` and `-x`; else 1."""
    description: str = ""
    learn: Mapping[str, float] = field(default_factory=dict)
    """The formula's learnable arguments, with their starting values."""
    per_channel: bool = False
    """Whether a module uses the number of channels, as to learn values for each."""
    builtin: bool = False
    fuse_from: int = 1 << 15
    """The number of elements from which a CPU kernel repays the cost of calling it from Python."""
    native: bool = False
    """Whether PyTorch has a fused kernel of its own, which is then the one used on a GPU."""
    gated: bool = False
    """Whether this names a whole gated unit, `formula(gate(x)) * up(x)`, as SwiGLU does."""
    activates_up: bool = False
    """Whether the gated unit is `formula(gate(x)) * formula(up(x))`, as in dReLU."""
    takes_dim: bool = False
    """Whether the formula is told the channel dimension, as its argument `dim`."""
    layout: Layout | None = None
    """What a user's code that is not elementwise, and has no argument `dim`, must be given."""
    make_module: Callable[..., nn.Module] | None = None
    """A user's module class, or what copies a user's module. Such an activation has no formula."""
    overrides: Mapping[str, object] = field(default_factory=dict)
    """The constants that were set, as in `leaky_relu2:slope=0.1`."""

    def plain(self, x: Tensor, dim: int = -1, *values: Tensor) -> Tensor:
        """The formula in PyTorch's own operations, which every fast path must match.

        `values` are the learned arguments, in the order of `learn`, each shaped (1,) or (channels,).
        """
        if self.expansion == 2:
            x = torch.cat([x, -x], dim)
        if values or self.takes_dim or self.layout:
            learned = {name: _along(values[i], x, dim) for i, name in enumerate(self.learn) if values}
            if self.takes_dim:
                y = self.formula(x, dim=dim, **learned)
            elif self.layout:
                y = self.layout.apply(partial(self.formula, **learned), x, dim)
            else:
                y = self.formula(x, **learned)
        else:
            y = self.formula(x)
        # Autocast and fp32 parameters widen the result, which would double its memory.
        if isinstance(y, Tensor) and y.dtype is not x.dtype and x.is_floating_point():
            return y.to(x.dtype)
        return y


def _along(value: Tensor, x: Tensor, dim: int) -> Tensor:
    """A parameter, shaped to broadcast along `dim` of `x`."""
    if not isinstance(x, Tensor):  # torch.fx passes stand-ins whose rank is unknown
        return value
    rank = x.dim()
    if rank == 0:
        return value.reshape(())
    # Broadcasting would widen a dimension of size 1. Sizes are not compared in a trace, which warns of it.
    if not torch.jit.is_tracing():
        if value.numel() == 1:
            return value
        if value.numel() != x.shape[dim]:
            raise UsageError(
                f"This activation has {value.numel()} channels along dim={dim}, but its input has shape "
                f"{tuple(x.shape)}. Set channels= and dim= to match; after a convolution, dim=1."
            )
    after = rank - 1 - dim % rank
    return value.reshape([-1] + [1] * after) if after else value
