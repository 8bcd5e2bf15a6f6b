"""Atomic writes: a file appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write to, which is synced and renamed to `path` if the block succeeds.

    Makes the folder. With `overwrite=False`, an existing file stays and FileExistsError is raised.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if not overwrite:
            try:
                path.hardlink_to(draft)
                return
            except OSError:  # The name is taken, or there are no hard links: exFAT, most mounted buckets.
                if path.exists():
                    raise FileExistsError(path) from None
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, overwrite: bool = True) -> Path:
    """Write `text` atomically as UTF-8, with its line endings as they are. Returns the path."""
    path = path.expanduser()
    with atomic_write(path, overwrite=overwrite) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return path
