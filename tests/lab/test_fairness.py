"""Tuning and equal time."""

import math
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import actlab
from actlab.lab.arms import parse_arms
from actlab.lab.equal_time import corrected
from actlab.lab.tuning import arm_space, draws
from actlab.tasks.registry import TASKS
from actlab.tasks.vision.task import VisionTask

ARMS = ["gelu", "relu2"]
SPACE = {"lr": (1e-4, 1.0)}


@pytest.fixture
def train():
    def train(make_activation, seed, trial, lr):
        train.calls.append((make_activation.name, trial.split, seed, lr))
        best = 0.1 if make_activation.name == "gelu" else 0.001
        return math.nan if lr == 0.01 else abs(math.log10(lr / best)) + seed % 3 / 100

    train.calls = []
    return train


def test_each_arm_gets_the_same_search_on_validation_and_its_best_on_test(train):
    result = actlab.compare(ARMS, train=train, seeds=2, tune=3, space=SPACE, lower_is_better=True)
    for arm, best in [("gelu", 0.1), ("relu2", 0.001)]:
        calls = [call[1:] for call in train.calls if call[0] == arm]
        assert [(split, lr) for split, _, lr in calls[:3]] == [
            ("validation", lr) for lr in (0.01, 0.1, 0.001)
        ]
        assert calls[3:] == [("test", 0, best), ("test", 1, best)]
        assert calls[0][1] not in (0, 1)
    assert [arm["scores"] for arm in result.to_dict()["arms"]] == [[0, 0.01]] * 2


def test_a_larger_search_reuses_a_smaller_one_and_the_report_never_mixes_them(train):
    for count, new in [(2, 4), (4, 4), (2, 0)]:
        train.calls = []
        result = actlab.compare(ARMS, train=train, seeds=1, tune=count, space=SPACE, out="out")
        assert sum(call[1] == "validation" for call in train.calls) == new
        stored = actlab.report("out")
        assert {record.key for record in stored.records} == {record.key for record in result.records}
        assert stored.search == dict.fromkeys(ARMS, count)


@given(st.floats(-10, 10), st.floats(1e-3, 1e3), st.integers(1, 20))
def test_draws_stay_in_range_and_extend(low, width, count):
    space = {"a": [low, low + width], "b": [8, 64]}
    points = draws(space, count)
    assert points == draws(space, count + 7)[:count]
    assert all(low <= point["a"] <= low + width and point["b"] in range(8, 65) for point in points)


class Machine(actlab.Task):
    """Takes a second to set up, then trains. The tests change its load, and no record shows that."""

    tracked, load, stop_at, calls = False, 1.0, None, None

    def __init__(self, data="photos"):
        self.data = data

    def setup(self):
        return {"data": self.data}

    def run(self, activation, options, trial):
        if len(self.calls) == self.stop_at:
            raise KeyboardInterrupt
        self.calls.append((activation.name, trial.budget))
        budget = 1 if options.get("deaf") else trial.budget
        seconds = self.load * (1 + budget * {"relu2": 2, "silu": 8}.get(activation.name, 4))
        return actlab.Outcome(None if activation.name == "relu" else budget + trial.seed / 100, seconds)


@pytest.fixture
def timed(monkeypatch):
    """Compares arms at equal time on the Machine."""
    monkeypatch.setitem(TASKS, "machine", Machine)

    def timed(arms, load=1.0, stop_at=None, **options):
        for name, value in {"load": load, "stop_at": stop_at, "calls": []}.items():
            monkeypatch.setattr(Machine, name, value)
        return actlab.compare(arms, **{"task": "machine", "equal_time": True, "out": "out"} | options)

    return timed


def test_every_arm_gets_the_baselines_time_though_set_up_does_not_scale(timed):
    result = timed(["gelu", "relu2", "silu", "relu"], seeds=5).to_dict()
    rows = {arm["name"]: (arm["seconds"], arm["runs"]) for arm in result["equal_time"]["arms"]}
    assert rows == dict.fromkeys(["gelu", "relu2", "silu"], pytest.approx((5, 5), rel=0.1))
    assert [each["verdict"] for each in result["equal_time"]["comparisons"]] == ["better", "worse"]
    assert result["notes"] == []


