"""Whether a call waits for its kernel to compile, and how long calls have waited."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# For the whole process and not for a thread: autograd runs CUDA backward passes on threads of its own.
_waiters: list[None] = []
_seconds = 0.0


@contextmanager
def wait_for_kernels() -> Iterator[None]:
    """Make calls wait for their kernel to compile, in place of running the plain expression meanwhile."""
    _waiters.append(None)
    try:
        yield
    finally:
        _waiters.pop()


def must_wait() -> bool:
    return bool(_waiters)


def compile_seconds() -> float:
    """The time that this process has spent waiting for kernels so far."""
    return _seconds


@contextmanager
def blocked() -> Iterator[None]:
    global _seconds
    start = perf_counter()
    try:
        yield
    finally:
        _seconds += perf_counter() - start
