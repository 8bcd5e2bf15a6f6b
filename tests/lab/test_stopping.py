"""A comparison without a number of seeds."""

import random
import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

import actlab
from actlab.lab import comparison, progress, stopping, sweep
from actlab.lab.settings import Settings
from actlab.lab.workers import pool
from actlab.tasks.registry import TASKS

ARMS = ["gelu", "gelu:gap=9", "gelu:gap=-2", "gelu:gap=1.5"]


class Noisy(actlab.Task):
    """Scores `gap` plus normal noise. A run takes ten seconds on the clock that the lab sees."""

    tracked, state = False, None

    def space(self, options):
        return {"lr": (0.1, 1.0)}

    def run(self, activation, options, trial):
        state = self.state
        if len(state.calls) == state.stop_at:
            raise KeyboardInterrupt
        state.calls.append((options.get("gap", 0), trial.seed))
        state.now += 10
        if options.get("broken") or trial.seed == state.failing_seed:
            raise RuntimeError("broken")
        noise = random.Random(f"{options.get('gap')} {trial.seed}").gauss(0, 1)
        score = None if options.get("diverges") else options.get("gap", 0) + noise + 9 * trial.budget
        return actlab.Outcome(score, options.get("cost", 1) * (1 if options.get("deaf") else trial.budget))


@pytest.fixture
def state(monkeypatch):
    state = SimpleNamespace(now=0, calls=[], stop_at=None, failing_seed=None)
    monkeypatch.setitem(TASKS, "noisy", Noisy)
    monkeypatch.setattr(Noisy, "state", state)
    for module in (stopping, sweep, progress):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


def compare(arms=ARMS, **options):
    return actlab.compare(arms, **{"task": "noisy", "device": "cpu", "budget": "9h", "out": "out"} | options)


def runs(result):
    return sorted((run.phase, run.arm, run.seed, run.score) for run in result.records)


def counts(result):
    return [len(arm.records) for arm in result.arms]


def verdicts(result):
    return [each.verdict for each in result.comparisons + result.equal_time_comparisons]


def assert_report_agrees(result, folder="out"):
    stored = actlab.report(folder)
    assert runs(stored) == runs(result)
    assert stored.comparisons == result.comparisons
    assert stored.equal_time_comparisons == result.equal_time_comparisons


def test_each_arm_runs_until_its_verdict_and_no_longer(state, capsys):
    result = compare()
    assert verdicts(result) == ["better", "worse", "better"]
    base, *others = counts(result)
    assert 3 <= others[0] < base == max(others) < 30
    assert result.study.notes == (f"Stopped after {base} seeds: every arm has its verdict.",)
    assert len(state.calls) == sum(counts(result))
    assert "[1/12+] gelu, seed 0" in capsys.readouterr().err
    assert "inconclusive" in verdicts(compare(seeds=base - 1, budget=None, out=None))
    del state.calls[sum(counts(result)) :]
    assert_report_agrees(result)
    assert runs(compare()) == runs(result)
    assert len(state.calls) == sum(counts(result))


def test_equal_arms_stop_at_thirty_seeds_from_the_first(state):
    result = compare(["gelu", "gelu:gap=0"], first_seed=100)
    assert [run.seed for run in result.arms[1].records] == [*range(100, 130)]
    assert "30 seeds: without --seeds" in result.study.notes[0]


def test_no_run_starts_after_the_budget_but_the_first_seeds_and_each_command_goes_on(state):
    assert counts(compare(budget=0)) == [3, 3, 3, 3]
    result = compare(budget="45s")
    assert len(state.calls) == 12 + 5
    assert "budget of 45 s is spent. Run the same command" in result.study.notes[0]
    assert_report_agrees(result)
    while "budget" in result.study.notes[0]:
        result = compare(budget="45s")
    assert runs(result) == runs(compare(out=None))


def test_the_default_budget_is_ten_minutes(state):
    compare(["gelu", "gelu:gap=0", "gelu:gap=0.01"], budget=None)
    assert state.now == 600


@pytest.mark.parametrize("stop_at", [2, 13, 17])
def test_a_stopped_comparison_resumes_to_the_runs_of_an_unbroken_one(state, stop_at):
    state.stop_at = stop_at
    with pytest.raises(KeyboardInterrupt):
        compare()
    state.stop_at = None
    resumed = compare()
    assert len(state.calls) == len(resumed.records)
    assert runs(resumed) == runs(compare(out=None))


