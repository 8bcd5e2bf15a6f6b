"""Acting on a library once the program has imported it, without importing it any sooner."""

import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)


class _Finder:
    """Leaves the finding to the other finders, and wraps the loader that they choose."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _callbacks or name in self._asking or name in sys.modules:
            return None
        self._asking.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self._spec, self._loader = spec, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._spec.name, ()):
            callback(module)


_finder = _Finder()


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back with the module: now if it is loaded, else as its import ends."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks[name].append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def never_compile(*functions: Callable[..., Any]) -> None:
    """Keep `torch.compile` off the interpreter's callbacks, which may run in the midst of compiled code."""
    for function in functions:
        after_import("torch._dynamo.eval_frame", lambda dynamo, f=function: dynamo.skip_code(f.__code__))  # type: ignore[misc]
