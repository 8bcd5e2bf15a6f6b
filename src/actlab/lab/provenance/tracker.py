"""Collects the inputs of a task's runs, and tells whether a stored run's inputs have changed."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from actlab.common.user_code import user_modules
from actlab.lab.provenance.digests import (
    UNKNOWN,
    content,
    digest,
    installed_packages,
    short_hash,
    signature,
    tree_files,
)
from actlab.lab.provenance.values import Fingerprint
from actlab.lab.provenance.watch import OUTPUT, Watch, watching
from actlab.tasks.base import Task

MOST_FILES = 200
"""More files of one type under one folder are tracked together, by their sizes and times."""
_PATH_KINDS = ("file", "files", "folder", "path", "script")
Inputs = dict[tuple[str, str], str]
_left_by_runs: dict[str, tuple[str, Inputs]] = {}
"""The fingerprint that a comparison left code with -> the one before it, and the inputs of its runs."""


class Tracker:
    """Inputs add up over the runs of a process, since a run may use what an earlier one read and cached."""

    def __init__(self) -> None:
        self.inputs: Inputs = {}
        self.folder = Path.cwd()
        """Paths are stored relative to the code's folder, so that a copied project checks its own files."""
        self.source = self.metric = ""
        self._named: set[str] = set()
        self._modules_before = set(sys.modules)
        self._unchanged: dict[tuple[str, str], bool] = {}

    def adopt(self, task: Task) -> None:
        """Take in the task's code as it is before any run, and the user's modules that are loaded.

        The files of arms' own formulas are left out: each arm's config covers its own.
        """
        home = sys.modules.get(getattr(getattr(task.code, "func", task.code), "__module__", ""))
        if home in (modules := user_modules()):
            self.folder = Path(str(home.__file__)).absolute().parent
        found = Fingerprint(task.code)
        self._named, self.metric = set(self._files(found.strings)), task.metric
        # What runs did to the code's own state, such as filling a cache or a list of results, is no edit.
        self.source, earlier = _left_by_runs.get(found.digest, (found.digest, {}))
        for module in modules:
            file, is_main = Path(str(module.__file__)).absolute(), module.__name__ == "__main__"
            is_launcher = is_main and file.suffix != ".py"  # Such as the `actlab` command.
            if module is home or not (is_launcher or module.__name__.startswith("actlab_user_")):
                key = "script" if is_main else "file", str(file)
                self.inputs.setdefault(key, digest(*key))
        self.inputs = earlier | self.inputs

    def close(self, task: Task | None) -> None:
        """Unload the project's modules that the runs imported, so that the next comparison sees edits."""
        for module in user_modules(self.folder):
            is_new = module.__name__.partition(".")[0] not in self._modules_before
            if is_new and str(module.__file__).endswith(".py"):
                del sys.modules[module.__name__]
        if task and self.source and (left := Fingerprint(task.code).digest) != self.source:
            _left_by_runs[left] = self.source, self.inputs

    def _files(self, strings: Iterable[object]) -> Iterator[str]:
        names = (each for each in strings if isinstance(each, str))
        return filter(os.path.isfile, (path for n in names for path in (n, f"{self.folder}{os.sep}{n}")))

    @contextmanager
    def watching(self, options: Iterable[object] = ()) -> Iterator[None]:
        """Add what the block reads to the inputs. So do files that the code or these options name."""
        with watching(self._add) as watch:
            for path in (*self._named, *self._files(options)):
                watch.note_path("named", path)
            yield

    def _add(self, watch: Watch) -> None:
        files = []
        for (kind, target), state in watch.seen.items():
            if state == OUTPUT or (kind in ("named", "path") and ("file", target) in watch.seen):
                continue
            if kind in ("variable", "program", "cwd"):
                self.inputs[kind, target] = state
            elif kind == "packages":
                self.inputs[kind, target] = digest(kind, target)
            elif (digest(kind, target) if kind == "path" else signature(target)) != state:
                if kind in ("file", "folder"):  # It changed after it was read. Any other is the run's output.
                    self.inputs[kind, target] = UNKNOWN
            elif kind in ("file", "named") and not Path(target).is_dir():
                files.append(target)
            elif kind == "named":
                self._add_tree(str(Path(target, "*")), watch)
            elif kind == "listed" and state == "absent":  # Libraries search many places for their own files.
                continue
            elif kind != "file":
                kind = kind.replace("listed", "folder")
                self.inputs[kind, target] = digest(kind, target)
        self._add_files(files)

    def _add_tree(self, pattern: str, watch: Watch) -> None:
        """A folder that a library was given, unless it holds the project itself or the run wrote to it."""
        holds_project = any(each.is_relative_to(Path(pattern).parent) for each in (self.folder, Path.cwd()))
        if not holds_project and ("files", pattern) not in self.inputs:  # noqa: SIM102
            if not any(map(watch.is_new, tree_files(pattern).values())):
                self.inputs["files", pattern] = digest("files", pattern)

    def _add_files(self, paths: Iterable[str]) -> None:
        """From the deepest folders up, each passing its files to its parent unless it has very many."""
        groups = defaultdict[Path, list[str]](list)  # folder/*.suffix -> its files
        for path in paths:
            groups[Path(path).with_name(f"*{Path(path).suffix}")].append(path)
        for depth in range(max((len(pattern.parts) for pattern in groups), default=0), 1, -1):
            for pattern in [pattern for pattern in groups if len(pattern.parts) == depth]:
                files, key = groups.pop(pattern), ("files", str(pattern))
                if len(files) > MOST_FILES and pattern.suffix != ".py":
                    self.inputs[key] = self.inputs.get(key) or digest(*key)
                elif depth > 3:
                    groups[pattern.parents[1] / pattern.name] += files
                else:
                    for file in files:
                        self.inputs["file", file] = digest("file", file, self.inputs.get(("file", file), ""))

    def _cwd(self) -> str:
        return short_hash(self._relative(str(Path.cwd())))

    def _relative(self, path: str) -> str:
        with suppress(ValueError):  # On another drive.
            return os.path.relpath(path, self.folder)
        return path

    def snapshot(self) -> dict[str, str]:
        """The record's `inputs` field."""
        packages = ",".join(sorted(installed_packages("").keys() & sys.modules.keys()))
        inputs = {f"packages:{packages}": digest("packages", packages)}
        for (kind, target), state in self.inputs.items():
            name = f"{kind}:{self._relative(target) if kind in _PATH_KINDS else target}"
            state = self._cwd() if kind == "cwd" else state
            inputs[name] = f"{UNKNOWN} {uuid4().hex}" if state == UNKNOWN else state
        return inputs

    def changed(self, inputs: Mapping[str, str]) -> str | None:
        """One of a stored run's inputs that is no longer as it was. Each is looked at once in a command."""
        for item in inputs.items():
            if item not in self._unchanged:
                self._unchanged[item] = self._is_unchanged(*item)
            if not self._unchanged[item]:
                return item[0]
        return None

    def _is_unchanged(self, name: str, stored: str) -> bool:
        kind, _, target = name.partition(":")
        if kind in ("metric", "cwd"):
            return stored == (self.metric if kind == "metric" else self._cwd())
        now = digest(kind, os.path.normpath(self.folder / target) if kind in _PATH_KINDS else target, stored)
        return now != UNKNOWN and (content(now) == content(stored) if kind == "file" else now == stored)
