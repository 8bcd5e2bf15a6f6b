"""A hash of a function or an object, with all the code and the values that it refers to."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from actlab.common.user_code import LIBRARY_FOLDERS

_KNOWN_BY_NAME = {"torch", "numpy", "actlab", *sys.stdlib_module_names}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis))
_MODULE_BOOKKEEPING = set(vars(nn.Module()))


def code_hash(root: object) -> str:
    """Comments, layout and local names do not count. The version of Python does, through its bytecode."""
    seen: dict[int, tuple[str, object]] = {}  # Each value is held, so that its id is not used again.

    def digest(value: Any) -> str:
        if type(value) in _PLAIN:
            return sha256(value if isinstance(value, bytes) else ascii(value).encode()).hexdigest()
        if id(value) not in seen:
            seen[id(value)] = "circle", value
            parts = [digest(part) for part in _parts(value)]
            parts = sorted(parts) if type(value) in (set, frozenset) else parts
            seen[id(value)] = digest(f"{type(value).__name__} {parts}"), value
        return seen[id(value)][0]

    return digest(root)


def _parts(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, set, frozenset):
        yield from value
    elif type(value) is dict:
        yield from value.items()
    elif isinstance(value, torch.Tensor):
        yield from (str(value.dtype), tuple(value.shape))
        yield value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType):
        yield from _function(value)
    elif isinstance(value, ModuleType):
        file = vars(value).get("__file__")
        if _known_by_name(value.__name__) or str(file).startswith(LIBRARY_FOLDERS):
            yield from (value.__name__, _version(value.__name__))
        else:
            yield from _members(value)
    elif isinstance(value, type):
        yield from (
            [value.__name__] if _known_by_name(value.__module__) else [value.__bases__, *_members(value)]
        )
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, nn.Module):
        yield type(value)
        for name, part in sorted(vars(value).items()):
            if name != "training" and (name not in _MODULE_BOOKKEEPING or part):
                yield name, part
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif inspect.isbuiltin(value):
        yield from (value.__name__, value.__self__)
    elif _known_by_name(type(value).__module__) and inspect.getattr_static(value, "__wrapped__", None):
        yield value.__wrapped__  # A staticmethod, or a function behind a cache.
    else:
        yield type(value)
        with suppress(Exception):  # What cannot be pickled, such as a lock, is known by its type.
            yield [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]


def _function(function: FunctionType) -> Iterator[Any]:
    scope, code = function.__globals__, function.__code__
    if _known_by_name(scope.get("__name__")):
        if hasattr(function, "__wrapped__") or not code.co_freevars:
            yield getattr(function, "__wrapped__", code.co_name)
            return
    else:
        yield from (code, function.__defaults__, function.__kwdefaults__, _members(function))
        for operation, name in _references(code):
            if operation == "IMPORT_NAME":
                yield sys.modules.get(f"{scope.get('__package__')}.{name}".rstrip(".")) or sys.modules.get(
                    name
                )
            else:
                yield scope.get(name)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            yield cell.cell_contents


def _references(code: CodeType) -> Iterator[tuple[str, str]]:
    """The globals that `code` reads and the modules that it imports, each after its opcode."""
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"):
            yield each.opname, each.argval
        elif isinstance(each.argval, CodeType):
            yield from _references(each.argval)


def _members(owner: object) -> list[tuple[str, Any]]:
    """The attributes that a class's or a module's author wrote, without Python's own."""
    return [
        (name, value)
        for name, value in sorted(vars(owner).items())
        if not name.startswith(("__", "_abc_"))
        or (isinstance(value, FunctionType) and not name.startswith(("__annotate", "__compiled", "__resume")))
    ]


def _known_by_name(module: object) -> bool:
    return str(module).partition(".")[0] in _KNOWN_BY_NAME


def _version(module: str) -> str:
    package = sys.modules.get(module.partition(".")[0])
    return "" if _known_by_name(module) else str(getattr(package, "__version__", ""))
