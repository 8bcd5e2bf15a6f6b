"""Reading a run's history: whether it has failed, where that began, and what to do about it.

A run is judged by how it ends, so a spike that passes is no failure. The cause is then sought backwards.
"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from actlab.models.watch.dead import MOSTLY_DEAD
from actlab.models.watch.history import DEAD, FLAT, GRADIENT, INPUT, MISSING, OUTPUT, SCALE, History

LARGE = 1e3
ENORMOUS = 1e8
GROWTH, WINDOW = 100, 20
"""An explosion is a rise by this factor within this many steps."""
VANISHED = 1e-6
PATIENCE = 5
"""Dead units and vanished gradients have to last this many steps: zero-initialised layers begin that way."""

REMEDIES = {
    "squares": (
        "Squares are stacked. Use smelu, a shifted square that turns into a line. In the vision task, the "
        "arm relu2:alternate,bias_start=2.5 also trains."
    ),
    "fp16": "Train in bfloat16 or float32: float16 ends at 65,504.",
    "data": "Remove or fill the values in the data that are not finite.",
    "skip": "Skip each step whose gradients are not finite, as torch.amp.GradScaler does.",
    "init": "Start the layers before this site with smaller weights, such as those of reset_parameters().",
    "rate": "Lower the learning rate.",
    "norm": "Put a batch norm before this activation, or if it has one, start that norm's bias at zero.",
    "every": "Watch again with every=1, since the cause may be a batch that was not read.",
    "norms": "Put a batch norm before each activation.",
}


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    """`overflow`, `explosion`, `vanishing gradient` or `dead units`."""
    step: int
    """Counted from 1."""
    site: str
    evidence: str
    remedy: str
    then: "Diagnosis | None" = None
    """What an explosion led to."""

    def __repr__(self) -> str:
        lines = [f"{self.kind.capitalize()} at step {self.step}, in {self.site!r}: {self.evidence}."]
        if self.then:
            lines.append(f"It led to {self.then.kind} at step {self.then.step}, in {self.then.site!r}.")
        return "\n".join([*lines, f"Remedy: {self.remedy}"])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"text": repr(self)}


class Diagnoser:
    """`hidden`, `squares` and `halves` name the sites that can die, are stacked squares, and run in fp16."""

    def __init__(
        self, history: History, hidden: Collection[str], squares: Collection[str], halves: Collection[str]
    ) -> None:
        self.names = [name for name in history.columns if name != OUTPUT] + [OUTPUT]
        self.table = history.table[:, :, [history.columns[name] for name in self.names]]
        self.steps, self.scale, self.window = history.steps, self.table[SCALE], WINDOW * history.every
        self.hidden, self.squares, self.halves = hidden, squares, halves

    def diagnose(self) -> Diagnosis | None:
        end = self._overflow() or self._dead() or self._vanishing()
        explosion = self._explosion(end)
        return replace(explosion, then=end) if explosion else end

    def _at(self, kind: str, row: int, column: int, evidence: str, *remedies: str) -> Diagnosis:
        remedy = " Failing that: ".join(REMEDIES[key] for key in remedies)
        return Diagnosis(kind, int(self.steps[row]), self.names[column], evidence, remedy)

    def _too_large(self, row: int, column: int) -> list[str]:
        """The remedies for values that have run away. Before the first update, the rate is not to blame."""
        stacked = sum(name in self.squares for name in self.names[: column + 1]) > 1
        if row == 0:
            return ["squares" if stacked else "init"]
        return ["rate", "squares"] if stacked else ["rate"]

    def _overflow(self) -> Diagnosis | None:
        broken = np.isinf(self.scale)
        row = _lasting(broken.any(axis=1))
        if row is None:
            return None
        column = int(broken[row].argmax())
        if self.names[column] == INPUT:
            return self._at("overflow", row, column, "the model was given inf or NaN", "data")
        if row and len(backward := np.flatnonzero(np.isinf(self.table[GRADIENT, row - 1]))):
            evidence = "its gradient was inf or NaN, and that reached the weights"
            return self._at("overflow", row - 1, max(int(backward[-1]), 1), evidence, "skip")
        remedies, evidence = self._too_large(row, column), "its values are inf or NaN"
        if row and self.window > WINDOW:
            remedies = ["every", *remedies]
        if self.names[column] in self.halves:
            evidence += " in float16"
            if row and self.scale[row - 1, column] < LARGE:  # A leap from so low would go on in a wider type.
                remedies = [*remedies, "fp16"]
            elif remedies != ["squares"]:
                remedies = ["fp16", *remedies]
        return self._at("overflow", row, column, evidence, *remedies)

    def _dead(self) -> Diagnosis | None:
        found = []
        for column, name in enumerate(self.names):
            flat, shares = self.table[FLAT, :, column], self.table[DEAD, :, column]
            readings = np.flatnonzero(shares != MISSING)
            start = _lasting(shares[readings] >= MOSTLY_DEAD)
            confirmed = start is not None and len(readings) - start >= 3
            starts = [_lasting(flat == 1), int(readings[start]) if confirmed else None]
            row = min((start for start in starts if start is not None), default=None)
            if name in self.hidden and row is not None and self._has_lasted(row):
                found.append((row, column, 1.0 if flat[-1] == 1 else shares[readings[-1]]))
        if not found:
            return None
        row, column, share = min(found)
        evidence = f"{share:.0%} of its units never fire"
        return self._at("dead units", row, column, evidence, "rate" if row else "norm")

    def _vanishing(self) -> Diagnosis | None:
        rows = np.flatnonzero((self.table[GRADIENT, :, 1:-1] != MISSING).any(axis=1))
        gradients = self.table[GRADIENT, rows]
        top = np.where(np.isinf(gradients).any(axis=1), 0, gradients.max(axis=1))[:, None]
        # A gradient that vanishes starves all before it. One into a scaled-down residual branch does not.
        starved = np.logical_and.accumulate(gradients < VANISHED * top, axis=1) & (gradients != MISSING)
        start = _lasting(starved[:, 1:].any(axis=1))
        if start is None or not self._has_lasted(int(rows[start])):
            return None
        column = int(np.flatnonzero(starved[start])[-1])
        evidence = f"its gradient is {gradients[start, column] / top[start, 0]:.0e} of the largest after it"
        return self._at("vanishing gradient", int(rows[start]), column, evidence, "norms")

    def _explosion(self, end: Diagnosis | None) -> Diagnosis | None:
        given = self.scale[np.isfinite(self.scale[:, 0]), 0]
        scale = self.scale / max(1, np.median(given) / 10 if len(given) else 1)  # Large inputs are no fault.
        scale[:, 0] = MISSING
        large = (scale > LARGE) & np.isfinite(scale)
        spell = self._last_spell(large.any(axis=1), end)
        for row in spell:
            earlier = scale[np.searchsorted(self.steps, self.steps[row] - self.window) : row + 1]
            usual = np.where(earlier > 0, earlier, np.inf).min(axis=0).clip(min=1)
            # Some trained networks hold huge values from the start, but their output stays small.
            born = row == 0 and bool((scale[:WINDOW, -1] > LARGE).any())
            runaway = large[row] & (born | (scale[row] > GROWTH * usual))
            runaway[-1] &= born or end is not None  # An output may rise fast to meet large targets.
            if runaway.any() and (end or born or (scale[-1] > GROWTH * usual)[runaway].any()):
                return self._exploded(row, int(runaway.argmax()))
        if len(spell) and (scale[spell[-1]] > ENORMOUS).any():
            return self._exploded(spell[0], int(large[spell[0]].argmax()))
        return None

    def _last_spell(self, large: np.ndarray, end: Diagnosis | None) -> np.ndarray:
        """The rows of the spell of large values that leads up to the failure, or else lasts to the end."""
        last, slack = (end.step, self.window) if end else (self.steps[-1], 0)
        rows = np.flatnonzero(large & (self.steps <= last) & np.isfinite(self.scale).all(axis=1))
        if not len(rows) or last - self.steps[rows[-1]] > slack:
            return rows[:0]
        breaks = np.flatnonzero((np.diff(self.steps[rows]) > self.window) & (np.diff(rows) > 1))
        return rows[breaks[-1] + 1 if len(breaks) else 0 :]

    def _exploded(self, row: int, column: int) -> Diagnosis:
        evidence = f"its values reach {self.scale[row, column]:.1e}"
        return self._at("explosion", row, column, evidence, *self._too_large(row, column))

    def _has_lasted(self, row: int) -> bool:
        return bool(len(self.steps) - row >= PATIENCE)


def _lasting(flags: np.ndarray) -> int | None:
    """Where the unbroken stretch of true flags at the end begins, if there is one."""
    if not len(flags) or not flags[-1]:
        return None
    return 0 if flags.all() else int(np.flatnonzero(~flags)[-1]) + 1
