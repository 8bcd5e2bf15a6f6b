"""Runs that diverged or collapsed: which they are, and what their count shows."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv, gammaln

from actlab.results.record import Record
from actlab.results.statistics.sequential import ALPHA, Numbers
from actlab.results.statistics.summary import score_of

NEAR_CHANCE = 0.05
"""A run has collapsed if it got no further than this share of the way from chance to a perfect score."""


def with_collapses_as_failures(records: list[Record], metric: str) -> list[Record]:
    """The records, with each finished run that ended near chance marked as diverged.

    Only a built-in task's setup says what chance is. Nothing is marked unless some run is far clear of
    chance: on data that no arm learns, a score near chance is an ordinary one.
    """
    setup = records[0].setup if records else {}
    if metric == "accuracy" and isinstance(classes := setup.get("classes"), int) and classes > 1:
        chance, sign = 100 / classes, 1
        near = min(NEAR_CHANCE * (100 - chance), chance / 2)
        sampling_error = math.sqrt(chance * (100 - chance) / (setup.get("test_images") or math.inf))
        clear = 2 * near + 4 * sampling_error
    elif metric == "bits per byte" and setup.get("task") == "text":
        chance, sign, near = 8.0, -1, NEAR_CHANCE * 8
        clear = 2 * near
    else:
        return records
    gains = [None if (score := score_of(record)) is None else sign * (score - chance) for record in records]
    if not any(gain is not None and gain > clear for gain in gains):
        return records

    def failed(record: Record) -> Record:
        reason = f"collapsed to {record.score:.3g}, where chance is {chance:.3g}"
        return replace(record, status="diverged", reason=reason)

    return [
        failed(record) if gain is not None and gain <= near else record
        for record, gain in zip(records, gains, strict=True)
    ]


def rate_bound(failed: int, runs: int) -> float:
    """The highest failure rate that the count does not rule out (Clopper-Pearson, one-sided, 95%)."""
    return float(betaincinv(failed + 1, runs - failed, 1 - ALPHA)) if failed < runs else 1.0


def fisher(failed_a: int, n_a: int, failed_b: int, n_b: int) -> float:
    """Fisher's exact one-sided p-value for `a` failing more often than `b`."""

    def log_choose(n: int, k: Numbers) -> Numbers:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    failed = failed_a + failed_b
    k = np.arange(failed_a, min(failed, n_a) + 1)
    return float(
        np.exp(log_choose(n_a, k) + log_choose(n_b, failed - k) - log_choose(n_a + n_b, failed)).sum()
    )


def runs_to_confirm(family: int) -> int:
    """The runs after which "one arm always fails and the other never" is no fluke among `family` comparisons.

    Two arms with the same failure rate show that pattern with a chance of at most 2 / 4**runs.
    """
    return math.ceil(math.log(2 * family / ALPHA, 4))
