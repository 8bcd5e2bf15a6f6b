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

from actlab.kernels import matmul
from actlab.kernels.cpu import constant, fill
from actlab.kernels.library import Library, as_longs, lanes
from actlab.tasks.vision import network
from actlab.tasks.vision.cpu import maps
from actlab.tasks.vision.cpu.maps import channels_first, channels_last

LARGEST_TILE = 7
"""Larger tiles would save more and round worse."""
WIDEST = 2048
TILES = 128
"""About how many tiles a chunk has. Wider layers get more, since each chunk has its own weight gradient."""
MOST_BYTES_APART = 64 << 20
"""Threads that work apart each need room for the transformed filters' gradient."""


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
    if not suits(weight):
        return []
    layer = _Layer(1, side, weight, pool)
    return [layer.library, matmul.library(layer.width), maps.library(layer.width)]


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
    transforms = "\n".join(_transform(name, matrix) for name, matrix in _matrices(tile, size).items())
    template = Path(__file__).with_name("winograd.cpp.in")
    return Library(fill(template, torch.float32, transforms=transforms, widest=WIDEST), width)


class _Layer:
    """One convolution of maps (images, side, side, channels), cut into tiles and chunks.

    The chunks do not depend on the number of threads, and so no result does.
    """

    def __init__(self, images: int, side: int, weight: Tensor, pool: bool) -> None:
        self.images, self.side, self.pool = images, side, pool
        self.outputs, self.inputs, self.size, _ = weight.shape
        self.kept = side - side % 2 if pool else side  # pooling drops an odd last row and column
        self.across = math.ceil(self.kept / LARGEST_TILE)
        tile = math.ceil(self.kept / self.across)
        self.points = (tile + self.size - 1) ** 2
        self.width = lanes(math.gcd(self.inputs, self.outputs))
        self.library = _library(tile, self.size, self.width)
        tiles = TILES * max(1, min(self.inputs, self.outputs) // 256)
        self.chunks = min(images, 2 ** max(0, round(math.log2(images * self.across**2 / tiles))))
        # Cores need not share a cache, so each takes whole chunks, unless that would leave many of them idle.
        threads = torch.get_num_threads()
        busy = self.chunks / (math.ceil(self.chunks / threads) * threads)
        apart = busy >= 0.8 and 4 * self.points * self.inputs * self.outputs <= MOST_BYTES_APART
        self.workers, self.threads = (threads, 1) if apart else (1, threads)

    def room(self, workers: int, tiles: int, channels: int) -> tuple[Tensor, int]:
        """With the step between points: an odd number of cache lines, so as not to compete for the cache."""
        step = (math.ceil(tiles * channels / 16) | 1) * 16
        return torch.empty(workers * self.points * step, dtype=torch.float32, device="cpu"), step

    def filters(self, weight: Tensor) -> tuple[Tensor, int]:
        """From (rows, columns, size, size) to (points, rows, columns)."""
        tiles, step = self.room(1, *weight.shape[:2])
        self.library.call("transform_filters", channels_last(weight), tiles, *weight.shape[:2], step)
        return tiles, step

    def run(
        self, name: str, filters: tuple[Tensor | None, int], x: Tensor, y: Tensor, winners: Tensor | None,
        *more: Tensor | int | None,
    ) -> None:  # fmt: skip
        """Calls "forward" or "backward" in winograd.cpp.in."""
        most, forward = math.ceil(self.images / self.chunks), name == "forward"
        pool = maps.library(self.width).address("pool" if forward else "unpool") if self.pool else 0
        fields = (
            *(self.images, self.side, self.inputs, self.outputs, self.kept, self.across),
            *(self.chunks, self.workers, self.threads),
            *self.room(self.workers, most * self.across**2, self.inputs),
            *self.room(self.workers, most * self.across**2, self.outputs),
            *filters,
            x.new_empty(self.workers * most, self.kept, self.kept, self.outputs) if self.pool else None,
            *(x, y, winners, pool),
        )
        layer = torch.tensor(as_longs(fields), device="cpu")
        self.library.call(name, layer, matmul.library(self.width).address("matmul"), *more)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pool: bool, backward: bool) -> Tensor:
        layer = ctx.layer = _Layer(len(x), x.shape[1], weight, pool)
        side = layer.kept // 2 if pool else layer.kept
        y = x.new_empty(len(x), side, side, len(weight))
        winners = torch.empty_like(y, dtype=torch.int8) if pool and backward else None
        layer.run("forward", layer.filters(weight.transpose(0, 1)), x, y, winners)
        ctx.save_for_backward(x, weight, winners)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None, None]:  # type: ignore[override]
        layer, (x, weight, winners) = ctx.layer, ctx.saved_tensors
        dx = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        filters = (None, 0) if dx is None else layer.filters(weight)
        d_filters = layer.room(layer.workers, layer.inputs, layer.outputs)
        d_weights = x.new_empty(layer.chunks, layer.inputs, layer.size, layer.size, layer.outputs)
        layer.run("backward", filters, x, dy.contiguous(), winners, *d_filters, d_weights, dx)
        d_weight = d_weights.sum(0).permute(3, 0, 1, 2)
        return dx, d_weight.contiguous(memory_format=torch.channels_last), None, None
