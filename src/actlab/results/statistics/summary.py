"""One arm's runs, and their summary statistics."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import mean, median
from typing import Any

import numpy as np
from scipy.special import stdtrit

from actlab.common.wording import last_line
from actlab.results.record import Record
from actlab.results.statistics import sequential

Interval = tuple[float, float]


def score_of(record: Record) -> float | None:
    """The score of a run that finished with a finite one. Any other run but an error has diverged."""
    finished = record.status == "finished" and record.score is not None and math.isfinite(record.score)
    return record.score if finished else None


def distinct(texts: Iterable[str]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text]


@dataclass(frozen=True, repr=False)
class ArmSummary:
    """One row of the table."""

    name: str
    records: Sequence[Record]
    """In order of seed, errors included."""
    step: float
    """The smallest amount by which two scores can differ."""

    def __repr__(self) -> str:
        return f"ArmSummary({self.name!r}, runs={self.runs}, diverged={self.diverged}, mean={self.mean})"

    @cached_property
    def finished(self) -> list[Record]:
        return [record for record in self.records if score_of(record) is not None]

    @cached_property
    def divergences(self) -> list[Record]:
        return [record for record in self.records if record.status != "error" and score_of(record) is None]

    @cached_property
    def errors(self) -> list[Record]:
        """Runs that raised. They say nothing about the activation, so `runs` leaves them out."""
        return [record for record in self.records if record.status == "error"]

    @property
    def runs(self) -> int:
        return len(self.records) - len(self.errors)

    @property
    def diverged(self) -> int:
        return len(self.divergences)

    @cached_property
    def by_seed(self) -> dict[int, float]:
        """The finished runs' scores."""
        return {record.seed: float(record.score) for record in self.finished if record.score is not None}

    @cached_property
    def values(self) -> list[float]:
        return list(self.by_seed.values())

    @cached_property
    def mean(self) -> float | None:
        return mean(self.values) if self.values else None

    @cached_property
    def sample_variance(self) -> float:
        """NaN under two finished runs, and not finite for scores too large to square."""
        if len(self.values) < 2:
            return math.nan
        with np.errstate(all="ignore"):
            return float(sequential.running_moments(np.array(self.values))[1][-1])

    @cached_property
    def ci95(self) -> Interval | None:
        """The ordinary t interval of the mean, with the allowance for ties."""
        if self.mean is None or not math.isfinite(self.sample_variance):
            return None
        runs = len(self.values)
        variance = sequential.floored(self.sample_variance, runs, self.step)
        half = float(-stdtrit(runs - 1, sequential.ALPHA / 2) * np.sqrt(variance / runs))
        return (self.mean - half, self.mean + half) if math.isfinite(half) else None

    @cached_property
    def seconds(self) -> float | None:
        times = [record.seconds for record in self.finished if record.seconds is not None]
        return median(times) if times else None

    @property
    def compile_seconds(self) -> float:
        return sum(record.compile_seconds or 0.0 for record in self.records)

    @property
    def budget(self) -> float | None:
        return median(record.budget for record in self.records) if self.records else None

    @property
    def tuned(self) -> dict[str, float]:
        return self.records[0].tuned if self.records else {}

    @property
    def measures(self) -> dict[str, float]:
        """The mean of each over the finished runs that have it."""
        runs = [record.measures for record in self.finished]
        names = distinct(name for run in runs for name, value in run.items() if value is not None)
        return {name: mean(run[name] for run in runs if run.get(name) is not None) for name in names}

    @property
    def hardware(self) -> list[str]:
        return distinct(record.hardware for record in self.records)

    @property
    def paths(self) -> list[str]:
        return distinct(record.path for record in self.records)

    @property
    def diagnosis(self) -> dict[str, Any]:
        return next((record.diagnosis for record in self.records if record.diagnosis), {})

    @property
    def error_lines(self) -> Counter[str]:
        """The last line of each traceback, counted."""
        return Counter(error_line(record) for record in self.errors)


def error_line(record: Record) -> str:
    return last_line(record.reason or "") or "no traceback was stored"
