"""Activations that a module's code calls as functions."""

import copy
import pickle
import random

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import actlab

pytestmark = pytest.mark.filterwarnings("ignore::actlab.SwapWarning")


def swish(x):
    return x * x.sigmoid()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        self.beta = 1.5


def written(body):
    """A model with this `forward`. It has no source, as at a prompt."""
    scope = globals() | {"gelu": F.gelu}
    lines = "".join(f"  {line}\n" for line in body.split("\n"))
    exec(f"class Net(Layers):\n def forward(self, x):\n{lines}", scope)
    return scope["Net"]()


def square(x):
    return torch.clamp(x, min=0) ** 2


def assert_same(model, expected):
    """In outputs and gradients."""
    x = torch.randn(5, 4)
    outputs = [each(x) for each in (model, expected)]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(y.sum(), m.a.weight) for y, m in zip(outputs, (model, expected), strict=True)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("example", [None, torch.ones(2, 4)], ids=["alone", "example"])
@pytest.mark.parametrize(
    "call",
    [
        "F.relu(h)",
        "torch.relu(h)",
        "h.relu()",
        "h.relu_()",
        "torch.relu_(h)",
        "F.relu(h, inplace=True)",
        "F.relu(input=h)",
        "torch.nn.functional.leaky_relu(h, 0.2, True)",
        "gelu(h, approximate='tanh')",
        "nn.ReLU()(h)",
        "swish(h)",
        "actlab.smelu(h)",
        "F.relu(h).square()",
        "h.relu() ** 2",
        "torch.square(torch.relu(h))",
        "nn.LeakyReLU(0.2)(h)",
        "h * torch.sigmoid(h)",
        "h * torch.sigmoid(self.beta * h)",
        "(lambda: self and F.silu(h))()",
        "[F.mish(each) for each in (h,)][0]",
        "F.elu(h) if h.shape[0] > 0 else h",
    ],
)
def test_a_swapped_call_equals_the_edit_by_hand(call, example):
    model = written(f"h = self.a(x)\nreturn self.c({call})")
    assert len(actlab.swap(model, "relu2", example_input=example).swapped) == 1
    assert_same(model, written("return self.c(square(self.a(x)))"))


@pytest.mark.parametrize("example", [None, torch.ones(2, 4)], ids=["alone", "example"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("h.relu_()\ny = h", "y = square(h)"),
        ("F.relu(h, True)\ny = h", "y = square(h)"),
        ("y = self.b(F.relu(h, inplace=True)) + h", "y = self.b(square(h)) + square(h)"),
        ("y = self.b(F.relu(h, inplace=False)) + h", "y = self.b(square(h)) + h"),
        ("y = self.b(torch.relu_(h.view(-1, 6))) + h", "y = self.b(square(h)) + square(h)"),
        ("y = F.silu(self.b(h)) * self.b(-h)", "y = square(self.b(h)) * self.b(-h)"),
        (
            "u, v = h.chunk(2, -1)\ny = (u * gelu(v)).repeat(1, 2)",
            "y = (h[:, :3] * square(h[:, 3:])).repeat(1, 2)",
        ),
        ("y = h\nfor _ in range(2):\n y = F.relu(self.b(y))", "y = square(self.b(square(self.b(h))))"),
        ("try:\n y = F.relu(h)\n {}[0]\nexcept KeyError:\n pass", "y = square(h)"),
    ],
)
def test_the_code_around_a_call_works_as_before(before, after, example):
    model, expected = (written(f"h = self.a(x)\n{body}\nreturn self.c(y)") for body in (before, after))
    actlab.swap(model, "relu2", example_input=example)
    assert_same(model, expected)


@pytest.mark.parametrize("example", [None, torch.ones(2, 4)], ids=["alone", "example"])
@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("F.relu(self.c(h))", "output"),
        ("F.log_softmax(F.relu(self.c(h)), -1)", "output"),
        ("self.c(h * F.relu6(self.b(h) + 3) / 6)", "formula"),
        ("self.c(F.relu(z := self.b(h)) - 0.1 * F.relu(-z))", "formula"),
        ("self.c(F.elu(self.b(h)) + 1)", "formula"),
        ("self.c(h.cumsum(0) * F.silu(self.b(h)))", "gates"),
        ("self.c(h @ F.relu(self.b.weight))", "weights"),
        ("self.c(F.relu(h @ self.b(h).T) @ h)", "scores"),
        ("self.c(F.relu(h) if self.beta < 0 else h)", "does not reach"),
    ],
)
def test_calls_that_are_no_hidden_activations_are_left_alone(rest, reason, example):
    model, expected = (written(f"h = {act}(self.a(x))\nreturn {rest}") for act in ("gelu", "square"))
    result = actlab.swap(model, "relu2", example_input=example)
    assert [entry.name for entry in result.swapped] == ["gelu()"]
    assert {reason in entry.reason for entry in result.skipped} == {True}
    assert_same(model, expected)


class Base(Layers):
    @torch.enable_grad()
    def forward(self, x):
        return F.relu(self.b(self.first(x)))

    def first(self, x):
        return self.a(x).relu()


