import numpy as np
import pytest
from scipy import stats as reference

from actlab import judge
from actlab.results.statistics import sequential


@pytest.mark.parametrize(("arms", "baseline_sd"), [(2, 1), (10, 1), (10, 0.1), (10, 5)])
def test_false_wins_stay_under_five_percent_of_tables(arms, baseline_sd):
    scores = np.random.default_rng(0).standard_normal((2000, arms, 25))
    scores[:, 0] *= baseline_sd
    false = np.zeros(len(scores), bool)
    for n in range(2, 26):
        mean, var = scores[..., :n].mean(-1), scores[..., :n].var(-1, ddof=1)
        half = sequential.half_width(var[:, 1:], n, var[:, :1], n, arms - 1)
        false |= (abs(mean[:, 1:] - mean[:, :1]) > half).any(1)
    assert 0 < false.mean() <= 0.05


@pytest.mark.parametrize("family", [1, 9, 100])
@pytest.mark.parametrize("ratio", [1, 0.1, 0])
def test_more_seeds_and_fewer_comparisons_narrow_the_interval(family, ratio):
    seeds = np.arange(2, 2000)
    half = sequential.half_width(1.0, seeds, ratio, seeds, family)
    assert (np.diff(half) < 0).all()
    assert (half < sequential.half_width(1.0, seeds, ratio, seeds, family + 1)).all()


def test_an_arms_own_interval_is_students():
    scores = [94.1, 94.0, 93.7, 94.3]
    expected = reference.ttest_1samp(scores, 0).confidence_interval()
    assert judge({"gelu": scores}).arms[0].ci95 == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("a", "n_a", "b", "n_b"), [(3, 10, 0, 10), (10, 10, 1, 12), (1, 3, 2, 3), (90, 900, 50, 800)]
)
def test_fisher_agrees_with_scipy(a, n_a, b, n_b):
    expected = reference.fisher_exact([[a, n_a - a], [b, n_b - b]], alternative="greater").pvalue
    assert sequential.fisher(a, n_a, b, n_b) == pytest.approx(expected)
