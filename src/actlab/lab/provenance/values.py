"""A hash of an object as it is in memory: its values, and the user's code and globals that it reaches.

Files cannot show these: a notebook's function, a closure, data that was read before the comparison began.
"""

import copyreg
import dis
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from actlab.common.user_code import LIBRARY_FOLDERS, is_user_module

_PLAIN = {bool, int, float, complex, str, bytes, type(None)}
_CACHED_FUNCTION = type(lru_cache(print))
_MOST_STRINGS = 10_000


class Fingerprint:
    def __init__(self, root: object) -> None:
        self.strings: set[str] = set()
        """The first strings that were met. Some may name files that the code reads."""
        self._hash = xxh3_64()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._names: set[str] = set()
        self._unvisited: list[dict[str, Any]] = []
        """The members of the user's modules. Only those whose names the code mentions are visited."""
        waiting = [root]
        while waiting:
            while waiting:
                waiting += self._visit(waiting.pop())
            waiting = [each.pop(name) for each in self._unvisited for name in sorted(self._names & {*each})]
        self.digest = self._hash.hexdigest()

    def _visit(self, value: Any) -> list[Any]:
        """Hash what is the value's own, and return the values inside it."""
        parts: list[Any] = []
        if type(value) in _PLAIN:
            own = value
            if isinstance(value, str) and len(self.strings) < _MOST_STRINGS:
                self.strings.add(value)
        elif id(value) in self._seen:
            own = self._seen[id(value)][0]
        else:
            if not isinstance(value, tuple | frozenset | CodeType):  # Whether these are shared is by chance.
                self._seen[id(value)] = len(self._seen), value  # Held, so that its id is not used again.
            with suppress(Exception):  # What cannot be pickled, such as a lock, counts by its type alone.
                for part in self._parts(value):
                    parts.append(part)
            own = type(value).__name__, len(parts)
        self._hash.update(f"{own!r};".encode())
        return parts

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if isinstance(value, np.memmap) and value.filename:  # Its file is tracked, at far less cost.
            self.strings.add(str(value.filename))
            yield value.shape, value.strides, str(value.dtype), value.flat[:4096]
        elif kind is np.ndarray and not value.dtype.hasobject:
            yield (
                value.shape,
                str(value.dtype),
                xxh3_64(np.ascontiguousarray(value).reshape(-1).view("u1")).hexdigest(),
            )
        elif isinstance(value, torch.Tensor):
            yield tuple(value.shape), str(value.dtype), value.requires_grad
            yield value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        elif kind in (list, tuple):
            yield from [repr(value)] if len(value) > 100 and {*map(type, value)} <= _PLAIN else value
        elif kind in (set, frozenset):
            yield from sorted(value, key=repr)
        elif kind is dict:
            yield from (item for item in value.items() if not _is_bookkeeping(*item))
        elif isinstance(value, PurePath):
            self.strings.add(str(value))
            yield str(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
            if is_user_module(value.__name__):
                self._unvisited.append({k: v for k, v in vars(value).items() if not _is_bookkeeping(k, v)})
        elif isinstance(value, type):
            yield value.__name__
            yield (
                (value.__bases__, dict(vars(value))) if is_user_module(value.__module__) else value.__module__
            )
        elif kind is CodeType:
            yield value.co_code, value.co_names, value.co_consts, value.co_exceptiontable
        elif kind is FunctionType:
            yield from self._function(value)
        elif kind in (property, staticmethod, classmethod, _CACHED_FUNCTION):
            yield from gc.get_referents(value)
        else:
            with suppress(Exception):  # Such as an open HDF5 file.
                self.strings.add(str(vars(kind)["filename"].__get__(value)))
            reducer = copyreg.dispatch_table.get(kind)  # type: ignore[attr-defined]
            try:
                reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            except Exception:
                reduced = kind, vars(value)
            yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        yield function.__name__
        if not function.__code__.co_filename.startswith(("<frozen", *LIBRARY_FOLDERS)):
            yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
            for code in _nested(function.__code__):
                self._names.update(code.co_names)
                for step in dis.get_instructions(code):
                    if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
                        yield function.__globals__.get(step.argval)
                    elif step.opname == "IMPORT_NAME" and is_user_module(step.argval):
                        yield sys.modules.get(step.argval)
        elif hasattr(function, "__wrapped__"):
            yield function.__wrapped__
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents


def _is_bookkeeping(name: object, value: object) -> bool:
    """Whether Python added this member itself, as it does `__file__` and `__firstlineno__`."""
    return isinstance(name, str) and name[:2] == name[-2:] == "__" and not isinstance(value, FunctionType)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
