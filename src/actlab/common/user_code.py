"""The user's own Python: loading `file.py:name`, and pickling it for a process that cannot import it."""

import inspect
import multiprocessing
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from actlab.errors import UsageError, missing_path, unknown

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (*_LIBRARIES, Path(__file__).parents[1]))
"""Where the standard library, installed packages and actlab itself are."""


def load_object(spec: str, kind: str = "a function") -> Any:
    """What `file.py:name` names. `kind` says what is wanted, for the error message."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UsageError(f"Cannot read {spec!r}. Name {kind} as file.py:function.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise missing_path("file", path)
    members = vars(run_file(path.resolve()))
    if name not in members:
        own = [key for key, value in members.items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise unknown(f"function in {file}:", name, own)
    return members[name]


def run_file(path: Path) -> ModuleType:
    """The file as a module, run once for each content that it has."""
    source = path.read_bytes()
    name = f"actlab_user_{sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = module_from_spec(spec_from_file_location(name, path))  # type: ignore[arg-type]
        try:
            with as_script(path):
                exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise UsageError(f"Running {path.name} failed: {type(error).__name__}: {error}") from error
    return sys.modules[name]


@contextmanager
def as_script(path: Path) -> Iterator[None]:
    """Set `sys.argv` and `sys.path` as `python path` would: no arguments, and its folder importable."""
    argv, folder = sys.argv, str(path.parent)
    sys.argv = [str(path)]
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv = argv
        if folder in sys.path:
            sys.path.remove(folder)


@dataclass
class _CallWhenUnpickled:
    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@contextmanager
def in_spawned_processes(function: Callable[..., object], *arguments: object) -> Iterator[None]:
    """Call a function first in each process that `multiprocessing` starts afresh, as a DataLoader's are."""
    # Every new Process copies this dict, and the child unpickles it before its target.
    inherited, key = multiprocessing.current_process()._config, f"actlab-{id(arguments)}"  # type: ignore[attr-defined]
    inherited[key] = _CallWhenUnpickled(function, arguments)
    try:
        yield
    finally:
        del inherited[key]


def spawned_process_calls(*more: object) -> bytes:
    """A pickle that makes those calls, with more arguments, in a Python that another program starts."""
    inherited = multiprocessing.current_process()._config.values()  # type: ignore[attr-defined]
    calls = [each for each in inherited if isinstance(each, _CallWhenUnpickled)]
    return pickle.dumps([_CallWhenUnpickled(each.function, each.arguments + more) for each in calls])


@contextmanager
def monitoring(event: int, callback: Callable[..., object], codes: list[CodeType] | None) -> Iterator[None]:
    """Call back on a `sys.monitoring` event in these code objects, or with None in all."""
    tool = next(tool for tool in (3, 4, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)

    def listen(events: int) -> None:
        sys.monitoring.set_events(tool, events if codes is None else 0)
        for code in codes or ():
            sys.monitoring.set_local_events(tool, code, events)

    sys.monitoring.use_tool_id(tool, "actlab")
    sys.monitoring.register_callback(tool, event, callback)
    sys.monitoring.restart_events()
    listen(event)
    try:
        yield
    finally:
        listen(0)
        sys.monitoring.register_callback(tool, event, None)
        sys.monitoring.free_tool_id(tool)


def is_user_module(name: str) -> bool:
    """Whether a module is the user's own, as opposed to the standard library or an installed package."""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file.startswith(LIBRARY_FOLDERS) if file else package not in sys.stdlib_module_names


def user_modules(folder: Path | None = None) -> list[ModuleType]:
    """The loaded modules that are not installed libraries; with `folder`, those in it or below it."""
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and vars(module).get("__name__") == name
        and isinstance(file := vars(module).get("__file__"), str)
        and not file.startswith(LIBRARY_FOLDERS)
        and is_user_module(name)
        and (folder is None or Path(file).is_relative_to(folder))
    ]


def modules_beside(value: object) -> list[ModuleType]:
    """The user's modules in or below the folder of the file that defines a function or a class."""
    file = getattr(sys.modules.get(getattr(value, "__module__", "")), "__file__", None)
    return user_modules(Path(file).parent) if file else []


def pickle_by_value(value: object, modules: Iterable[ModuleType]) -> bytes:
    """A pickle of `value` that holds the code it needs from `modules`, and not just their names."""
    import cloudpickle

    added = [each for each in modules if each.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
