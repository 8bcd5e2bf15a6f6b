"""The network's convolution with up to five times fewer multiplications, for processors with bf16.

A Fourier transform turns the convolution of a whole map into one matrix product over the channels for each
frequency. Three things make that pay at 3x3:

- With a period of one more than the side, a single row and column of zeros pad both edges.
- Frequencies lie halfway between the usual ones along the height. None is then its own conjugate, so exactly
  half of them describe a real map.
- A complex product takes three real ones: zw = 4/3 Σ Re(zω) Re(wω) ω over the three cube roots ω of one.

Every transform is thus a matrix of cosines. Unlike Winograd's, they hardly magnify rounding errors, so bf16
will do.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.tasks.vision import network

CHUNK = 1 << 22
"""Elements in a chunk of a map that is convolved directly, so that it is pooled while still in the cache."""
FEWEST, IMAGES = 200, 500
"""The fewest and the usual images in a chunk that is transformed. Each chunk reads all the filters."""


def convolve(x: Tensor, weight: Tensor, pool: bool) -> Tensor:
    """`network.convolve`, for square maps."""
    (outputs, inputs), side = weight.shape[:2], x.shape[-1]
    # With few images, few channels or a large map, the transforms cost more than they save.
    wide = inputs * outputs >= (4096 if side < 8 else 8192)
    if weight.shape[-1] == 3 and len(x) >= FEWEST and side <= 16 and wide:
        return transformed(x, weight, pool)
    if not pool:
        return network.convolve(x, weight, pool)
    parts = _cut(x, CHUNK / (side * side * outputs))
    return _join([network.convolve(part, weight, pool) for part in parts])


def transformed(x: Tensor, weight: Tensor, pool: bool) -> Tensor:
    (outputs, inputs), side = weight.shape[:2], x.shape[-1]
    kept = side - side % 2 if pool else side  # pooling would drop an odd last row and column
    down, along, to_filter, back_along, back_down = _matrices(side, kept, x.dtype)
    filters = (to_filter @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(-1, inputs, outputs)
    rows, parts = len(down) // 2, []
    for part in _cut(x, IMAGES):
        maps = _Swap.apply(part.permute(0, 2, 3, 1).flatten(1, 2))  # (places, images, channels)
        waves = _times(along, _times(down, maps, 1), rows)
        products = torch.bmm(waves.view(-1, len(part), inputs), filters)
        y = _times(back_down, _times(back_along, products, rows), 1)
        if pool:  # each pair of rows passes as an image, since the gradient takes a thread for each image
            y = F.max_pool2d(y.view(kept // 2, 2, kept, -1).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        y = _Swap.apply(y.view(-1, len(part), outputs)).unflatten(1, (side // 2 if pool else side, -1))
        parts.append(y.permute(0, 3, 1, 2))
    return _join(parts)


class _Swap(torch.autograd.Function):
    """Exchanges the first two dimensions in memory, for the gradient too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad.transpose(0, 1).contiguous()


def _cut(x: Tensor, size: float) -> Sequence[Tensor]:
    """Nearly equal chunks of about `size` images. Even a lone chunk's gradient would be copied."""
    count = round(len(x) / size)
    return x.chunk(count) if count > 1 else [x]


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _times(matrix: Tensor, x: Tensor, blocks: int) -> Tensor:
    """Multiplies each of the equal `blocks` that `x` is cut into."""
    return torch.bmm(matrix.expand(blocks, -1, -1), x.view(blocks, matrix.shape[1], -1))


@cache
def _matrices(side: int, kept: int, dtype: torch.dtype) -> list[Tensor]:
    """The input's transforms down and along the map, the filter's, and the output's along and down."""
    period = side + 1
    vertical = 2 * math.pi / period * (torch.arange((period + 1) // 2, dtype=torch.float64) + 0.5)
    horizontal = 2 * math.pi / period * torch.arange(period, dtype=torch.float64)
    phases = 2 * math.pi / 3 * torch.arange(3, dtype=torch.float64)

    def factors(places: Tensor) -> tuple[Tensor, Tensor]:
        """cos(a + b) as cos a cos b - sin a sin b. Both are shaped (frequencies, 2, places)."""
        a = vertical[:, None] * places
        b = (horizontal[:, None, None] * places + phases[:, None]).flatten(0, 1)
        return torch.stack([a.cos(), a.sin()], 1), torch.stack([b.cos(), -b.sin()], 1)

    down, along = factors(torch.arange(side))
    back_down, back_along = factors(-torch.arange(kept))
    taps_down, taps_along = factors(1 - torch.arange(3))
    taps_down *= 2 * (4 / 3) / period**2  # each frequency stands for its conjugate too,
    if period % 2:
        taps_down[-1] /= 2  # except the last of an odd period
    to_filter = torch.einsum("uph,vpw->uvhw", taps_down, taps_along).reshape(-1, 9)
    matrices = (
        down.flatten(0, 1),
        along.flatten(1),
        to_filter,
        back_along.flatten(1).T,
        back_down.flatten(0, 1).T,
    )
    return [matrix.to(dtype).contiguous() for matrix in matrices]
