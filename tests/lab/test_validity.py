"""No verdict comes from a comparison that did not take place."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import actlab


def fit(activation, x=None):
    return nn.Sequential(nn.Linear(4, 4), activation)(torch.randn(8, 4) if x is None else x).mean()


def ignored(make_activation, seed):
    return fit(actlab.ReLU2()) + np.random.default_rng().random()


def dropped(make_activation, seed):
    return fit(make_activation() and nn.GELU())


def swapped_in_a_copy(make_activation, seed):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
    actlab.swap(copy.deepcopy(model), make_activation, example_input=torch.ones(1, 4))
    return fit(model)


def ignored_and_compiled(make_activation, seed):
    return fit(torch.compile(nn.Sequential(nn.GELU()), backend="eager"))


def only_named_in_a_log(make_activation, seed):
    print(make_activation.name)
    return fit(nn.GELU())


def fixed_seed_with_noise(make_activation, seed):
    torch.manual_seed(1337)
    return fit(make_activation()) + np.random.default_rng().random() / 1e6


def own_fixed_generator(make_activation, seed):
    return make_activation()(torch.randn(9, generator=torch.Generator().manual_seed(1))).sum()


@pytest.mark.parametrize(
    ("train", "message", "runs"),
    [
        (ignored, "never ran", 2),
        (dropped, "never ran", 2),
        (swapped_in_a_copy, "never ran", 2),
        (ignored_and_compiled, "the same on every seed", 6),
        (only_named_in_a_log, "the same on every seed", 6),
        (fixed_seed_with_noise, "seeds torch with 1337", 3),
        (own_fixed_generator, "same input and score", 5),
    ],
)
def test_the_first_runs_end_in_an_error_that_stored_runs_repeat(train, message, runs, tmp_path):
    for _ in range(2):
        with pytest.raises(actlab.UsageError, match=message):
            actlab.compare(["gelu", "relu2"], train=train, seeds=10, out="out")
    with pytest.raises(actlab.UsageError, match=message):
        actlab.report("out")
    assert len(list(tmp_path.glob("out/*.json"))) == runs


def swapped(make_activation, seed):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
    actlab.swap(model, make_activation, example_input=torch.ones(1, 4))
    return fit(copy.deepcopy(model))


def fused(make_activation, seed):
    return fit(actlab.FeedForward(4, 8, make_activation))


def by_name(make_activation, seed):
    return fit({"gelu": nn.GELU(), "relu2": nn.ReLU()}[make_activation.name])


def compiled(make_activation, seed):
    return fit(torch.compile(nn.Sequential(make_activation()), backend="eager", fullgraph=True))


def fixed_data_order(make_activation, seed):
    model = nn.Sequential(nn.Linear(4, 4), make_activation())
    torch.manual_seed(0)
    return model(torch.randn(8, 4)).mean()


def perfect(make_activation, seed):
    return 100 + 0 * fit(make_activation())


@pytest.mark.parametrize("train", [swapped, fused, by_name, compiled, fixed_data_order, perfect])
def test_a_sound_function_is_not_refused(train):
    assert [arm.runs for arm in actlab.compare(["gelu", "relu2"], train=train, seeds=4).arms] == [4, 4]
