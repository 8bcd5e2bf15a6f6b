import json
import re
from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import UsageError, judge
from actlab.results import Study, summarise


def exactly(mean, sd, seeds):
    """Scores with just this mean and sample SD."""
    steps = np.linspace(-1, 1, seeds)
    return mean + sd * steps / steps.std(ddof=1)


def first(base, arm, **options):
    return judge({"base": base, "arm": arm}, **options).comparisons[0]


@pytest.mark.parametrize("arms", [2, 7, 10])
@pytest.mark.parametrize("spreads", [(1, 1), (1, 0.3), (0.1, 1), (0, 1), (0.1, 1.41)])
@pytest.mark.parametrize(("gap", "seeds"), [(20, 3), (4, 10)])
def test_large_gaps_are_decided(gap, seeds, spreads, arms):
    scores = {"base": exactly(50, spreads[0], seeds)}
    scores |= {f"arm{i}": exactly(50 + gap * (-1) ** i, spreads[1], seeds) for i in range(arms - 1)}
    verdicts = [comparison.verdict for comparison in judge(scores).comparisons]
    assert verdicts == (["better", "worse"] * arms)[: arms - 1]


def test_survivors_do_not_win():
    arm = [*exactly(94.2, 0.01, 7), nan, nan, nan]
    result = judge({"base": exactly(94, 0.01, 10), "arm": arm})
    assert (result.arms[1].runs, result.arms[1].diverged) == (10, 3)
    assert result.arms[1].mean == pytest.approx(94.2)
    assert result.comparisons[0].ci95[0] > 0
    assert result.comparisons[0].verdict == "inconclusive"
    assert first(exactly(94, 0.01, 10), arm, margin=1).verdict == "inconclusive"
    assert first(exactly(95, 0.01, 10), arm).verdict == "worse"


def test_always_diverging_is_worse_but_one_seed_decides_nothing():
    assert first([1, 2], [nan, None]).verdict == "worse"
    assert first([1, 2], [inf, -inf], lower_is_better=True).verdict == "worse"
    assert first([nan, nan], [1, 2]).verdict == "better"
    assert first([nan, nan], [nan, nan]).verdict == "inconclusive"
    assert first([1, nan], [nan, nan]).verdict == "inconclusive"
    assert first([1], [nan]).verdict == "inconclusive"
    assert "more seeds" in first([1], [nan]).reason


def test_diverging_far_more_often_is_worse():
    assert first(exactly(1, 1, 20), [1, 2, 0] + [nan] * 17).verdict == "worse"
    assert first(exactly(1, 1, 20), [*exactly(1, 1, 17), nan, nan, nan]).verdict == "inconclusive"


def test_errors_neither_win_nor_lose(runs):
    def verdict(base, arm):
        return summarise(runs("base", base) + runs("arm", arm), Study()).comparisons[0].verdict

    low, high = list(exactly(50, 0.1, 5)), list(exactly(90, 0.1, 5))
    assert verdict(low, high) == "better"
    assert verdict(low, [*high, "OSError"]) == "inconclusive"
    assert verdict([*high, "OSError"], [*low, 50]) == "inconclusive"
    assert verdict(low, ["OSError"] * 5) == "inconclusive"


def test_one_seed_has_no_interval():
    result = judge({"base": [1], "arm": [100]})
    one = result.comparisons[0]
    assert (result.arms[0].ci95, one.ci95, one.difference, one.verdict) == (None, None, 99, "inconclusive")
    assert "seeds" in one.reason


def test_ties_by_chance_decide_nothing_but_many_ties_do():
    assert first([99.25] * 3, [99.5] * 3).verdict == "inconclusive"
    assert first([99.25] * 10, [99.5] * 10).verdict == "better"
    assert first([94] * 3, [94] * 3).verdict == "inconclusive"
    assert first([0.3] * 10, [0.1 + 0.2] * 10).verdict == "inconclusive"
    assert first([94] * 2, [94] * 2, margin=0.1).verdict == "inconclusive"
    assert first([94] * 10, [94] * 10, margin=0.1).verdict == "equivalent"


