"""Classes, instances, plain functions and constants, wherever a name is taken."""

import copy
import io
import pickle
import subprocess
import sys
import warnings
from functools import partial, wraps

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import actlab
from actlab.activations import resolve, restore, split_options
from actlab.activations.probe import is_superlinear


class Scaled(nn.Module):
    """Written for channels last."""

    def __init__(self, dim, start=2.0):
        super().__init__()
        self.scale = nn.Parameter(start * torch.arange(dim))

    def forward(self, x):
        return self.scale * x


class ForImages(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(2.0 * torch.arange(channels).view(1, -1, 1, 1))

    def forward(self, x):
        return self.scale * x


class Centred(nn.Module):
    """Elementwise until it has trained."""

    def __init__(self):
        super().__init__()
        self.share = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x - self.share * x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    ("given", "name", "expected"),
    [
        (nn.Mish, "Mish", F.mish),
        (nn.LeakyReLU(0.2, inplace=True), "LeakyReLU:negative_slope=0.2", lambda x: F.leaky_relu(x, 0.2)),
        (partial(nn.ELU, alpha=2.0), "ELU:alpha=2.0", lambda x: F.elu(x, 2.0)),
        (nn.Sequential(nn.ReLU(True), nn.Tanh()), "Sequential", lambda x: x.relu().tanh()),
        (F.softsign, "softsign", F.softsign),
        (F.gelu, "torch.gelu", F.gelu),
        (lambda x: x**3, "lambda", lambda x: x**3),
        (actlab.LeakyReLU2(slope=0.1), "leaky_relu2:slope=0.1", lambda x: F.leaky_relu(x, 0.1) ** 2),
        ("leaky_relu2:slope=.1", "leaky_relu2:slope=0.1", lambda x: actlab.leaky_relu2(x, slope=0.1)),
        ("elu: alpha = 2", "elu:alpha=2.0", lambda x: actlab.elu(x, 2)),
    ],
)
def test_each_form_has_a_name_and_a_module_that_survive_pickling(given, name, expected):
    activation, x = resolve(given), torch.randn(2, 3, 4)
    twin, before = pickle.loads(pickle.dumps(activation)), x.clone()
    assert (activation.name, twin.name, twin.fingerprint) == (name, name, activation.fingerprint)
    assert activation.layout is None
    for module in (activation(), twin(dim=1, channels=3), actlab.FeedForward(4, 4, given).activation):
        assert_close((module(x), x), (expected(before), before))


def test_a_subclass_or_a_wrapper_of_ours_is_not_taken_for_ours():
    class Halved(actlab.ReLU2):
        def forward(self, x):
            return super().forward(x) / 2

    wrapper = wraps(actlab.relu2)(lambda x: actlab.relu2(x) / 2)
    assert [actlab.get(each)(torch.tensor([2.0])).item() for each in (Halved, Halved(), wrapper)] == [2] * 3


def test_an_instance_is_copied_and_reset_at_each_site():
    given = nn.PReLU(init=0.1)
    nn.init.constant_(given.weight, 5)
    first, second = (resolve(given)() for _ in range(2))
    nn.init.constant_(first.module.weight, 7)
    assert [each.weight.item() for each in (given, second.module)] == pytest.approx([5, 0.1])
    weight = first.module.weight
    first.reset_parameters()
    assert first.module.weight is weight
    assert weight.item() == pytest.approx(0.1)


SHAPES = [((5, 3), -1), ((2, 5, 3), -1), ((2, 3, 5), 1), ((2, 3, 4, 5), 1), ((2, 4, 5, 3), -1), ((3,), 0)]


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
@pytest.mark.parametrize("given", [Scaled, ForImages, Scaled(3)], ids=["last", "images", "instance"])
def test_a_class_gets_its_channel_count_and_its_channels_where_it_expects_them(given, shape, dim):
    x = torch.randn(shape).half()
    y = actlab.get(given, dim, channels=3)(x)
    assert_close(y, (x.movedim(dim, -1) * x.new_tensor([0, 2, 4])).movedim(-1, dim))
    assert y.is_contiguous()


def top(x, k=100):
    return x * (x >= x.topk(k, -1).values[..., -1:])


