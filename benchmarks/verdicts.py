"""How often actlab's verdicts are false, and how many seeds they take, by seeded simulation.

python benchmarks/verdicts.py [false-wins] [seeds] [power] [fit] [--tables 10000]

`seeds` also runs AdaStop (Mathieu et al., arXiv 2306.10882) if `pip install adastop` has been run.
`fit` prints the SCALES of actlab.results.statistics.sequential.
"""

import argparse
from importlib.util import find_spec

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from actlab.results.statistics import sequential

HORIZONS = (3, 10, 30, 1000)
CAP = 30
CHUNK = 200_000
"""Scores simulated at a time."""


def estimates(scores, paired, step=0.0):
    """Each arm against arm 0 after each seed: (table, arm, seed) -> (table, arm - 1, seed - 1)."""
    if paired:
        return sequential.paired(scores[:, 1:], scores[:, :1], step)
    mean, var = sequential.running_moments(scores)
    seeds = np.arange(2, scores.shape[-1] + 1)
    return sequential.unpaired(mean[:, 1:] - mean[:, :1], var[:, 1:], seeds, var[:, :1], seeds, step)


def significant(found):
    """(table, comparison, look): is it called better or worse there, with every arm still running?"""
    family, looks = found.difference.shape[1:]
    # Student's quantile is slow and never under the normal one, so most looks need not ask for it.
    floor = -ndtri(sequential.level(np.arange(2, looks + 2), 1, paired=False) / 2)
    near = np.nonzero(np.abs(found.difference) > floor * found.error)
    largest = np.zeros(found.difference.shape, np.int16)
    largest[near] = found[near].largest_family(family)
    table, look = np.nonzero(largest.any(1))
    reduced = sequential.step_up(np.maximum.accumulate(largest, -1)[table, :, look])
    calls = np.zeros(largest.shape, bool)
    calls[table, :, look] = largest[table, :, look] >= reduced
    return calls


def normal(baseline=1.0, spreads=1.0, correlations=0.0, gaps=0.0):
    """Normal scores. Each arm has its own spread, correlation with the baseline, and gap above it."""

    def draw(rng, shape):
        scores = rng.standard_normal(shape)
        spread, correlation, gap = (np.reshape(x, (-1, 1)) for x in (spreads, correlations, gaps))
        scores[:, 1:] = gap + spread * (
            correlation * scores[:, :1] + np.sqrt(1 - correlation**2) * scores[:, 1:]
        )
        scores[:, 0] *= baseline
        return scores

    return draw


def shared_seed(correlation, gaps=0.0):
    """Normal scores of SD 1, of which any two on the same seed have this correlation."""

    def draw(rng, shape):
        shared = rng.standard_normal((shape[0], 1, shape[2]))
        scores = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.standard_normal(shape)
        scores[:, 1:] += np.reshape(gaps, (-1, 1))
        return scores

    return draw


def lopsided(rng, shape):
    """Equal means, but the arms have a long tail of bad runs that the steady baseline lacks."""
    scores = 1 - rng.exponential(size=shape)
    scores[:, 0] /= 10
    return scores


