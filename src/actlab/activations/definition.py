"""What an activation is: a named formula, and what follows from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from actlab.errors import UsageError

if TYPE_CHECKING:
    from actlab.activations.modules import ActivationModule

Formula = Callable[..., Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Activation:
    """A named formula. Calling it makes a new module: it is the `make_activation` of a user's trainer."""

    name: str
    formula: Formula
    expansion: int = 1
    """2 for a concat activation, which applies the formula to `x` and `-x`; else 1."""
    description: str = ""
    learn: Mapping[str, float] = field(default_factory=dict)
    """The formula's learnable arguments, with their starting values."""
    per_channel: bool = False
    """Whether each channel learns its own values, where the number of channels is known."""
    builtin: bool = False
    fuse_from: int = 1 << 15
    """The number of elements from which a CPU kernel repays the cost of calling it from Python."""
    native: bool = False
    """Whether PyTorch has a fused kernel of its own, which is then the one used on a GPU."""

    @property
    def fingerprint(self) -> str:
        """Changes when the formula does. The same on any machine and with any version of PyTorch."""
        from actlab.activations.fingerprint import fingerprint

        return fingerprint(self)

    def __call__(
        self, dim: int = -1, *, inplace: bool = False, channels: int | None = None
    ) -> ActivationModule:
        from actlab.activations.modules import build

        return build(self, dim, inplace, channels)

    def plain(self, x: Tensor, dim: int = -1, *values: Tensor) -> Tensor:
        """The formula in ordinary PyTorch operations: the definition that every fast path must match."""
        if self.expansion == 2:
            x = torch.cat([x, -x], dim)
        if values:
            y = self.formula(x, **{name: _along(values[i], x, dim) for i, name in enumerate(self.learn)})
        else:
            y = self.formula(x)
        # Autocast and fp32 parameters widen the result, which would double its memory.
        if isinstance(y, Tensor) and y.dtype is not x.dtype and x.is_floating_point():
            return y.to(x.dtype)
        return y

    def __repr__(self) -> str:
        return f"Activation({self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Activation:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from actlab.activations import registry, user

        return (registry.resolve, (self.name,)) if self.builtin else (user.unpack, (user.pack(self),))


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
