"""Launches Triton kernels, or compiles them side by side without running them."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import triton

_compiling = ContextVar("compiling", default=False)


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    constants["enable_fp_fusion"] = True
    if _compiling.get():
        kernel.warmup(*arguments, grid=(programs,), **constants)
    else:
        kernel[(programs,)](*arguments, **constants)


def compile_ahead(calls: Callable[[], object]) -> None:
    """Compiles the kernels that `calls` launches, on all cores. Their outputs are left unwritten."""
    token = _compiling.set(True)
    try:
        with ThreadPoolExecutor(os.cpu_count()) as threads, triton.AsyncCompileMode(threads):
            calls()
    finally:
        _compiling.reset(token)


def block(size: int, most: int) -> int:
    """A power of two from 16 to `most` to cut `size` into; one that divides it, if that is 64 or more."""
    fitting = [each for each in (256, 128, 64) if each <= most and size % each == 0]
    return fitting[0] if fitting else max(16, min(triton.next_power_of_2(size), most))
