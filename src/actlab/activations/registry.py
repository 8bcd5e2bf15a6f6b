"""Activations by name."""

import re

from actlab.activations import user
from actlab.activations.definition import Activation
from actlab.activations.formulas import BUILTIN
from actlab.activations.modules import ActivationModule
from actlab.errors import UsageError, unknown


def names() -> list[str]:
    """The built-in names, then those made with `@actlab.activation`."""
    return [*BUILTIN, *user.REGISTERED]


def resolve(name: str | Activation) -> Activation:
    """The activation with a name, or in `file.py:function`. Its function, class or module will do too."""
    found = getattr(name, "_activation" if isinstance(name, type) else "activation", name)
    if isinstance(found, Activation):
        return found
    if not isinstance(name, str):
        raise UsageError(
            f"Expected the name of an activation, not {name!r}. "
            "To use your own formula, decorate it with @actlab.activation."
        )
    if ":" in name or name.endswith(".py"):
        return user.load(name)
    if name not in names():
        spelt = re.sub(r"squared?[ _-]?relu|relu[ _-]?squared?", "relu2", name.lower())
        raise unknown("activation", name, names(), like=spelt)
    return BUILTIN.get(name) or user.REGISTERED[name]


def get(
    name: str | Activation, dim: int = -1, inplace: bool = False, channels: int | None = None
) -> ActivationModule:
    """A new module for any name that `actlab list` shows, or for `file.py:function`."""
    return resolve(name)(dim, inplace=inplace, channels=channels)