def false_wins(draw, arms, tables, pairings, step=0.0, equal=slice(None), horizons=HORIZONS):
    """(pairing, horizon): the share of tables in which an `equal` arm has had a verdict by then."""
    rng, chunk = np.random.default_rng(0), max(CHUNK // (arms * horizons[-1]), 1)
    false = []
    for _ in range(0, tables, chunk):
        scores = draw(rng, (chunk, arms, horizons[-1])).astype(float)
        calls = [significant(estimates(scores, paired, step))[:, equal].any(1) for paired in pairings]
        false.append([[each[:, : horizon - 1].any(1).mean() for horizon in horizons] for each in calls])
    return np.mean(false, 0)


def seeds_until_verdict(scores, paired=True):
    """(table, arm - 1): the seeds that each arm runs, when a decided arm is no longer run."""
    family, cap = scores.shape[1] - 1, scores.shape[2]
    found = estimates(scores, paired)
    seeds, running = np.full((len(scores), family), cap), np.ones((len(scores), family), bool)
    best = np.zeros_like(seeds)
    for look in range(cap - 1):
        now = np.zeros_like(seeds)
        now[running] = found[..., look][running].largest_family(family)
        best = np.maximum(best, now)
        decided = now >= sequential.step_up(best)
        seeds[decided] = look + 2
        running &= ~decided
    return seeds


def run_adastop(table, seed):
    """On one table (arm, seed), in groups of 5: the seeds that each arm runs, and whether any is decided."""
    from adastop import MultipleAgentsComparator

    pairs = np.array([(0, arm) for arm in range(1, len(table))])
    test = MultipleAgentsComparator(n=5, K=CAP // 5, B=10_000, comparisons=pairs, alpha=0.05, seed=seed)
    seeds = np.full(len(pairs), CAP)
    for count in range(5, CAP + 1, 5):
        test.partial_compare({str(arm): scores[:count] for arm, scores in enumerate(table)}, verbose=False)
        decided = [test.decisions[str(pair)] in ("larger", "smaller") for pair in pairs]
        seeds[decided] = np.minimum(seeds[decided], count)
        if test.is_finished:
            break
    return seeds, any(decided)


def row(*cells):
    shown = (f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)


def report_false_wins(options):
    spreads, correlations = np.geomspace(0.1, 10, 9), np.array([0.95, 0, 0.99, 0.3, 0.9, -0.5, 0.6, 0.95, 0])
    both = (True, False)
    row("Equal arms", "Arms", *(f"Up to {horizon:,}" for horizon in HORIZONS), "Unpaired, up to 1,000")
    for name, arms, draw, pairings, more in [
        ("Normal, equal spreads", 10, normal(), both, {}),
        ("Normal, equal spreads", 2, normal(), both, {}),
        ("Baseline 3 times as wide", 10, normal(3), both, {}),
        ("Baseline 1/3 as wide", 10, normal(1 / 3), both, {}),
        ("Baseline 1/10 as wide", 10, normal(1 / 10), both, {}),
        ("Baseline 1/30 as wide", 10, normal(1 / 30), both, {}),
        ("Baseline 1/10 as wide", 2, normal(1 / 10), both, {}),
        ("Baseline 1/30 as wide", 30, normal(1 / 30), both, {}),
        ("Discrete: 99.5% of 400 images", 10, lambda rng, shape: rng.poisson(2, shape), both, {"step": 1}),
        ("Discrete: two values", 10, lambda rng, shape: rng.integers(2, size=shape), both, {"step": 1}),
        ("Heavy tails: t with 3 degrees", 10, lambda rng, shape: rng.standard_t(3, shape), both, {}),
        ("Skewed: exponential", 10, lambda rng, shape: rng.exponential(size=shape), both, {}),
        ("All correlated at 0.9", 5, shared_seed(0.9), both, {}),
        ("Each correlated with the baseline at 0.99", 5, normal(correlations=0.99), [True], {}),
        ("Spreads 0.1 to 10, correlations -0.5 to 0.99", 10, normal(1, spreads, correlations), [True], {}),
        ("Correlations 0.95, 0.95, 0.95 and 0.27", 5, normal(correlations=[0.95] * 3 + [0.27]), [True], {}),
        (
            "Two equal arms beside two that differ",
            5,
            shared_seed(0.9, [0, 0, 2, -2]),
            both,
            {"equal": [0, 1]},
        ),
        ("Skewed arms, baseline 1/10 as wide", 10, lopsided, both, {}),
    ]:
        shares = false_wins(draw, arms, options.tables, pairings, **more)
        row(name, arms, *map(float, shares[0]), float(shares[1, -1]) if len(shares) > 1 else "-")
    found = estimates(normal()(np.random.default_rng(0), (min(options.tables, 2000), 2, HORIZONS[-1])), True)
    plain = 2 * stdtr(found.freedom, -np.abs(found.difference[:, 0]) / found.error[:, 0]) < sequential.ALPHA
    row("Plain t-test, for contrast", 2, *(float(plain[:, : n - 1].any(1).mean()) for n in HORIZONS), "-")


def report_seeds(options):
    peer = options.adastop_tables if find_spec("adastop") else 0
    row("Gap in SD", "Correlation", "actlab", "Only one arm has the gap", "Unpaired", "AdaStop, groups of 5")
    for gap, correlation in [(1, 0), (2, 0), (4, 0), (1, 0.6), (2, 0.6), (1, 0.9), (2, 0.9)]:
        shape = (options.tables, 5, CAP)
        scores = shared_seed(correlation, gap)(np.random.default_rng(0), shape)
        alone = shared_seed(correlation, [gap, 0, 0, 0])(np.random.default_rng(0), shape)
        means = [
            seeds_until_verdict(scores),
            seeds_until_verdict(alone)[:, 0],
            seeds_until_verdict(scores, False),
        ]
        theirs = [run_adastop(table, seed)[0] for seed, table in enumerate(scores[:peer])]
        row(
            gap,
            str(correlation),
            *(f"{seeds.mean():.2f}" for seeds in means),
            f"{np.mean(theirs):.1f}" if peer else "-",
        )
    if peer:
        equal = normal()(np.random.default_rng(0), (5 * peer, 5, CAP))
        false = np.mean([run_adastop(table, seed)[1] for seed, table in enumerate(equal)])
        print(f"\nAdaStop's false wins within {CAP} seeds: {false:.1%} of {len(equal)} tables of equal arms.")


def report_power(options):
    def power(gap, spreads, seeds, arms, paired):
        """The chance that one arm, `gap` above the baseline, is decided at exactly this many seeds."""
        scores = normal(*spreads, gaps=gap)(np.random.default_rng(0), (options.tables, 2, seeds))
        return float(estimates(scores, paired)[..., -1].is_significant(arms - 1).mean())

    sizes = [(arms, paired) for paired in (True, False) for arms in (2, 5, 10)]
    row(
        "Gap", "Seeds", "Spreads (baseline, arm)", *(f"{n} arms{'' if p else ', unpaired'}" for n, p in sizes)
    )
    for gap, seeds in [(20, 3), (4, 10)]:
        for spreads in [(1, 1), (1 / 3, 1), (1 / 10, 1)]:
            chances = [power(gap, spreads, seeds, *size) for size in sizes]
            row(f"{gap} SD", seeds, "{:.2g}, {:.2g}".format(*spreads), *chances)
    print()
    row("Difference 0.1, SD 0.15, no correlation", "Seeds needed", "Simulated power there")
    for arms in (2, 10):
        now = sequential.Estimate(0.1, 0.15 * np.sqrt(2 / 5), seeds=5, imbalance=0.0, freedom=4)
        seeds = sequential.seeds_needed(now, 5, arms - 1, None)
        row(f"{arms} arms", seeds, power(0.1, (0.15, 0.15), seeds, arms, True))


def crossing_chance(levels, paths):
    """The chance that a normal sample's t-test is under `levels` (one a seed, from the second) at some look.

    By the importance sampler of Owen, Maximov and Chertkov (arXiv 1710.06965), whose relative error does
    not grow as levels shrink: pick a look by its level, draw a path that crosses there, count its crossings.
    """
    rng, seeds = np.random.default_rng(0), np.arange(1, len(levels) + 2)
    critical, chunk, total = -stdtrit(seeds[:-1], levels / 2), CHUNK // len(seeds), []
    for quantiles in ((np.arange(paths) + 0.5) / paths).reshape(-1, chunk):
        n = np.searchsorted(levels.cumsum() / levels.sum(), quantiles)[:, None] + 2
        t = -stdtrit(n - 1, levels[n - 2] / 2 * rng.random(n.shape))
        x, head = rng.standard_normal((chunk, len(seeds))), seeds <= n
        # Keep the sum of squares of the first n scores, which is independent of t, and set their t.
        squares = (x**2 * head).sum(1, keepdims=True)
        residuals = (x - (x * head).sum(1, keepdims=True) / n) * head
        residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
        first = np.sqrt(squares / (t**2 + n - 1)) * (t / np.sqrt(n) + np.sqrt(n - 1) * residuals)
        mean, variance = sequential.running_moments(np.where(head, first, x))
        crossings = (np.abs(mean) > critical * np.sqrt(variance / seeds[1:])).sum(1)
        total.append(np.mean(1 / np.maximum(crossings, 1)))
    return levels.sum() * np.mean(total)


def report_fit(options):
    """The scale at which one comparison spends 97% of its share within 1,000 seeds.

    The other 3% cover the error of this fit and all later looks, which spend under 0.1%.
    """
    seeds, scales = np.arange(2, 1001), {}
    for family in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 32, 100, 1000, 10**6):
        tried = np.array([0.85, 1.05]) * next(reversed(scales.values()), 0.18)
        spent = [crossing_chance(sequential.level(seeds, family, scale=scale), 40_000) for scale in tried]
        slope = np.diff(tried)[0] / np.diff(spent)[0]
        scales[family] = round(float(tried[0] + slope * (0.97 * sequential.ALPHA / family - spent[0])), 4)
    print("SCALES =", scales)


def main():
    parts = {"false-wins": report_false_wins, "seeds": report_seeds, "power": report_power, "fit": report_fit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all but fit")
    parser.add_argument("--tables", type=int, default=10_000)
    parser.add_argument("--adastop-tables", type=int, default=50, help="each takes a few tenths of a second")
    options = parser.parse_args()
    for name in options.parts or list(parts)[:-1]:
        parts[name](options)
        print()


if __name__ == "__main__":
    main()
