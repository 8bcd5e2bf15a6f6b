"""Keeps a training step's memory for the next step."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
MADV_HUGEPAGE = 14
RESERVE = 4 << 30


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Stops glibc from handing freed tensors back to the system, which would zero them at every step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        # Any mallopt call ends glibc's own adjustment of the thresholds, so leave them where that tops out.
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Marks the next stretch of the heap for huge pages. It takes no memory until it is used."""
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(RESERVE)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(RESERVE), MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
