"""What a module's `forward` mentions. Bytecode is read, since a notebook or a prompt may leave no source."""

import dis
import inspect
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType

from torch import nn

from actlab.activations import Activation
from actlab.common.user_code import is_user_module

ACTIVATION_NAME = re.compile(
    r"(?i)([a-z]+_|leaky)?(([gsc]|xi|[pr]?r)?elu[26]?|smelu|silu|(hard)?swish|mish|sign_square)(_[a-z]*)?"
)
"""Matches `relu`, `leaky_relu_`, `gelu_new` and so on. Sigmoid, tanh and softmax are left out on purpose."""

_LOOKUPS = ("ACT2FN", "get_activation")
_ALL_CHILDREN = {"children", "named_children", "modules", "named_modules", "_modules", "get_submodule"}


@dataclass
class Mentions:
    attributes: Counter[str] = field(default_factory=Counter)
    """How often each `self.name` is read."""
    methods: dict[str, set[str]] = field(default_factory=dict)
    """The attributes that each method reads."""
    functions: Counter[str] = field(default_factory=Counter)
    """Activations reached in some other way than through `self`, such as `F.relu`."""
    names: set[str] = field(default_factory=set)
    """Every name that follows a dot."""
    code: set[FunctionType] = field(default_factory=set)
    """The methods and helper functions that were read."""
    indirect: bool = False
    """Whether it may reach its children without naming them, as a Sequential does."""


def mentions(module: nn.Module | type[nn.Module], start: FunctionType | None = None) -> Mentions:
    """Covers `forward`, or `start` in its place, and the methods and helpers named there, in turn."""
    return _read(module if isinstance(module, type) else type(module), start)  # type: ignore[arg-type]


def names_in(code: CodeType) -> set[str]:
    """The globals, attributes and enclosing variables that a function, or one nested in it, names."""
    return set(code.co_names + code.co_freevars).union(*map(names_in, _nested(code)))


def _nested(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


@lru_cache(maxsize=1024)
def _read(kind: type[nn.Module], start: FunctionType | None) -> Mentions:
    found = Mentions()
    todo = [start] if start else _methods(kind, "forward")[:1]
    found.indirect = not todo
    while todo:
        function = todo.pop()
        if function in found.code:
            continue
        found.code.add(function)
        is_method = function is start or function in _methods(kind, function.__name__)
        this = function.__code__.co_varnames[0] if is_method and function.__code__.co_argcount else None
        # Otherwise a bare `self` is only being handed to a helper, which says nothing of any one child.
        looks_up = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
        looks_up |= "getattr" in function.__code__.co_names
        for base, *names in _chains(function.__code__):
            found.names.update(names)
            found.indirect |= (base == this and not names and looks_up) or bool(_ALL_CHILDREN & set(names))
            if base == this and names:
                found.attributes[names[0]] += len(names) == 1
                found.methods.setdefault(function.__name__, set()).add(names[0])
                todo += _methods(kind, names[0])[:1]
                continue
            helper = function.__globals__.get(base)
            last = names[-1] if names else base
            called = vars(helper).get(last) if isinstance(helper, ModuleType) else None if names else helper
            if isinstance(called, FunctionType) and isinstance(vars(called).get("activation"), Activation):
                found.functions[called.__name__] += 1
            elif (names or helper is not None) and (ACTIVATION_NAME.fullmatch(last) or last in _LOOKUPS):
                found.functions[last] += 1
            elif base == "super":
                overrides = _methods(kind, function.__name__)
                todo += overrides[overrides.index(function) + 1 :][:1] if function in overrides else []
            elif isinstance(called := helper if called is None else called, FunctionType):
                called = inspect.unwrap(called)
                if _package(called) == _package(function) != "torch" or is_user_module(_package(called)):
                    todo += [called] * isinstance(called, FunctionType)
    return found


def _package(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


def _methods(kind: type[nn.Module], name: str) -> list[FunctionType]:
    """Each definition of a method, the overriding one first."""
    definitions = [vars(base).get(name) for base in kind.__mro__ if base is not nn.Module]
    unwrapped = [inspect.unwrap(d) for d in definitions if callable(d)]
    return [function for function in unwrapped if isinstance(function, FunctionType)]


def _chains(code: CodeType) -> list[list[str]]:
    """Every dotted name, as a list of its parts. `""` stands for an expression."""
    chains: list[list[str]] = []
    chain = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_ATTR":
            if chain is None:
                chains.append(chain := [""])
            chain.append(step.argval)
        elif re.search("LOAD_(FAST|GLOBAL|DEREF|NAME)", step.opname):
            chains.append(chain := [step.argval[-1] if isinstance(step.argval, tuple) else step.argval])
        elif step.opname != "EXTENDED_ARG":
            chain = None
    return chains + [chain for inner in _nested(code) for chain in _chains(inner)]
