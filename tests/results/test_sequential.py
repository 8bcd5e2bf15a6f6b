import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats as reference

from actlab import judge
from actlab.results import Record, Study, undecided
from actlab.results.statistics import failures, sequential

simulate = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "verdicts.py")))


@pytest.mark.parametrize("family", [1, 4, 13, 500])
def test_the_fitted_line_spends_just_its_share_and_most_of_it_early(family):
    levels = sequential.level(np.arange(2, 1001), family)
    spent = simulate.crossing_chance(levels, 4000) / (sequential.ALPHA / family)
    assert 0.92 < spent <= 1
    assert simulate.crossing_chance(levels[:25], 7692) / (sequential.ALPHA / family) > 0.85


@pytest.mark.parametrize(
    ("arms", "draw", "pairings"),
    [
        (10, simulate.normal(0.1), [True, False]),
        (10, simulate.normal(5), [True, False]),
        (5, simulate.shared_seed(0.9), [True, False]),
        (4, simulate.normal(1, [0.1, 1, 10], [0.99, -0.5, 0.3]), [True]),
    ],
)
def test_false_wins_stay_under_five_percent_of_tables(arms, draw, pairings):
    shares = simulate.false_wins(draw, arms, 6000, pairings, horizons=[25])
    assert 0 < shares[0, 0] <= shares.max() <= 0.05


def test_the_lab_runs_the_seeds_that_the_benchmark_counts():
    tables = simulate.shared_seed(0.8, [2, 1, -1.5, 3])(np.random.default_rng(0), (6, 5, 30))
    for table, expected in zip(tables, simulate.seeds_until_verdict(tables), strict=True):
        study, records = Study(list("01234")), []
        for seed in range(30):
            records += [
                Record(arm, seed, "test", "finished", table[int(arm), seed], 1.0)
                for arm in undecided(records, study)
            ]
        assert [sum(run.arm == arm for run in records) for arm in study.arms] == [max(expected), *expected]


@pytest.mark.parametrize("family", [1, 5, 9, 100])
@pytest.mark.parametrize("ratio", [1, 0.1, 0])
def test_more_seeds_and_fewer_comparisons_narrow_the_interval(family, ratio):
    seeds = np.arange(2, 2000)
    for found in (
        sequential.unpaired(0.0, 1.0, seeds, ratio, seeds),
        sequential.Estimate(0.0, seeds**-0.5, seeds, 1 - ratio, seeds - 1),
    ):
        half = found.half_width(family)
        assert (np.diff(half[2:]) < 0).all()
        assert (half <= found.half_width(family + 1) * (1 + 1e-12)).all()


def test_the_estimates_agree_with_scipy():
    a, b = 1e6 + np.random.default_rng(0).normal(0, [[1], [3]], (2, 8))
    found = sequential.paired(a, b)[-1]
    assert found.difference / found.error == pytest.approx(reference.ttest_rel(a, b).statistic)
    found = sequential.unpaired(a.mean() - b[:5].mean(), a.var(ddof=1), 8, b[:5].var(ddof=1), 5)
    welch = reference.ttest_ind(a, b[:5], equal_var=False)
    assert found.difference / found.error == pytest.approx(welch.statistic)
    assert found.freedom + found.extra_freedom == pytest.approx(welch.df)


def test_the_step_up_is_hochbergs():
    for p_values in np.random.default_rng(0).uniform(0.001, 0.08, (200, 4)):
        passing = [p for rank, p in enumerate(sorted(p_values)) if p <= 0.05 / (4 - rank)]
        largest = np.minimum(0.05 // p_values, 4)
        assert ((largest >= sequential.step_up(largest)) == (p_values <= max(passing, default=0))).all()


def test_an_arms_own_interval_is_students():
    scores = [94.1, 94.0, 93.7, 94.3]
    expected = reference.ttest_1samp(scores, 0).confidence_interval()
    assert judge({"gelu": scores}).arms[0].ci95 == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("a", "n_a", "b", "n_b"), [(3, 10, 0, 10), (10, 10, 1, 12), (1, 3, 2, 3), (90, 900, 50, 800)]
)
def test_failure_counts_agree_with_scipy(a, n_a, b, n_b):
    expected = reference.fisher_exact([[a, n_a - a], [b, n_b - b]], alternative="greater").pvalue
    assert failures.fisher(a, n_a, b, n_b) == pytest.approx(expected)
    bound = reference.binomtest(a, n_a, alternative="less").proportion_ci().high
    assert failures.rate_bound(a, n_a) == pytest.approx(bound)