@pytest.mark.parametrize("load", [0.5, 0.8, 3])
def test_an_identical_arm_gets_the_same_length_after_the_machine_changed_speed(timed, load):
    timed(["gelu"], seeds=6, equal_time=False)
    result = timed(["gelu", "gelu:same"], load, seeds=6)
    assert result.equal_time_arms[1].budget == pytest.approx(1, abs=0.05)
    assert actlab.report("out").equal_time_comparisons == result.equal_time_comparisons


def test_equal_time_resumes_at_the_same_length_on_a_slower_machine_and_renamed_data(timed):
    with pytest.raises(KeyboardInterrupt):
        timed(ARMS, seeds=5, stop_at=24)
    assert Machine.calls[-1] == ("relu2", 2)
    result = timed(ARMS, 3.0, seeds=7, data="pictures")
    assert [budget for name, budget in Machine.calls if budget != 1] == [2] * 3
    assert result.equal_time_comparisons[0].verdict == "better"
    assert actlab.report("out").equal_time_comparisons == result.equal_time_comparisons
    timed(ARMS, 9.0, seeds=7)
    assert Machine.calls == []


def test_runs_timed_against_one_baseline_are_not_shown_against_another(timed):
    timed([*ARMS, "silu"], seeds=1)
    result = actlab.report("out", baseline="silu")
    assert result.equal_time_arms == []
    assert "timed against another baseline" in result.study.notes[0]


def test_an_arm_that_misses_the_time_gets_no_verdict(timed):
    for result in (timed(["gelu", "silu:deaf"], seeds=6), actlab.report("out")):
        [found] = result.equal_time_comparisons
        assert (found.verdict, found.reason) == ("inconclusive", "took 1.80x the time")


def test_a_function_that_never_reads_the_budget_is_stopped():
    def train(make_activation, seed, trial, seconds=0.001):
        time.sleep(seconds)
        return make_activation()(torch.randn(()))

    with pytest.raises(actlab.UsageError, match=r"never read trial\.budget"):
        actlab.compare(["gelu", "gelu:seconds=0.05"], train=train, seeds=2, equal_time=True)


@given(st.floats(0.01, 100), st.floats(0.01, 100))
def test_a_correction_goes_the_right_way_and_one_wild_timing_cannot_send_it_far(ratio, usual):
    length = corrected(2.0, ratio, usual)
    assert (length - 2) * (1 - ratio) >= 0
    assert length <= max(2, 8.1 / ratio)


def test_a_function_that_ignores_the_split_is_stopped_before_it_tunes_on_the_test():
    def train(make_activation, seed, trial, lr):
        train.calls += 1
        return trial.budget

    train.calls = 0
    with pytest.raises(actlab.UsageError, match=r"train\(\) never read trial\.split"):
        actlab.compare(ARMS, train=train, tune=3, space=SPACE, out="out")
    assert train.calls == 1


def test_a_tuning_run_may_diverge_before_it_reads_the_split():
    def train(make_activation, seed, trial, lr):
        trial.log(0, lr)
        return math.nan if lr == 0.01 else len(vars(trial)["split"])

    records = actlab.compare(["gelu"], train=train, seeds=1, tune=2, space=SPACE).records
    assert sorted((run.status, *run.curve) for run in records) == [
        ("diverged", (0, 0.01)),
        ("finished", (0, 0.1)),
        ("finished", (0, 0.1)),
    ]


def test_a_built_in_option_that_takes_fractions_is_drawn_as_fractions():
    (arm,) = parse_arms(["gelu"])
    space = arm_space(VisionTask("digits"), arm, {"bias_start": (0, 3), "batch": (20, 200)})
    assert draws(space, 1) == [{"batch": 63, "bias_start": 1.5}]
