"""How tensors of any shape and strides become a kernel's rows, and where its results go."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

Sizes = tuple[int, ...]
_HUGE_PAGE = 2 << 20


class Form(NamedTuple):
    """A tensor without gaps, in the order of dimensions that the input has."""

    shape: Sizes
    strides: Sizes
    step: int


class Plan(NamedTuple):
    rows: int
    cols: int
    narrow: Form
    wide: Form
    steps: tuple[int | None, ...]
    """The distance between rows of each input; None for one that must be copied first."""


@lru_cache(maxsize=1024)
def plan(shape: Sizes, strides: tuple[Sizes, ...], dim: int | None, halves: int) -> Plan:
    """For an input of `shape`, and others that are `halves` times as long in `dim`. Rows start at `dim`."""
    order = _order(shape, strides[0], halves)
    wide = tuple(size * halves if axis == dim else size for axis, size in enumerate(shape))
    shapes = [shape] + [wide] * (len(strides) - 1)

    def split(at: int) -> Plan:
        outer, inner = order[:at], order[at:]
        rows, cols = (math.prod(shape[axis] for axis in part) for part in (outer, inner))
        forms = Form(shape, _dense(shape, order), cols), Form(wide, _dense(wide, order), cols * halves)
        steps = tuple(_step(*tensor, outer, inner) for tensor in zip(shapes, strides, strict=True))
        return Plan(rows, cols, *forms, steps)

    if dim is not None:
        return split(order.index(dim))
    # The longest rows that need the fewest copies. Short rows would cost more than a copy.
    plans = [split(at) for at in range(max(len(order), 1))]
    return min(
        plans[:1] + [each for each in plans if each.cols >= 16], key=lambda each: each.steps.count(None)
    )


def _order(shape: Sizes, strides: Sizes, halves: int) -> list[int]:
    """Dimensions from outermost to innermost, as PyTorch lays out the plain expression's result."""
    natural = list(range(len(shape)))
    if _step(shape, strides, [], natural) is not None:
        return natural
    moving = iter(sorted((axis for axis in natural if strides[axis]), key=lambda a: (-strides[a], -shape[a])))
    order = [next(moving) if strides[axis] else axis for axis in natural]
    if halves == 1:
        return order
    if len(shape) not in (4, 5):  # `cat` keeps channels-last, and makes all else contiguous.
        return natural
    channels_last = [0, *natural[2:], 1]
    actual, first, last = ([a for a in each if shape[a] > 1] for each in (order, natural, channels_last))
    return channels_last if actual == last != first else natural


def _dense(shape: Sizes, order: Sequence[int]) -> Sizes:
    strides = {axis: math.prod(shape[a] for a in order[place + 1 :]) for place, axis in enumerate(order)}
    return tuple(strides.get(axis, 0) for axis in range(len(shape)))


def _step(shape: Sizes, strides: Sizes, outer: Sequence[int], inner: Sequence[int]) -> int | None:
    """The distance between rows, if `inner` has no gaps and `outer` moves evenly."""
    step = next((strides[axis] for axis in reversed(outer) if shape[axis] > 1), 0)
    for axes, unit in ((inner, 1), (outer, step)):
        dense = _dense(shape, axes)
        if any(shape[axis] > 1 and strides[axis] != unit * dense[axis] for axis in axes):
            return None
    return step


def empty(like: Tensor, shape: Sizes, strides: Sizes) -> Tensor:
    """A new tensor. A large one asks for huge pages, as NumPy's arrays do: touching fresh memory in 4 KB
    pages takes several times as long as the arithmetic."""
    tensor = like.new_empty_strided(shape, strides)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(start, length, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