def test_the_test_size_tells_one_image_from_many(runs):
    records = runs("base", [99.25] * 3) + runs("near", [99.5] * 3) + runs("far", [80.0] * 3)
    near, far = summarise(records, Study(metric="accuracy", margin=0.1)).comparisons
    assert (near.verdict, far.verdict) == ("inconclusive", "worse")


def test_equivalent_comes_first_and_needs_a_margin():
    base, arm = exactly(94, 0.005, 10), exactly(94.05, 0.005, 10)
    assert first(base, arm).verdict == "better"
    assert first(base, arm, margin=0.1).verdict == "equivalent"
    assert first(base, arm, margin=0.05).verdict == "better"


def test_an_inconclusive_result_counts_the_seeds_it_needs():
    one = first(exactly(94, 0.15, 5), exactly(94.1, 0.15, 5))
    assert 36 < one.seeds_needed < 100
    assert one.more_seeds == one.seeds_needed - 5
    assert f"{one.more_seeds} more seeds" in str(
        judge({"a": exactly(94, 0.15, 5), "b": exactly(94.1, 0.15, 5)})
    )
    rng = np.random.default_rng(0)
    draws = rng.normal([[94], [94.1]], 0.15, (400, 2, one.seeds_needed))
    assert 0.74 < np.mean([first(*draw).verdict == "better" for draw in draws]) < 0.87


def test_no_difference_needs_a_margin():
    scores = exactly(94, 0.15, 5)
    assert first(scores, scores).seeds_needed is None
    assert "margin" in str(judge({"a": scores, "b": scores}))
    needed = first(scores, scores, margin=0.2).seeds_needed
    draws = np.random.default_rng(0).normal(94, 0.15, (400, 2, needed))
    assert 0.74 < np.mean([first(*draw, margin=0.2).verdict == "equivalent" for draw in draws]) < 0.87


def test_ten_equal_arms_seldom_get_a_verdict_while_seeds_are_added():
    def any_verdict(table):
        looks = (judge(dict(enumerate(table[:, :seeds]))) for seeds in range(2, 11))
        return any(one.verdict != "inconclusive" for look in looks for one in look.comparisons)

    assert sum(map(any_verdict, np.random.default_rng(0).normal(94, 0.15, (20, 10, 10)))) <= 1


SCORES = st.lists(st.integers(0, 400).map(lambda k: k / 4) | st.just(nan), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(SCORES, SCORES, st.integers(-2000, 2000), st.sampled_from([None, 1, 300]))
def test_verdicts_are_symmetric_and_follow_their_interval(base, arm, shift, margin):
    arm = [score + shift for score in arm]
    one = first(base, arm, margin=margin)
    mirrored = {"better": "worse", "worse": "better"}.get(one.verdict, one.verdict)
    assert first(arm, base, margin=margin).verdict == mirrored
    negated = first([-x for x in base], [-x for x in arm], margin=margin, lower_is_better=True)
    assert negated.verdict == one.verdict
    if np.isnan(arm).mean() > np.isnan(base).mean():
        assert one.verdict in ("worse", "inconclusive")
    if one.verdict == "better" and not np.isnan(base).any():
        assert one.ci95[0] > 0


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.lists(st.floats(), max_size=4), min_size=1, max_size=3))
def test_any_floats_give_strict_json_and_a_table(table):
    result = judge(dict(enumerate(table)))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    assert not re.search(r"\bnan\b", str(result))


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([1, 2], {}, "name and its scores"),
        ({}, {}, "name and its scores"),
        ({arm: [1] for arm in range(2001)}, {}, "limit is 2,000"),
        ({"gelu": {0.5: 1}}, {}, "whole-number seeds"),
        ({"gelu": 94.0}, {}, "'gelu' must be a list of numbers"),
        ({"gelu": "94"}, {}, "'gelu' must be a list of numbers"),
        ({"gelu": ["high"]}, {}, "'gelu' must be a list of numbers"),
        ({"gelu": [1]}, {"baseline": "glu"}, "Did you mean 'gelu'"),
        ({"gelu": [1]}, {"margin": -1}, "margin"),
        ({"gelu": [1]}, {"margin": nan}, "margin"),
    ],
)
def test_bad_input_is_named(scores, options, message):
    with pytest.raises(UsageError, match=message):
        judge(scores, **options)
