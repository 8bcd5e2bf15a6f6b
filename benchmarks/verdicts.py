"""The false-win rate and the power of actlab's verdicts, by seeded simulation. See docs/verdicts.md.

python benchmarks/verdicts.py [--tables 20000]
"""

import argparse

import numpy as np
from scipy.special import ndtri, stdtr

from actlab.results.statistics import sequential

CHUNK = 20
HORIZONS = (3, 10, 100, 1000)


def moments(scores, step=0.0):
    """The mean and the floored variance after each seed from the second on. Seeds are the last axis."""
    seeds = np.arange(1, scores.shape[-1] + 1)
    mean = scores.cumsum(-1) / seeds
    squares = (scores**2).cumsum(-1) - seeds * mean**2
    return mean[..., 1:], np.maximum(squares[..., 1:] / (seeds[1:] - 1), step**2 / seeds[1:])


def decided(scores, step=0.0, plain=False):
    """[table, comparison, look]: is the arm called better or worse than arm 0? The first look has 2 seeds."""
    mean, var = moments(scores, step)
    gap, var_a, var_b, seeds = np.broadcast_arrays(
        np.abs(mean[:, 1:] - mean[:, :1]), var[:, 1:], var[:, :1], np.arange(2, scores.shape[-1] + 1)
    )
    family = gap.shape[1]
    t = gap / np.sqrt((var_a + var_b) / seeds)
    # Student's quantile is slow and never under the normal one, so most looks need not ask for it.
    near = t > -ndtri((sequential.ALPHA if plain else sequential.level(seeds[0, 0], seeds[0, 0], family)) / 2)
    n = seeds[near]
    calls = np.zeros(gap.shape, bool)
    if plain:
        calls[near] = 2 * stdtr(2 * n - 2, -t[near]) < sequential.ALPHA
    else:
        calls[near] = gap[near] > sequential.half_width(var_a[near], n, var_b[near], n, family)
    return calls


def false_wins(draw, arms, tables, **options):
    """The share of tables with a false verdict at 3 seeds, at 10, and at any look up to each horizon."""
    rng = np.random.default_rng(0)
    counts = np.zeros(2 + len(HORIZONS))
    for _ in range(tables // CHUNK):
        calls = decided(draw(rng, (CHUNK, arms, HORIZONS[-1])), **options).any(1)
        looks = [calls[:, 1], calls[:, 8], *(calls[:, : horizon - 1].any(1) for horizon in HORIZONS)]
        counts += [look.sum() for look in looks]
    return counts / (tables // CHUNK * CHUNK)


def normal(baseline=1.0):
    def draw(rng, shape):
        scores = rng.standard_normal(shape)
        scores[:, 0] *= baseline
        return scores

    return draw


def lopsided(rng, shape):
    """Equal means, but the arms have a long tail of bad runs that the steady baseline lacks."""
    scores = 1 - rng.exponential(size=shape)
    scores[:, 0] /= 10
    return scores


def power(gap, spreads, seeds, arms, tables):
    """The chance that one arm, `gap` above the baseline, is decided at exactly this many seeds."""
    base, arm = np.random.default_rng(0).standard_normal((2, tables, seeds)) * np.reshape(spreads, (2, 1, 1))
    half = sequential.half_width(arm.var(1, ddof=1), seeds, base.var(1, ddof=1), seeds, arms - 1)
    return np.mean(arm.mean(1) + gap - base.mean(1) > half)


def row(*cells):
    print("|", " | ".join(f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=20_000)
    tables = parser.parse_args().tables

    row("Equal arms", "Arms", "At 3", "At 10", *(f"Up to {horizon:,}" for horizon in HORIZONS))
    for name, arms, draw, options in [
        ("Normal, equal spreads", 10, normal(), {}),
        ("Normal, equal spreads", 2, normal(), {}),
        ("Baseline 3 times as wide", 10, normal(3), {}),
        ("Baseline 1/3 as wide", 10, normal(1 / 3), {}),
        ("Baseline 1/10 as wide", 10, normal(1 / 10), {}),
        ("Baseline 1/30 as wide", 10, normal(1 / 30), {}),
        ("Baseline 1/10 as wide", 2, normal(1 / 10), {}),
        ("Baseline 1/30 as wide", 30, normal(1 / 30), {}),
        ("Discrete: 99.5% of 400 images", 10, lambda rng, shape: rng.poisson(2, shape), {"step": 1}),
        ("Discrete: two values", 10, lambda rng, shape: rng.integers(2, size=shape), {"step": 1}),
        ("Heavy tails: t with 3 degrees", 10, lambda rng, shape: rng.standard_t(3, shape), {}),
        ("Skewed: exponential", 10, lambda rng, shape: rng.exponential(size=shape), {}),
        ("Skewed arms, baseline 1/10 as wide", 10, lopsided, {}),
        ("Plain t-test, for contrast", 2, normal(), {"plain": True}),
    ]:
        row(name, arms, *map(float, false_wins(draw, arms, tables, **options)))

    print()
    row("Gap", "Seeds", "Spreads (baseline, arm)", "2 arms", "7 arms", "10 arms")
    for gap, seeds in [(20, 3), (10, 3), (4, 10), (2, 10)]:
        for spreads in [(1, 1), (1 / 3, 1), (1 / 10, 1)][: 3 if gap in (20, 4) else 1]:
            chances = [float(power(gap, spreads, seeds, arms, tables)) for arms in (2, 7, 10)]
            row(f"{gap} SD", seeds, "{:.2g}, {:.2g}".format(*spreads), *chances)

    print()
    row("Difference 0.1, SD 0.15", "Seeds needed", "Simulated power there")
    for arms in (2, 7, 10):
        seeds = sequential.seeds_needed(0.1, 0.15**2, 0.15**2, 3, arms - 1, None)
        row(f"{arms} arms", seeds, float(power(0.1, (0.15, 0.15), seeds, arms, tables)))


if __name__ == "__main__":
    main()
