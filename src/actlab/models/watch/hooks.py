"""Seeing the output of every activation while a model runs, without changing what it computes."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from actlab.activations.dispatch import ObservingMode
from actlab.models.inspect.curves import MIXING
from actlab.models.inspect.sites import ActivationSite, Survey, function_sites

Listener = Callable[[list[str], Any], None]
"""Takes the names of the sites that hold an activation (several, if they share it) and its output."""


class Hook:
    """A hook that falls silent in a copied or saved model, so that neither drags the watcher along."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self.action = action

    def __call__(self, *args: Any) -> None:
        if self.action is not None:
            self.action(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class _HookedFunction:
    """Stands in for a function held in an attribute. A copied or saved model gets the function itself."""

    def __init__(self, site: ActivationSite, calls: "_FunctionCalls") -> None:
        self.function, self.names, self.calls = site.activation, [site.name], calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.open({})  # What it calls is no further site.
        try:
            result = self.function(*args, **kwargs)
        finally:
            self.calls.close()
        self.calls.listener(self.names, result)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.function,), 0)


class _FunctionCalls(ObservingMode):
    """Catches calls such as `F.relu(x)`. It is on only while a module known to make them is running."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener
        self.scopes: list[dict[str, list[str]]] = []

    def open(self, functions: dict[str, list[str]], *_: Any) -> None:
        if self.scopes or functions:
            if not self.scopes:
                self.__enter__()
            self.scopes.append(functions)

    def close(self, *_: Any) -> None:
        if self.scopes:
            self.scopes.pop()
            if not self.scopes:
                self.__exit__(None, None, None)

    def abandon(self) -> None:
        while self.scopes:
            self.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if names := self.scopes[-1].get(getattr(func, "__name__", "").strip("_").lower()):
            self.listener(names, result)
        return result


def attach(stack: ExitStack, found: Survey, listener: Listener) -> None:
    """Report each activation's output to `listener` until `stack` closes."""
    calls = _FunctionCalls(listener)
    stack.callback(calls.abandon)  # An interrupt skips the closing hook.
    modules: dict[nn.Module, list[str]] = {}
    for site in found.sites:
        if not isinstance(site.activation, nn.Module):
            hooked = vars(site.owner)[site.attribute] = _HookedFunction(site, calls)
            stack.callback(_unhook, site, hooked)
        elif site.role != MIXING:
            modules.setdefault(site.activation, []).append(site.name)

    scopes = {module: function_sites(path, module) for module, path in found.paths.items()}
    if scopes := {module: functions for module, functions in scopes.items() if functions}:
        for module in [*scopes, *modules]:  # The F.relu inside an nn.ReLU is no further site.
            names = {function: [name] for function, name in scopes.get(module, {}).items()}
            stack.enter_context(module.register_forward_pre_hook(Hook(partial(calls.open, names))))
            stack.enter_context(module.register_forward_hook(Hook(calls.close), always_call=True))

    def heard(names: list[str], module: nn.Module, args: Any, result: Any) -> None:
        listener(names, result)

    for module, sharers in modules.items():
        stack.enter_context(module.register_forward_hook(Hook(partial(heard, sharers))))


def _unhook(site: ActivationSite, hooked: _HookedFunction) -> None:
    if vars(site.owner).get(site.attribute) is hooked:
        vars(site.owner)[site.attribute] = site.activation
