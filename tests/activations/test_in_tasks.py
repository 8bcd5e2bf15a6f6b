"""Gated units, classes and constants in the built-in tasks, from the arm to the saved network."""

import pytest
import torch
from torch import nn

import actlab
from actlab.activations import resolve
from actlab.tasks.base import Trial
from actlab.tasks.text.task import TextTask
from actlab.tasks.vision.task import VisionTask


class Paper(nn.Module):
    """Needs its channel count, mixes the channels, and starts at random."""

    def __init__(self, num_features, gain=1.0):
        super().__init__()
        self.gain, self.mix = gain, nn.Linear(num_features, 1)

    def forward(self, x):
        return self.gain * x.relu() * self.mix(x).sigmoid()


@pytest.fixture(scope="module")
def text():
    return TextTask(preset="tiny")


@pytest.fixture(scope="module")
def vision():
    return VisionTask("digits", "tiny")


def score(task, given, **options):
    short = {"steps": 3} if task.name == "text" else {"epochs": 0.2}
    return task.run(resolve(given), short | options, Trial(0, "cpu")).score


@pytest.mark.parametrize("options", [{}, {"equal_params": True}])
def test_swiglu_is_silu_with_a_gate(text, options):
    assert score(text, "swiglu", **options) == score(text, "silu", gated=True, **options)


def test_drelu_is_not_reglu(text):
    assert score(text, "drelu") != score(text, "reglu")


def test_the_vision_task_refuses_a_gated_unit_before_it_trains(vision):
    with pytest.raises(actlab.UsageError, match="--task text"):
        vision.configure(resolve("swiglu"), {})


@pytest.mark.parametrize("task", ["text", "vision"])
def test_a_class_follows_the_seed_and_reloads_with_its_constants(task, request, tmp_path):
    task, variant = request.getfixturevalue(task), resolve(Paper).with_constants(gain=2)
    states = []
    for noise in (1, 2):
        torch.manual_seed(noise)
        assert score(task, variant) is not None
        task.save(tmp_path)
        model = actlab.load(tmp_path, activation=Paper)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert {module.gain for module in model.modules() if isinstance(module, Paper)} == {2}


def test_a_built_in_reloads_with_its_constants(vision, tmp_path):
    score(vision, "leaky_relu2:slope=0.1")
    vision.save(tmp_path)
    assert actlab.load(tmp_path).network.act(torch.tensor([-10.0])).item() == 1
