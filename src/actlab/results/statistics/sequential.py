"""The sequential t-test behind a verdict, paired or not. docs/verdicts.md explains it.

Everything takes arrays as well as numbers, so benchmarks/verdicts.py simulates this very code.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, stdtrit  # scipy.stats takes four times as long to import

ALPHA = 0.05
"""The chance of any false "better" or "worse" in a whole table, however often it is looked at."""
POWER = 0.8
MOST_SEEDS = 10_000
"""`seeds_needed` looks no further."""
SCALES = {
    1: 0.173, 2: 0.1508, 3: 0.141, 4: 0.1351, 5: 0.1308, 6: 0.125, 7: 0.1172, 8: 0.1096, 9: 0.102,
    10: 0.0995, 16: 0.0937, 32: 0.0871, 100: 0.0787, 1000: 0.0683, 1000000: 0.0542,
}  # fmt: skip
"""Comparisons -> the scale of `level` that spends their share of ALPHA. From `benchmarks/verdicts.py fit`."""
SKEW_ALLOWANCE = 2.25

Numbers = Any  # a number, or a NumPy array of them


def level(seeds: Numbers, family: Numbers, *, paired: bool = True, scale: Numbers = None) -> Numbers:
    """The two-sided p-value that decides one of `family` comparisons, at a look with this many seeds.

    It is flat from 5 to 11 seeds, as Pocock's boundary is, and then falls as a power of the seeds, so that
    the chance of ever crossing it stays small. Three seeds get enough to decide a gap of 20 SD, and two
    almost nothing. The unpaired test is cautious at few seeds, which lets its level fall more slowly.
    """
    share = ALPHA / family
    if scale is None:
        scale = np.interp(np.log(family), np.log(list(SCALES)), list(SCALES.values()))
    early = np.where(seeds < 3, 0.004, np.clip(0.0018 / share, 0.2, 1 / 3))
    shape = np.where(seeds < 5, 0.5, np.minimum(1, 11 / seeds) ** (2 if paired else 1.25))
    return share * np.where(seeds < 4, early, scale * shape)


@dataclass(frozen=True)
class Estimate:
    """A difference of two means, with what its interval needs. The fields broadcast together."""

    difference: Numbers
    error: Numbers
    """The standard error."""
    seeds: Numbers
    imbalance: Numbers
    """How unequal the two variances are, from 0 to 1."""
    freedom: Numbers
    """The degrees of freedom that are safe whatever the variances."""
    extra_freedom: Numbers = None
    """Without pairing: how many more the Welch-Satterthwaite formula would give."""

    def __getitem__(self, index: Any) -> Self:
        shape = np.shape(self.difference)
        return type(self)(
            *(x if x is None else np.broadcast_to(x, shape)[index] for x in vars(self).values())
        )

    def half_width(self, family: Numbers) -> Numbers:
        """Half the interval, corrected for `family` comparisons and for every look."""
        p_value = level(self.seeds, family, paired=self.extra_freedom is None)
        critical = -stdtrit(self._freedom(family), p_value / 2)
        # Skew cancels in the difference of two arms that are alike, and not where one is much the wider.
        # This has the form of the Cornish-Fisher term for skew. Three seeds tell too little about spreads.
        skew = SKEW_ALLOWANCE * self.imbalance**4 / np.sqrt(self.seeds) * (self.seeds > 3)
        return critical * (1 + skew) * self.error

    def is_significant(self, family: Numbers) -> Numbers:
        return (np.abs(self.difference) > self.half_width(family)) & (self.error > 0)

    def largest_family(self, family: int) -> Numbers:
        """The most comparisons, up to `family`, among which this one is significant; 0 if not even alone."""
        low = np.zeros(np.shape(self.difference), int)
        for bit in reversed(range(family.bit_length())):
            tried = np.minimum(low + 2**bit, family)
            low = np.where(self.is_significant(tried), tried, low)
        return low

    def power(self, family: int, margin: float | None = None) -> Numbers:
        """The chance of a verdict at this one look, were the difference and its error the true ones."""
        critical = self.half_width(family) / self.error
        freedom = self.freedom + (0 if self.extra_freedom is None else self.extra_freedom)
        # The normal approximation to the noncentral t (Abramowitz and Stegun, 26.7.10).
        centre, spread = critical * (1 - 1 / (4 * freedom)), np.sqrt(1 + critical**2 / (2 * freedom))

        def clears(distance: Numbers) -> Numbers:
            return ndtr((distance / self.error - centre) / spread)

        gap = np.abs(self.difference)
        if margin is None:
            return clears(gap)
        return np.maximum(clears(gap), clears(margin - gap) + clears(margin + gap) - 1)

    def _freedom(self, family: Numbers) -> Numbers:
        if self.extra_freedom is None:
            return self.freedom
        # At few seeds and a small level, Welch's degrees of freedom are too many when spreads differ, and the
        # safe ones too few to decide much. The smaller levels of a large table must stay nearer the safe end.
        trust = np.minimum(0.5, 1.5 / np.sqrt(family))
        return self.freedom + trust * np.minimum(self.extra_freedom, 2 * self.freedom)


def running_moments(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sample variance after each seed from the second on: (..., seeds) -> (..., seeds - 1)."""
    seeds = np.arange(2, scores.shape[-1] + 1)
    centred = scores[..., 1:] - scores[..., :1]  # keeps the digits of a small spread around a large mean
    mean = centred.cumsum(-1) / seeds
    variance = np.maximum((centred**2).cumsum(-1) - seeds * mean**2, 0) / (seeds - 1)
    return mean + scores[..., :1], variance


