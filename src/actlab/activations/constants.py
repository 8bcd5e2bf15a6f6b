"""An activation's constants: the arguments of its formula or class that `name:slope=0.1` can set."""

import ast
import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from actlab.activations.definition import Definition
from actlab.errors import UsageError, unknown

SCALARS = (bool, int, float, str, type(None))
REQUIRED = inspect.Parameter.empty

# What classes call their number of channels. The last few also have other meanings, so count only where
# they have no default.
_CHANNELS = re.compile(
    r"(num_|n_|in_|out_|input_|hidden_)?(channels?|features|planes|units|neurons)"
    r"|(hidden|intermediate|input|in|embed|feature)_(size|dim)|d_model|d_ff|normalized_shape"
)
_CHANNELS_IF_REQUIRED = ("dim", "width", "hidden", "size", "c", "c1", "ch", "num_parameters")

# A file's name ends at ".py:", so the colon of a Windows drive is not taken for a separator.
_SPEC = re.compile(r"(.+?\.py:[^:]*|.+\.py|[^:]*)(?::(.*))?", re.DOTALL)


def arguments(function: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that a function or class takes by name, each with its default or `REQUIRED`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Written in C.
        return {}
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {each.name: each.default for each in parameters if each.kind not in variadic}


def channel_arguments(make_module: Callable[..., Any]) -> dict[str, Any]:
    """Those of a class's `arguments` that are its number of channels."""
    return {
        name: default
        for name, default in arguments(make_module).items()
        if (_CHANNELS.fullmatch(name) and not isinstance(default, bool))
        or (default is REQUIRED and name.lower() in _CHANNELS_IF_REQUIRED)
    }


def constants_of(definition: Definition) -> dict[str, Any]:
    if definition.make_module:
        found, supplied = arguments(definition.make_module), [*channel_arguments(definition.make_module)]
    else:
        found = arguments(definition.formula)
        supplied = [*list(found)[:1], *definition.learn, "dim"]
    return {
        name: default
        for name, default in found.items()
        if name not in (*supplied, "inplace", "device", "dtype")
        and (default is REQUIRED or isinstance(default, SCALARS))
    }


def checked(definition: Definition, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, if each is a constant of the activation and of the same kind as its default."""
    defaults, result = constants_of(definition), {}
    for name, value in values.items():
        if name not in defaults:
            raise unknown(f"constant of {definition.name}:", name, defaults)
        wanted = _kind(defaults[name])
        if wanted not in (None, _kind(value)) or (isinstance(value, float) and not math.isfinite(value)):
            raise UsageError(f"{definition.name}: {name} must be {wanted or 'finite'}, not {value!r}.")
        result[name] = float(value) if isinstance(defaults[name], float) else value
    return result


def _kind(value: object) -> str | None:
    if isinstance(value, bool):
        return "true or false"
    return "a finite number" if isinstance(value, int | float) else "text" if isinstance(value, str) else None


def suffix(values: Mapping[str, object]) -> str:
    """Constants as they follow a name: ":slope=0.1", or nothing."""
    return ":" + ",".join(f"{name}={value}" for name, value in sorted(values.items())) if values else ""


def split_spec(text: str) -> tuple[str, dict[str, Any]]:
    """The name or `file.py:name` that `text` starts with, and the constants after it."""
    match = _SPEC.fullmatch(text)
    assert match, "the last alternative matches any text"
    items = [item.partition("=") for item in match[2].split(",")] if match[2] else []
    return match[1], {
        name.strip(): _literal(value.strip()) if given else True for name, given, value in items
    }


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    return text
