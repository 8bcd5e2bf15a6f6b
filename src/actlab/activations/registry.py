"""Activations by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.errors import unknown


@dataclass(frozen=True)
class Activation:
    """A named formula. Calling it makes a new module: it is the `make_activation` of a user's trainer."""

    name: str
    formula: Callable[[Tensor], Tensor]
    expansion: int = 1
    """2 for a concat activation, which applies the formula to `x` and `-x`; else 1."""

    @property
    def fingerprint(self) -> str:
        """Changes when the formula does."""
        return sha256(inspect.getsource(self.formula).encode()).hexdigest()[:16]

    def __call__(self, dim: int = -1) -> nn.Module:
        return _Module(self, dim)


class _Module(nn.Module):
    def __init__(self, activation: Activation, dim: int) -> None:
        super().__init__()
        self.activation, self.dim = activation, dim

    def forward(self, x: Tensor) -> Tensor:
        return self.activation.formula(x if self.activation.expansion == 1 else torch.cat([x, -x], self.dim))


_REGISTRY = {
    entry.name: entry
    for entry in (
        Activation("relu2", lambda x: torch.relu(x) ** 2),
        Activation("concat_relu", lambda x: torch.relu(x), 2),
        Activation("concat_relu2", lambda x: torch.relu(x) ** 2, 2),
        Activation("sign_square", lambda x: x * x.abs()),
        Activation("gelu", lambda x: F.gelu(x)),
        Activation("relu", lambda x: torch.relu(x)),
        Activation("silu", lambda x: F.silu(x)),
    )
}


def names() -> list[str]:
    return list(_REGISTRY)


def resolve(name: str) -> Activation:
    if name not in _REGISTRY:
        raise unknown("activation", name, _REGISTRY)
    return _REGISTRY[name]


def get(name: str, dim: int = -1) -> nn.Module:
    """A new module for any name that `actlab list` shows."""
    return resolve(name)(dim)
