"""A hash of a training function, and of the user's own code and values that it refers to.

Its whole file would not do: that often holds the call to `compare`, whose `seeds=` the user raises.
"""

import ast
import dataclasses
import hashlib
import importlib.util
import inspect
import linecache
import math
import site
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from actlab.lab.script import Script

_INSTALLED = tuple({sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()})
_PLAIN = (bool, int, float, complex, str, bytes, type(None), PurePath, range, Enum, torch.dtype, np.generic)
_LARGE = 1 << 28
"""An array of more bytes than this, such as a mapped corpus, is sampled."""
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}


def fingerprint(function: Any) -> str:
    # What the code changes (a counter, a log, a cache) is state, not a setting. A first walk finds that.
    first = _Walk(function, skipped=None)
    return _Walk(function, skipped=first.written).digest.hexdigest()[:16]


def is_users(module: str | None) -> bool:
    """Whether a module is the user's own, as opposed to an installed package."""
    package = (module := module or "").partition(".")[0]
    if package == "actlab" or package in sys.stdlib_module_names:
        return False
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (module, package))
    return not any(str(file).startswith(_INSTALLED) for file in files)


class _Walk:
    def __init__(self, root: Any, skipped: set[str] | None) -> None:
        self.digest, self.skipped = hashlib.sha256(), skipped
        self.written: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._script = lru_cache(maxsize=None)(Script)
        self._unseen = 0
        """How many values so far were skipped, or could not be seen into whole."""
        self._root = inspect.unwrap(getattr(root, "func", root))
        self.add(root)

    def text(self, value: object) -> None:
        self.digest.update(f"{value!r};".encode())

    def add(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self.text(value)
        elif id(value) in self._seen:
            self.text(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value  # held, so that its id is not used again
            for part in self._parts(value):
                self.add(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        yield type(value).__name__
        if isinstance(value, torch.Tensor | np.ndarray):
            self._array(value)
        elif isinstance(value, list | tuple):
            yield from (len(value), *value)
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        elif isinstance(value, dict):
            yield from value.items()
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield value.__name__
            if is_users(value.__module__):
                yield from value.__bases__
                yield from (item for item in vars(value).items() if _is_defined(*item))
        elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            yield getattr(value, "__wrapped__", wrapped)
            if isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__")):
                yield from self._function(value)
        elif isinstance(value, FunctionType):
            yield value.__name__
            if value is self._root or is_users(value.__module__):
                yield from self._function(value)
        elif isinstance(value, torch.nn.Module):
            self._unseen += 1
            yield from map(type, value.modules())  # training changes its weights
        elif isinstance(value, torch.utils.data.DataLoader):
            self._unseen += 1
            yield from (value.batch_size, value.dataset)
        elif isinstance(value, Namespace | SimpleNamespace | torch.utils.data.Dataset) or (
            dataclasses.is_dataclass(value) or is_users(type(value).__module__)
        ):
            yield type(value)
            yield from (item for item in getattr(value, "__dict__", {}).items() if self._counts(item[0]))
        else:
            self._unseen += 1
            yield getattr(type(value), "__module__", "")
            if inspect.isroutine(value):
                yield getattr(value, "__name__", "")

    def _counts(self, name: str) -> bool:
        counts = self.skipped is None or name not in self.skipped
        self._unseen += not counts
        return counts

    def _array(self, value: torch.Tensor | np.ndarray) -> None:
        self.text((tuple(value.shape), value.dtype))
        if self.skipped is None or getattr(value, "requires_grad", False):
            self._unseen += 1
            return
        size = math.prod(value.shape)
        step = size // 4096 if size * value.itemsize > _LARGE else 1
        if isinstance(value, np.ndarray):
            flat = value.flat[::step]
            self.digest.update(repr(flat.tolist()).encode() if flat.dtype.hasobject else flat.tobytes())
        elif value.layout == torch.strided and not value.is_meta:
            self.digest.update(value.reshape(-1)[::step].cpu().contiguous().view(torch.uint8).numpy().data)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        codes = list(_codes(function.__code__))
        names = dict.fromkeys(name for code in codes for name in code.co_names)
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
            tree = None
        if tree and function.__name__ != "<lambda>" and _matches_its_file(function.__code__):
            yield ast.unparse(tree)  # without comments or layout
        else:
            for code in codes:
                yield from (code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)])
        if tree:
            self.written |= set(_written(tree, outer={*names, *function.__code__.co_freevars}))
            yield from _imported(tree)
        yield from (function.__defaults__, function.__kwdefaults__)
        referred = {name: function.__globals__[name] for name in names if name in function.__globals__}
        # How a global is made stands in for a value that is skipped, or that cannot be seen into.
        script = self._script(function.__code__.co_filename)
        yield [[ast.unparse(node) for node in script.assignments(name)] or None for name in referred]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                referred[name] = cell.cell_contents
        yield from self._referred(referred, list(names), script, depth=3)

    def _referred(
        self, values: dict[str, Any], names: list[str], script: Script, depth: int
    ) -> Iterator[Any]:
        for name, value in values.items():
            unseen = self._unseen
            if not name.startswith("__") and (self._counts(name) or callable(value)):
                yield value
            if self._unseen > unseen and not isinstance(value, FunctionType | type):
                yield from _making(name, script)
            if depth and isinstance(value, ModuleType) and is_users(value.__name__):
                members = {name: vars(value)[name] for name in names if name in vars(value)}
                own = self._script(getattr(value, "__file__", None) or "")
                assigned = [node for name in members for node in own.assignments(name)]
                unseen = self._unseen
                yield from self._referred(members, names, own, depth - 1)
                if self._unseen > unseen:
                    yield from map(ast.unparse, assigned)


def _making(name: str, script: Script) -> Iterator[str]:
    """The code behind a global, beyond its plain assignments."""
    plain = script.assignments(name)
    for node in script.behind(name):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imported(node)
        elif node not in plain:
            yield ast.unparse(node)


def _is_defined(name: str, value: Any) -> bool:
    """Whether a class's attribute is one that its author wrote, and not Python's own bookkeeping."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _matches_its_file(code: CodeType) -> bool:
    """False after an edit that has not been reloaded, as in a notebook: the text is then not what runs."""
    return code in _compiled("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=16)
def _compiled(text: str) -> list[CodeType]:
    try:
        return list(_codes(compile(text, "<source>", "exec", dont_inherit=True)))
    except SyntaxError:
        return []


def _written(tree: ast.AST, outer: set[str]) -> Iterator[str]:
    """The attributes, and the variables among `outer`, that this code changes in place."""
    for node in ast.walk(tree):
        target: ast.AST | None = None
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute):
            yield node.target.attr
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            target = node.func.value if node.func.attr in _MUTATORS else None
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            yield target.attr
        elif isinstance(target, ast.Name) and target.id in outer:  # a local may share a global's name
            yield target.id


def _imported(tree: ast.AST) -> Iterator[str]:
    """The text of the user's modules that a function imports in its body."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (
                [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
            ):
                top = (name or "actlab").partition(".")[0]
                with suppress(ImportError, ValueError, OSError):
                    spec = importlib.util.find_spec(top) if top != "actlab" else None
                    if spec and spec.has_location and not str(spec.origin).startswith(_INSTALLED):
                        file = Path(str(spec.origin))
                        for each in sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]:
                            yield each.read_text(encoding="utf-8", errors="replace")
