"""The products on an NVIDIA GPU, for one token. Nothing is read back, so a CUDA graph can capture them."""

from typing import Any

import torch
from torch import Tensor

from actlab.kernels import gpu
from actlab.models.accelerate.weights import UnitWeights

EAGER_BYTES = 1 << 28
"""Outside a CUDA graph, an H100 reads a smaller weight in about the time that Python takes to skip it."""
_PARTS = 32


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Products:
    """As `cpu.Products`."""

    most_projected = most_combined = 1

    def __init__(self, dtype: torch.dtype) -> None:
        if reason := gpu.missing():
            raise RuntimeError(reason)
        from actlab.models.accelerate import triton_kernels

        self._kernels = triton_kernels

    def pays(self, weight: Tensor) -> bool:
        return weight.nbytes >= EAGER_BYTES or is_capturing(weight)

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
        with torch.cuda.device(arguments[0].get_device()):
            getattr(self._kernels, name)[grid](*arguments, **constants)

    def project(self, x: Tensor, weights: UnitWeights, bias: Tensor | None, factor: Tensor | None) -> Tensor:
        units, width = weights.rows.shape
        y = x.new_empty((*x.shape[:-1], units))
        screen = (weights.codes, weights.bounds) if factor is None else (None, None)
        arguments = x, weights.rows, bias, factor, *screen, y, min(weights.largest_input, 1e38)
        sizes = {"UNITS": units, "WIDTH": width, "TALL": 8, "WIDE": 512}
        self.launch("project", (-(-units // 8),), *arguments, weights.largest_bias, **sizes)
        return y

    def combine(self, hidden: Tensor, weights: UnitWeights, bias: Tensor | None) -> Tensor | None:
        units, width = weights.rows.shape
        sums = hidden.new_empty((_PARTS, width), dtype=torch.float32)
        y = hidden.new_empty((*hidden.shape[:-1], width))
        sizes = {"UNITS": units, "WIDTH": width, "PART": 64 * -(-units // (64 * _PARTS)), "TALL": 64}
        self.launch("sum_parts", (-(-width // 64), _PARTS), hidden, weights.rows, sums, **sizes, WIDE=64)
        self.launch("finish", (-(-width // 64),), sums, bias, y, WIDTH=width, PARTS=_PARTS, WIDE=64)
        return y