class Derived(Base):
    def forward(self, x):
        return self.c(F.gelu(super().forward(x)))


class ByHand(Layers):
    def __init__(self, name):
        super().__init__()
        self.acts = nn.ModuleList(actlab.get(name, channels=6) for _ in range(3))

    def forward(self, x):
        return self.c(self.acts[2](self.acts[1](self.b(self.acts[0](self.a(x))))))


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["deepcopy", "pickle", "compile"],
)
def test_swapped_calls_survive_copying_and_compiling(clone):
    model, other, x = Derived(), Derived(), torch.randn(3, 4)
    before = other(x)
    actlab.swap(model, "asqu")
    assert_same(clone(model), ByHand("asqu"))
    assert isinstance(model, Derived)
    assert torch.equal(other(x), before)
    assert torch.equal(type(model)()(x), before)


def test_a_class_pickled_by_value_keeps_its_swap():
    class Local(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).relu())

    model, x = Local(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    actlab.swap(model, "relu2")
    torch.testing.assert_close(pickle.loads(cloudpickle.dumps(model))(x), model[1](square(model[0](x))))


def test_each_call_has_parameters_of_its_own_that_a_state_dict_restores():
    model, fresh = Derived(), Derived()
    actlab.swap(model, "asqu"), actlab.swap(fresh, "asqu")
    added = [p for name, p in model.named_parameters() if "call" in name]
    assert [tuple(p.shape) for p in added] == [(1,), (6,), (6,)]
    nn.init.normal_(added[1])
    fresh.load_state_dict(model.state_dict())
    assert_same(fresh, model)


def test_calls_are_chosen_by_name_and_can_be_swapped_again():
    model = Derived()
    assert [entry.name for entry in actlab.swap(model, "smelu", include="relu()#2").swapped] == ["relu()#2"]
    assert len(actlab.swap(model, "relu2").swapped) == 3
    assert_same(pickle.loads(pickle.dumps(model)), ByHand("relu2"))


def test_a_function_in_an_attribute_may_be_given_options():
    model = written("return self.c(self.function(self.a(x), 0.2))")
    model.function = F.leaky_relu
    actlab.swap(model, "relu2")
    assert_same(model, written("return self.c(square(self.a(x)))"))


def test_methods_that_the_training_loop_calls_are_swapped_but_not_their_loss():
    class Agent(Layers):
        def training_step(self, batch, index):
            x, y = batch
            return F.relu(y * self.c(gelu(self.a(x)))).mean()

    gelu, model, x = F.gelu, Agent(), torch.randn(8, 4)
    assert [entry.name for entry in actlab.swap(model, "relu2").swapped] == ["gelu()"]
    torch.testing.assert_close(model.training_step((x, -1), 0), F.relu(-model.c(square(model.a(x)))).mean())


def test_an_exported_model_has_the_swap_and_one_scripted_from_source_is_refused():
    model, x = Derived(), torch.randn(3, 4)
    actlab.swap(model, "relu2")
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), ByHand("relu2")(x))
    if hasattr(torch.jit, "script"):  # PyTorch 2.16 has none.
        with pytest.raises(actlab.UsageError, match=r"torch\.export"):
            torch.jit.script(model)


def test_a_call_takes_a_concat_activation():
    model, x = written("return self.c(F.relu(self.a(x)))"), torch.randn(3, 4)
    half = model.a(x)[:, :3]
    actlab.swap(model, "concat_relu2")
    torch.testing.assert_close(model(x), model.c(square(torch.cat([half, -half], 1))))


def test_a_failed_swap_leaves_the_class_alone():
    model = written("return F.relu(self.a(x))[:, : self.a.out_features] @ self.b.weight")
    kind = type(model)
    with pytest.raises(actlab.UsageError, match="fails on example_input"):
        actlab.swap(model, "concat_relu2", example_input=torch.ones(2, 4))
    assert type(model) is kind


def test_a_swap_draws_no_random_numbers_and_prints_nothing(capsys):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model = written(
        "print(random.random(), np.random.rand())\nreturn self.c(F.relu(self.a(x + torch.rand(4))))"
    )
    seed()
    expected = draws()
    seed()
    actlab.swap(model, "star_relu")
    assert (draws(), capsys.readouterr().out) == (expected, "")


def test_a_call_in_code_that_cannot_be_followed_is_still_swapped():
    model = written("x = torch.from_numpy(x.numpy())\nreturn self.c(F.relu(self.a(x), inplace=True))")
    actlab.swap(model, "relu2")
    assert_same(model, written("return self.c(square(self.a(x)))"))


def test_watch_and_sparsity_see_a_swapped_call():
    model, x = written("return self.c(F.relu(self.a(x), inplace=True))"), torch.randn(64, 4)
    actlab.swap(model, "relu2")
    with actlab.watch(model) as w:
        model(x).sum().backward()
    assert (len(w.to_dict()["sites"]), w.unseen()) == (1, [])
    assert actlab.sparsity(model, x).zeros == pytest.approx((model.a(x) <= 0).float().mean().item())
