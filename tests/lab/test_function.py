"""The user's own training function."""

import argparse
import functools
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import actlab


def test_it_gets_the_activation_the_seed_and_the_options():
    calls = []

    def train(make_activation, seed, lr=0.1, wide=False):
        calls.append(
            (make_activation(dim=1)(torch.ones(1, 3)).shape[1], make_activation.expansion, seed, lr, wide)
        )
        return torch.tensor([seed + lr], requires_grad=True)

    result = actlab.compare(["gelu", "concat_relu2:lr=0.5,wide"], train=train, seeds=[4, 7]).to_dict()
    assert calls == [(3, 1, 4, 0.1, False), (6, 2, 4, 0.5, True), (3, 1, 7, 0.1, False), (6, 2, 7, 0.5, True)]
    assert result["arms"][1]["scores"] == [4.5, 7.5]
    assert not list(Path().iterdir())


def test_a_trial_gives_the_circumstances_and_takes_the_curve():
    def train(make_activation, seed, trial):
        assert (trial.device, trial.split, trial.budget) == ("cpu", "test", 1)
        for step, loss in enumerate([torch.tensor(2.0), float("nan"), 1]):
            trial.log(step, loss)
        return 1

    [record] = actlab.compare(["gelu"], train=train, seeds=1, device="cpu").records
    assert (record.status, record.curve) == ("finished", [(0, 2), (2, 1)])


@pytest.mark.parametrize(("lower", "verdict"), [(False, "better"), (True, "worse")])
def test_the_direction_decides_the_verdict(lower, verdict):
    def train(make_activation, seed):
        return (make_activation.name == "relu2") + seed / 100

    result = actlab.compare(["relu2", "gelu"], train=train, baseline="gelu", seeds=4, lower_is_better=lower)
    assert [(each.arm, each.verdict) for each in result.comparisons] == [("relu2", verdict)]


def test_an_error_is_no_divergence_and_is_tried_again(capsys):
    calls = []

    def train(make_activation, seed):
        calls.append(seed)
        if len(calls) == 1:
            raise MemoryError("no room")
        return float("nan") if seed == 1 else 1.0

    [arm] = actlab.compare(["gelu"], train=train, seeds=3, out="out").to_dict()["arms"]
    assert (arm["errors"], arm["diverged"], arm["mean"]) == (1, 1, 1.0)
    assert 'raise MemoryError("no room")' in str(arm["tracebacks"])
    assert "Traceback" in capsys.readouterr().err

    [arm] = actlab.compare(["gelu"], train=train, seeds=3, out="out").to_dict()["arms"]
    assert (calls, arm["errors"], arm["scores"]) == ([0, 1, 2, 0], 0, [1.0, None, 1.0])
    assert len(list(Path("out").glob("*.json"))) == 4


@pytest.mark.parametrize("value", [None, "0.5", {"accuracy": 1}, torch.ones(2)])
def test_a_score_that_is_not_one_number_stops_the_comparison_after_one_run(value):
    calls = []
    with pytest.raises(actlab.UsageError, match=r"must return one number|--metric"):
        actlab.compare(["gelu"], train=lambda make, seed: calls.append(seed) or value)
    assert calls == [0]


def test_a_function_that_sets_no_seed_still_repeats():
    def train(make_activation, seed):
        return random.random() + np.random.rand() + torch.rand(())

    both = [record.score for record in actlab.compare(["gelu"], train=train, seeds=2).records]
    assert both[0] != both[1] == actlab.compare(["gelu"], train=train, seeds=[1]).records[0].score


def never(make_activation, seed, lr=0.1):
    pytest.fail("training started")