def test_stored_seeds_all_count_and_an_added_arm_runs_only_what_it_needs(state):
    compare(ARMS[:2], seeds=12, budget=None)
    result = compare([*ARMS[:2], "gelu:gap=-9"])
    assert counts(result)[:2] == [12, 12]
    assert len(state.calls) - 24 == counts(result)[2] < 7
    assert_report_agrees(result)
    assert min(run.seed for run in compare(ARMS[:2], first_seed=50).records) == 50


def test_a_later_seed_that_raised_an_error_is_tried_again(state):
    state.failing_seed = 3
    assert compare(["gelu", "gelu:gap=2"]).arms[1].errors
    state.failing_seed = None
    result = compare(["gelu", "gelu:gap=2"])
    assert not result.arms[1].errors
    assert_report_agrees(result)


@pytest.mark.parametrize(
    ("arms", "seeds", "why"),
    [
        (["gelu"], 3, "one arm"),
        (["gelu", "gelu:diverges"], 3, "every arm has its verdict"),
        (["gelu:diverges", "relu:diverges"], 3, "decide nothing"),
        (["gelu", "gelu:broken"], 3, "decide nothing"),
    ],
)
def test_it_stops_early_where_more_seeds_cannot_help(state, arms, seeds, why):
    result = compare(arms)
    assert counts(result) == [seeds] * len(arms)
    assert why in result.study.notes[0]


def test_tuning_and_equal_time_go_on_until_both_tables_are_decided(state):
    arms = ["gelu", "gelu:gap=2,cost=2", "gelu:diverges", "gelu:gap=9,cost=3,deaf"]
    result = compare(arms, tune=2, equal_time=True)
    assert verdicts(result) == ["better", "worse", "better", "worse", "inconclusive"]
    base, timed, deaf = (len(arm.records) for arm in result.equal_time_arms)
    assert base == timed > deaf == 3
    assert_report_agrees(result)


def test_the_two_tables_share_the_budget(state):
    result = compare(["gelu", "gelu:gap=0"], equal_time=True, budget=400)
    assert state.now == 400
    assert min(len(arm.records) for arm in result.equal_time_arms) > 6
    assert_report_agrees(result)


@pytest.fixture
def shuffled(monkeypatch):
    """Gives the lab workers that finish in a random order. Returns how many were busy at each wait."""

    def shuffled(count, seed, device="cpu"):
        order, running, busy = random.Random(seed), {}, []

        class Worker:
            def start(self, runner):
                self.runner, ready = runner, Future()
                ready.set_result(None)
                return ready

            def submit(self, spec, progress):
                running[future := Future()] = lambda: self.runner.run(spec, "cpu")
                return future

            def stop(self):
                pass

        def wait(futures, **_):
            if done := {future for future in futures if future.done()}:
                return done, set()
            busy.append(len(futures))
            future = order.choice(futures)
            future.set_result(running.pop(future)())
            return {future}, set()

        team = pool.Team(device, [Worker() for _ in range(count)], bool)
        monkeypatch.setattr(pool, "wait", wait)
        monkeypatch.setattr(comparison, "local_workers", lambda settings: team)
        return busy

    return shuffled


@pytest.mark.parametrize(("device", "workers"), [("cpu", 2), ("cpu", 7), ("cuda", 3)])
def test_workers_stay_busy_and_their_number_and_order_change_nothing(state, shuffled, device, workers):
    shuffled(1, 0, device)
    alone = compare(out=None)
    for seed in range(2):
        shutil.rmtree("out", ignore_errors=True)
        busy = shuffled(workers, seed, device)
        result = compare()
        assert runs(result) == runs(alone)
        assert set(busy) == {workers}
        assert_report_agrees(result)


def test_runs_done_ahead_are_kept_for_a_later_command(state, shuffled):
    shuffled(6, 1)
    compare(ARMS[:2])
    assert list(Path("out/.ahead").glob("*.json"))
    compare(ARMS[:2], seeds=30, budget=None)
    assert len(state.calls) == 60
    assert not list(Path("out/.ahead").glob("*.json"))


@pytest.mark.parametrize(
    ("budget", "seconds"), [("30m", 1800), ("1h 30min", 5400), ("1.5H", 5400), ("90", 90), (2.5, 2.5)]
)
def test_a_budget_is_seconds_or_a_time_with_units(budget, seconds):
    assert Settings(budget=budget).budget_seconds == seconds


@pytest.mark.parametrize(
    "budget", ["", "m", "-5m", "1h30", "10ms", "1,5h", "nan", -1, True, float("inf"), []]
)
def test_any_other_budget_is_refused(budget):
    with pytest.raises(actlab.UsageError, match="such as 90s"):
        Settings(budget=budget)
