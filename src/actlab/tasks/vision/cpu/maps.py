"""Max-pooling, and the images' moves. Maps here are contiguous and shaped (count, side, side, channels)."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from actlab.kernels.library import Library, lanes, source_beside
from actlab.tasks.vision.network import Network


@cache
def library(width: int) -> Library:
    return Library(source_beside(__file__, "maps.cpp"), width)


def channels_last(x: Tensor) -> Tensor:
    """A map as the network has it, shaped (count, channels, side, side), as the kernels want it."""
    return x.permute(0, 2, 3, 1).contiguous()


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def pool(x: Tensor, y: Tensor, winners: Tensor | None) -> None:
    """Fills `y` from as many of the maps in `x`. `winners` has a byte for each value of `y`."""
    library(lanes(x.shape[3])).call("pool", x, y, winners, len(y), *x.shape[2:])


def unpool(dx: Tensor, dy: Tensor, winners: Tensor) -> None:
    """The gradient of `pool`, but for an odd last row and column."""
    library(lanes(dx.shape[3])).call("unpool", dx, dy, winners, len(dy), *dx.shape[2:])


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        count, side, _, channels = ctx.shape = x.shape
        y = x.new_empty(count, side // 2, side // 2, channels)
        winners = torch.empty_like(y, dtype=torch.int8) if ctx.needs_input_grad[0] else None
        pool(x, y, winners)
        ctx.save_for_backward(winners)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:  # type: ignore[override]
        dx = dy.new_empty(ctx.shape)
        dx[:, -1] = dx[:, :, -1] = 0
        unpool(dx, dy.contiguous(), *ctx.saved_tensors)
        return dx


def moved_images(network: Network, pixels: Tensor, moves: Tensor) -> Tensor:
    """`network.normalise(augment.move(pixels, moves))`."""
    levels = channels_last(network.normalise(torch.arange(256).view(1, 1, -1, 1)))
    images = levels.new_empty(pixels.shape)
    library(lanes()).call("move", pixels.contiguous(), moves.contiguous(), levels, images, *pixels.shape[:2])
    return channels_first(images)