MIXING = {
    "softmax": (nn.Softmax(-1), lambda x: x.softmax(1)),
    "last": (lambda x: x - x.mean(-1, keepdim=True), lambda x: x - x.mean(1, keepdim=True)),
    "second": (lambda x: x - x.mean(1, keepdim=True), lambda x: x - x.mean(1, keepdim=True)),
    "told": (lambda x, dim: x * x.sum(dim, True), lambda x: x * x.sum(1, True)),
    "wide": (top, lambda x: top(x.movedim(1, -1)).movedim(-1, 1)),
    "learned": (Centred, lambda x: x - x.mean(1, keepdim=True)),
}


@pytest.mark.parametrize("case", MIXING)
def test_one_that_is_not_elementwise_mixes_the_channels(case):
    given, expected = MIXING[case]
    module = actlab.get(given, dim=1)
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    x = torch.randn(2, 128, 3, 3).contiguous(memory_format=torch.channels_last)
    assert_close(module(x), expected(x))
    assert_close(torch.fx.symbolic_trace(nn.Sequential(module))(x), expected(x))
    assert module(x).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("given", [Scaled, ForImages, Scaled(128), top])
def test_swap_and_watch_take_one_that_needs_its_channels(given):
    model, x = nn.Sequential(nn.Conv2d(3, 128, 1), nn.ReLU(), nn.Conv2d(128, 2, 1)), torch.randn(2, 3, 4, 4)
    with warnings.catch_warnings(action="ignore", category=actlab.SwapWarning):
        actlab.swap(model, given, example_input=x)
    with actlab.watch(model):
        assert_close(model(x), model[2](actlab.get(given, dim=1, channels=128)(model[0](x))))


def test_which_grow_like_a_square():
    squares = {"relu2", "concat_relu2", "sign_square", "star_relu", "leaky_relu2", "asqu", "xielu"}
    others = {"gelu", "smelu", "polynorm", "telu", "prelu", "concat_relu", Scaled, ForImages, top}
    assert {each for each in squares | others if is_superlinear(resolve(each))} == squares


