"""A private copy of the working folder for one run, so that its files meet no one else's.

The copy of `/a/b` is `root/a/b`, and all else in `/a` and `/` is linked, so that `../data` still works. Small
files are copied. Large ones are linked, and `inside/files.py` breaks a link before it is written to.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

MOST_ENTRIES = 3000
"""A folder that would take the copy past this is linked whole, since `rglob` passes over inner links."""
LARGEST_COPY, MOST_BYTES = 2**20, 2**26


class Workspace:
    def __init__(self, root: Path, original: Path, results: Path | None) -> None:
        self.root, self.cwd, self._results = root, root.joinpath(*original.parts[1:]), results
        self._copies: dict[Path, int] = {}
        """Each copied file, with the time that it was changed."""
        self._bytes = 0
        self.cwd.mkdir(parents=True)
        for folder, copy in zip(original.parents, self.cwd.parents, strict=False):
            with suppress(PermissionError):
                for entry in folder.iterdir():
                    with suppress(FileExistsError):
                        (copy / entry.name).symlink_to(entry)
        room, trees = MOST_ENTRIES, []
        for entry in sorted(original.iterdir()):
            if not entry.is_dir() or entry.is_symlink():
                self._add(entry, original)
            elif (tree := self._small_tree(entry)) is None:
                (self.cwd / entry.name).symlink_to(entry)
            else:
                trees.append(tree)
        for tree in sorted(trees, key=len):
            if (room := room - len(tree)) < 0:
                (self.cwd / tree[0].name).symlink_to(tree[0])
                continue
            for entry in tree:
                self._add(entry, original)

    def _small_tree(self, folder: Path) -> list[Path] | None:
        """The folder and all in it, unless it is large, or is a repository or an environment."""
        if folder.name in (".git", "__pycache__") or folder == self._results:
            return None
        with suppress(OSError):
            if not (folder / "pyvenv.cfg").exists() and not self.root.is_relative_to(folder):
                tree = list(islice(self._walk(folder), MOST_ENTRIES + 1))
                return tree if len(tree) <= MOST_ENTRIES else None
        return None

    def _walk(self, folder: Path) -> Iterator[Path]:
        yield folder
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield Path(entry)
                elif Path(entry) != self._results:
                    yield from self._walk(Path(entry))

    def _add(self, entry: Path, original: Path) -> None:
        copy = self.cwd / entry.relative_to(original)
        with suppress(FileNotFoundError):  # It has just been deleted.
            size = entry.lstat().st_size
            is_small = size <= min(LARGEST_COPY, MOST_BYTES - self._bytes) or entry.suffix == ".py"
            if entry.is_dir() and not entry.is_symlink():
                copy.mkdir()
            elif is_small and entry.is_file() and not entry.is_symlink() and os.access(entry, os.R_OK):
                shutil.copy2(entry, copy)
                self._bytes += size
                self._copies[copy] = copy.stat().st_mtime_ns
            else:
                copy.symlink_to(entry)

    def move_output(self, target: Path) -> None:
        """Move the files that the run made or changed into `target`."""
        for folder, _, names in self.root.walk():
            for file in (folder / name for name in names if folder.name != "__pycache__"):
                if file.is_symlink() or not file.is_file():
                    continue
                if file.stat().st_mtime_ns != self._copies.get(file):
                    moved = target / file.relative_to(
                        self.cwd if file.is_relative_to(self.cwd) else self.root
                    )
                    moved.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(file, moved)
