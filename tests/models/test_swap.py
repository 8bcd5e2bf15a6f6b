import copy
import io
import json
import warnings
from functools import partial
from types import MethodType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import actlab
from actlab.activations import names, resolve

pytestmark = pytest.mark.filterwarnings("ignore::actlab.SwapWarning")


def mlp(*activations, width=6):
    return nn.Sequential(
        *(m for act in activations for m in (nn.Linear(width, width), act)), nn.Linear(width, 2)
    )


def swapped(result):
    return [entry.name for entry in result.swapped]


def reasons(result):
    return {entry.name: entry.reason for entry in result.skipped}


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Holder(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.fc, self.act = nn.Linear(6, 6), act

    def forward(self, x):
        return self.act(self.fc(x))


class BasicBlock(nn.Module):
    """As torchvision has it: one attribute, called twice."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.conv2(self.relu(self.conv1(x))) + x)


class HandmadeHardswish(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU6()

    def forward(self, x):
        return x * self.relu(x + 3) / 6


class HandmadeHardsigmoid(HandmadeHardswish):
    def forward(self, x):
        return self.relu(x + 3) / 6


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


@pytest.mark.parametrize("name", names())
def test_every_activation_can_be_swapped_in(name):
    model, x = mlp(nn.Mish()), torch.randn(3, 6)
    result = actlab.swap(model, name)
    assert model[1].activation is resolve(name)
    assert torch.allclose(model(x), model[2](actlab.get(name)(model[0](x))))
    assert json.loads(json.dumps(result.to_dict()))["swapped"][0]["was"] == "Mish"


@pytest.mark.parametrize(
    "old",
    [
        *(kind() for kind in (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.ELU, nn.SELU, nn.LeakyReLU, nn.RReLU)),
        *(nn.Hardswish(), nn.PReLU(6), QuickGelu(), HandmadeHardswish(), actlab.SignSquare()),
        *(F.relu, torch.relu, partial(F.gelu, approximate="tanh"), lambda x: x * x.abs(), actlab.smelu),
    ],
)
def test_activations_are_recognised_by_what_they_do(old):
    model, x = Holder(old), torch.randn(3, 6)
    assert swapped(actlab.swap(model, "relu2")) == ["act"]
    assert torch.allclose(model(x), torch.relu(model.fc(x)) ** 2)


@pytest.mark.parametrize(
    "kept",
    [
        nn.Sigmoid(),
        nn.Tanh(),
        nn.Softmax(-1),
        nn.Hardsigmoid(),
        nn.Hardtanh(),
        nn.Softplus(),
        HandmadeHardsigmoid(),
    ],
)
def test_gates_and_softmax_are_left_alone(kept):
    model = mlp(nn.ReLU(), kept)
    result = actlab.swap(model, "relu2")
    assert (swapped(result), list(reasons(result))) == (["1"], ["3"])
    assert model[3] is kept
    assert not any(isinstance(module, actlab.ReLU2) for module in kept.modules())


def test_a_relu_inside_another_activation_is_left_alone():
    outer = HandmadeHardswish()
    assert swapped(actlab.swap(mlp(outer), "relu2")) == ["1"]
    assert type(outer.relu) is nn.ReLU6


def test_a_gate_named_in_full_is_swapped():
    assert swapped(actlab.swap(mlp(nn.Tanh(), nn.Tanh()), "relu2", include="3")) == ["3"]


def test_dropout_beside_an_activation_survives():
    class Noisy(nn.Module):
        def forward(self, x):
            return F.dropout(x.clamp(min=0), 0.5, self.training)

    model = mlp(nn.Sequential(nn.ReLU(), nn.Dropout()), Noisy()).eval()
    assert swapped(actlab.swap(model, "relu2")) == ["1.0"]
    assert not any(module.training for module in model.modules())


def test_looking_leaves_no_trace():
    model, calls = mlp(nn.ReLU(), nn.Sigmoid(), nn.Dropout()), []
    model[3].register_forward_hook(lambda *_: calls.append("hook"))
    model.on_save = calls.append
    state = torch.get_rng_state()
    actlab.swap(model, "concat_relu2")
    assert calls == []
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    model(torch.randn(1, 6))
    assert calls == ["hook"]


@pytest.mark.parametrize("old", ["relu", "gelu", nn.ReLU()])
@pytest.mark.parametrize("name", ["relu2", "concat_relu2"])
def test_the_fused_encoder_path_does_not_keep_the_old_activation(old, name):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=old, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    before = model(x)
    actlab.swap(model, name)
    assert not torch.allclose(model(x), before, atol=1e-3)
    for mask in (None, padding):
        expected = model(x, src_key_padding_mask=mask)
        with torch.no_grad():
            assert torch.allclose(model(x, src_key_padding_mask=mask), expected, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("old", ["relu", nn.GELU()])
@pytest.mark.parametrize("name", ["relu2", "concat_relu2", "star_relu"])
def test_a_copy_is_still_swapped(clone, old, name):
    model, x = nn.Transformer(8, 2, 1, 1, 16, activation=old, batch_first=True).eval(), torch.randn(2, 5, 8)
    assert len(actlab.swap(model, name).swapped) == 2
    twin = clone(model)
    with torch.no_grad():
        assert torch.allclose(twin(x, x), model(x, x), atol=1e-6)
    layer = twin.decoder.layers[0]
    assert layer.activation is dict(layer.named_children())["activation"]
    assert layer.activation.activation.name == name


def test_a_shared_instance_is_swapped_wherever_it_is_held():
    shared = nn.ReLU()
    model = mlp(shared, shared, Holder(shared))
    assert swapped(actlab.swap(model, "star_relu")) == ["1", "3", "5.act"]
    assert len({model[1], model[3], model[5].act, shared}) == 4


@pytest.mark.parametrize("example", [None, torch.randn(1, 4, 2, 2)])
def test_an_attribute_called_twice_is_listed_and_warned_of(example):
    model = nn.Sequential(BasicBlock())
    with pytest.warns(actlab.SwapWarning, match="Squares stack.*alternate=True.*smelu"):
        result = actlab.swap(model, "relu2", example_input=example)
    assert [(entry.name, entry.calls) for entry in result.swapped] == [("0.relu", 2)]
    assert "called twice" in str(result)
    assert isinstance(model[0].relu, actlab.ReLU2)


@pytest.mark.parametrize(
    ("name", "options", "stacks"),
    [
        ("relu2", {}, True),
        ("sign_square", {}, True),
        ("relu2", {"alternate": True}, False),
        ("smelu", {}, False),
    ],
)
def test_the_alternatives_to_stacked_squares_raise_no_warning(name, options, stacks):
    result = actlab.swap(mlp(nn.ReLU(), nn.ReLU(), nn.ReLU()), name, **options)
    assert bool(result.warnings) == stacks


def test_squares_side_by_side_do_not_stack():
    model = Custom(lambda m, h: m.act(m.b(h)) + m.act(m.a(h)), nn.ReLU())
    assert actlab.swap(model, "relu2").warnings == []


def test_one_square_in_each_block_raises_no_warning():
    assert actlab.swap(nn.Transformer(8, 2, 2, 2, 16, batch_first=True), "relu2").warnings == []


def project(layer, x):
    return F.silu(layer(x))


def test_what_a_swap_cannot_reach_is_reported():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act, self.idle, self.plain = nn.Linear(6, 6), nn.ReLU(), nn.ReLU(), [nn.GELU()]

        def forward(self, x):
            return self.plain[0](project(self.fc, self.act(x)))

    with pytest.warns(actlab.SwapWarning, match="No call of idle"):
        result = actlab.swap(Odd(), "gelu")
    assert "plain list" in reasons(result)["plain()"]
    assert "hold it in an attribute" in reasons(result)["silu()"]


class Custom(nn.Module):
    def __init__(self, body, act):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.act, self.a, self.b = body, act, nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.body(self, self.a(x))


class SquareInPlace(nn.Module):
    def forward(self, x):
        return x.copy_(x.clone().relu().square())


@pytest.mark.parametrize("example", [None, torch.ones(2, 6)])
@pytest.mark.parametrize(
    "body",
    [
        lambda m, h: m.b(m.act(h)) + h,
        lambda m, h: (m.act(h), m.b(h))[1],
        lambda m, h: m.b(m.act(F.dropout(h, 0.0).flatten(1))) * h,
        lambda m, h: torch.cat([h.view(-1, 6), m.b(m.act(h))]),
    ],
)
def test_whatever_read_an_in_place_result_still_does(body, example):
    model, by_hand, x = Custom(body, nn.ReLU(inplace=True)), Custom(body, SquareInPlace()), torch.randn(3, 6)
    actlab.swap(model, "relu2", example_input=example)
    for each in (model, by_hand):
        each(x).sum().backward()
    torch.testing.assert_close((model(x), model.a.weight.grad), (by_hand(x), by_hand.a.weight.grad))


def test_a_shortcut_around_a_sequential_that_starts_in_place():
    model = Custom(lambda m, h: m.act(h) + h, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6)))
    before = model(x := torch.randn(3, 6))
    actlab.swap(model, "relu")
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("example", [None, torch.ones(2, 6)])
@pytest.mark.parametrize(
    "body",
    [
        lambda m, h: m.b(h) * (m.act(h + 3) / 6),
        lambda m, h: m.b(m.act(h) ** 2),
        lambda m, h: m.b(h * m.act(h)),
    ],
)
def test_an_attribute_inside_an_inline_formula_is_left_alone(body, example):
    result = actlab.swap(mlp(nn.ReLU(), Custom(body, nn.ReLU6())), "relu2", example_input=example)
    assert (swapped(result), list(reasons(result))) == (["1"], ["3.act"])


def test_a_function_held_by_the_class_is_swapped_on_the_instance_alone():
    class Shared(nn.Linear):
        act = staticmethod(F.relu)

        def forward(self, x):
            return self.act(super().forward(x))

    model, x = Shared(6, 6), torch.randn(3, 6)
    expected = model(x) ** 2
    actlab.swap(model, "relu2")
    torch.testing.assert_close(copy.deepcopy(model)(x), expected)
    assert Shared.act is F.relu


@pytest.mark.parametrize("example", [None, torch.ones(2, 6)])
def test_a_forward_patched_on_the_instance_is_refused_if_it_bypasses_the_site(example):
    model = nn.Sequential(Holder(nn.SiLU()), Holder(nn.SiLU()))
    wrapped = model[0].forward
    model[0].forward = lambda x: 2 * wrapped(x)
    model[1].forward = MethodType(lambda self, x: F.silu(self.fc(x)), model[1])
    with pytest.raises(actlab.UsageError, match=r"no effect at 1\.act: forward was replaced"):
        actlab.swap(model, "relu2", example_input=example)
    assert isinstance(model[0].act, nn.SiLU)
    assert swapped(actlab.swap(model, "relu2", exclude="1.act", example_input=example)) == ["0.act"]


def test_a_gated_name_fits_only_blocks_that_are_gated():
    model, built = (actlab.FeedForward(4, 8, name) for name in ("swiglu", "reglu"))
    actlab.swap(model, "reglu")
    built.load_state_dict(model.state_dict())
    assert torch.equal(model(x := torch.randn(3, 4)), built(x))
    with pytest.raises(actlab.UsageError, match="gated unit"):
        actlab.swap(mlp(nn.ReLU()), "swiglu")


def test_any_class_can_be_swapped_in_without_drawing_random_numbers():
    class Scaled(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(channels))

        def forward(self, x):
            return self.scale * x.relu()

    model = mlp(nn.GELU(), nn.GELU())
    state = torch.get_rng_state()
    actlab.swap(model, Scaled)
    assert torch.equal(torch.get_rng_state(), state)
    assert [[p.shape for p in model[i].parameters()] for i in (1, 3)] == [[(6,)]] * 2


@pytest.mark.parametrize("name", ["star_relu", "asqu", "xielu"])
def test_a_learnable_activation_has_its_own_parameters_at_each_site(name):
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU(), nn.Conv1d(3, 5, 1), nn.ReLU()).double()
    with pytest.warns(actlab.SwapWarning, match="Rebuild the optimiser"):
        actlab.swap(model, name)
    first, second = (list(model[i].parameters()) for i in (1, 3))
    assert {p.dtype for p in first + second} == {torch.float64}
    assert not {id(p) for p in first} & {id(p) for p in second}
    assert (len(first[0]), len(second[0])) == ((3, 5) if name == "asqu" else (1, 1))
    start = [p.detach().clone() for p in first]
    model(5 * torch.randn(8, 2, 7, dtype=torch.float64)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert not any(map(torch.equal, first, start))
    model[1].reset_parameters()
    assert all(map(torch.equal, first, start))


def test_a_learnable_activation_goes_to_the_device_of_its_neighbours():
    model = nn.Sequential(Holder(nn.ReLU()), Holder(nn.ReLU()).to("meta"))
    actlab.swap(model, "star_relu")
    assert [next(part.act.parameters()).device.type for part in model] == ["cpu", "meta"]


def test_a_trained_model_is_warned_of():
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU())
    assert actlab.swap(copy.deepcopy(model), "relu2").warnings == []
    model(torch.randn(4, 6)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.warns(actlab.SwapWarning, match="needs training again"):
        actlab.swap(model, "relu2")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "b"}, ["b.1", "b.3"]),
        ({"include": ["a.1", "*.3"]}, ["a.1", "a.3", "b.3"]),
        ({"exclude": "a"}, ["b.1", "b.3"]),
        ({"alternate": True}, ["a.1", "b.1"]),
        ({"exclude": "a.1", "alternate": True}, ["a.3", "b.3"]),
    ],
)
def test_sites_are_chosen_by_name(options, expected):
    model = nn.ModuleDict({name: mlp(nn.ReLU(), nn.ReLU()) for name in "ab"})
    result = actlab.swap(model, "relu2", **options)
    assert swapped(result) == expected
    assert len(result.skipped) == 4 - len(expected)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("relu2", Holder(nn.ReLU())), {}, "takes a torch.nn.Module"),
        ((Holder(nn.ReLU()), "relu3"), {}, "Did you mean"),
        ((Holder(nn.ReLU()), "relu2"), {"include": "akt"}, "Did you mean 'act'"),
        ((Holder(nn.ReLU()), "relu2"), {"exclude": nn.ReLU}, "by name"),
        ((Holder(nn.ReLU()), "relu2"), {"exclude": "act"}, "Nothing to swap"),
        ((Holder(nn.Tanh()), "relu2"), {}, "saturates"),
        ((nn.Linear(2, 2), "relu2"), {}, "Nothing to swap"),
        ((Holder(nn.ReLU()), "relu2"), {"example_input": torch.ones(5)}, "before any swap"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.swap(*arguments, **options)


def test_a_model_that_was_already_compiled_follows_the_swap():
    model, x = mlp(nn.ReLU()), torch.randn(3, 6)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    assert swapped(actlab.swap(compiled, "concat_relu2", example_input=x)) == ["1"]
    assert torch.allclose(compiled(x), model[2](actlab.concat_relu2(model[0](x))))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.sampled_from([nn.ReLU, nn.GELU, nn.Tanh]), max_size=5),
    st.sampled_from(names()),
    st.booleans(),
)
def test_every_site_is_accounted_for_and_the_model_still_runs(kinds, name, alternate):
    model = mlp(nn.SiLU(), *(kind() for kind in kinds))
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always", actlab.SwapWarning)
        result = actlab.swap(model, name, alternate=alternate)
    assert sorted(map(int, [*swapped(result), *reasons(result)])) == list(range(1, len(model), 2))
    assert [str(w.message) for w in raised if w.category is actlab.SwapWarning] == result.warnings
    assert model(torch.randn(3, 6)).shape == (3, 2)


@pytest.mark.parametrize("gated", [False, True])
def test_a_feed_forward_block_has_one_site_called_once(gated):
    result = actlab.swap(actlab.FeedForward(4, 8, "silu", gated=gated), "relu2")
    assert ([entry.calls for entry in result.swapped], result.warnings) == ([1], [])


def through_a_name(layer, x):
    return getattr(F, layer.kind)(x)


def through_the_module(layer, x):
    return layer.act(x)


def test_handing_self_to_a_helper_is_a_call_only_if_the_helper_names_the_site():
    class Bypassed(nn.Module):  # As Mamba's mixer is in Transformers.
        def __init__(self):
            super().__init__()
            self.fc, self.act, self.kind = nn.Linear(6, 6), nn.SiLU(), "silu"

        def forward(self, x):
            return through_a_name(self, self.fc(x))

    class Used(Bypassed):
        def forward(self, x):
            return through_the_module(self, self.fc(x))

    with pytest.raises(actlab.UsageError, match="no call of act"):
        actlab.swap(Bypassed(), "relu2")
    assert actlab.swap(Used(), "relu2").warnings == []


def test_an_activation_in_a_helper_of_another_file_is_listed(tmp_path, monkeypatch):
    (tmp_path / "swap_helpers.py").write_text("import torch\ndef block(x, w): return torch.relu(x @ w) @ w")
    (tmp_path / "swap_model.py").write_text(
        "import swap_helpers, torch\n"
        "class Model(torch.nn.Sequential):\n"
        "    def forward(self, x): return swap_helpers.block(super().forward(x), self[0].weight)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("swap_model").Model(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    assert [site.name for site in actlab.swap(model, "relu2").skipped] == ["relu()"]
