"""Where a model keeps its activations."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from actlab.activations import ActivationModule
from actlab.errors import UsageError
from actlab.models.inspect.bytecode import ACTIVATION_NAME, mentions
from actlab.models.inspect.curves import HIDDEN, definition, role

# Only a function whose name, or whose attribute's name, looks like this is ever called to see what it is.
_LOOKS_LIKE_ONE = re.compile(
    r"(^|_)act(iv\w*|fn|func)?(_|\d|$)|nonlin|non_lin|elu|silu|swish|mish|sigmoid|tanh"
)

_MOST_CALLS = 64

Patterns = str | Iterable[str] | None


@dataclass(eq=False)
class Site:
    """An attribute that holds an activation, as a module or as a function."""

    name: str
    owner: nn.Module
    attribute: str
    activation: Callable[..., Any]
    role: str

    @property
    def expansion(self) -> int:
        ours = definition(self.activation)
        return ours.expansion if ours else 1

    @property
    def dim(self) -> int:
        return self.activation.dim if isinstance(self.activation, ActivationModule) else -1


@dataclass(eq=False)
class Call:
    """An activation that no attribute holds, so that there is nothing to assign to."""

    path: str
    owner: nn.Module
    function: str
    reason: str

    @property
    def name(self) -> str:
        return call_name(self.path, self.function)


@dataclass
class Survey:
    """Everything found, in the order in which the model defines it."""

    sites: list[Site] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    paths: dict[nn.Module, str] = field(default_factory=dict)
    """Every module that is not an activation or a part of one."""

    @property
    def hidden(self) -> list[Site]:
        return [site for site in self.sites if site.role == HIDDEN]


def survey(model: nn.Module) -> Survey:
    found = Survey()

    def visit(path: str, owner: nn.Module) -> None:
        if owner in found.paths:
            return
        found.paths[owner] = path
        if isinstance(owner, torch.jit.ScriptModule):
            found.calls.append(Call(path, owner, "forward", "TorchScript hides whatever activations it has"))
            return
        for attribute, value in _callables(owner):
            if kind := role(value):
                found.sites.append(Site(join(path, attribute), owner, attribute, value, kind))
            elif isinstance(value, nn.Module):
                visit(path if attribute == "_orig_mod" else join(path, attribute), value)
        found.calls += _calls(path, owner)

    visit("", model)
    return found


def _callables(owner: nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    # An entry in `vars` hides a submodule of the same name: a copied nn.TransformerDecoderLayer has both.
    held: dict[str, Any] = owner._modules | vars(owner)
    for attribute, value in held.items():
        if isinstance(value, nn.Module):
            if attribute in owner._modules:
                yield attribute, value
        elif _is_function(value) and (
            definition(value) or _LOOKS_LIKE_ONE.search(f"{attribute}_{label(value)}".lower())
        ):
            yield attribute, value


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def _calls(path: str, owner: nn.Module) -> Iterator[Call]:
    if not type(owner).__module__.startswith("actlab.activations"):
        for function in mentions(owner).functions:
            yield Call(path, owner, function, "forward calls it as a function; hold it in an attribute")
    for attribute, value in vars(owner).items():
        if type(value) in (list, tuple, dict) and not attribute.startswith("_"):
            items = value.values() if isinstance(value, dict) else value
            if any(_is_hidden_activation(item) for item in items):
                yield Call(path, owner, attribute, "a plain list or dict holds it; use nn.ModuleList")


def _is_hidden_activation(item: object) -> bool:
    if isinstance(item, nn.Module):
        return role(item) == HIDDEN
    return _is_function(item) and bool(ACTIVATION_NAME.fullmatch(label(item)))


def label(activation: Any) -> str:
    """A short name for a module or function."""
    if ours := definition(activation):
        return ours.name
    if isinstance(activation, partial):
        return label(activation.func)
    return getattr(activation, "__name__", type(activation).__name__)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def call_name(path: str, function: str) -> str:
    return join(path, f"{function}()")


def nth_call(site: str, count: int) -> str:
    """The name for one call of a site in a forward pass. The later calls of a long loop share one."""
    return site if count == 1 else f"{site}#{count}" if count < _MOST_CALLS else f"{site}#{_MOST_CALLS}+"


def listed(patterns: Patterns) -> list[str]:
    if patterns is None:
        return []
    given = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if not all(isinstance(pattern, str) for pattern in given):
        raise UsageError(f"Sites are chosen by name, such as 'layer1' or '*.mlp.act', not by {patterns!r}.")
    return given


def matching(patterns: list[str], names: list[str]) -> set[str]:
    """The names that shell-style patterns match, whole or by dotted parts. A misspelling is an error."""
    matched: set[str] = set()
    for pattern in patterns:
        hits = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if pattern in names:  # "1" is a site of a Sequential, and then does not also mean "4.1".
            hits = {pattern}
        if not hits:
            nearest = get_close_matches(pattern, names, n=1, cutoff=0.5)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise UsageError(f"No activation site matches {pattern!r}.{hint} Sites: {some(names) or 'none'}.")
        matched |= hits
    return matched


def some(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
