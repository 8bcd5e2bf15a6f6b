"""The built-in activations against their sources' equations, and their modules."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import actlab
from actlab.activations import ActivationModule, names, resolve

EQUATIONS = {
    "relu2": lambda x: max(x, 0) ** 2,
    "sign_square": lambda x: math.copysign(x * x, x),
    "star_relu": lambda x: max(x, 0) ** 2,
    "leaky_relu2": lambda x: max(x, x / 2) ** 2,
    "asqu": lambda x: x * x if x > 0 else 0.25 * x * x,
    "smelu": lambda x: 0 if x <= -1 else x if x >= 1 else (x + 1) ** 2 / 4,
    "xielu": lambda x: (0.8 * x * x if x > 0 else 0.8 * (math.exp(x) - 1 - x)) + x / 2,
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "relu": lambda x: max(x, 0),
    "silu": lambda x: x / (1 + math.exp(-x)),
}


def test_values_follow_the_equation(name):
    points = [step / 4 for step in range(-12, 13)]
    equation = EQUATIONS[name.removeprefix("concat_")]
    expected = [equation(x) for x in points + [-x for x in points] * name.startswith("concat_")]
    assert actlab.get(name)(torch.tensor(points)).tolist() == pytest.approx(expected, abs=1e-6)
    if name in actlab.__all__:
        slack = {"abs": 1e-6} if name == "concat_gelu" else {}  # GELU's tail cancels in fp32.
        assert getattr(actlab, name)(torch.tensor(points)).tolist() == pytest.approx(expected, **slack)


@pytest.mark.parametrize(("name", "joint", "slope"), [("smelu", 1, 1), ("smelu", -1, 0), ("xielu", 0, 0.5)])
def test_the_slope_is_continuous_where_pieces_join(name, joint, slope):
    x = torch.tensor([joint - 1e-7, joint, joint + 1e-7], requires_grad=True)
    assert torch.autograd.grad(actlab.get(name)(x).sum(), x)[0].tolist() == pytest.approx(
        [slope] * 3, abs=1e-6
    )


def test_xielu_matches_transformers():
    theirs = pytest.importorskip("transformers.activations").XIELUActivation(dtype=torch.float32)
    ours, x = actlab.XIELU(), torch.linspace(-4, 4, 101)
    assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()))
    assert_close(ours(x), theirs(x))


def test_asqu_learns_for_each_channel():
    module = actlab.ASQU(dim=1, channels=2)
    module.load_state_dict({"beta": torch.tensor([1.0, -2.0])})
    assert module(-torch.ones(1, 2, 2)).tolist() == [[[1, 1], [-2, -2]]]


def test_modules_survive_copying_and_saving(name):
    module, x = actlab.get(name, dim=0, inplace=True), torch.randn(3, 4)
    assert isinstance(module, ActivationModule)
    assert not isinstance(module, nn.ReLU)
    for value in module.parameters():
        nn.init.uniform_(value)
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    loaded = resolve(name)(0)
    loaded.load_state_dict(module.state_dict())
    for twin in (copy.deepcopy(module), torch.load(file, weights_only=False), loaded):
        assert twin.activation is resolve(name)
        assert torch.equal(twin(x), module(x))


def test_reset_is_in_place():
    module = actlab.StarReLU()
    address = module.scale.data_ptr()
    nn.init.uniform_(module.scale)
    module.reset_parameters()
    assert (module.scale.item(), module.scale.data_ptr()) == (1, address)


def test_constructors_take_arguments_as_their_users_expect():
    assert actlab.ReLU2(True).inplace
    assert actlab.ConcatReLU2(0)(torch.ones(2, 3)).shape == (4, 3)
    assert type(actlab.get("relu2")) is actlab.ReLU2
    with pytest.raises(actlab.UsageError, match="call the module on your tensor"):
        resolve("relu2")(torch.ones(3))
    with pytest.raises(actlab.UsageError, match="Did you mean 'relu2'"):
        actlab.get("ReLU2")


def test_fingerprints_are_distinct_and_stay_put():
    assert len({resolve(name).fingerprint for name in names()}) == len(names())
    assert resolve("relu2").fingerprint == "63feddcfd9bebfaf"  # Stored runs are found by it.


@pytest.mark.parametrize("given", [actlab.relu2, actlab.ReLU2, actlab.ReLU2()])
def test_a_function_class_or_module_stands_for_its_name(given):
    assert type(actlab.FeedForward(4, 8, given).activation) is actlab.ReLU2


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: actlab.ASQU(512), "channels and dim by keyword"),
        (lambda: actlab.ReLU2(torch.ones(3)), "call the module"),
        (lambda: actlab.ASQU(channels=8)(torch.ones(2, 8, 1, 1)), "dim=1"),
        (lambda: actlab.ASQU(channels=8)(torch.ones(4096, 9)), "8 channels"),
        (lambda: actlab.FeedForward(8, 8 * 8 / 3), "integers"),
    ],
)
def test_a_misplaced_argument_is_refused(mistake, advice):
    with pytest.raises(actlab.UsageError, match=advice):
        mistake()
