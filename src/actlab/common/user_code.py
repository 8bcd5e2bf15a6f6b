"""The user's own Python: loading `file.py:name`, and pickling it for a process that cannot import it."""

import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from actlab.errors import UsageError, missing_path, unknown

LIBRARY_FOLDERS = tuple(
    {
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    }
)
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
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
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


def user_modules(folder: Path | None = None) -> list[ModuleType]:
    """The loaded modules that are not installed libraries; with `folder`, those in it or below it."""
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and vars(module).get("__name__") == name
        and isinstance(file := vars(module).get("__file__"), str)
        and not file.startswith(LIBRARY_FOLDERS)
        and name.partition(".")[0] != "torch"  # torch.ops and torch.classes give a made-up relative path.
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