def floored(variance: Numbers, seeds: Numbers, step: float) -> Numbers:
    """No less than the variance of runs of which one differs from the rest by `step`.

    Accuracies are discrete, so a few runs can tie by chance. That is no proof of zero spread.
    """
    return np.maximum(variance, step * step / seeds)


def paired(arm: np.ndarray, base: np.ndarray, step: float = 0.0) -> Estimate:
    """The paired estimate after each seed from the second on: (..., seeds) -> (..., seeds - 1)."""
    seeds = np.arange(2, arm.shape[-1] + 1)
    difference, variance = running_moments(arm - base)
    imbalance = _imbalance(running_moments(arm)[1], running_moments(base)[1])
    return Estimate(difference, np.sqrt(floored(variance, seeds, step) / seeds), seeds, imbalance, seeds - 1)


def unpaired(
    difference: Numbers, var_a: Numbers, n_a: Numbers, var_b: Numbers, n_b: Numbers, step: float = 0.0
) -> Estimate:
    """Welch's estimate, from each arm's sample variance and count."""
    part_a, part_b = floored(var_a, n_a, step) / n_a, floored(var_b, n_b, step) / n_b
    weight = part_a / np.maximum(part_a + part_b, np.finfo(float).tiny)
    welch = 1 / (weight**2 / (n_a - 1) + (1 - weight) ** 2 / (n_b - 1))
    fewest = np.minimum(n_a, n_b)
    seeds = np.where(fewest < 3, 2, (n_a + n_b + 1) // 2)
    imbalance = _imbalance(var_a, var_b)
    return Estimate(difference, np.sqrt(part_a + part_b), seeds, imbalance, fewest - 1, welch - fewest + 1)


def step_up(largest_family: np.ndarray) -> np.ndarray:
    """How many comparisons each must be corrected for, by Hochberg's (1988) procedure: (..., m) -> (..., m).

    It is the least k such that m - k of the others are significant among k comparisons. The argument holds
    the best `Estimate.largest_family` of each comparison over its looks so far, so no count ever rises.
    """
    m = largest_family.shape[-1]
    counts = np.arange(1, m + 1)
    significant = largest_family[..., None] >= counts  # (..., comparison, k)
    others = significant.sum(-2, keepdims=True) - significant
    return (others >= m - counts).argmax(-1) + 1


def seeds_needed(now: Estimate, have: int, family: int, margin: float | None) -> int | None:
    """The fewest seeds an arm, above the `have` behind `now`, that give POWER. None past MOST_SEEDS."""

    def power(seeds: int) -> float:
        extra = None if now.extra_freedom is None else min(now.extra_freedom / now.freedom, 1) * (seeds - 1)
        error = now.error * np.sqrt(have / seeds)
        return float(
            Estimate(now.difference, error, seeds, now.imbalance, seeds - 1, extra).power(family, margin)
        )

    counts = range(max(3, have + 1), MOST_SEEDS + 1)
    index = bisect_left(counts, POWER, key=power)
    return counts[index] if index < len(counts) else None


def _imbalance(var_a: Numbers, var_b: Numbers) -> Numbers:
    return np.abs(var_a - var_b) / np.maximum(var_a + var_b, np.finfo(float).tiny)
