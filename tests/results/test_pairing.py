from dataclasses import replace
from math import nan

import numpy as np
import pytest

from actlab import judge
from actlab.results import Study, summarise, undecided

BASE = [90.0, 93.1, 88.2, 95.3, 91.4, 86.5]
ARM = [91.0, 94.2, 89.1, 96.35, 92.35, 87.52]
ACCURACY = Study(metric="accuracy")


def by_seed(scores, start=0):
    return dict(enumerate(scores, start))


def first(base, arm, **options):
    return judge({"base": base, "arm": arm}, **options).comparisons[0]


def test_seeds_pair_scores_and_lists_do_not():
    one = first(by_seed(BASE), dict(reversed(by_seed(ARM).items())))
    assert (one.verdict, one.paired, one.seeds) == ("better", True, 6)
    assert first({str(seed): score for seed, score in by_seed(BASE).items()}, by_seed(ARM)) == one
    for base, arm in [(sorted(BASE), sorted(ARM)), (BASE, by_seed(ARM)), (by_seed(BASE), by_seed(ARM, 5))]:
        assert (first(base, arm).verdict, first(base, arm).paired) == ("inconclusive", False)
    assert "not paired" in str(judge({"base": BASE, "arm": ARM}))


@pytest.mark.parametrize("arms", [2, 7, 10])
@pytest.mark.parametrize(("gap", "seeds"), [(20, 3), (4, 12)])
def test_a_large_gap_is_decided_without_any_correlation(gap, seeds, arms):
    base, arm = np.tile([[-1, 0, 1], [3**-0.5, -2 * 3**-0.5, 3**-0.5]], seeds // 3)
    scores = {"base": by_seed(base), "far": by_seed(arm + gap)} | {n: by_seed(arm) for n in range(arms - 2)}
    assert judge(scores).comparisons[0].verdict == "better"


def test_a_stopped_arm_keeps_its_verdict_whatever_the_others_go_on_to_do():
    rng, helped = np.random.default_rng(0), 0
    for _ in range(60):
        table = rng.normal([[0], [2.5], [2.5]], 1, (3, 5))
        scores = {name: by_seed(row) for name, row in zip(["base", "stopped", "other"], table, strict=True)}
        before = judge(scores).comparisons[0]
        helped += before.verdict != judge(scores | {"other": scores["base"]}).comparisons[0].verdict
        scores["base"] |= by_seed([nan, *rng.normal(9, 5, 5)], 5)
        scores["other"] |= by_seed(rng.normal(9, 50, 6), 5)
        after = judge(scores).comparisons[0]
        assert after.difference == before.difference
        assert before.verdict in (after.verdict, "inconclusive")
    assert helped


def test_divergences_on_seeds_that_the_baseline_lacks_still_count():
    assert first(by_seed(BASE), by_seed([*ARM, nan])).verdict == "inconclusive"


def test_an_arms_own_later_seeds_can_undo_its_verdict():
    assert first(by_seed([*BASE, 90]), by_seed([*ARM, 70])).verdict == "inconclusive"


def test_undecided_names_the_arms_that_need_another_seed(runs):
    study = Study(["base", "clear", "close"])
    assert undecided([], study) == ["base", "clear", "close"]
    records = runs("base", BASE) + runs("clear", ARM)
    assert undecided(records + runs("close", BASE[::-1]), study) == ["base", "close"]
    assert undecided(records + runs("close", ARM), study) == []
    assert undecided(records + runs("close", ["OSError"] * 6), study) == []
    assert undecided(records + runs("close", ARM), study, "equal_time") == ["base", "clear", "close"]
    assert undecided(runs("base", [nan] * 6) + runs("clear", [nan] * 6), Study()) == []


def test_always_diverging_is_confirmed_by_more_seeds_in_a_larger_table(runs):
    def goes_on(arms, seeds):
        records = runs("base", BASE) + [run for arm in range(arms) for run in runs(str(arm), [nan] * seeds)]
        return bool(undecided(records, Study()))

    assert [goes_on(1, 2), goes_on(1, 3), goes_on(9, 4), goes_on(9, 5)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [(2.1, "better"), (5.8, "inconclusive"), (1.0, "inconclusive"), (None, "inconclusive")],
)
def test_a_verdict_at_equal_time_needs_equal_times(runs, seconds, verdict):
    records = runs("base", BASE) + runs("arm", BASE) + runs("arm", ARM, "equal_time", seconds=seconds)
    [one] = summarise(records, Study()).equal_time_comparisons
    assert one.verdict == verdict
    assert ("time" in (one.reason or "")) == (verdict == "inconclusive")


def test_the_baselines_own_equal_time_runs_are_the_ones_compared(runs):
    records = runs("base", [50.0] * 6, seconds=9.0) + runs("arm", BASE)
    records += runs("base", ARM, "equal_time") + runs("arm", BASE, "equal_time")
    assert summarise(records, Study()).equal_time_comparisons[0].verdict == "worse"


def test_a_collapse_to_chance_is_a_failure(runs):
    setup = {"classes": 10, "test_images": 400}
    records = runs("base", BASE, setup=setup) + runs("arm", [*ARM[:5], 12.8], setup=setup)
    result = summarise(records + runs("dead", [10.0, 9.5, 12.0], setup=setup), ACCURACY)
    assert [arm.diverged for arm in result.arms] == [0, 1, 3]
    assert [one.reason for one in result.comparisons] == ["diverged more often", "always diverges"]
    assert "collapsed to 12.8" in str(result)
    assert result.records[11].score == 12.8
    unknown_chance = [replace(record, setup={}) for record in records]
    assert summarise(unknown_chance, ACCURACY).arms[1].diverged == 0
    text = runs("a", [3.1, 7.9, 12.0], setup={"task": "text"})
    assert summarise(text, Study(metric="bits per byte", lower_is_better=True)).arms[0].diverged == 2


@pytest.mark.parametrize(
    ("classes", "images", "scores"),
    [(10, 400, [9.0, 12.0, 16.0]), (100, 10_000, [3.0, 4.0, 60.0]), (2, 6, [33.3, 83.3])],
)
def test_a_low_score_on_hard_or_tiny_data_is_no_collapse(runs, classes, images, scores):
    records = runs("a", scores, setup={"classes": classes, "test_images": images})
    assert summarise(records, ACCURACY).arms[0].diverged == 0
