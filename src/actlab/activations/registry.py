"""Finding the `Activation` for whatever a user gives in its place."""

import copyreg
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from actlab.activations import user
from actlab.activations.constants import split_spec
from actlab.activations.fingerprint import LENGTH
from actlab.activations.modules import BUILTIN, CLASSES, Activation, ActivationModule, UserModule
from actlab.activations.original import ORIGINAL
from actlab.activations.probe import find_layout
from actlab.common.user_code import load_object
from actlab.errors import UsageError, unknown

ActivationLike = str | Callable[..., Any]
"""A name, `file.py:name`, an `Activation`, a function of a tensor, a module or a module class."""


def names(gated: bool = False) -> list[str]:
    """The built-in names, then those made with `@actlab.activation`. `gated` adds the gated units."""
    return [name for name, each in _named().items() if gated or not each.gated]


def resolve(activation: ActivationLike) -> Activation:
    """The activation that is meant. A name may end in constants, as `leaky_relu2:slope=0.1` does."""
    return split_options(activation, {})[0]


def split_options(
    activation: ActivationLike, options: Mapping[str, Any]
) -> tuple[Activation, dict[str, Any]]:
    """The activation with those of `options` that are its constants, and the options that remain."""
    written: dict[str, Any] = {}
    if isinstance(activation, str):
        activation, written = split_spec(activation)
    found, tried = _find(activation)
    constants = found.constants if options else {}
    variant = found.with_constants(**written | {key: options[key] for key in options if key in constants})
    if not (variant.builtin or (tried and variant is found)):
        variant = replace(variant, layout=find_layout(variant))
    return variant, {key: value for key, value in options.items() if key not in constants}


def get(
    name: ActivationLike, dim: int = -1, inplace: bool = False, channels: int | None = None
) -> ActivationModule:
    """A new module for a name that `actlab list` shows, or for any other activation."""
    return resolve(name)(dim, inplace=inplace, channels=channels)


def restore(name: str, fingerprint: str | None, given: ActivationLike | None = None) -> Activation:
    """The activation of a saved network, with its constants. This runs no file that `name` mentions.

    `name` and `fingerprint` are as saved, the latter None for a built-in one. `given` is the user's own.
    """
    base, constants = split_spec(name)
    if given is not None:
        # Constants that the user sets now come before the saved ones.
        explicit = split_spec(given)[1] if isinstance(given, str) else _find(given)[0].overrides
        found = split_options(given, {key: constants[key] for key in constants if key not in explicit})[0]
    elif fingerprint is None and base in BUILTIN:
        return builtin(name)
    elif base not in _named():
        raise UsageError(
            f"This network uses the activation {name!r}. Define it, or pass activation='file.py:function'."
        )
    # Some saved fingerprints end before the hash of the code.
    elif not (found := resolve(name)).fingerprint.startswith(fingerprint or ""):
        raise UsageError(
            f"{name!r} has changed since this network was trained. Pass activation={name!r} to use it anyway."
        )
    # Those networks gave a formula its input as it was, and not with the channels last.
    if fingerprint and len(fingerprint) == LENGTH < len(found.fingerprint):
        return replace(found, layout=None, takes_dim=False)
    return found


def builtin(name: str) -> Activation:
    """A built-in activation with its constants, even if the user has given that name to another."""
    base, constants = split_spec(name)
    return BUILTIN[base].with_constants(**constants)


def _named() -> dict[str, Activation]:
    return BUILTIN | user.REGISTERED


def _find(given: Any) -> tuple[Activation, bool]:
    """The activation, and whether it has been tried on a tensor."""
    if not isinstance(given, str):
        known = _behind(given)
        return (known, True) if known else (user.define(given), False)
    if ":" in given or given.endswith(".py"):
        loaded = load_object(given, "an activation")
        if known := _behind(loaded):
            return known if known.gated else replace(known, name=given, builtin=False, overrides={}), False
        return user.define(loaded, given), False
    if given not in _named():
        if given == ORIGINAL.name:
            return ORIGINAL, True
        spelt = re.sub(r"squared?[ _-]?relu|relu[ _-]?squared?", "relu2", given.lower()).replace(
            "swish", "silu"
        )
        raise unknown("activation", given, _named(), like=spelt)
    return _named()[given], True


def _behind(given: Any) -> Activation | None:
    """The definition of one of actlab's own functions, classes or modules. A subclass is the user's own."""
    if isinstance(given, type):
        found = vars(given).get("_activation")
    elif isinstance(given, ActivationModule):
        found = given.activation if type(given) in (ActivationModule, UserModule, *CLASSES.values()) else None
    elif isinstance(given, FunctionType):
        # `functools.wraps` copies the attribute to a user's wrapper, which may compute something else.
        ours = given.__globals__.get("__name__", "").startswith("actlab.activations.")
        found = getattr(given, "activation", None) if ours else None
    else:
        found = getattr(given, "_activation", given)  # The lab wraps the one that it gives to a user.
    return found if isinstance(found, Activation) else None


def _reduce(activation: Activation) -> tuple[Any, ...]:
    """A built-in activation is pickled by name, and a user's with its code."""
    if activation.builtin:
        return builtin, (activation.name,)
    return user.unpack, (user.pack(activation), user.REGISTERED.get(activation.name) is activation)


copyreg.pickle(Activation, _reduce)
