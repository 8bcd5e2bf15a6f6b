"""Sees what running code reads, in this process and in those that `multiprocessing` or `--run` starts.

An audit hook (PEP 578) sees the files that Python opens, runs and lists. Compiled libraries open files
unseen, so a path that the user's code passes to a library counts too, which `sys.monitoring` shows.
"""

import atexit
import json
import os
import site
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from tempfile import gettempdir
from types import CodeType, FrameType
from typing import Any
from uuid import uuid4

from actlab.common.imports import never_compile
from actlab.common.user_code import LIBRARY_FOLDERS, in_spawned_processes, is_user_module, monitoring
from actlab.lab.provenance.digests import UNKNOWN, digest, signature

OUTPUT = "output"
"""The state of something that the code made itself before it read it."""
_IGNORED_PATHS = (*LIBRARY_FOLDERS, "/proc/", "/sys/", "/dev/fd/", "/dev/std", os.devnull)
_IGNORED_READERS = (
    *("actlab.kernels", "torch._inductor", "torch._dynamo", "triton", "linecache", "matplotlib.font_manager"),
    # These copy the working folder, of which the script may read little, and read what it wrote.
    *(f"actlab.tasks.command.{name}" for name in ("workspace", "process", "task", "scores")),
)
_SET_FOR_EACH_WORKER = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_READ_FOR_THE_CALLER = ("os", "collections.abc", "posixpath", "ntpath", "string")
_IMPORTERS = ("importlib", "importlib._bootstrap")  # From Python 3.15 on, they raise the event "import".
_PROGRAMS = ("subprocess.Popen", "os.system", "os.posix_spawn")
_EVENTS = {"open", "exec", "import", "os.rename", "os.listdir", "os.scandir", "sqlite3.connect", *_PROGRAMS}
_EXISTENCE_CHECKS = (os.path.exists, os.path.isfile, os.path.isdir, Path.exists, Path.is_file, Path.is_dir)
_active: list["Watch"] = []
_in_child: list[ExitStack] = []


