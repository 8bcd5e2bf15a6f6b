"""The test behind a verdict, as pure functions of counts and variances. docs/verdicts.md explains it.

`level`, `half_width` and `power` take arrays as well as numbers, so a simulation runs this very code.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.special import gammaln, ndtr, stdtrit  # scipy.stats takes four times as long to import

ALPHA = 0.05
"""The chance of any false verdict in a whole table, however often it is looked at as seeds are added."""
POWER = 0.8
MOST_SEEDS = 10_000
"""`seeds_needed` looks no further."""

Numbers = Any  # a number, or a NumPy array of them


def level(n_a: Numbers, n_b: Numbers, family: int) -> Numbers:
    """The two-sided p-value that decides one of `family` comparisons, with these counts of runs.

    Half of a comparison's share of ALPHA buys Robbins's normal-mixture boundary, which holds at every
    count at once. Alone it would leave three seeds unable to decide anything, so the first few counts,
    where most studies stop, get more. benchmarks/verdicts.py checks the sum.
    """
    share, seeds = ALPHA / family, (n_a + n_b) / 2
    boundary = np.sqrt((1 + 1 / seeds) * (np.log1p(seeds) - 2 * np.log(share / 2)))
    early = 0.3 * share / np.maximum(seeds - 2, 1) ** 2
    # Two runs say almost nothing about a spread, so little is spent on them.
    return (2 * ndtr(-boundary) + early) / np.where(np.minimum(n_a, n_b) < 3, 16, 1)


def half_width(var_a: Numbers, n_a: Numbers, var_b: Numbers, n_b: Numbers, family: int) -> Numbers:
    """Half the corrected interval for a difference of two means, from sample variances and counts."""
    error, welch = _welch(var_a, n_a, var_b, n_b)
    # At three seeds and a level this small, Welch's degrees of freedom are too many when spreads differ,
    # and the always-safe min(n) - 1 too few to decide much. Halfway between keeps the level for up to ten
    # arms; the still smaller levels of a larger table must stay nearer the safe end.
    fewest = np.minimum(n_a, n_b) - 1
    freedom = fewest + min(0.5, 1.5 / family**0.5) * np.minimum(welch - fewest, 2 * fewest)
    return -stdtrit(freedom, level(n_a, n_b, family) / 2) * error


def power(
    difference: float, var_a: float, var_b: float, seeds: Numbers, family: int, margin: float | None
) -> Numbers:
    """The chance of a verdict at exactly this many seeds an arm, were these the true values."""
    error, freedom = _welch(var_a, seeds, var_b, seeds)
    critical = half_width(var_a, seeds, var_b, seeds, family) / error
    # The normal approximation to the noncentral t (Abramowitz and Stegun, 26.7.10).
    centre, spread = critical * (1 - 1 / (4 * freedom)), np.sqrt(1 + critical**2 / (2 * freedom))

    def clears(distance: float) -> Numbers:
        return ndtr((distance / error - centre) / spread)

    gap = abs(difference)
    if margin is None:
        return clears(gap)
    return np.maximum(clears(gap), clears(margin - gap) + clears(margin + gap) - 1)


def seeds_needed(
    difference: float, var_a: float, var_b: float, have: int, family: int, margin: float | None
) -> int | None:
    """The fewest seeds an arm, above `have`, that give POWER. None if MOST_SEEDS are too few."""
    counts = range(max(3, have + 1), MOST_SEEDS + 1)
    index = bisect_left(counts, POWER, key=lambda n: power(difference, var_a, var_b, n, family, margin))
    return counts[index] if index < len(counts) else None


def mean_half_width(var: float, n: int) -> float:
    """Half the ordinary 95% t interval for one mean."""
    return float(-stdtrit(n - 1, ALPHA / 2) * np.sqrt(var / n))


def variance(scores: Numbers, step: float) -> float:
    """The sample variance, but no less than if one run had differed from the rest by one `step`.

    Accuracies are discrete, so a few runs can tie by chance; that is no proof of zero spread.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return max(float(np.var(scores, ddof=1)), step * step / len(scores))


def smallest_step(scores: Iterable[float]) -> float:
    """The smallest gap between two scores that is more than rounding error, or 0 if there is none."""
    values = np.unique(list(scores))
    with np.errstate(over="ignore"):
        gaps = np.diff(values)
    gaps = gaps[gaps > 1e-12 * np.abs(values[1:])]
    return float(gaps.min()) if gaps.size else 0.0


def fisher(failed_a: int, n_a: int, failed_b: int, n_b: int) -> float:
    """Fisher's exact one-sided p-value for `a` failing more often than `b`."""

    def log_choose(n: int, k: Numbers) -> Numbers:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    failed = failed_a + failed_b
    k = np.arange(failed_a, min(failed, n_a) + 1)
    return float(
        np.exp(log_choose(n_a, k) + log_choose(n_b, failed - k) - log_choose(n_a + n_b, failed)).sum()
    )


def _welch(var_a: Numbers, n_a: Numbers, var_b: Numbers, n_b: Numbers) -> tuple[Numbers, Numbers]:
    """The standard error of the difference, and its Welch-Satterthwaite degrees of freedom."""
    total = var_a / n_a + var_b / n_b
    weight = var_a / n_a / np.maximum(total, np.finfo(float).tiny)
    return np.sqrt(total), 1 / (weight**2 / (n_a - 1) + (1 - weight) ** 2 / (n_b - 1))
