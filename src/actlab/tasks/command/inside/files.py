"""Keeps what a script writes away from the user's files and from other runs.

In the run's private folder, a link to a large file is broken before it is written to. A path that leads out
of that folder is shared: runs take turns with it, and a file of the user's there is set aside until the end.
An audit hook (PEP 578) sees what Python opens. `torch.save` and safetensors are made to announce themselves.
"""

import getpass
import os
import re
import shutil
import sys
import threading
import time
from functools import wraps
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

from actlab.common.imports import after_import, never_compile
from actlab.common.user_code import LIBRARY_FOLDERS
from actlab.tasks.command.inside.events import Events

_EVENTS = {"open", "os.rename", "os.remove", "os.truncate", "shutil.rmtree", "sqlite3.connect"}
_CACHES = re.compile(
    r"^/(dev/(?!shm/)|proc/|sys/)|/(\.cache|\.triton|Caches|__pycache__|torchinductor_[^/]*)/|\.lock$"
)
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
_ADVICE = "Give the script a relative path, of which each run has its own."


class WriteGuard:
    def __init__(self, events: Events, started: int, score_file: str) -> None:
        self.events, self.folder, self.started = events, events.folder, started
        self._score_file = Path(score_file).resolve()
        caches = (value for name, value in os.environ.items() if re.search("CACHE|^(HF|TORCH)_HOME", name))
        self._exempt = (*LIBRARY_FOLDERS, *(f"{each}{os.sep}" for each in caches if len(each) > 1))
        self._claimed: set[Path] = set()
        self._busy = threading.local()

    def install(self) -> None:
        never_compile(WriteGuard._audit)
        sys.addaudithook(self._audit)
        after_import("torch.serialization", lambda module: _announce(module, "_open_zipfile_writer", 0))
        after_import("safetensors", lambda module: _announce(module, "serialize_file", 1))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and not vars(self._busy) and isinstance(arguments[0], str | bytes | os.PathLike):
            self._busy.now = True
            try:
                self._on_event(event, os.fsdecode(arguments[0]), arguments)
            finally:
                del self._busy.now

    def _on_event(self, event: str, name: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            flags = arguments[2]
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL:
                self._before_write(name, keep=not flags & os.O_TRUNC, appends=bool(flags & os.O_APPEND))
            elif name.endswith(_CHECKPOINTS) and Path(name).is_file():
                path = Path(name).resolve()
                if self._holder(path) not in (None, self.folder) and not self._is_users(path):
                    self.events.fail(
                        f"The script reads {path}, which another run wrote. If that is data for all runs, "
                        f"repeat the command. If it is a checkpoint, delete it. {_ADVICE}"
                    )
        elif event == "os.rename":
            self._before_removal(name, arguments[2], keep=True)
            self._before_removal(os.fsdecode(arguments[1]), arguments[3], claim=True)
        elif event in ("os.remove", "shutil.rmtree"):
            self._before_removal(name, arguments[-1])
        else:
            self._before_write(name, keep=True, appends=event == "sqlite3.connect")

    def _before_write(self, name: str, keep: bool, appends: bool) -> None:
        if name.startswith(self._exempt):
            return
        path = Path(name).parent.resolve() / Path(name).name
        if path.is_relative_to(self.folder) and path.is_symlink() and path.is_file():
            if not (target := path.resolve()).is_relative_to(self.folder):
                draft = path.with_name(f".{uuid4().hex}")
                shutil.copyfile(target, draft) if keep else draft.touch()
                draft.replace(path)
            return
        path = path.resolve()
        is_log = appends and path != self._score_file  # Runs may add to one side by side.
        if not is_log and self._is_shared(path) and not path.is_dir():
            self._claim(path)
            self._set_aside(path, keep)

    def _before_removal(self, name: str, dir_fd: int | None, keep: bool = False, claim: bool = False) -> None:
        path = Path(name).parent.resolve() / Path(name).name
        if dir_fd in (None, -1) and self._is_shared(path) and not path.is_symlink():
            if claim or self._holder(path) or self._is_users(path):
                self._claim(path)
            self._set_aside(path, keep)

    def _is_shared(self, path: Path) -> bool:
        name = str(path)
        return not (path.is_relative_to(self.folder) or name.startswith(self._exempt) or _CACHES.search(name))

    def _is_users(self, path: Path) -> bool:
        """Whether it is, or holds, a file from before the comparison."""
        files = path.rglob("*") if path.is_dir() else [path]
        return any(file.is_file() and file.stat().st_mtime_ns < self.started for file in files)

    def _set_aside(self, path: Path, keep: bool) -> None:
        """Rename the user's file or folder, and leave a stand-in. `cleanup.py` puts it back."""
        if not self._is_users(path) or not os.access(path, os.W_OK):
            return
        kept = path.with_name(f".{path.name[:100]}.actlab-{uuid4().hex[:8]}")
        self.events.add("set aside", [str(path), str(kept)])
        self.events.add("note", f"The script replaces {path}. Yours is put back after each run.")
        path.rename(kept)
        if kept.is_dir():
            shutil.copytree(kept, path, symlinks=True, copy_function=shutil.copy) if keep else path.mkdir()
        else:
            shutil.copy(kept, path) if keep else path.touch()

    def _marker(self, path: Path) -> Path:
        """A link to the folder of the last run on this machine that wrote to `path`."""
        name = sha256(bytes(path)).hexdigest()[:32]
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        return self.folder.with_name(f"actlab-writers-{user}") / name

    def _holder(self, path: Path) -> Path | None:
        marker = self._marker(path)
        return marker.readlink() if marker.is_symlink() else None

    def _claim(self, path: Path) -> None:
        """Wait until no other run that has written to `path` is alive."""
        if path in self._claimed:
            return
        from filelock import FileLock

        marker, waiting = self._marker(path), self.folder / "waiting"
        marker.parent.mkdir(exist_ok=True, mode=0o700)
        with self.events.delay():
            while True:
                with FileLock(marker.with_name("lock")):
                    waiting.unlink(missing_ok=True)
                    holder = self._holder(path)
                    if holder in (None, self.folder) or not _is_alive(holder):
                        marker.unlink(missing_ok=True)
                        marker.symlink_to(self.folder)
                        break
                    last = holder
                    while (last / "waiting").is_symlink():
                        last = (last / "waiting").readlink()
                    if last == self.folder:
                        self.events.fail(f"Runs wait for each other to write {path}. {_ADVICE}")
                    waiting.symlink_to(holder)
                time.sleep(0.1)
        self._claimed.add(path)


def _is_alive(run: Path) -> bool:
    """Whether the run of this folder goes on. A folder alone may be left from a crash of the machine."""
    try:
        os.kill(int((run / "cleaner").read_text()), 0)
    except (OSError, ValueError):
        return False
    return True


def _announce(module: Any, name: str, position: int) -> None:
    """Raise the audit event of `open` for a function that opens its file in compiled code."""
    if function := getattr(module, name, None):

        @wraps(function)
        def write(*arguments: Any, **keywords: Any) -> Any:
            if len(arguments) > position and isinstance(arguments[position], str | os.PathLike):
                sys.audit("open", os.fspath(arguments[position]), "w", os.O_WRONLY | os.O_TRUNC)
            return function(*arguments, **keywords)

        setattr(module, name, write)