class Watch:
    def __init__(self, start: int, journal: str, owner: int, copy: str = "") -> None:
        self.start, self.journal, self.owner = start, Path(journal), owner
        self.copy = copy
        """A folder in which the code runs on copies of files: `copy/a/b` stands for `/a/b`."""
        self.seen: dict[tuple[str, str], str] = {}
        """(kind, target) -> its state when first used. Child processes add theirs through the journal."""

    def note(self, kind: str, target: str, state: str) -> None:
        if (kind, target) not in self.seen:
            self.seen[kind, target] = state
            if os.getpid() != self.owner:
                with open(self.journal, "a", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
                    file.write(json.dumps([kind, target, state]) + "\n")

    def note_path(self, kind: str, given: Any, state: str = "") -> None:
        name = os.fsdecode(given)
        path = os.path.abspath(name)  # noqa: PTH100
        if path.startswith(_IGNORED_PATHS) or path == str(self.journal):
            return
        if is_copy := bool(self.copy) and path.startswith(self.copy + os.sep):
            path = path.removeprefix(self.copy)
        elif self.copy and path.startswith(str(Path(self.copy).parent)):  # What actlab keeps beside it.
            return
        if (kind, path) in self.seen:
            return
        if is_copy and kind == "file" and state != OUTPUT:  # The original may have changed since the copy.
            state = UNKNOWN if os.path.isfile(path) and self.is_new(Path(path).stat()) else signature(path)  # noqa: PTH113
        if not state and kind != "path" and os.path.exists(path) and self.is_new(Path(path).stat()):  # noqa: PTH110
            state = OUTPUT if kind != "folder" else ""
        self.note(kind, path, state or (digest(kind, path) if kind == "path" else signature(path)))
        if (is_copy or not Path(name).is_absolute()) and state != OUTPUT:
            self.note("cwd", "", "")

    def is_new(self, found: os.stat_result) -> bool:
        return self.start <= max(found.st_ctime_ns, found.st_mtime_ns) <= time.time_ns()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        first = arguments[0]
        if event in ("exec", "import"):  # The second names a file only for a compiled module.
            file = getattr(first, "co_filename", "") if event == "exec" else arguments[1]
            if file and not file.startswith(("<", *LIBRARY_FOLDERS)) and _caller():
                self.note_path("file", file, signature(file))
            elif not file and event == "import" and is_user_module(_nearest_module(*_IMPORTERS)):
                # An optional import that fails now may find a file, or a package, next time.
                self.note_path("path", Path(sys.path[0], *first.split(".")).with_suffix(".py"))
                self.note("packages", first, "")
        elif event in _PROGRAMS:
            if is_user_module(_nearest_module("subprocess", "os")):
                self.note("program", "a program that it starts", UNKNOWN)
        elif event == "os.rename":
            self.note_path("file", arguments[1], OUTPUT)
        elif event in ("os.listdir", "os.scandir"):
            if caller := _caller(ignored="importlib"):
                self.note_path("folder" if is_user_module(caller) else "listed", first or ".")
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self.note_path("file", first, OUTPUT)
        elif not os.fsdecode(first).endswith(".pyc") and _caller():
            self.note_path("file", first)


def _modules_on_stack() -> Iterator[str]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if (name := frame.f_globals.get("__name__", "")) != __name__:
            yield name


def _nearest_module(*skipped: str) -> str:
    return next((name for name in _modules_on_stack() if name not in skipped), "os")


def _caller(ignored: str = "linecache") -> str | None:
    """The nearest module on the stack outside the standard library. None if its reads are no inputs."""
    for name in _modules_on_stack():
        if name.startswith((ignored, *_IGNORED_READERS)) or "_frozen_" + ignored in name:
            return None
        if name.partition(".")[0] not in sys.stdlib_module_names:
            return name or "__main__"
    return "os"


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event in _EVENTS:
        with suppress(TypeError, ValueError, OSError):  # A descriptor or a bad path is the caller's affair.
            _active[-1].on_event(event, arguments)


def _on_call(code: CodeType, offset: int, function: Any, first: Any) -> object:
    """A call in the user's code whose first argument is a path. Any other call site is not visited again."""
    if issubclass(type(first), str | os.PathLike) and not code.co_filename.startswith(
        ("<frozen", *LIBRARY_FOLDERS)
    ):
        with suppress(Exception):
            if function in _EXISTENCE_CHECKS:
                _active[-1].note_path("path", first)
                return None
            module = getattr(getattr(function, "__objclass__", function), "__module__", None) or "?"
            if module.partition(".")[0] not in sys.stdlib_module_names and Path(first).exists():
                _active[-1].note_path("named", first)
                return None
    return sys.monitoring.DISABLE


class _WatchedEnvironment(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        if name not in _SET_FOR_EACH_WORKER and is_user_module(_nearest_module(*_READ_FOR_THE_CALLER)):
            _active[-1].note("variable", name, digest("variable", name))
        return super().__getitem__(name)  # type: ignore[no-any-return]

    def __setitem__(self, name: str, value: str) -> None:
        _active[-1].note("variable", name, OUTPUT)
        super().__setitem__(name, value)


@cache
def _install_hook() -> None:
    never_compile(_on_call, _audit)
    sys.addaudithook(_audit)  # A hook cannot be removed. It does nothing while no watch is active.


@cache
def _journal() -> Path:
    """One name for all runs, as a child may outlive its run. The file exists only once a child has read."""
    return Path(gettempdir(), f"actlab-journal-{uuid4().hex}")


def _begin(*arguments: Any) -> ExitStack:
    """Start watching. Closing the stack stops it, which a child process never does."""
    _install_hook()
    stack = ExitStack()
    _active.append(Watch(*arguments))
    stack.callback(_active.pop)
    stack.callback(setattr, os.environ, "__class__", type(os.environ))
    os.environ.__class__ = _WatchedEnvironment
    stack.enter_context(monitoring(sys.monitoring.events.CALL, _on_call, None))
    return stack


def _begin_in_child(*arguments: Any) -> None:
    if not _in_child:  # A process of `--run` may be started by `multiprocessing` too.
        _in_child.append(_begin(*arguments))
        if _active[-1].copy:
            atexit.register(_note_packages, _active[-1])


def _note_packages(watch: Watch) -> None:
    """A command's Python may have other packages than actlab's, and imports others."""
    folders = os.pathsep.join(map(os.path.realpath, (*site.getsitepackages(), site.getusersitepackages())))
    names = {name for name in list(sys.modules) if name.isidentifier()} - sys.stdlib_module_names
    watch.note("packages", f"{','.join(sorted(names))} in {folders}", "")


@contextmanager
def watching(collect: Callable[[Watch], None]) -> Iterator[Watch]:
    """Watch the block. However it ends, `collect` then gets all that it and its child processes read."""
    journal = _journal()
    arguments = time.time_ns(), str(journal), os.getpid()
    stack, watch = _begin(*arguments), _active[-1]
    try:
        with stack, in_spawned_processes(_begin_in_child, *arguments):
            yield watch
    finally:
        if journal.exists():
            taken = journal.replace(journal.with_suffix(".taken"))
            for kind, target, state in map(json.loads, taken.read_bytes().split(b"\n")[:-1]):
                # A variable that a launcher has set, such as RANK, counts as it is here.
                is_inherited = kind == "variable" and state != OUTPUT
                watch.note(kind, target, digest(kind, target) if is_inherited else state)
            taken.unlink()
        collect(watch)
