"""The geometry of the page's plots, in percent of each plot's box.

The templates draw it as inline SVG. The browser sets the text, so labels keep their size on a narrow
screen, any script finds its font, and a name is never read as markup or mathematics.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actlab.results.record import Record
from actlab.results.render.tables import interval_is_hidden, labelled_rows
from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.summary import ArmSummary

MOST_POINTS = 300
"""A curve is averaged down to this many points."""
MOST_CURVES = 50
"""An arm's mean curve is over at most this many runs."""
MOST_COLUMNS = 60
"""A heat map is reduced to this many columns."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool = False
    """`low` and `high` are then logarithms."""

    @classmethod
    def around(cls, values: Iterable[float], may_be_log: bool = True) -> "Axis":
        """An axis that holds `values` with a little room; logarithmic if they span a factor over 20."""
        clipped = np.clip(list(values), -1e300, 1e300)
        low, high = float(clipped.min()), float(clipped.max())
        if log := may_be_log and 0 < 20 * low < high:
            low, high = math.log10(low), math.log10(high)
        room = max(0.05 * (high - low), 1e-6 * abs(high), 1e-300) if high > low else 0.01 * abs(high) + 1e-9
        return cls(low - room, high + room, log)

    def at(self, value: Any) -> Any:
        """Percent along the axis. What lies far outside is brought near, for the browser to clip."""
        with np.errstate(over="ignore", invalid="ignore"):
            value = np.log10(np.maximum(value, 1e-300)) if self.log else np.asarray(value)
            return np.clip((value - self.low) / (self.high - self.low) * 100, -500, 600).round(2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """(position, label) for a few round values."""
        rough = self.high / 6 - self.low / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough), self.log)
        marks = [
            step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]
        values = [10.0**mark for mark in marks] if self.log else marks
        if self.log and len(values) < 4:
            threes = (3 * 10.0**mark for mark in range(math.floor(self.low), math.ceil(self.high)))
            values += [value for value in threes if 0 <= self.at(value) <= 100]
        return [(self.at(value), f"{value:.4g}" if self.log else f"{value:.8g}") for value in values]


def seeds(result: Analysis) -> dict[str, Any] | None:
    """Every finished run's score as a dot, with each row's mean and interval."""
    rows = labelled_rows(result)
    values = [value for _, row in rows for value in row.values]
    if not values:
        return None
    # Two seeds give an interval 13 times their spread. It may run off the plot, or the dots would merge.
    axis = Axis.around(values + [end for _, row in rows if len(row.values) > 2 for end in row.ci95 or ()])
    colours = _colours(result)
    lines = [
        {
            "label": label,
            "row": row,
            "colour": colours[row.name],
            "dots": list(zip(axis.at(row.values).tolist(), row.finished, strict=True)),
        }
        for label, row in rows
    ]
    return {"x": axis, "lines": lines}


def differences(result: Analysis) -> dict[str, Any] | None:
    """Each seed's difference from the baseline as a dot, with each paired comparison's mean and interval."""
    colours = _colours(result)
    lines: list[dict[str, Any]] = [
        {
            "contrast": one,
            "equal_time": samples.equal_time,
            "colour": colours[one.arm],
            "dots": {seed: arm - base for seed, (arm, base) in samples.pairs.items()},
            "interval": None if interval_is_hidden(one) else one.ci95,
        }
        for samples, one in zip(
            result.samples, result.comparisons + result.equal_time_comparisons, strict=True
        )
        if samples.pairs
    ]
    if not lines:
        return None
    values = [0.0, *(value for line in lines for value in line["dots"].values())]
    # The interval of two or three seeds may run off the plot, or the dots would merge.
    values += [end for line in lines if len(line["dots"]) > 3 for end in line["interval"] or ()]
    axis, margin = Axis.around(values, may_be_log=False), result.study.margin
    return {"x": axis, "lines": lines, "margin": margin and (axis.at(-margin), axis.at(margin))}


def curves(result: Analysis) -> dict[str, Any] | None:
    """Each arm's mean curve over finished runs, and its first diverged run."""
    lines = []
    for colour, row in enumerate(result.arms):
        for runs, diverged in ((row.finished, False), (row.divergences, True)):
            if logged := [run for run in runs if run.curve][: 1 if diverged else MOST_CURVES]:
                lines.append((row.name, colour, diverged, _mean_curve(logged)))
    if not lines:
        return None
    # A run that explodes must not flatten the others: it leaves through the top.
    healthy = [curve for _, _, diverged, curve in lines if not diverged] or [line[-1] for line in lines]
    x = Axis.around(np.concatenate([line[-1][0] for line in lines]).tolist(), may_be_log=False)
    y = Axis.around(np.concatenate([values for _, values in healthy]).tolist())
    drawn = [
        {
            "label": name,
            "colour": colour,
            "diverged": diverged,
            "points": " ".join(
                f"{left:g},{100 - up:g}" for left, up in zip(x.at(steps), y.at(values), strict=True)
            ),
        }
        for name, colour, diverged, (steps, values) in lines
    ]
    return {"x": x, "y": y, "lines": drawn}


