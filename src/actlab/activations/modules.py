"""The activations as modules."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from actlab.activations.definition import Activation
from actlab.activations.dispatch import apply
from actlab.activations.formulas import BUILTIN
from actlab.errors import UsageError


class ActivationModule(nn.Module):
    """Any activation as a module.

    `dim` is the channel dimension: where a concat activation joins its halves. `inplace` is accepted because
    model builders pass it; the input is never overwritten. Given `channels`, the width of its input, a
    per-channel activation learns values for each; without it they are shared, as in `nn.PReLU`.
    """

    def __init__(
        self, activation: Activation, dim: int = -1, inplace: bool = False, channels: int | None = None
    ) -> None:
        super().__init__()
        if isinstance(dim, Tensor) or isinstance(inplace, Tensor):
            raise UsageError("This makes a module; call the module on your tensor.")
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise UsageError(f"dim must be an integer, not {dim!r}. Pass inplace by keyword.")
        if not isinstance(inplace, bool | None):
            raise UsageError(
                f"inplace must be True or False, not {inplace!r}. Pass channels and dim by keyword."
            )
        if channels is not None and channels < 1:
            raise UsageError(f"channels must be at least 1, not {channels}.")
        self.activation, self.dim, self.inplace = activation, dim, inplace
        size = channels if channels and activation.per_channel else 1
        for name, start in activation.learn.items():
            self.register_parameter(name, nn.Parameter(torch.full((size,), start)))

    def reset_parameters(self) -> None:
        """Put the learnable parameters back to their starting values, in place."""
        for name, start in self.activation.learn.items():
            nn.init.constant_(getattr(self, name), start)

    def forward(self, x: Tensor) -> Tensor:
        activation = self.activation
        if activation.learn:
            return apply(activation, x, self.dim, [getattr(self, name) for name in activation.learn])
        return apply(activation, x, self.dim)

    def extra_repr(self) -> str:
        name = [self.activation.name] if type(self) is ActivationModule else []
        uses_dim = self.activation.expansion == 2 or self.activation.per_channel
        return ", ".join(name + ([f"dim={self.dim}"] if uses_dim else []))


_CLASSES: dict[Activation, type[ActivationModule]] = {}


class _Named(ActivationModule):
    _activation: ClassVar[Activation]

    def __init_subclass__(cls, name: str = "") -> None:
        super().__init_subclass__()
        if name:
            cls._activation = BUILTIN[name]
            _CLASSES[cls._activation] = cls

    def __init__(self, inplace: bool = False, *, dim: int = -1, channels: int | None = None) -> None:
        super().__init__(self._activation, dim, inplace, channels)


class _Concat(_Named):
    def __init__(self, dim: int = -1, inplace: bool = False, *, channels: int | None = None) -> None:
        super().__init__(inplace, dim=dim, channels=channels)


class ReLU2(_Named, name="relu2"):
    """`relu(x) ** 2`"""


class ConcatGELU(_Concat, name="concat_gelu"):
    """`gelu(cat([x, -x], dim))`"""


class ConcatReLU(_Concat, name="concat_relu"):
    """`relu(cat([x, -x], dim))`"""


class ConcatReLU2(_Concat, name="concat_relu2"):
    """`relu(cat([x, -x], dim)) ** 2`"""


class SignSquare(_Named, name="sign_square"):
    """`sign(x) * x ** 2`"""


class StarReLU(_Named, name="star_relu"):
    """`scale * relu(x) ** 2 + bias`"""


class LeakyReLU2(_Named, name="leaky_relu2"):
    """`leaky_relu(x, 0.5) ** 2`"""


class ASQU(_Named, name="asqu"):
    """`x ** 2` above zero and `beta * x ** 2` below. `ASQU(channels=n)` learns a beta for each channel."""


class SmeLU(_Named, name="smelu"):
    """0 below -1, `(x + 1) ** 2 / 4` up to 1, then `x`."""


class XIELU(_Named, name="xielu"):
    """`a * x ** 2 + x / 2` above zero and `b * (exp(x) - 1 - x) + x / 2` below."""


def build(activation: Activation, dim: int, inplace: bool, channels: int | None) -> ActivationModule:
    """A module of the activation's own class, if it has one."""
    if activation in _CLASSES:
        return _CLASSES[activation](dim=dim, inplace=inplace, channels=channels)  # type: ignore[call-arg]
    return ActivationModule(activation, dim, inplace, channels)
