"""Tuning and equal time."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import actlab
from actlab.lab import function
from actlab.lab.arms import parse_arms
from actlab.lab.current import report
from actlab.lab.equal_time import corrected
from actlab.lab.tuning import arm_space, draws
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
        stored = report(Path("out")).result
        assert {record.key for record in stored.records} == {record.key for record in result.records}
        assert stored.search == dict.fromkeys(ARMS, count)


@given(st.floats(-10, 10), st.floats(1e-3, 1e3), st.integers(1, 20))
def test_draws_stay_in_range_and_extend(low, width, count):
    space = {"a": [low, low + width], "b": [8, 64]}
    points = draws(space, count)
    assert points == draws(space, count + 7)[:count]
    assert all(low <= point["a"] <= low + width and point["b"] in range(8, 65) for point in points)


@pytest.fixture
def clocked(monkeypatch):
    """A function whose time is on a clock of our own: a second of set-up, then training."""
    clock = SimpleNamespace(now=0.0, load=1.0, calls=[], stop_at=None)
    monkeypatch.setattr(function, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def train(make_activation, seed, trial):
        state = train.clock
        if len(state.calls) == state.stop_at:
            raise KeyboardInterrupt
        state.calls.append((make_activation.name, seed, trial.budget))
        state.now += state.load * (
            1 + trial.budget * {"gelu": 4, "relu2": 2, "silu": 8, "relu": 4}[make_activation.name]
        )
        return math.nan if make_activation.name == "relu" else trial.budget + seed / 100

    train.clock = clock
    return train


def test_every_arm_gets_the_baselines_time_though_set_up_does_not_scale(clocked):
    result = actlab.compare(
        ["gelu", "relu2", "silu", "relu"], train=clocked, seeds=3, equal_time=True
    ).to_dict()
    timed = {
        arm["name"]: (arm["budget"], arm["seconds"], arm["runs"]) for arm in result["equal_time"]["arms"]
    }
    assert timed == {"gelu": (1, 5, 3), "relu2": pytest.approx((2, 5, 3)), "silu": pytest.approx((0.5, 5, 3))}
    assert [each["verdict"] for each in result["equal_time"]["comparisons"]] == ["better", "worse"]
    assert result["notes"] == []


@pytest.mark.parametrize("stop_at", [3, None])
def test_equal_time_resumes_at_the_same_length_when_the_machine_has_slowed(clocked, stop_at):
    clocked.clock.stop_at = stop_at
    try:
        actlab.compare(ARMS, train=clocked, seeds=1, equal_time=True, out="out")
    except KeyboardInterrupt:
        assert stop_at == 3
    clocked.clock.stop_at, clocked.clock.load = None, 3.0
    if stop_at == 3:
        actlab.compare(ARMS, train=clocked, seeds=1, equal_time=True, out="out")
    result = actlab.compare(ARMS, train=clocked, seeds=4, equal_time=True, out="out")
    assert len(clocked.clock.calls) == 3 * 4 + 1
    assert [record.budget for record in result.records if record.phase == "equal_time"] == [2] * 4
    assert report(Path("out")).result.to_dict() == result.to_dict()


def test_runs_timed_against_one_baseline_are_not_shown_against_another(clocked):
    actlab.compare([*ARMS, "silu"], train=clocked, seeds=1, equal_time=True, out="out")
    result = report(Path("out"), baseline="silu").result
    assert result.equal_time_arms == []
    assert result.study.notes == ("Left out: 2 runs timed against another baseline.",)


def test_an_arm_that_misses_the_time_is_pointed_out(clocked):
    def deaf(make_activation, seed, trial):
        return clocked(make_activation, seed, SimpleNamespace(budget=1))

    [note] = actlab.compare(ARMS, train=deaf, seeds=1, equal_time=True).study.notes
    assert "relu2 took 0.60 times as long as gelu" in note


@given(st.floats(0.01, 100))
def test_one_wild_timing_cannot_send_the_length_far(seconds):
    assert 1.25 <= corrected(budget=1.25, seconds=seconds, usual=8, target=10) <= 2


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


def test_equal_time_keeps_its_runs_when_the_data_is_renamed(clocked, monkeypatch):
    setup = function.FunctionTask.setup
    for name, load in [("photos", 1.0), ("pictures", 3.0)]:
        monkeypatch.setattr(
            function.FunctionTask, "setup", lambda task, name=name: setup(task) | {"data": name}
        )
        clocked.clock.load, clocked.clock.calls = load, []
        # More seeds on a busier machine move the medians that a length would be worked out from.
        actlab.compare(ARMS, train=clocked, seeds=round(load), equal_time=True, out="out")
    assert [budget for _, _, budget in clocked.clock.calls if budget != 1] == [2, 2]


def test_a_built_in_option_that_takes_fractions_is_drawn_as_fractions():
    (arm,) = parse_arms(["gelu"])
    space = arm_space(VisionTask("digits"), arm, {"bias_start": (0, 3), "batch": (20, 200)})
    assert draws(space, 1) == [{"batch": 63, "bias_start": 1.5}]
