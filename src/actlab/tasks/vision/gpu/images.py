"""`augment`'s jitter, resize and move, and the network's normalisation, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actlab.tasks.vision.gpu.launch import launch

CHANNELS = 4
"""The three colours and a zero, so that a pixel is one aligned load."""


@triton.jit
def _round(x):
    """To the nearest whole number, with halves to even as in `torch.round`."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _pixel(pixels_at, inside, contrast, brightness):
    value = tl.load(pixels_at, inside, 0).to(tl.float32)
    return tl.clamp(_round(64 * brightness - 128 * contrast + value * (1 + contrast)), 0.0, 255.0)


@triton.jit
def _source(place, side, whole):
    """For a place that may lie past an edge: the two places to blend, and the second one's weight."""
    place = side - 1 - tl.abs(side - 1 - tl.abs(place))
    exact = tl.maximum((place + 0.5) * (whole / side.to(tl.float32)) - 0.5, 0.0)
    near = exact.to(tl.int32)
    return near, tl.minimum(near + 1, whole - 1), exact - near


@triton.jit(do_not_specialize=["images", "whole", "side"])
def _prepare(
    pixels_at, moves_at, light_at, mean_at, std_at, out_at, images, whole, side, RESIZE: tl.constexpr,
    BLOCK_X: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    across = (side + BLOCK_X - 1) // BLOCK_X
    x = tl.program_id(0) % across * BLOCK_X + tl.arange(0, BLOCK_X)[:, None, None]
    y = tl.program_id(0) // across % side
    image = tl.program_id(0) // across // side * BLOCK_N + tl.arange(0, BLOCK_N)[None, :, None]
    colour = tl.arange(0, 4)[None, None, :]
    real = image < images
    down, right = tl.load(moves_at + image * 3, real, 0), tl.load(moves_at + image * 3 + 1, real, 0)
    mirrored = tl.load(moves_at + image * 3 + 2, real, 0) == 1
    contrast, brightness = 0.0, 0.0
    if light_at is not None:
        contrast, brightness = tl.load(light_at + image, real), tl.load(light_at + images + image, real)
    top, bottom, lower = _source(y + down.to(tl.int32), side, whole)
    left, beside, later = _source(tl.where(mirrored, side - 1 - x, x) + right.to(tl.int32), side, whole)
    inside = real & (x < side) & (colour < 3)
    pixels_at += image * whole * whole * 3 + colour
    if RESIZE:
        above = (1 - later) * _pixel(pixels_at + (top * whole + left) * 3, inside, contrast, brightness)
        above += later * _pixel(pixels_at + (top * whole + beside) * 3, inside, contrast, brightness)
        below = (1 - later) * _pixel(pixels_at + (bottom * whole + left) * 3, inside, contrast, brightness)
        below += later * _pixel(pixels_at + (bottom * whole + beside) * 3, inside, contrast, brightness)
        value = _round((1 - lower) * above + lower * below)
    else:  # Division on a GPU is not exact, so the nearer place is taken.
        place = tl.where(lower > 0.5, bottom, top) * whole + tl.where(later > 0.5, beside, left)
        value = _pixel(pixels_at + place * 3, inside, contrast, brightness)
    mean, std = tl.load(mean_at + colour, colour < 3, 0.0), tl.load(std_at + colour, colour < 3, 1.0)
    value = tl.where(colour < 3, (value * (1 / 255) - mean) * (1 / std), 0.0)
    place = ((y * side + x) * images + image) * 4 + colour
    tl.store(out_at + place, value.to(out_at.dtype.element_ty), real & (x < side))


def prepare(
    pixels: Tensor,
    moves: Tensor,
    light: Tensor | None,
    side: int,
    mean: Tensor,
    std: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Bytes shaped (images, whole, whole, 3), as a map shaped (side, side, images, CHANNELS)."""
    images, whole = pixels.shape[:2]
    out = pixels.new_empty((side, side, images, CHANNELS), dtype=dtype)
    wide, many = 32, 8
    programs = triton.cdiv(side, wide) * side * triton.cdiv(images, many)
    tensors = pixels.contiguous(), moves.contiguous(), light, mean, std, out
    launch(_prepare, programs, *tensors, images, whole, side, side != whole, wide, many)
    return out
