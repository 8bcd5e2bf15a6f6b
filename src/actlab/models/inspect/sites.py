"""Where a model keeps its activations."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from actlab.activations import ActivationModule
from actlab.errors import UsageError
from actlab.models.inspect.bytecode import ACTIVATION_NAME, mentions
from actlab.models.inspect.curves import HIDDEN, definition, role
from actlab.models.inspect.rewrite import expressions, redirected

# Only a function whose name, or whose attribute's name, looks like this is ever called to see what it is.
_LOOKS_LIKE_ONE = re.compile(
    r"(^|_)act(iv\w*|fn|func)?(_|\d|$)|nonlin|non_lin|elu|silu|swish|mish|sigmoid|tanh"
)

_MOST_CALLS = 64

Patterns = str | Iterable[str] | None


@dataclass(eq=False)
class ActivationSite:
    """An attribute that holds an activation, as a module or as a function, or a call that can become one."""

    name: str
    owner: nn.Module
    attribute: str
    activation: Callable[..., Any]
    role: str
    """`HIDDEN`, or why its curve is not that of a hidden activation."""
    method: FunctionType | None = None
    """For a call such as `F.relu(x)`, the method that makes it. The attribute does not exist yet."""

    @property
    def is_call(self) -> bool:
        return self.method is not None

    @property
    def expansion(self) -> int:
        ours = definition(self.activation)
        return ours.expansion if ours else 1

    @property
    def dim(self) -> int:
        return self.activation.dim if isinstance(self.activation, ActivationModule) else -1


@dataclass(eq=False)
class LooseActivation:
    """An activation that no attribute holds, so that there is nothing to assign to."""

    name: str
    function: str
    reason: str


@dataclass
class Survey:
    """Everything found, in the order in which the model defines it."""

    sites: list[ActivationSite] = field(default_factory=list)
    loose: list[LooseActivation] = field(default_factory=list)
    paths: dict[nn.Module, str] = field(default_factory=dict)
    """Every module that is not an activation or a part of one."""

    @property
    def hidden(self) -> list[ActivationSite]:
        return [site for site in self.sites if site.role == HIDDEN]

    @property
    def expected(self) -> list[str]:
        """The names of everything that seems to be a hidden activation."""
        return [site.name for site in self.hidden] + [each.name for each in self.loose]


def survey(model: nn.Module, *, calls: bool = False) -> Survey:
    """With `calls`, functions that a module calls are sites too, wherever its code can be edited."""
    found = Survey()

    def visit(path: str, owner: nn.Module) -> None:
        if owner in found.paths:
            return
        found.paths[owner] = path
        if isinstance(owner, torch.jit.ScriptModule):
            reason = "TorchScript hides whatever activations it has"
            found.loose.append(LooseActivation(call_name(path, "forward"), "forward", reason))
            return
        for attribute, value in _callables(owner):
            if kind := role(value):
                found.sites.append(ActivationSite(join(path, attribute), owner, attribute, value, kind))
            elif isinstance(value, nn.Module):
                visit(path if attribute == "_orig_mod" else join(path, attribute), value)
        called = list(_call_sites(path, owner)) if calls else []
        found.sites += called
        code = redirected(type(owner), [site.attribute for site in called]) if called else type(owner)
        found.loose += _loose(path, owner, code)

    visit("", model)
    return found


def install(modules: Mapping[ActivationSite, nn.Module]) -> None:
    """Put a module at each site."""
    calls = defaultdict(list)
    for site, module in modules.items():
        owner, attribute = site.owner, site.attribute
        vars(owner).pop(attribute, None)
        owner._modules[attribute] = module
        # A class attribute would hide a submodule. A copied decoder layer looks in `vars` alone.
        if hasattr(type(owner), attribute) or isinstance(owner, nn.TransformerDecoderLayer):
            vars(owner)[attribute] = module
        if site.is_call:
            calls[owner].append(attribute)
    for owner, attributes in calls.items():
        object.__setattr__(owner, "__class__", redirected(type(owner), attributes))


def _callables(owner: nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    of_class = {
        name: getattr(owner, name)
        for name, value in vars(type(owner)).items()
        if isinstance(value, staticmethod | BuiltinFunctionType | nn.Module)
    }
    # An entry in `vars` hides a submodule of the same name: a copied nn.TransformerDecoderLayer has both.
    held: dict[str, Any] = owner._modules | of_class | vars(owner)
    for attribute, value in held.items():
        if isinstance(value, nn.Module):
            if attribute in owner._modules or (attribute in of_class and role(value)):
                yield attribute, value
        elif _is_function(value) and attribute != "forward" and _looks_like_one(attribute, value):
            yield attribute, value


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def _looks_like_one(attribute: str, function: Any) -> bool:
    words = [attribute, label(function)]
    words += function.__code__.co_names if words[1] == "<lambda>" else []
    return bool(definition(function) or _LOOKS_LIKE_ONE.search("_".join(words).lower()))


def _call_sites(path: str, owner: nn.Module) -> Iterator[ActivationSite]:
    counts: Counter[str] = Counter()
    for each in expressions(owner):
        counts[each.name] += 1
        name = call_name(path, each.name) + (f"#{counts[each.name]}" if counts[each.name] > 1 else "")
        yield ActivationSite(name, owner, each.attribute, each.function, HIDDEN, each.method)


def _loose(path: str, owner: nn.Module, code: type[nn.Module]) -> Iterator[LooseActivation]:
    reasons = {}
    if not code.__module__.startswith("actlab.activations"):
        reason = "it is looked up, built or called where no edit reaches; hold it in an attribute"
        reasons = dict.fromkeys(mentions(code).functions, reason)
    for attribute, value in vars(owner).items():
        if type(value) in (list, tuple, dict) and not attribute.startswith("_"):
            items = value.values() if isinstance(value, dict) else value
            if any(_is_hidden_activation(item) for item in items):
                reasons[attribute] = "a plain list or dict holds it; use nn.ModuleList"
    return (LooseActivation(call_name(path, name), name, reason) for name, reason in reasons.items())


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


def modules_around(model: nn.Module, site: str) -> list[nn.Module]:
    """The module that has the site of this name, then each module around that."""
    path = site.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path)))]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def call_name(path: str, function: str) -> str:
    return join(path, f"{function}()")


def function_sites(path: str, module: nn.Module) -> dict[str, str]:
    """The site's name for each activation that a module calls as a function, by PyTorch's name for that."""
    read = mentions(module)
    functions = [*read.functions, *({"tanh", "sigmoid"} & (read.names - set(dir(module))))]
    return {f.strip("_").lower().replace("leakyrelu", "leaky_relu"): call_name(path, f) for f in functions}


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
