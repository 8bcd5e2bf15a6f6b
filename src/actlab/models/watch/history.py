"""The readings of a watched run, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

MISSING = -1.0
INPUT, OUTPUT = "input", "output"
SCALE, GRADIENT, DEAD, FLAT = range(4)
"""The planes of the table: the largest activation and gradient, the share of dead units, and 1 if all are.
The input's column holds the gradient at the first layer that trains."""

MOST_ROWS = 2048
_RECENT_ROWS = 512


def silent(low: Tensor, high: Tensor, floor: Tensor) -> Tensor:
    """Whether values in this range never fire: they rest at the site's lowest value, or next to 0."""
    return ((high == floor) & high.isfinite()) | ((high <= 0) & (low > -1e-6))


class History:
    """Readings wait on their device and are fetched together, so that a GPU is seldom made to wait."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.columns: dict[str, int] = {INPUT: 0, OUTPUT: 1}
        self.steps = np.zeros(0, dtype=np.int64)
        self.table = np.zeros((4, 0, 2))
        """By plane, row and column. Not finite is `inf`; not measured is `MISSING`."""
        self.pending: list[tuple[int, int, int, Tensor, Tensor]] = []
        """Plane, step, column, and the lowest and highest value."""
        self._stride = 1

    def flush(self, last_step: int) -> None:
        pending, self.pending = self.pending, []
        fresh = np.arange(self.steps[-1] + self.every if len(self.steps) else 1, last_step + 1, self.every)
        self.steps = np.concatenate([self.steps, fresh])
        growth = ((0, 0), (0, len(fresh)), (0, len(self.columns) - self.table.shape[2]))
        self.table = np.pad(self.table, growth, constant_values=MISSING)
        groups = defaultdict(list)
        for reading in pending:
            groups[reading[3].device, reading[3].dtype].append(reading)
        for readings in groups.values():
            planes, steps, columns, lows, highs = zip(*readings, strict=True)
            low, high = torch.stack(lows + highs).cpu().double().view(2, -1)
            self._store(np.array(planes), np.array(steps), np.array(columns), low, high)

    def _store(
        self, planes: np.ndarray, steps: np.ndarray, columns: np.ndarray, low: Tensor, high: Tensor
    ) -> None:
        sizes = torch.maximum(high.abs(), low.abs()).numpy()
        # Masked logits are hugely negative on purpose.
        sizes = np.where((columns == self.columns[OUTPUT]) & (planes == SCALE), high.abs().numpy(), sizes)
        sizes[np.isnan(sizes)] = np.inf
        rows = np.searchsorted(self.steps, steps)
        kept = np.isin(steps, self.steps)
        np.maximum.at(self.table, (planes[kept], rows[kept], columns[kept]), sizes[kept])
        kept &= planes == SCALE
        np.maximum.at(self.table[FLAT], (rows[kept], columns[kept]), silent(low, high, low).numpy()[kept])

    def thin(self, around: Iterable[int]) -> None:
        """Keep the start, the recent steps, those near `around`, and an even spread of the others."""
        readings = (self.steps - 1) // self.every
        while readings[-1] // self._stride > MOST_ROWS // 4:
            self._stride *= 2
        keep = readings % self._stride == 0
        keep[-_RECENT_ROWS:] = True
        for step in (1, *around):
            keep |= abs(self.steps - step) <= 64 * self.every
        self.steps, self.table = self.steps[keep], self.table[:, keep]