def test_a_users_class_compiles_without_a_break():
    block, x = actlab.FeedForward(4, 8, Scaled, gated=True), torch.randn(2, 3, 4)
    assert_close(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def test_options_are_split_into_constants_and_the_rest():
    activation, rest = split_options("leaky_relu2", {"slope": 0.1, "skip": True})
    assert (activation.name, activation.constants, rest) == (
        "leaky_relu2:slope=0.1",
        {"slope": 0.1},
        {"skip": True},
    )
    assert activation.fingerprint != resolve("leaky_relu2").fingerprint
    assert activation.with_constants(slope=0.5).fingerprint == resolve("leaky_relu2").fingerprint
    assert resolve(Scaled).constants == {"start": 2.0}
    assert split_options(lambda x, k: k * x, {"k": 3})[0]()(torch.ones(1)).item() == 3
    assert resolve("polynorm:eps=1e-5").fingerprint != resolve("polynorm").fingerprint


def test_a_constant_reaches_the_kernel(path):
    x = torch.tensor([-10.0], device=path.device)
    assert [actlab.get(f"leaky_relu2:slope={slope}")(x).item() for slope in (0.5, 0.25)] == [25, 6.25]
    assert len(path.launches) == 2 * path.has_kernel


class NeedsSlope(nn.Module):
    def __init__(self, slope):
        super().__init__()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("leaky_relu2:slop=0.1", "Did you mean 'slope'"),
        ("leaky_relu2:slope=steep", "must be a finite number"),
        ("leaky_relu2:slope", "must be a finite number"),
        ("leaky_relu2:slope=1e999", "must be a finite number"),
        (NeedsSlope, "Set an argument as in NeedsSlope:slope"),
        (Scaled, "needs its number of channels"),
        (nn.GLU, "input's shape"),
        (nn.LazyBatchNorm1d, "lazy"),
        (3, "not an activation"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.get(given)


TOP = "def top(x, k):\n    return x * (x >= x.topk(min(k, x.shape[-1]), -1).values[..., -1:])\n"
CLASS = "class f(torch.nn.Module):\n    def forward(self, x): return top(x, self.k)\n"
EDITS = {
    "literal": "def f(x): return top(x, @)",
    "global": "K = @\ndef f(x): return top(x, K)",
    "default": "def f(x, k=@): return top(x, k)",
    "helper": "def g(x): return top(x, @)\ndef f(x): return g(x)",
    "closure": "def make(k): return lambda x: top(x, k)\nf = make(@)",
    "partial": "f = functools.partial(top, k=@)",
    "cached": "@functools.cache\ndef k(): return @\ndef f(x): return top(x, k())",
    "settings": "S = types.SimpleNamespace(sizes={'k': [@]})\ndef f(x): return top(x, S.sizes['k'][0])",
    "tensor": "K = torch.tensor([@])\ndef f(x): return top(x, int(K))",
    "module": "import neighbour\nneighbour.K = @\ndef f(x): return top(x, neighbour.K)",
    "inner import": "import neighbour as n\nn.K = @\n"
    "def f(x):\n    from neighbour import K\n    return top(x, K)",
    "backward": "class T(torch.autograd.Function):\n    forward = staticmethod(lambda ctx, x: x + 0)\n"
    "    backward = staticmethod(lambda ctx, g: top(g, @))\nf = T.apply",
    "class": CLASS + "    k = @",
    "constructor": CLASS + "    def __init__(self, k=@):\n        super().__init__()\n        self.k = k",
    "instance": CLASS + "f = f()\nf.k = @",
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_fingerprint_sees_an_edit_that_no_small_input_shows(edit, tmp_path, request):
    request.addfinalizer(lambda: sys.modules.pop("neighbour", None))
    (tmp_path / "neighbour.py").touch()

    def fingerprint(k, comment=""):
        text = EDITS[edit].replace("@functools", "!functools").replace("@", str(k)).replace("!", "@")
        (tmp_path / "mine.py").write_text(f"{comment}import functools, types, torch\n{TOP}{text}\n")
        return resolve(f"{tmp_path}/mine.py:f").fingerprint

    assert fingerprint(5000) == fingerprint(5000, "# A comment.\n") != fingerprint(6000)


PAPER = """
import torch
from paper_parts import Part

class Act(torch.nn.Module):
    def __init__(self, num_features, gain=1.0):
        super().__init__()
        self.part, self.gain = Part(), gain
        self.weight = torch.nn.Parameter(torch.rand(num_features))

    def forward(self, x):
        return self.gain * self.weight * self.part(x)
"""
PART = "import torch\nclass Part(torch.nn.Module):\n    def forward(self, x): return x.softmax(-1)\n"


def test_a_class_from_a_file_reaches_another_process_with_its_code(tmp_path):
    (tmp_path / "paper.py").write_text(PAPER)
    (tmp_path / "paper_parts.py").write_text(PART)
    activation = resolve(f"{tmp_path}/paper.py:Act:gain=3")
    module, file = activation(channels=2), io.BytesIO()
    for twin in (copy.copy(module), copy.deepcopy(module)):
        assert_close(twin(torch.ones(2)), 1.5 * module.module.weight)
    torch.save((activation, module), file)
    for source in tmp_path.glob("*.py"):
        source.unlink()
    program = (
        "import io, sys, torch\n"
        "activation, module = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)\n"
        "print(activation.fingerprint, module(torch.ones(2)).tolist())"
    )
    done = subprocess.run([sys.executable, "-c", program], input=file.getvalue(), capture_output=True)
    assert done.stdout.decode().strip() == f"{activation.fingerprint} {module(torch.ones(2)).tolist()}", (
        done.stderr
    )


def test_a_saved_network_gets_its_constants_back(tmp_path):
    assert restore("leaky_relu2:slope=0.1", None).constants == {"slope": 0.1}
    (tmp_path / "mine.py").write_text("def f(x, k=1):\n    return k * x\n")
    spec = f"{tmp_path}/mine.py:f"
    saved = resolve(f"{spec}:k=3")
    assert [
        restore(saved.name, saved.fingerprint, given).constants["k"] for given in (spec, f"{spec}:k=1")
    ] == [3, 1]
    for name in (saved.name, f"relu2:{spec}"):
        with pytest.raises(actlab.UsageError, match="Define it"):
            restore(name, saved.fingerprint)


def test_a_network_saved_before_code_was_hashed_gets_the_formula_it_had():
    actlab.activation(name="at")(lambda x: x.atan())
    assert restore("at", "d1ddcb7891f63fd7").name == "at"
    actlab.activation(name="rows")(lambda x: x.cumsum(-1))
    x = torch.randn(2, 3, 4)
    assert_close(restore("rows", resolve("rows").fingerprint[:16])(dim=1)(x), x.cumsum(-1))


def test_a_program_that_defines_its_own_mish_keeps_it():
    ours = actlab.Mish()
    actlab.activation(name="mish")(lambda x: 2 * x)
    x = torch.ones(1)
    assert_close((actlab.get("mish")(x), pickle.loads(pickle.dumps(ours))(x)), (2 * x, F.mish(x)))
