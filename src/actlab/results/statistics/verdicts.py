"""From the arms' runs to a verdict on each comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mean
from typing import Literal

import numpy as np

from actlab.results.record import Study
from actlab.results.statistics import failures, sequential
from actlab.results.statistics.sequential import Estimate
from actlab.results.statistics.summary import ArmSummary, Interval

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
TOO_CLOSE = f"needs {sequential.MOST_SEEDS:,}+ seeds"
TIME_TOLERANCE = 1.1
"""Two median times are equal if neither is more than this multiple of the other."""
_TOO_FEW = "needs 2+ more seeds"


@dataclass(frozen=True)
class Contrast:
    """One arm against its baseline."""

    arm: str
    baseline: str
    difference: float | None = None
    """The arm's mean minus the baseline's, over the runs that are compared, whichever way is better."""
    ci95: Interval | None = None
    """The corrected interval behind the verdict."""
    verdict: Verdict = "inconclusive"
    reason: str | None = None
    """What decided the verdict, where the interval alone did not, or what is still needed."""
    paired: bool = False
    seeds: int = 0
    """The seeds that finished in both arms; without pairing, the smaller count of finished runs."""
    time_ratio: float | None = None
    """The arm's median time over the baseline's."""
    at_most_worse: float | None = None
    """Of an undecided arm: how much worse its interval allows it to be."""
    seeds_needed: int | None = None
    """Finished runs an arm, in all, for 80% power if the observed difference and spreads are true."""
    more_seeds: int | None = None
    seconds_needed: float | None = None
    """The training time of the runs that the arm and the baseline still lack, one after another."""


class Samples:
    """The runs that one comparison rests on."""

    def __init__(self, arm: ArmSummary, base: ArmSummary, may_pair: bool, equal_time: bool = False) -> None:
        own, other = ({record.seed for record in each.records} for each in (arm, base))
        self.paired = may_pair and 2 * len(own & other) > min(len(own), len(other))
        self.equal_time, self.arm, self.base, self.whole_base = equal_time, arm, base, base
        if self.paired:
            # The baseline's other seeds are left out, so that an arm no longer run keeps its verdict.
            self.base = replace(base, records=[record for record in base.records if record.seed in own])

    @cached_property
    def pairs(self) -> dict[int, tuple[float, float]]:
        """Seed -> the arm's score and the baseline's, where both finished."""
        base = self.base.by_seed if self.paired else {}
        return {seed: (score, base[seed]) for seed, score in self.arm.by_seed.items() if seed in base}

    @property
    def seeds(self) -> int:
        return len(self.pairs) if self.paired else min(len(self.arm.values), len(self.base.values))

    @property
    def difference(self) -> float | None:
        if self.pairs:
            arm, base = zip(*self.pairs.values(), strict=True)
            return mean(arm) - mean(base)
        return None if self.arm.mean is None or self.base.mean is None else self.arm.mean - self.base.mean

    @cached_property
    def looks(self) -> Estimate | None:
        """The estimate after each seed, or only the last without pairing: people sort such scores."""
        if self.seeds < 2:
            return None
        if self.paired:
            arm, base = np.array(list(self.pairs.values())).T
            found = sequential.paired(arm, base, self.arm.step)
        else:
            a, b = self.arm, self.base
            spreads = a.sample_variance, len(a.values), b.sample_variance, len(b.values)
            found = sequential.unpaired(np.array([self.difference]), *spreads, a.step)
        return found if np.isfinite(found.difference + found.error + found.imbalance).all() else None

    @property
    def time_ratio(self) -> float | None:
        """Over the runs on hardware that both arms used. A number of threads is part of that."""
        shared = {run.hardware for run in self.arm.records} & {run.hardware for run in self.base.records}
        arm, base = (
            replace(each, records=[run for run in each.records if run.hardware in shared]).seconds
            for each in (self.arm, self.base)
        )
        return arm / base if arm and base else None


def contrasts(table: Sequence[Samples], study: Study) -> list[Contrast]:
    """The verdicts on all comparisons of a table, corrected for each other."""
    if not table:
        return []
    family = len(table)
    with np.errstate(all="ignore"):  # Scores may be too large to square.
        best = [each.looks.largest_family(family).max() if each.looks else 0 for each in table]
        reduced = sequential.step_up(np.array(best)).tolist()
        return [_contrast(each, study, family, count) for each, count in zip(table, reduced, strict=True)]


def _contrast(samples: Samples, study: Study, family: int, reduced_family: int) -> Contrast:
    arm, base = samples.arm, samples.base
    found = _on_scores(samples, study, family, reduced_family)
    if not arm.records or not base.records:
        return replace(found, reason="no runs yet")
    if min(arm.runs, base.runs) == 1 and not (arm.errors or base.errors):
        return replace(found, reason=_TOO_FEW)
    if samples.equal_time and arm.finished and base.finished:
        ratio = samples.time_ratio
        if ratio is None or max(ratio, 1 / ratio) > TIME_TOLERANCE:
            reason = "not timed" if ratio is None else f"took {ratio:.2f}x the time"
            return replace(found, verdict="inconclusive", reason=reason)

    # Swapping the two arms swaps "better" and "worse", so each rule is written once.
    sides: list[tuple[ArmSummary, ArmSummary, Verdict, Verdict, str]] = [
        (arm, base, "better", "worse", ""),
        (base, arm, "worse", "better", "baseline "),
    ]
    for one, other, wins, loses, who in sides:
        if found.verdict != wins and _diverges_decisively(one, other, family):
            how = "diverges more" if one.finished else "always diverges"
            return replace(found, verdict=loses, reason=who + how)
    for one, other, _, loses, who in sides:
        # Its survivors may flatter an arm that lost more runs, so they can only count against it.
        if (loss := _greater_loss(one, other)) and found.verdict != loses:
            return replace(found, verdict="inconclusive", reason=who + loss)
    return (
        found if found.verdict != "inconclusive" else _what_is_needed(found, samples, study, reduced_family)
    )


def _on_scores(samples: Samples, study: Study, family: int, reduced_family: int) -> Contrast:
    """What the finished runs alone say."""
    difference = samples.difference
    found = Contrast(samples.arm.name, samples.base.name, difference)
    found = replace(found, paired=samples.paired, seeds=samples.seeds, time_ratio=samples.time_ratio)
    if samples.looks is None or difference is None:
        return found
    estimate = samples.looks[-1]
    # The step-up procedure vouches for signs only. Bounds and equivalence need the whole family's interval.
    half = float(estimate.half_width(family))
    verdict: Verdict = "inconclusive"
    if study.margin and abs(difference) + half < study.margin:
        verdict = "equivalent"
    elif estimate.is_significant(reduced_family):
        verdict = "better" if (difference < 0) == study.lower_is_better else "worse"
        half = half if half < abs(difference) else float(estimate.half_width(reduced_family))
    return replace(found, ci95=(difference - half, difference + half), verdict=verdict)


def _diverges_decisively(one: ArmSummary, other: ArmSummary, family: int) -> bool:
    if min(one.runs, other.runs) < 2 or not one.diverged:
        return False
    if not one.finished and not other.diverged:
        return True
    level = sequential.level(min(one.runs, other.runs), family, paired=False)
    return bool(failures.fisher(one.diverged, one.runs, other.diverged, other.runs) < level / 2)


def _greater_loss(one: ArmSummary, other: ArmSummary) -> str | None:
    """How `one` lost a greater share of its runs than `other` did, if it did."""
    if len(one.errors) * len(other.records) > len(other.errors) * len(one.records):
        return "raised errors"
    if one.diverged * other.runs > other.diverged * one.runs:
        return "diverged more often"
    return None


def _what_is_needed(found: Contrast, samples: Samples, study: Study, family: int) -> Contrast:
    arm, base, have = samples.arm, samples.whole_base, samples.seeds
    if not arm.finished or not base.finished:
        return replace(found, reason="no run finished")
    if have < 2:
        return replace(found, reason=_TOO_FEW)
    if samples.looks is None or found.ci95 is None:
        return replace(found, reason="scores too large to compare")
    if not samples.looks[-1].error:
        return replace(found, reason="all scores are equal")
    if have > 2:  # Two seeds give an interval that can be a thousand times their spread.
        found = replace(found, at_most_worse=found.ci95[1] if study.lower_is_better else -found.ci95[0])
    needed = sequential.seeds_needed(samples.looks[-1], have, family, study.margin)
    if needed is None:
        return replace(found, reason=TOO_CLOSE)
    more, seconds = needed - have, None
    if arm.seconds is not None and base.seconds is not None:
        seconds = sum(max(needed - len(each.values), 0) * (each.seconds or 0.0) for each in (arm, base))
    reason = f"needs {more:,} more seed{'s' * (more > 1)}"
    return replace(found, reason=reason, seeds_needed=needed, more_seeds=more, seconds_needed=seconds)
