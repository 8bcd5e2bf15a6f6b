import pickle

import pytest
import torch
from torch import nn

import actlab
from actlab.activations import ORIGINAL, resolve


def train(make_activation, seed):
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
    if make_activation:
        actlab.swap(model, make_activation)
    return model(torch.randn(16, 4)).mean().item()


def test_original_leaves_the_model_of_a_function_that_swaps():
    original, relu2 = actlab.compare(["original", "relu2"], train=train, seeds=1).to_dict()["arms"]
    torch.manual_seed(0)
    assert original["mean"] == train(None, 0) != relu2["mean"]


@pytest.mark.parametrize(
    "options", [{"train": lambda make_activation: make_activation()}, {"task": "text", "preset": "tiny"}]
)
def test_original_is_refused_where_no_model_has_one(options):
    with pytest.raises(actlab.UsageError, match=r"as its author wrote it.*--run"):
        actlab.compare(["original", "gelu"], seeds=1, **options)


def test_original_is_the_same_object_in_a_worker():
    assert pickle.loads(pickle.dumps(resolve("original"))) is ORIGINAL
