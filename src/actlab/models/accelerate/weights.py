"""A layer's weight in the form that the kernels read, and an int8 screen of it with a strict error bound.

Each row is `w = scale * (codes + e)`, with int8 codes. By the Cauchy-Schwarz inequality,
`w·x <= scale * (codes·x + |e| |x|)`. A unit whose bound plus bias is not above zero is zero after a ReLU, and
its row is not read. Any other row is read in full, so the screen never changes a result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class UnitWeights:
    rows: Tensor
    """(units, width), contiguous and finite. Kernels may skip a row because 0 times it is 0."""
    largest_input: float
    """No product with an input whose absolute values sum to at most this can overflow."""
    largest_bias: float
    """Nor can it with a bias of at most this size added."""
    codes: Tensor | None = None
    """(units, width), int8."""
    bounds: Tensor | None = None
    """(units, 3), fp32: the scale, then the norms of `e` and of the codes, both rounded up."""


def screen_bytes(units: int, width: int) -> int:
    return units * (width + 12)


def unit_weights(rows: Tensor, screened: bool) -> UnitWeights | None:
    """None if a weight is NaN or inf, which must reach the output even through a zero."""
    largest = torch.stack(rows.aminmax()).abs().max()
    if not largest.isfinite():
        return None
    limit = torch.finfo(rows.dtype).max / 4
    largest_input = limit / max(largest.item(), 1 / 1024)
    return UnitWeights(rows, largest_input, limit, *(_screen(rows) if screened else ()))


def _screen(rows: Tensor) -> tuple[Tensor, Tensor]:
    units, width = rows.shape
    codes, bounds = torch.empty_like(rows, dtype=torch.int8), rows.new_empty((units, 3), dtype=torch.float32)
    step = max(_VALUES_AT_ONCE // width, 1) * (1 if rows.is_cpu else 16)
    for part, its_codes, its_bounds in zip(
        *(each.split(step) for each in (rows, codes, bounds)), strict=True
    ):
        part = part.float()
        scale = (part.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
        scaled = part / scale
        rounded = scaled.round()
        its_codes.copy_(rounded)
        # Dividing rounds each value by under 2e-5, and the norms' own rounding is far below 1%.
        error = scaled.sub_(rounded).norm(dim=1) + 2e-5 * width**0.5
        its_bounds.copy_(torch.stack([scale[:, 0], 1.01 * error, 1.01 * rounded.norm(dim=1)], 1))
    return codes, bounds
