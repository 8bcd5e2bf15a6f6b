"""Batch norm, the shortcut's sum and the activation: one pass forward, and two backward."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actlab.tasks.vision.gpu.launch import block, launch

SUMS = 6
"""Rows of a layer's per-channel sums: y and y², dz and dz·ŷ, and the gradients of the two parameters."""
TILES = {"forward": (4096, 1, 4), "sums": (2048, 8, 4), "backward": (2048, 2, 4)}
"""For each kernel: elements in a tile, tiles for each program, and warps."""


class NormAndActivation(NamedTuple):
    """What follows a convolution: `activate((y - mean) / sqrt(variance + eps) + bias, p0, p1)`."""

    mean: Tensor
    variance: Tensor
    bias: Tensor
    p0: Tensor
    p1: Tensor
    """The activation's parameters, with one value or one for each channel. Spare ones may be any tensor."""
    eps: float
    momentum: float
    activate: Any
    differentiate: Any
    """See `kernels.gpu.device_function`."""
    halves: int
    """2 for a concat activation."""

    def arguments(self) -> tuple[Any, ...]:
        return *self[:5], int(self.p0.numel() > 1), self.eps


@triton.jit
def load_channels(
    sums_at, mean_at, variance_at, bias_at, p0_at, p1_at, p_step, channel, rows, CHANNELS: tl.constexpr
):
    """Each channel's mean, variance, bias and parameters. With `sums_at`, the statistics are the batch's."""
    inside = channel < CHANNELS
    if sums_at is None:
        mean = tl.load(mean_at + channel, inside, 0.0)
        variance = tl.load(variance_at + channel, inside, 1.0)
    else:
        share = 1.0 / rows.to(tl.float64)
        first = tl.load(sums_at + channel, inside, 0.0) * share
        second = tl.load(sums_at + CHANNELS + channel, inside, 1.0) * share
        mean = first.to(tl.float32)
        variance = (second - first * first).to(tl.float32)
        variance = tl.where(variance < 0, 0.0, variance)
    bias = tl.load(bias_at + channel, inside, 0.0)
    p0 = tl.load(p0_at + channel * p_step, inside, 0.0)
    p1 = tl.load(p1_at + channel * p_step, inside, 0.0)
    return mean, variance, bias, p0, p1