def _mean_curve(runs: Sequence[Record]) -> tuple[np.ndarray, np.ndarray]:
    """The mean value at each logged step, or in each of MOST_POINTS runs of neighbouring steps."""
    steps, values = np.concatenate([np.array(list(run.curve), dtype=float) for run in runs]).T
    known, bins = np.unique(steps, return_inverse=True)
    bins = bins * min(MOST_POINTS, len(known)) // len(known)
    sizes = np.bincount(bins)
    return np.bincount(bins, steps) / sizes, np.bincount(bins, values) / sizes


def score_against_time(result: Analysis) -> dict[str, Any] | None:
    """Each row's mean score at its median time."""
    rows = [(label, row) for label, row in labelled_rows(result) if row.seconds is not None]
    if not rows:
        return None
    x = Axis.around(room * (row.seconds or 0.0) for _, row in rows for room in (0.8, 1.1))
    y = Axis.around(
        end for _, row in rows for end in (row.ci95 if len(row.values) > 2 and row.ci95 else row.values)
    )
    colours = _colours(result)
    points = [
        {"label": label, "row": row, "colour": colours[row.name], "equal_time": label != row.name}
        for label, row in rows
    ]
    return {"x": x, "y": y, "points": points}


def heat_map(row: ArmSummary) -> dict[str, Any] | None:
    """The size of the activations, site against step, from the replay of a diverged run."""
    sites, steps, scale = (row.diagnosis.get(name) for name in ("sites", "steps", "scale"))
    if not (sites and steps and scale):
        return None
    # Non-finite sizes are stored as null. Taking each column's largest keeps them in sight.
    starts = np.unique(np.arange(MOST_COLUMNS) * len(steps) // MOST_COLUMNS)
    sizes = np.maximum.reduceat(np.array(scale, dtype=float), starts, axis=1)
    positive = sizes[np.isfinite(sizes) & (sizes > 0)]
    low, high = (positive.min(), positive.max()) if positive.size else (1.0, 1.0)
    # Sizes far under 1 all count as small, or one nearly dead site would take up the colour range.
    low = max(low, min(1e-2, high / 100))
    span = max(math.log(high) - math.log(low), 1.0)

    def cell(size: float) -> tuple[str, str]:
        if not math.isfinite(size):
            return "var(--broken)", "not finite"
        if size <= 0:
            return "var(--dead)", "0"
        heat = max(math.log(size) - math.log(low), 0) / span
        return f"hsl({50 - 50 * heat:.0f} 90% {88 - 50 * heat:.0f}%)", f"{size:.3g}"

    return {
        "steps": [steps[start] for start in starts],
        "sites": [
            (site, [cell(size) for size in line]) for site, line in zip(sites, sizes.tolist(), strict=True)
        ],
        "legend": [cell(math.exp(math.log(low) + span * share)) for share in (0, 0.5, 1)]
        + [cell(0), cell(math.inf)],
    }


def _colours(result: Analysis) -> dict[str, int]:
    return {row.name: index for index, row in enumerate(result.arms)}