@pytest.mark.parametrize(
    ("arm", "settings", "message"),
    [
        ("relu2:lrr=1", {}, "Did you mean 'lr'"),
        ("relu2:seed=1", {}, "Unknown option"),
        ("relu2", {"train": lambda seed: 0}, "should start"),
        ("relu2", {"train": lambda make, seed, width: 0}, "width"),
        ("relu2", {"train": lambda make, lr: 0}, "matched by name"),
        ("relu2", {"train": 0.5}, "must be a function"),
        ("relu2", {"tune": 2, "space": {"lr": (0.1, 1)}}, "named `trial`"),
        ("relu2", {"equal_time": True}, "named `trial`"),
        ("relu2", {"tune": 2, "train": lambda make, seed, trial: 0}, "Nothing to tune"),
        (
            "relu2",
            {"tune": 2, "train": lambda make, seed, trial: 0, "space": {"lr": (1, 2)}},
            "Unknown option",
        ),
        ("relu2", {"tune": 2, "space": {"lr": (1, 0.1)}}, "low then high"),
        ("relu2", {"space": {"lr": (0.1, 1)}}, "without tuning"),
        ("relu2", {"data": "digits"}, "no setting 'data'"),
        ("relu2", {"seeds": 0}, "at least one"),
        ("relu2", {"seeds": 2.5}, "whole numbers"),
        ("relu2", {"seeds": [1, 1]}, "must differ"),
        ("relu2", {"seeds": 10**12}, "Ask for fewer"),
        ("relu2", {"margin": -1}, "zero or more"),
        ("relu2", {"baseline": "silu"}, "Unknown baseline"),
    ],
)
def test_mistakes_come_before_any_training_and_leave_no_folder(arm, settings, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.compare(["gelu", arm], **{"train": never, "out": "out"} | settings)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "train",
    [
        lambda make_activation, lr=0.5: lr + 3,
        lambda seed, make_activation, lr=0.5: lr + seed * make_activation.expansion,
        lambda lr=0.5, *, make_activation, seed: lr + seed * make_activation.expansion,
        lambda seed, act, /: 0.5 + seed * act.expansion,
        lambda *arguments, **options: 0.5 + options["seed"],
        functools.partial(lambda config, act, seed: config + seed * len(act.__name__) / 4, config=0.5),
    ],
)
def test_parameters_are_matched_by_name(train):
    assert actlab.compare(["gelu"], train=train, seeds=[3]).records[0].score == 3.5


def test_argparse_sees_no_arguments_and_the_command_line_is_put_back(monkeypatch):
    def train(make_activation):
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", default=0.25)
        return parser.parse_args().lr

    monkeypatch.setattr(sys, "argv", ["actlab", "compare", "--lr", "9"])
    assert actlab.compare(["gelu"], train=train, seeds=1).records[0].score == 0.25
    assert sys.argv[-1] == "9"


def test_the_metric_picks_from_a_dict_and_its_name_gives_the_direction():
    def train(make_activation, seed):
        loss = make_activation()(torch.tensor(3.0)) + seed / 100
        return {"val_loss": loss, "accuracy": 50 + loss}

    def compare(**options):
        result = actlab.compare(["relu2", "relu"], train=train, seeds=4, out="out", **options)
        assert actlab.report("out").comparisons == result.comparisons
        return round(result.arms[1].mean), result.comparisons[0].verdict

    assert compare(metric="val_loss") == (3, "better")
    assert compare(metric="accuracy") == (53, "worse")
    assert compare(metric="accuracy", lower_is_better=True) == (53, "better")
    with pytest.raises(actlab.UsageError, match="--metric: val_loss, accuracy"):
        compare()


def test_the_first_run_is_not_charged_for_pytorchs_own_imports(start, write):
    write(
        "train.py",
        """
        import sys, torch

        def train(make_activation, seed):
            before = len(sys.modules)
            torch.optim.Adam(torch.nn.Linear(1, 1).parameters()).step()
            return len(sys.modules) - before
        """,
    )
    out, _ = start("compare gelu --train train.py:train --seeds 1 --json").communicate()
    assert json.loads(out)["arms"][0]["mean"] < 20
