"""The user's own training function."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import actlab
from actlab.lab.function import FunctionTask, load_function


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
def test_a_score_that_is_not_one_number_is_an_error(value):
    [record] = actlab.compare(["gelu"], train=lambda make, seed: value, seeds=1).records
    assert record.status == "error"
    assert "must return one number" in record.reason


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
        ("relu2", {"data": "digits"}, "built-in task"),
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


SCRIPT = """
    import argparse, torch
    from torch import nn

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", default=0.1)
    args = parser.parse_args()
    CONFIG = {"epochs": 3}
    STATE = {"momentum": 0.9}
    DATA = torch.arange(4)
    SEEDS = 5

    class Net(nn.Module):
        def forward(self, x):
            return x * 2

    @torch.no_grad()
    def evaluate(net):
        return net(DATA).sum() + 7

    def train(make_activation, seed, width=64):
        import lab_neighbour
        STATE.update(seed=seed)  # remember it
        return evaluate(Net()) + CONFIG["epochs"] + args.lr
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("SEEDS = 5", "SEEDS = 10", True),
        ("# remember it", "", True),
        ("return evaluate", "return -evaluate", False),
        ("width=64", "width=32", False),
        ("x * 2", "x * 3", False),
        ("+ 7", "+ 8", False),
        ('"epochs": 3', '"epochs": 4', False),
        ("0.9", "0.8", False),
        ("default=0.1", "default=0.2", False),
        ("arange(4)", "arange(5)", False),
        ("DEPTH = 1", "DEPTH = 2", False),
    ],
)
def test_the_source_covers_what_the_function_uses_and_nothing_else(write, old, new, same):
    def source(edit):
        write("lab_neighbour.py", edit("DEPTH = 1"))
        return FunctionTask(load_function(f"{write('script.py', edit(SCRIPT))}:train"), "cpu").source

    assert (source(str) == source(lambda text: text.replace(old, new))) == same


def test_old_code_is_not_stored_under_the_source_of_an_edit_that_was_not_reloaded(write):
    old = load_function(f"{write('script.py', 'def train(make, seed): return 1')}:train")
    new = load_function(f"{write('script.py', 'def train(make, seed): return 20')}:train")
    assert FunctionTask(old, "cpu").source != FunctionTask(new, "cpu").source


def test_the_source_covers_bound_values():
    def made(scale):
        return lambda make_activation, seed: scale.sum()

    functions = [
        made(np.ones(2)),
        made(np.ones(2)),
        made(np.zeros(2)),
        partial(never, lr=1),
        partial(never, lr=2),
    ]
    sources = [FunctionTask(function, "cpu").source for function in functions]
    assert (sources[0] == sources[1], len(set(sources))) == (True, 4)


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
