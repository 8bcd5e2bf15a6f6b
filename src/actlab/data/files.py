"""The files in a data folder."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

_CLUTTER = {
    *("__MACOSX", "__pycache__", "node_modules", "@eaDir"),
    *("Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "System Volume Information"),
}


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or made by the system."""
    return name.startswith(".") or name in _CLUTTER


def walk(root: Path, skipped: Collection[str] = ()) -> Iterator[str]:
    """Names such as `a/` and `a/b.txt`, in order, without clutter. Links are followed, except in a circle."""

    def visit(prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        with os.scandir(root / prefix) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            if is_clutter(entry.name) or entry.name in skipped:
                continue
            if not entry.is_dir():
                yield prefix + entry.name
                continue
            real = Path(entry).resolve()
            if not any(ancestor.is_relative_to(real) for ancestor in above):
                yield f"{prefix}{entry.name}/"
                yield from visit(f"{prefix}{entry.name}/", (*above, real))

    return visit("", (root.resolve(),))
