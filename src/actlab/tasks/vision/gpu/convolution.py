"""Convolutions as implicit matrix products. Weights are (outputs, size, size, inputs), without gaps."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actlab.tasks.vision.gpu.launch import block, launch
from actlab.tasks.vision.gpu.norm import NormAndActivation, add_to, load_channels, store_activation


class Tile(NamedTuple):
    """One program's share of a matrix product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _pool(y, BLOCK_O: tl.constexpr, BLOCK_N: tl.constexpr):
    """The greatest of four blocks of columns, and which. As in PyTorch, NaN wins, or else the first."""
    left, right = tl.split(tl.permute(tl.reshape(y, (BLOCK_O, 2, 2, BLOCK_N)), (0, 3, 1, 2)))
    later = (right > left) | (right != right)
    upper, lower = tl.split(tl.where(later, right, left))
    upper_cell, lower_cell = tl.split(later.to(tl.int32))
    below = (lower > upper) | (lower != lower)
    return tl.where(below, lower, upper), tl.where(below, 2 + lower_cell, upper_cell).to(tl.int8)


@triton.jit(do_not_specialize=["images", "in_side", "out_side"])
def _convolve(
    x_at, w_at, y_at, winner_at, sums_at, mean_at, variance_at, bias_at, p0_at, p1_at, p_step, eps, images,
    in_side, out_side, activate: tl.constexpr, HALVES: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr, PAD: tl.constexpr, WINDOW: tl.constexpr,
    TRANSPOSED: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A tile's rows are output channels. Its columns are some images at each cell of a pool's window."""
    BLOCK_N: tl.constexpr = BLOCK_P // (WINDOW * WINDOW)
    blocks: tl.constexpr = (OUTPUTS + BLOCK_O - 1) // BLOCK_O
    output = tl.program_id(0) % blocks * BLOCK_O + tl.arange(0, BLOCK_O)[:, None]
    pixel = tl.program_id(0) // blocks % (out_side * out_side)
    first = tl.program_id(0) // blocks // (out_side * out_side) * BLOCK_N
    top, left = pixel // out_side * WINDOW - PAD, pixel % out_side * WINDOW - PAD
    # The taps that reach into the map.
    tap_top, tap_left = tl.maximum(0, 1 - WINDOW - top), tl.maximum(0, 1 - WINDOW - left)
    across = tl.minimum(SIZE, in_side - left) - tap_left
    taps = (tl.minimum(SIZE, in_side - top) - tap_top) * across

    column = tl.arange(0, BLOCK_P)[:, None]
    image = first + column % BLOCK_N
    down, right = top + column // BLOCK_N // WINDOW, left + column // BLOCK_N % WINDOW
    x_at += ((down * in_side + right) * images + image) * INPUTS
    y = tl.zeros((BLOCK_O, BLOCK_P), tl.float32)
    for index in range((taps * INPUTS + BLOCK_K - 1) // BLOCK_K):
        if INPUTS % BLOCK_K == 0:
            tap = index // (INPUTS // BLOCK_K)
            channel = index % (INPUTS // BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            x_inside, w_inside = image < images, output < OUTPUTS
        else:
            k = index * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            tap, channel = k // INPUTS, k % INPUTS
            x_inside, w_inside = (image < images) & (tap < taps), (output < OUTPUTS) & (tap < taps)
        line = (tap >= across).to(tl.int32) + (tap >= 2 * across).to(tl.int32)
        dy, dx = tap_top + line, tap_left + tap - line * across
        if WINDOW == 2:
            x_inside &= (down + dy >= 0) & (down + dy < in_side) & (right + dx >= 0) & (right + dx < in_side)
        x = tl.load(x_at + ((dy * in_side + dx) * images * INPUTS + channel), x_inside, 0.0)
        if TRANSPOSED:
            place = (channel * SIZE * SIZE + (SIZE * SIZE - 1 - dy * SIZE - dx)) * OUTPUTS + output
        else:
            place = (output * SIZE * SIZE + (dy * SIZE + dx)) * INPUTS + channel
        y = tl.dot(tl.load(w_at + place, w_inside, 0.0), tl.trans(x), y, input_precision="tf32x3")

    image = first + tl.arange(0, BLOCK_N)[None, :]
    row, inside = pixel * images + image, (image < images) & (output < OUTPUTS)
    rounded = y.to(y_at.dtype.element_ty)
    if WINDOW == 2:
        rounded, winner = _pool(rounded, BLOCK_O, BLOCK_N)
        if winner_at is not None:
            tl.store(winner_at + (row * OUTPUTS + output), winner, inside)
    y = rounded.to(tl.float32)
    if activate is None:
        tl.store(y_at + (row * OUTPUTS + output), rounded, inside)
    else:
        mean, variance, bias, p0, p1 = load_channels(
            None, mean_at, variance_at, bias_at, p0_at, p1_at, p_step, output, 0, OUTPUTS
        )
        z = (y - mean) * tl.rsqrt(variance + eps) + bias
        store_activation(y_at, row, output, inside, z, p0, p1, activate, HALVES, OUTPUTS)
    if sums_at is not None:  # Images past the end were loaded as zeros.
        add_to(sums_at + output, tl.sum(y, 1)[:, None], output < OUTPUTS)
        add_to(sums_at + OUTPUTS + output, tl.sum(y * y, 1)[:, None], output < OUTPUTS)


@triton.jit(do_not_specialize=["images", "in_side", "out_side", "splits"])
def _weight_gradient(
    x_at, dy_at, dw_at, images, in_side, out_side, splits, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A tile's rows are output channels, and its columns run over the taps and the input channels."""
    COLUMNS: tl.constexpr = SIZE * SIZE * INPUTS
    PAD: tl.constexpr = (SIZE - 1) // 2
    high: tl.constexpr = (OUTPUTS + BLOCK_O - 1) // BLOCK_O
    wide: tl.constexpr = (COLUMNS + BLOCK_C - 1) // BLOCK_C
    split = tl.program_id(0) // (high * wide)
    output = tl.program_id(0) % high * BLOCK_O + tl.arange(0, BLOCK_O)
    first = tl.program_id(0) // high % wide * BLOCK_C
    column = first + tl.arange(0, BLOCK_C)[None, :]
    dy, dx = column // INPUTS // SIZE - PAD, column // INPUTS % SIZE - PAD
    if INPUTS % BLOCK_C == 0:  # One tap, so the places where it falls on the padding can be left out.
        tap_y, tap_x = first // INPUTS // SIZE - PAD, first // INPUTS % SIZE - PAD
        top, left = tl.maximum(0, -tap_y), tl.maximum(0, -tap_x)
        across = tl.minimum(out_side, in_side - tap_x) - left
        pixels = (tl.minimum(out_side, in_side - tap_y) - top) * across
    else:
        top, left, across, pixels = 0, 0, out_side, out_side * out_side
    steps = pixels * ((images + BLOCK_N - 1) // BLOCK_N)
    each = (steps + splits - 1) // splits
    x_at += ((dy * in_side + dx) * images + tl.arange(0, BLOCK_N)[:, None]) * INPUTS + column % INPUTS
    dy_at += tl.arange(0, BLOCK_N)[:, None] * OUTPUTS + output[None, :]
    dw = tl.zeros((BLOCK_O, BLOCK_C), tl.float32)
    for index in range(split * each, tl.minimum(steps, (split + 1) * each)):
        image, pixel = index // pixels * BLOCK_N, index % pixels
        down, right = top + pixel // across, left + pixel % across
        real = tl.arange(0, BLOCK_N)[:, None] < images - image
        inside = real
        if INPUTS % BLOCK_C != 0:
            reaches = (down + dy >= 0) & (down + dy < in_side) & (right + dx >= 0) & (right + dx < in_side)
            inside = real & reaches & (column < COLUMNS)
        x = tl.load(x_at + ((down * in_side + right) * images + image) * INPUTS, inside, 0.0)
        g_place = ((down * out_side + right) * images + image) * OUTPUTS
        g = tl.load(dy_at + g_place, real & (output[None, :] < OUTPUTS), 0.0)
        dw = tl.dot(tl.trans(g), x, dw, input_precision="tf32x3")
    place = (split * OUTPUTS + output[:, None]) * COLUMNS + column
    tl.store(dw_at + place, dw, (output[:, None] < OUTPUTS) & (column < COLUMNS))


def convolution_tile(inputs: int, outputs: int, size: int, pool: bool) -> Tile:
    rows = block(outputs, 128)
    if rows == 128:
        return Tile(128, 128, 64 if inputs % 64 == 0 else 32, 4, 3)
    return Tile(rows, 256, block(inputs * size * size, 32), 4, 4)


def gradient_tile(inputs: int, outputs: int, size: int) -> tuple[Tile, int]:
    """Also the number of programs to aim for."""
    return Tile(block(outputs, 128), 128, 64, 4, 3), 264


def _launch(
    x: Tensor, weight: Tensor, y: Tensor, pool: bool, transposed: bool, tensors: tuple[Tensor | None, ...],
    after: NormAndActivation | None = None,
) -> Tensor:  # fmt: skip
    (in_side, _, images, inputs), side, size = x.shape, len(y), weight.shape[1]
    outputs, pad = weight.shape[-1 if transposed else 0], size // 2 if transposed else (size - 1) // 2
    tile = convolution_tile(inputs, outputs, size, pool)
    programs = (
        triton.cdiv(images, tile.columns // (4 if pool else 1))
        * side
        * side
        * triton.cdiv(outputs, tile.rows)
    )
    norm = after.arguments() if after else (None,) * 7
    activation = (after.activate, after.halves) if after else (None, 1)
    launch(
        _convolve, programs, x, weight, y, *tensors, *norm, images, in_side, side, *activation, inputs,
        outputs, size, pad, 1 + pool, transposed, *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y


def convolve(
    x: Tensor, weight: Tensor, side: int, pool: bool, sums: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A map of that side, and after a pool its winners. Adds each channel's y and y² to `sums`."""
    y = x.new_empty((side, side, x.shape[2], len(weight)))
    winners = torch.empty_like(y, dtype=torch.int8) if pool and sums is not None else None
    return _launch(x, weight, y, pool, False, (winners, sums)), winners


def convolve_and_activate(
    x: Tensor, weight: Tensor, side: int, pool: bool, after: NormAndActivation
) -> Tensor:
    """A whole layer with fixed statistics, in one kernel."""
    y = x.new_empty((side, side, x.shape[2], after.halves * len(weight)))
    return _launch(x, weight, y, pool, False, (None, None), after)


def input_gradient(x: Tensor, weight: Tensor, dy: Tensor) -> Tensor:
    return _launch(dy, weight, torch.empty_like(x), False, True, (None, None))


def weight_gradient(x: Tensor, weight: Tensor, dy: Tensor) -> Tensor:
    """In fp32, as terms to be summed: (terms, outputs, size x size x inputs)."""
    outputs, size, _, inputs = weight.shape
    (tile, programs), columns = gradient_tile(inputs, outputs, size), size * size * inputs
    tiles = triton.cdiv(outputs, tile.rows) * triton.cdiv(columns, tile.columns)
    steps = len(dy) ** 2 * triton.cdiv(x.shape[2], tile.depth)
    splits = max(1, min(programs // tiles, steps // 8))
    dw = x.new_empty((splits, outputs, columns), dtype=torch.float32)
    launch(
        _weight_gradient, tiles * splits, x, dy, dw, x.shape[2], len(x), len(dy), splits, inputs, outputs,
        size, *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return dw
