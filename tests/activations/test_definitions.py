"""The built-in activations against their sources' equations, and their modules."""

import copy
import io
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import actlab
from actlab.activations import ActivationModule, names, resolve

POINTS = [step / 4 for step in range(-12, 15)]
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
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "leaky_relu": lambda x: max(x, 0.01 * x),
    "prelu": lambda x: max(x, 0.25 * x),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "telu": lambda x: x * math.tanh(math.exp(x)),
    "polynorm": lambda x: (
        sum(x**n / math.sqrt(fmean(p ** (2 * n) for p in POINTS) + 1e-6) for n in (1, 2, 3)) / 3
    ),
}


@pytest.mark.parametrize("name", [*EQUATIONS, "concat_relu", "concat_relu2", "concat_gelu"])
def test_values_follow_the_equation(name):
    points = POINTS
    equation = EQUATIONS[name.removeprefix("concat_")]
    expected = [equation(x) for x in points + [-x for x in points] * name.startswith("concat_")]
    assert actlab.get(name)(torch.tensor(points)).tolist() == pytest.approx(expected, abs=1e-6)
    if name in actlab.__all__:
        assert getattr(actlab, name)(torch.tensor(points)).tolist() == pytest.approx(expected, abs=1e-6)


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


def test_prelu_loads_the_state_of_pytorchs():
    theirs, ours, x = nn.PReLU(3), actlab.PReLU(dim=1, channels=3), torch.randn(2, 3, 4)
    assert_close(ours.state_dict(), theirs.state_dict())
    nn.init.uniform_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x))


def test_telu_has_a_gradient_where_its_exponential_overflows(dtype):
    x = torch.tensor([12.0, 100.0], dtype=dtype, requires_grad=True)
    assert torch.autograd.grad(actlab.telu(x).sum(), x)[0].tolist() == [1, 1]


def test_polynorm_takes_its_norms_over_the_channels_in_fp32():
    x = (100 * torch.randn(2, 5, 3, 3)).half()
    assert_close(actlab.PolyNorm(dim=1)(x), actlab.PolyNorm()(x.float().movedim(1, -1)).movedim(-1, 1).half())


def test_models_saved_by_the_first_release_load():
    """The file holds a module of each activation of the time. Never remake it."""
    saved = torch.load(Path(__file__).parent / "stored" / "modules-0.1.pt", weights_only=False)
    assert_close({key: module(saved["x"]) for key, module in saved["model"].items()}, saved["outputs"])
    assert {name: resolve(name).fingerprint for name in saved["fingerprints"]} == saved["fingerprints"]
    assert saved["model"].function is actlab.relu2


NEW_ENTRY = """

class Cubic(Builtin, name="cubic"):
    "The cube."

    @staticmethod
    def formula(x: Tensor, scale: float = 1.0) -> Tensor:
        return scale * x**3
"""
USES = """
import pickle, sys, actlab
from actlab import errors
assert "torch" not in sys.modules
import torch
x = torch.tensor([2.0])
uses = actlab.cubic, actlab.Cubic(), actlab.Cubic(scale=2), actlab.get("cubic:scale=3")
print([pickle.loads(pickle.dumps(each))(x).item() for each in uses])
print({"cubic", "Cubic"} <= set(actlab.__all__), actlab.activations.resolve("cubic").description)
"""


def test_a_new_activation_is_one_entry_in_one_file(tmp_path):
    shutil.copytree(Path(actlab.__file__).parent, tmp_path / "actlab")
    with (tmp_path / "actlab" / "activations" / "formulas.py").open("a") as table:
        table.write(NEW_ENTRY)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", USES], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[8.0, 8.0, 16.0, 24.0]", "True The cube."], done.stderr


@pytest.mark.parametrize("given", ["relu2", "star_relu", nn.Mish])
def test_pytorchs_decoder_keeps_a_module_when_it_copies_a_layer(given):
    layer = nn.TransformerDecoderLayer(4, 1, 8, dropout=0, activation=actlab.get(given))
    decoder, x = nn.TransformerDecoder(layer, 1), torch.randn(3, 2, 4)
    assert_close(decoder(x, x), layer(x, x))
    assert decoder.layers[0].activation is dict(decoder.named_modules())["layers.0.activation"]
    layer.activation = nn.Tanh()
    assert isinstance(layer.activation, nn.Tanh)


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
    with pytest.raises(actlab.UsageError, match="Did you mean 'silu'"):
        actlab.get("swish")


def test_fingerprints_are_distinct_and_stay_put():
    assert len({resolve(name).fingerprint for name in names(gated=True)}) == len(names(gated=True))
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
