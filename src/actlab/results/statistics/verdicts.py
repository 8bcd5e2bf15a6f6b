"""From two arms' summaries to a verdict."""

import sys
from dataclasses import dataclass, replace
from typing import Literal

from actlab.results.record import Study
from actlab.results.statistics import sequential
from actlab.results.statistics.summary import ArmSummary, Interval

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
TOO_CLOSE = f"needs {sequential.MOST_SEEDS:,}+ seeds"
_TOO_FEW = "needs 2+ more seeds"


@dataclass(frozen=True)
class Contrast:
    arm: str
    baseline: str
    difference: float | None = None
    """The arm's mean minus the baseline's, over finished runs, whichever direction is better."""
    ci95: Interval | None = None
    """The corrected interval behind the verdict."""
    verdict: Verdict = "inconclusive"
    reason: str | None = None
    """What decided the verdict, where the interval alone did not, or what is still needed."""
    seeds_needed: int | None = None
    """Finished runs an arm, in all, for 80% power if the observed difference and spreads are true."""
    more_seeds: int | None = None


def compare_arms(arm: ArmSummary, base: ArmSummary, study: Study, family: int) -> Contrast:
    """The verdict on `arm`, as one of `family` comparisons."""
    found = _measure(arm, base, study, family)
    if not arm.records or not base.records:
        return replace(found, reason="no runs yet")
    if min(arm.runs, base.runs) == 1 and not (arm.errors or base.errors):
        return replace(found, reason=_TOO_FEW)

    # Swapping the two rows swaps "better" and "worse", so each rule is written once.
    sides: list[tuple[ArmSummary, ArmSummary, Verdict, Verdict, str]] = [
        (arm, base, "better", "worse", ""),
        (base, arm, "worse", "better", "baseline "),
    ]
    for row, other, wins, loses, who in sides:
        if found.verdict != wins and _diverges_decisively(row, other, family):
            how = "diverges more" if row.finished else "always diverges"
            return replace(found, verdict=loses, reason=who + how)
    for row, other, _, loses, who in sides:
        # Its survivors may flatter a row that lost more runs, so they can only count against it.
        if (loss := _greater_loss(row, other)) and found.verdict != loses:
            return replace(found, verdict="inconclusive", reason=who + loss)
    return found if found.verdict != "inconclusive" else _what_is_needed(found, arm, base, study, family)


def _measure(arm: ArmSummary, base: ArmSummary, study: Study, family: int) -> Contrast:
    """What the finished runs alone say."""
    if arm.mean is None or base.mean is None:
        return Contrast(arm.name, base.name)
    difference = arm.mean - base.mean
    if arm.variance is None or base.variance is None:
        return Contrast(arm.name, base.name, difference)
    half = float(
        sequential.half_width(arm.variance, len(arm.values), base.variance, len(base.values), family)
    )
    verdict: Verdict = "inconclusive"
    if study.margin and abs(difference) + half < study.margin:
        verdict = "equivalent"
    elif abs(difference) > half > 0:
        verdict = "better" if (difference < 0) == study.lower_is_better else "worse"
    return Contrast(arm.name, base.name, difference, (difference - half, difference + half), verdict)


def _diverges_decisively(row: ArmSummary, other: ArmSummary, family: int) -> bool:
    if min(row.runs, other.runs) < 2 or not row.diverged:
        return False
    if not row.finished and not other.diverged:
        return True
    level = sequential.level(row.runs, other.runs, family)
    return bool(sequential.fisher(row.diverged, row.runs, other.diverged, other.runs) < level / 2)


def _greater_loss(row: ArmSummary, other: ArmSummary) -> str | None:
    """How `row` lost a greater share of its runs than `other` did, if it did."""
    if len(row.errors) * len(other.records) > len(other.errors) * len(row.records):
        return "raised errors"
    if row.diverged * other.runs > other.diverged * row.runs:
        return "diverged more often"
    return None


def _what_is_needed(
    found: Contrast, arm: ArmSummary, base: ArmSummary, study: Study, family: int
) -> Contrast:
    have = min(len(arm.values), len(base.values))
    if not have:
        return replace(found, reason="no run finished")
    if have == 1:
        return replace(found, reason=_TOO_FEW)
    if found.difference is None or arm.variance is None or base.variance is None:
        return replace(found, reason="scores too large to compare")
    if arm.variance + base.variance < sys.float_info.min:
        return replace(found, reason="all scores are equal")
    needed = sequential.seeds_needed(
        found.difference, arm.variance, base.variance, have, family, study.margin
    )
    if needed is None:
        return replace(found, reason=TOO_CLOSE)
    more = needed - have
    reason = f"needs {more:,} more seed{'s' * (more > 1)}"
    return replace(found, reason=reason, seeds_needed=needed, more_seeds=more)
