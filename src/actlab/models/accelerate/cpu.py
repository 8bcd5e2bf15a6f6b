"""The products on a CPU: products.cpp.in, and the rules for when it beats PyTorch's dense ones."""

import struct
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.kernels import cpu
from actlab.kernels.program import DTYPES
from actlab.models.accelerate.weights import UnitWeights

_PROJECTION, _COMBINATION, _STRETCH = (struct.Struct(fields).pack for fields in ("10q2d", "8q", "2q"))
_MOST_NONZERO = 0.6
"""The share of a block's units above which skipping the rest saves less than it costs."""

_IS_NATIVE = {
    torch.bfloat16: getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool),
    torch.float16: getattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", bool),
}
EMULATED = tuple(dtype for dtype, is_native in _IS_NATIVE.items() if not is_native())
"""The dtypes whose matrices PyTorch multiplies with loops of its own, for want of instructions."""


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def combine_in_fp32(hidden: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """`hidden @ rows + bias`. With this layout, PyTorch's emulated product is tens of times slower."""
    flat, step = hidden.reshape(-1, len(rows)), max((1 << 20) // rows.shape[1], 1)
    if torch.compiler.is_compiling():
        flat, rows = flat.float(), rows.float()
        y = (flat.T * rows).sum(0) if flat.shape[0] == 1 else flat @ rows  # The first fuses into one pass.
        return (y if bias is None else y + bias).to(hidden.dtype).view(*hidden.shape[:-1], rows.shape[1])
    y = F.linear(flat[:, :step].float(), rows[:step].float().T, None if bias is None else bias.float())
    for start in range(step, len(rows), step):
        y.addmm_(flat[:, start : start + step].float(), rows[start : start + step].float())
    return y.to(hidden.dtype).view(*hidden.shape[:-1], rows.shape[1])


class Products:
    """Inputs are contiguous, and shaped (..., width) or (..., units)."""

    most_projected = 8
    """Tokens. Beyond that a dense product is limited by arithmetic, which the screen does not save."""
    most_combined = 64

    def __init__(self, dtype: torch.dtype) -> None:
        if reason := cpu.missing():
            raise RuntimeError(reason)
        self._library = cpu.load(
            cpu.fill(Path(__file__).with_name("products.cpp.in"), dtype, element=DTYPES[dtype])
        )
        is_half = dtype.itemsize == 2
        is_quick = is_half and dtype not in EMULATED
        if is_quick:  # PyTorch then multiplies a few tokens as quickly as one.
            self.most_projected = 1
        # How many times over `combine` may read the weight's size before a dense product is quicker: with the
        # usual layout, and with the transposed one.
        self._usual_passes = 0.9 if is_quick else 8 if is_half else 2
        self._passes = 8 if is_half else 4

    def is_worth_skipping(self, hidden: Tensor) -> bool:
        """Whether a block with these hidden units beats one that was never accelerated."""
        size, units = hidden.numel(), hidden.shape[-1]
        if size > self.most_combined * units:
            return False
        count = self._library.count_nonzero(_STRETCH(hidden.data_ptr(), size))
        return count <= min(_MOST_NONZERO * size, self._usual_passes * units)

    def pays(self, weight: Tensor) -> bool:
        return True

    def project(self, x: Tensor, weights: UnitWeights, bias: Tensor | None, factor: Tensor | None) -> Tensor:
        """`x @ rows.T + bias`. It may give 0 where `factor` is 0 or, without one, for a negative value."""
        units, width = weights.rows.shape
        y = x.new_empty((*x.shape[:-1], units))
        codes = weights.codes if factor is None else None
        addresses = map(_address, (x, weights.rows, bias, factor, codes, weights.bounds, y))
        limits = weights.largest_input, weights.largest_bias
        if self._library.project(_PROJECTION(x.numel() // width, units, width, *addresses, *limits)):
            raise RuntimeError("A sparse product could not get its memory or its threads.")
        return y

    def combine(self, hidden: Tensor, weights: UnitWeights, bias: Tensor | None) -> Tensor | None:
        """`hidden @ rows + bias`, or None if `hidden` is too dense."""
        units, width = weights.rows.shape
        y = hidden.new_empty((*hidden.shape[:-1], width))
        sizes = hidden.numel() // units, units, width, self._passes * units
        status = self._library.combine(_COMBINATION(*sizes, *map(_address, (hidden, weights.rows, bias, y))))
        if status > 0:
            raise RuntimeError("A sparse product could not get its memory or its threads.")
        return None if status else y
