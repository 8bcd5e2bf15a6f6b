"""Recipe fields that an arm may override."""

from dataclasses import Field, field, fields
from typing import Any

from actlab.errors import UsageError, unknown
from actlab.tasks.base import Option, Options


def option(default: Any, low: float = 0, high: float = 1, *, compiled: bool = True, neutral: Any = 0) -> Any:
    """A field with the least and the greatest value that it may have.

    One that is not `compiled` reaches a step as a tensor or not at all, so changing it recompiles nothing.
    At `neutral`, a new option must leave runs as they were before it existed: stored runs are then reused.
    """
    return field(default=default, metadata={"range": (low, high), "compiled": compiled, "neutral": neutral})


def options_of(recipe: Any) -> dict[str, Field]:
    return {entry.name: entry for entry in fields(recipe) if "range" in entry.metadata}


def checked(recipe: Any, options: Options) -> dict[str, Any]:
    """An arm's options as fields of `recipe`, each of its field's type."""
    known = options_of(recipe)
    for name in options:
        if name not in known:
            raise unknown("option", name, known)
    return {name: _value(known[name], value) for name, value in options.items()}


def _value(entry: Field, value: Option) -> Option:
    name, default, (low, high) = entry.name, entry.default, entry.metadata["range"]
    if isinstance(default, bool):
        if value not in (True, False):
            raise UsageError(f"Option {name!r} is a switch, not {value!r}. Write {name} or {name}=false.")
        return bool(value)
    whole = isinstance(default, int)
    if isinstance(value, bool | str) or not low <= value <= high or (whole and value % 1):
        kind = "a whole number" if whole else "a number"
        raise UsageError(f"Option {name!r} takes {kind} from {low:g} to {high:g}, not {value!r}.")
    return int(value) if whole else float(value)
