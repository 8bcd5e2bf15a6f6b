"""The network's convolution in fp32, with up to five times fewer multiplications.

Winograd's minimal filtering (Lavin and Gray, arXiv 1509.09308) cuts a map into tiles of m x m outputs. Linear
transforms turn a tile's convolution with r x r filters into (m + r - 1)² independent matrix products over the
channels. Images go through a chunk at a time and are pooled at once, so their tiles stay in the cache.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from actlab.kernels import matmul as products
from actlab.kernels.cpu import constant, fill
from actlab.kernels.library import Library, lanes
from actlab.kernels.matmul import matmul
from actlab.tasks.vision import network
from actlab.tasks.vision.cpu import maps
from actlab.tasks.vision.cpu.maps import channels_first, channels_last

LARGEST_TILE = 7
"""Larger tiles would save more and round worse."""
WIDEST = 2048
TILES = 100
"""About how many tiles a chunk has for each thread."""


def convolve(x: Tensor, weight: Tensor, pool: bool) -> Tensor:
    """`network.convolve`, which is left to do, or to refuse, what the kernels cannot take."""
    if not suits(weight) or x.shape[1:3] != (weight.shape[1], x.shape[3]):
        return network.convolve(x, weight, pool)
    backward = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return channels_first(_Convolution.apply(channels_last(x), weight, pool, backward))


def suits(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and all(lanes(n) >= 4 and n <= WIDEST for n in weight.shape[:2])


def libraries(weight: Tensor, side: int, pool: bool) -> list[Library]:
    """What `convolve` will call."""
    size, widths = weight.shape[-1], map(lanes, weight.shape[:2] if suits(weight) else ())
    tile = _Tiling(side, size, pool).tile
    return [
        library
        for width in widths
        for library in (_library(tile, size, width), products.library(width), maps.library(width))
    ]


def _matrices(tile: int, size: int) -> dict[str, Tensor]:
    """What takes a line of the input, of a filter and of the output's gradient to its values at the points.

    Points are cotangents of evenly spaced angles, which round well: pairs p and -p, perhaps 0, and infinity.
    """
    count = tile + size - 1
    positive = [1 / math.tan(math.pi * step / count) for step in range(1, (count + 1) // 2)]
    finite = [sign * point for point in positive for sign in (1, -1)] + [0.0] * (1 - count % 2)

    def evaluate(terms: int) -> Tensor:
        powers = torch.vander(torch.tensor(finite, dtype=torch.float64), terms, increasing=True)
        return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])

    return {"input": evaluate(count).inverse().T, "filter": evaluate(size), "output": evaluate(tile)}


def _transform(name: str, matrix: Tensor) -> str:
    """The matrix and its adjoint in C++. The rows for p and -p share their even and their odd terms."""
    rows, (points, window) = matrix.tolist(), matrix.shape
    paired = (points - 1) // 2 * 2

    def total(terms: list[tuple[float, str]]) -> str:
        code = ""
        for factor, value in terms:
            if abs(factor) > 1e-9:
                factors = f"{constant(factor)}, {value}"
                code = f"fused({factors}, {code})" if code else f"{constant(factor)} * {value}"
        return code or "Floats{}"

    def butterfly(target: str, source: str) -> list[str]:
        return [
            f"{target}[{i}] = {source}[{i & ~1}] {'+-'[i % 2]} {source}[{i | 1}];"
            if i < paired
            else f"{target}[{i}] = {source}[{i}];"
            for i in range(points)
        ]

    parts = [[x * (i >= paired or i % 2 == j % 2) for j, x in enumerate(rows[i & ~1 if i < paired else i])]
             for i in range(points)]  # fmt: skip
    apply = [f"t[{i}] = {total([(parts[i][j], f'x[{j}]') for j in range(window)])};" for i in range(points)]
    adjoint = [f"x[{j}] = {total([(parts[i][j], f't[{i}]') for i in range(points)])};" for j in range(window)]
    return "\n".join([
        f"struct {name} {{ static constexpr int WINDOW = {window}, POINTS = {points};",
        "INLINE void apply(const Floats* x, Floats* y) {", "Floats t[POINTS];", *apply, *butterfly("y", "t"),
        "}",
        "INLINE void adjoint(const Floats* y, Floats* x) { Floats t[POINTS];", *butterfly("t", "y"), *adjoint,
        "}};",
    ])  # fmt: skip


@cache
def _library(tile: int, size: int, width: int) -> Library:
    transforms = [
        f"{_transform(name, matrix)}\nEXPORT({name}, {(size - 1) * (name == 'input')})"
        for name, matrix in _matrices(tile, size).items()
    ]
    template = Path(__file__).with_name("winograd.cpp.in")
    return Library(fill(template, torch.float32, transforms="\n".join(transforms), widest=WIDEST), width)


class _Tiling:
    """Moves maps (count, side, side, channels) to and from tiles (points, tiles, channels).

    A map's kind is "input", "output" or "filter". Filters have one of their channels in the count's place.
    """

    def __init__(self, side: int, size: int, pool: bool) -> None:
        self.size, self.kept = (
            size,
            side - side % 2 if pool else side,
        )  # pooling drops an odd last row and column
        self.across = math.ceil(self.kept / LARGEST_TILE)
        self.tile = math.ceil(self.kept / self.across)
        self.points = (self.tile + size - 1) ** 2
        self.chunk = max(1, TILES // self.across**2) * min(torch.get_num_threads(), 16)

    def empty(self, tiles: int, channels: int) -> Tensor:
        """Points lie an odd number of cache lines apart, so that they do not compete for a place there."""
        step = (math.ceil(tiles * channels / 16) | 1) * 16
        room = torch.empty(self.points * step, dtype=torch.float32, device="cpu")
        return room.as_strided((self.points, tiles, channels), (step, channels, 1))

    def run(self, direction: str, kind: str, x: Tensor, tiles: Tensor) -> None:
        """Gathers `tiles` from the maps in `x`, or scatters them there, which is the adjoint."""
        across, pad = 1 if kind == "filter" else self.across, (self.size - 1) // 2 * (kind == "input")
        shape = tiles.shape[1] // across**2, *x.shape[2:], across, self.tile, pad, *tiles.stride()[:2]
        _library(self.tile, self.size, lanes(x.shape[3])).call(f"{direction}_{kind}", x, tiles, *shape)

    def filters(self, weight: Tensor) -> Tensor:
        """From (rows, columns, size, size) to (points, rows, columns)."""
        tiles = self.empty(*weight.shape[:2])
        self.run("gather", "filter", channels_last(weight), tiles)
        return tiles

    def chunks(self, x: Tensor, outputs: int) -> Any:
        """Each chunk's images, and room for their tiles before and after the filters, and their output."""
        size = math.ceil(len(x) / math.ceil(len(x) / self.chunk))
        before, after = (self.empty(size * self.across**2, each) for each in (x.shape[3], outputs))
        unpooled = x.new_empty(size, self.kept, self.kept, outputs)
        for start in range(0, len(x), size):
            if (tiles := (len(x) - start) * self.across**2) < before.shape[1]:
                before, after = before[:, :tiles], after[:, :tiles]
            yield slice(start, start + size), before, after, unpooled


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pool: bool, backward: bool) -> Tensor:
        tiling = ctx.tiling = _Tiling(x.shape[1], weight.shape[-1], pool)
        filters, side = tiling.filters(weight.transpose(0, 1)), tiling.kept // 2 if pool else tiling.kept
        y = x.new_empty(len(x), side, side, len(weight))
        winners = torch.empty_like(y, dtype=torch.int8) if pool and backward else None
        for images, before, after, unpooled in tiling.chunks(x, len(weight)):
            tiling.run("gather", "input", x[images], before)
            matmul(before, filters, after)
            tiling.run("scatter", "output", unpooled if pool else y[images], after)
            if pool:
                maps.pool(unpooled, y[images], None if winners is None else winners[images])
        ctx.save_for_backward(x, weight, winners)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None, None]:  # type: ignore[override]
        tiling, (x, weight, winners), dy = ctx.tiling, ctx.saved_tensors, dy.contiguous()
        dx, filters = (
            (torch.empty_like(x), tiling.filters(weight)) if ctx.needs_input_grad[0] else (None, None)
        )
        d_filters = tiling.empty(x.shape[3], len(weight))
        for images, before, after, unpooled in tiling.chunks(x, len(weight)):
            if winners is not None:
                maps.unpool(unpooled, dy[images], winners[images])
            tiling.run("gather", "output", dy[images] if winners is None else unpooled, after)
            tiling.run("gather", "input", x[images], before)  # again: quicker than a trip to memory and back
            matmul(before.mT, after, d_filters, add=images.start > 0)
            if dx is not None and filters is not None:
                matmul(after, filters, before)
                tiling.run("scatter", "input", dx[images], before)
        d_weight = x.new_empty(x.shape[3], tiling.size, tiling.size, len(weight))
        tiling.run("scatter", "filter", d_weight, d_filters)
        return dx, d_weight.permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last), None, None