@triton.jit
def store_activation(
    out_at, row, channel, inside, z, p0, p1, activate: tl.constexpr, HALVES: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    out_at += row * (HALVES * CHANNELS) + channel
    tl.store(out_at, activate(z, p0, p1).to(out_at.dtype.element_ty), inside)
    if HALVES == 2:
        tl.store(out_at + CHANNELS, activate(-z, p0, p1).to(out_at.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    y_at, residual_at, out_at, sums_at, mean_at, variance_at, bias_at, p0_at, p1_at, p_step, eps, momentum,
    rows, activate: tl.constexpr, HALVES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    band = tl.program_id(0) // across
    channel = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    mean, variance, bias, p0, p1 = load_channels(
        sums_at, mean_at, variance_at, bias_at, p0_at, p1_at, p_step, channel, rows, CHANNELS
    )
    scale = tl.rsqrt(variance + eps)
    for index in range(ROUNDS):
        row = (band * ROUNDS + index) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
        inside = (row < rows) & (channel < CHANNELS)
        z = (tl.load(y_at + (row * CHANNELS + channel), inside).to(tl.float32) - mean) * scale + bias
        if residual_at is not None:
            z += tl.load(residual_at + (row * CHANNELS + channel), inside).to(tl.float32)
        store_activation(out_at, row, channel, inside, z, p0, p1, activate, HALVES, CHANNELS)
    if sums_at is not None:
        mine = band * CHANNELS + channel < CHANNELS  # the first band alone
        old_mean, old_variance = tl.load(mean_at + channel, mine), tl.load(variance_at + channel, mine)
        tl.debug_barrier()  # several threads read each value, and one of them writes it
        unbiased = variance * (rows / (rows - 1.0))
        tl.store(mean_at + channel, old_mean + momentum * (mean - old_mean), mine)
        tl.store(variance_at + channel, old_variance + momentum * (unbiased - old_variance), mine)


@triton.jit(do_not_specialize=["rows", "images", "side"])
def _backward(
    y_at, residual_at, g_at, dy_at, dz_at, winner_at, grads_at, totals_at, sums_at, mean_at, variance_at,
    bias_at, p0_at, p1_at, p_step, eps, rows, images, side, differentiate: tl.constexpr, HALVES: tl.constexpr,
    PARAMETERS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr,
    ROUNDS: tl.constexpr,
):  # fmt: skip
    """Without `dy_at`, adds up `totals_at`. With it, uses those totals to write the gradients."""
    across: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    band = tl.program_id(0) // across
    channel = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    real = channel < CHANNELS
    mean, variance, bias, p0, p1 = load_channels(
        sums_at, mean_at, variance_at, bias_at, p0_at, p1_at, p_step, channel, rows, CHANNELS
    )
    scale = tl.rsqrt(variance + eps)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    along, total_p0, total_p1 = total, total, total
    if dy_at is not None:
        bias_grad = tl.load(totals_at + channel, real, 0.0).to(tl.float32)
        tl.store(grads_at + channel, bias_grad, band * CHANNELS + channel < CHANNELS)
        mean_dz = bias_grad / rows
        mean_along = tl.load(totals_at + CHANNELS + channel, real, 0.0).to(tl.float32) / rows
    for index in range(ROUNDS):
        row = (band * ROUNDS + index) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
        inside, place = (row < rows) & real, row * CHANNELS + channel
        normal = (tl.load(y_at + place, inside, 0.0).to(tl.float32) - mean) * scale
        z = normal + bias
        if residual_at is not None:
            z += tl.load(residual_at + place, inside, 0.0).to(tl.float32)
        g_row = g_at + (row * (HALVES * CHANNELS) + channel)
        dz, dp0, dp1 = differentiate(z, tl.load(g_row, inside, 0.0).to(tl.float32), p0, p1)
        if HALVES == 2:
            other = differentiate(-z, tl.load(g_row + CHANNELS, inside, 0.0).to(tl.float32), p0, p1)
            dz, dp0, dp1 = dz - other[0], dp0 + other[1], dp1 + other[2]
        if dy_at is None:
            dz = tl.where(inside, dz, 0.0)
            total += dz
            along += dz * normal
            if PARAMETERS > 0:
                total_p0 += tl.where(inside, dp0, 0.0)
            if PARAMETERS > 1:
                total_p1 += tl.where(inside, dp1, 0.0)
        else:
            if dz_at is not None:
                tl.store(dz_at + place, dz.to(dz_at.dtype.element_ty), inside)
            dy = (scale * (dz - mean_dz - normal * mean_along)).to(dy_at.dtype.element_ty)
            if winner_at is None:
                tl.store(dy_at + place, dy, inside)
            else:
                winner = tl.load(winner_at + tl.max_contiguous(place, (1, 8)), inside, 0)  # laid out as dy
                pixel, image = row // images, row % images
                corner = pixel // side * (4 * side) + pixel % side * 2
                for cell in tl.static_range(4):
                    target = (corner + cell // 2 * 2 * side + cell % 2) * images + image
                    tl.store(dy_at + (target * CHANNELS + channel), tl.where(winner == cell, dy, 0.0), inside)
    if dy_at is None:
        add_to(totals_at + channel, tl.sum(total, 0)[None, :], real)
        add_to(totals_at + CHANNELS + channel, tl.sum(along, 0)[None, :], real)
        if PARAMETERS > 0:
            add_to(totals_at + 2 * CHANNELS + channel, tl.sum(total_p0, 0)[None, :], real)
        if PARAMETERS > 1:
            add_to(totals_at + 3 * CHANNELS + channel, tl.sum(total_p1, 0)[None, :], real)


@triton.jit
def add_to(sums_at, values, inside):
    """In fp64, so that the order in which programs arrive makes no difference that fp32 can see."""
    tl.atomic_add(sums_at, values.to(tl.float64), inside, sem="relaxed")


def _tiling(kernel: str, y: Tensor) -> tuple[int, dict[str, int]]:
    """The number of programs, and the constants."""
    (elements, rounds, warps), channels = TILES[kernel], y.shape[-1]
    wide = block(channels, 64)
    programs = triton.cdiv(y.numel() // channels, elements // wide * rounds) * triton.cdiv(channels, wide)
    shape = {"CHANNELS": channels, "BLOCK_C": wide, "BLOCK_R": elements // wide, "ROUNDS": rounds}
    return programs, shape | {"num_warps": warps}


def forward(y: Tensor, after: NormAndActivation, sums: Tensor | None, residual: Tensor | None) -> Tensor:
    """The activations. Given the `sums` that the convolution left, uses them and moves the running ones."""
    out = y.new_empty((*y.shape[:-1], after.halves * y.shape[-1]))
    programs, constants = _tiling("forward", y)
    arguments = y, residual, out, sums, *after.arguments(), after.momentum, y.numel() // y.shape[-1]
    launch(_forward, programs, *arguments, after.activate, after.halves, **constants)
    return out


class Saved(NamedTuple):
    """What a layer's backward pass needs."""

    y: Tensor
    after: NormAndActivation
    sums: Tensor
    """Shaped (SUMS, channels), in fp64."""
    batch_statistics: bool
    parameters: int
    residual: Tensor | None = None
    winners: Tensor | None = None
    """After a pool, which of its four inputs each element is, from 0 to 3."""


def _launch_backward(kernel: str, saved: Saved, g: Tensor, *tensors: Tensor | None) -> None:
    (side, _, images, channels), after = saved.y.shape, saved.after
    programs, constants = _tiling(kernel, saved.y)
    sums = saved.sums[2:], saved.sums if saved.batch_statistics else None
    arguments = saved.y, saved.residual, g, *tensors, *sums, *after.arguments()
    sizes = saved.y.numel() // channels, images, side
    launch(
        _backward,
        programs,
        *arguments,
        *sizes,
        after.differentiate,
        after.halves,
        saved.parameters,
        **constants,
    )


def sum_gradients(saved: Saved, g: Tensor) -> None:
    """Fills the last four rows of `saved.sums`, from the activations' gradient `g`."""
    _launch_backward("sums", saved, g, None, None, None, None)


def backward(saved: Saved, g: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradients of the convolution's output before its pool, of the residual and of the bias."""
    sum_gradients(saved, g)
    side, _, images, channels = saved.y.shape
    side *= 1 if saved.winners is None else 2
    dy = saved.y.new_empty((side, side, images, channels))
    dz = None if saved.residual is None else torch.empty_like(saved.y)
    bias_grad = torch.empty_like(saved.after.bias)
    _launch_backward("backward", saved, g, dy, dz, saved.winners, bias_grad)
    return dy, dz, bias_grad
