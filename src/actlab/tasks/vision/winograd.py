"""The network's convolution with up to five times fewer multiplications, for processors without bf16.

Winograd's minimal filtering cuts a map into tiles of m x m outputs. A linear transform turns the 3x3
convolution of a tile into (m + 2)² independent matrix products over the channels. Images go through a chunk
at a time and are pooled at once, so the whole batch's large map never exists.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.tasks.vision import network

POINTS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, -0.25)
"""Where the polynomials are evaluated, besides infinity. More points would save more and round worse."""
CHUNK = 1 << 22
"""Elements in a chunk's largest intermediate."""


def convolve(x: Tensor, weight: Tensor, pool: bool) -> Tensor:
    """`network.convolve`, for square fp32 maps."""
    training = torch.is_grad_enabled()
    # With few channels the transforms cost more than they save. Training uses each transform twice.
    if (
        weight.shape[-1] != 3
        or x.shape[-1] < 2
        or len(weight) * weight.shape[1] < (1024 if training else 8192)
    ):
        return network.convolve(x, weight, pool)
    return _Convolution.apply(x, weight, pool, training)


@cache
def _matrices(m: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of the input, the filter and the output along one side of a tile of `m` outputs."""
    points = torch.tensor(POINTS[: m + 1], dtype=torch.float64)

    def evaluate(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([torch.vander(points, terms, increasing=True), at_infinity])

    inputs, filters, outputs = evaluate(m + 2).inverse().T, evaluate(3), evaluate(m).T
    return inputs.to(dtype).contiguous(), filters.to(dtype), outputs.to(dtype).contiguous()


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Applies `matrix` along both sides of tiles shaped (side², rows, channels)."""
    new, old = matrix.shape
    half = (matrix @ tiles.view(old, -1)).view(new, old, -1)
    return torch.bmm(matrix.expand(new, new, old), half).view(new * new, *tiles.shape[1:])


class _Tiling:
    """Moves images (count, side, side, channels) to and from tiles (tile side², rows, channels)."""

    def __init__(self, side: int, pool: bool) -> None:
        self.side = side
        self.kept = side - side % 2 if pool else side  # pooling would drop an odd last row and column
        self.across = math.ceil(self.kept / (len(POINTS) - 1))
        self.m = math.ceil(self.kept / self.across)
        self.covered = self.across * self.m

    def cut_input(self, x: Tensor) -> Tensor:
        """Overlapping tiles of the zero-padded input."""
        k, after = self.m + 2, self.covered + 1 - self.side
        tiles = F.pad(x, (0, 0, 1, after, 1, after)).unfold(1, k, self.m).unfold(2, k, self.m)
        return tiles.permute(4, 5, 0, 1, 2, 3).contiguous().view(k * k, -1, x.shape[-1])

    def join_input(self, tiles: Tensor) -> Tensor:
        """The adjoint of `cut_input`: overlaps add up."""
        m, across, channels = self.m, self.across, tiles.shape[-1]
        tiles = tiles.view(m + 2, m + 2, -1, across, across, channels).permute(2, 3, 0, 4, 1, 5)
        grid = tiles.new_zeros(len(tiles), across + 1, m, across + 1, m, channels)
        grid[:, :-1, :, :-1] = tiles[:, :, :m, :, :m]
        grid[:, 1:, :2, :-1] += tiles[:, :, m:, :, :m]
        grid[:, :-1, :, 1:, :2] += tiles[:, :, :m, :, m:]
        grid[:, 1:, :2, 1:, :2] += tiles[:, :, m:, :, m:]
        return grid.flatten(3, 4).flatten(1, 2)[:, 1 : self.side + 1, 1 : self.side + 1]

    def join_output(self, tiles: Tensor) -> Tensor:
        tiles = tiles.view(self.m, self.m, -1, self.across, self.across, tiles.shape[-1]).permute(
            2, 3, 0, 4, 1, 5
        )
        return tiles.reshape(len(tiles), self.covered, self.covered, -1)[:, : self.kept, : self.kept]

    def cut_output(self, y: Tensor) -> Tensor:
        """The adjoint of `join_output`."""
        if extra := self.covered - self.kept:
            y = F.pad(y, (0, 0, 0, extra, 0, extra))
        tiles = y.view(len(y), self.across, self.m, self.across, self.m, -1).permute(2, 4, 0, 1, 3, 5)
        return tiles.contiguous().view(self.m**2, -1, y.shape[-1])


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pool: bool, training: bool) -> Tensor:
        tiling = _Tiling(x.shape[-1], pool)
        to_input, to_filter, to_output = _matrices(tiling.m, x.dtype)
        filters = _transform(to_filter, weight.permute(2, 3, 1, 0).contiguous().flatten(0, 1))
        chunk = max(1, CHUNK // (len(filters) * tiling.across**2 * max(weight.shape[:2])))
        side = tiling.kept // 2 if pool else tiling.kept
        out = x.new_empty(len(x), side, side, len(weight))
        saved = []
        for images, target in zip(_channels_last(x).split(chunk), out.split(chunk), strict=True):
            tiles = _transform(to_input, tiling.cut_input(images))
            y = tiling.join_output(_transform(to_output, tiles @ filters))
            winners = None
            if pool:
                y = _channels_first(y).contiguous(memory_format=torch.channels_last)
                y, winners = F.max_pool2d(y, 2, return_indices=True)
                y = _channels_last(y)
            target.copy_(y)
            if training:
                saved += [tiles, winners]
        ctx.save_for_backward(filters, *saved)
        ctx.tiling, ctx.chunk = tiling, chunk
        return _channels_first(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None, None]:  # type: ignore[override]
        tiling, (filters, *saved) = ctx.tiling, ctx.saved_tensors
        to_input, to_filter, to_output = _matrices(tiling.m, grad.dtype)
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_filters = torch.zeros_like(filters)
        shape = len(grad), tiling.side, tiling.side, filters.shape[1]
        grad_x = grad.new_empty(shape) if ctx.needs_input_grad[0] else None
        for start, tiles, winners in zip(
            range(0, len(grad), ctx.chunk), saved[::2], saved[1::2], strict=True
        ):
            y = grad[start : start + ctx.chunk]
            if winners is not None:
                y = F.max_unpool2d(y, winners, (2, 2))
            products = _transform(to_output.T, tiling.cut_output(_channels_last(y)))
            grad_filters.baddbmm_(tiles.mT, products)
            if grad_x is not None:
                grad_x[start : start + ctx.chunk] = tiling.join_input(
                    _transform(to_input.T, products @ filters.mT)
                )
        grad_weight = _transform(to_filter.T, grad_filters).unflatten(0, (3, 3)).permute(3, 2, 0, 1)
        return None if grad_x is None else _channels_first(grad_x), grad_weight, None, None
