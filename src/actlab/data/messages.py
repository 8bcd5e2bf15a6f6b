"""Wording and progress lines that the readers share."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

PROGRESS_SECONDS = 2
TEXT_HINT = "To train on text, add --task text."
IMAGE_HINT = "To train on images, leave out --task text."


def listing(items: Iterable[object], most: int = 5) -> str:
    """Such as "'a', 'b' and 3 more"."""
    quoted = [repr(str(item)) for item in items]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to `done`. The share done goes to stderr, once the work proves slow."""
    terminal, shown = sys.stderr.isatty(), False
    due = time.monotonic() + PROGRESS_SECONDS

    def advance(amount: int) -> None:
        nonlocal done, due, shown
        done += amount
        if total and time.monotonic() >= due:
            print(f"{title}: {done / total:.0%}", end="\r" if terminal else "\n", file=sys.stderr, flush=True)
            due, shown = time.monotonic() + PROGRESS_SECONDS * (0.25 if terminal else 5), True

    try:
        yield advance
    finally:
        if shown and terminal:
            print(file=sys.stderr)
