import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import actlab

pytestmark = pytest.mark.filterwarnings("ignore::actlab.SwapWarning")


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.act = body, nn.ReLU()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.body(self, x)


class BatchNormAct(nn.BatchNorm2d):
    """As timm has it: the norm holds the activation."""

    def __init__(self, width):
        super().__init__(width)
        self.drop, self.act = nn.Identity(), nn.SiLU()

    def forward(self, x):
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
        return self.act(self.drop(x))


class OwnNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.width = nn.Parameter(torch.ones(width)), width

    def forward(self, x):
        return x * self.weight / x.norm(dim=-1, keepdim=True)


class RigidNorm(OwnNorm):
    def forward(self, x):
        return F.layer_norm(x, (self.width,), self.weight)


def scrambled(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.uniform_(0.5, 1.5) if tensor.dim() == 1 else None
    return model.eval()


@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize(
    ("layers", "shape", "dim"),
    [
        (lambda: [nn.Linear(3, 8), nn.Dropout()], (2, 5, 3), -1),
        (lambda: [nn.Linear(3, 8), nn.BatchNorm1d(8)], (2, 3), -1),
        (lambda: [nn.Conv1d(3, 8, 1), nn.InstanceNorm1d(8, affine=True)], (2, 3, 5), 1),
        (lambda: [nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.BatchNorm2d(8)], (2, 3, 6, 6), 1),
        (lambda: [nn.Sequential(nn.Conv2d(3, 8, 1, bias=False)), nn.GroupNorm(4, 8)], (2, 3, 4, 4), 1),
        (lambda: [nn.ConvTranspose2d(3, 8, 2)], (3, 4, 4), 0),
    ],
)
def test_the_layer_before_keeps_its_first_half(layers, shape, dim, with_example):
    model, x = scrambled(nn.Sequential(*layers(), nn.GELU())), torch.randn(shape)
    half = model[:-1](x).narrow(dim, 0, 4)
    with pytest.warns(actlab.SwapWarning, match="Rebuild the optimiser"):
        actlab.swap(model, "concat_relu2", example_input=x if with_example else None)
    assert torch.allclose(model(x), torch.relu(torch.cat([half, -half], dim)) ** 2, atol=1e-4)
    model.train()(x).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


def test_a_resized_model_is_the_one_that_would_be_built_by_hand():
    def build(width, act):
        return nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), act, nn.Linear(8, 2))

    model, by_hand = build(8, nn.ReLU()), build(4, actlab.ConcatReLU2())
    model[0].requires_grad_(False)
    result = actlab.swap(model, "concat_relu2")
    by_hand.load_state_dict(model.state_dict())
    assert repr(model) == repr(by_hand)
    assert result.swapped[0].resized == ("0", "1")
    assert not model[0].weight.requires_grad


@pytest.mark.parametrize("with_example", [False, True])
def test_a_norm_that_holds_its_activation(with_example):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), BatchNormAct(8)), torch.randn(2, 3, 4, 4)
    actlab.swap(model, "concat_relu", example_input=x if with_example else None)
    assert not model[1].running_mean.any()
    assert (model[1].num_features, model(x).shape) == (4, (2, 8, 4, 4))


def test_both_branches_of_a_sum_are_halved():
    model = Net(lambda m, x: m.act(m.a(x) + m.b(x)), a=nn.Linear(3, 8), b=nn.Linear(3, 8))
    assert actlab.swap(model, "concat_relu2").swapped[0].resized == ("a", "b")
    assert model(torch.randn(2, 3)).shape == (2, 8)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [("gelu", "relu2"), ("gelu", "concat_relu2"), ("concat_relu", "asqu")]
)
def test_a_swapped_feed_forward_equals_one_built_that_way(old, new, gated):
    model, built = (actlab.FeedForward(4, 12, activation=name, gated=gated) for name in (old, new))
    x = torch.randn(5, 4)
    model(x)
    actlab.swap(model, new)
    built.load_state_dict(model.state_dict())
    assert torch.equal(model(x), built(x))


def test_leaving_a_concat_activation_keeps_the_function():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), actlab.ConcatReLU2(1), nn.Conv2d(8, 2, 1))
    x = torch.randn(2, 3, 4, 4)
    before = scrambled(model)(x)
    actlab.swap(model, "relu2")
    assert model[0].out_channels == 8
    assert torch.allclose(model(x), before, atol=1e-5)


def test_one_concat_activation_replaces_another_without_resizing():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), actlab.ConcatReLU(1))
    assert actlab.swap(model, "concat_relu2").swapped[0].resized == ()
    assert model(torch.randn(2, 3, 5, 5)).shape == (2, 8, 5, 5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(lambda m, x: m.act(m.fc(torch.from_numpy(x.numpy()))), fc=nn.Linear(4, 4)),
        lambda: Net(lambda m, x: m.act(m.norm(m.fc(x))), fc=nn.Linear(4, 4), norm=OwnNorm(4)),
    ],
)
def test_an_example_is_asked_for_where_structure_is_not_enough(build):
    model, x = build(), torch.randn(2, 4)
    with pytest.raises(actlab.UsageError, match="example_input="):
        actlab.swap(model, "concat_relu2")
    actlab.swap(model, "concat_relu2", example_input={"x": x})
    assert (model.fc.out_features, model(x).shape) == (2, (2, 4))


def tied():
    model = Net(lambda m, x: m.b(m.act(m.fc(x))), fc=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.fc.weight
    return model


def plain(m, x):
    return m.act(m.fc(x))


UNSAFE = {
    "odd width": lambda: Net(plain, fc=nn.Linear(4, 5)),
    "also used elsewhere": lambda: Net(lambda m, x: m.act(h := m.fc(x)) * h.sum(), fc=nn.Linear(4, 4)),
    "fc is also used": lambda: Net(lambda m, x: m.fc(m.act(m.fc(x))), fc=nn.Linear(4, 4)),
    "shares its|fails on": lambda: Net(lambda m, x: m.act(m.fc(x)) @ m.fc.weight, fc=nn.Linear(4, 4)),
    "output of '2' is also used": lambda: Net(lambda m, x: m.act(m.fc(x) + x), fc=nn.Linear(4, 4)),
    "shares its weights": tied,
    "grouped": lambda: Net(plain, fc=nn.Conv1d(4, 4, 1, groups=2)),
    "more than a plain weight": lambda: Net(plain, fc=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
    "transpose": lambda: Net(lambda m, x: m.act(m.fc(x).transpose(1, 2)), fc=nn.Linear(4, 4)),
    "pooled across": lambda: Net(plain, fc=nn.Sequential(nn.Linear(4, 4), nn.MaxPool1d(2))),
    "along the units": lambda: Net(plain, fc=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(4))),
    "odd number of groups": lambda: Net(plain, fc=nn.Sequential(nn.Conv1d(4, 6, 1), nn.GroupNorm(3, 6))),
    "to be tried|fails on": lambda: Net(plain, fc=nn.Sequential(nn.Linear(4, 4), RigidNorm(4))),
}


@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize("reason", UNSAFE)
def test_an_unsafe_site_is_named_and_nothing_changes(reason, with_example):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), UNSAFE[reason]()).eval()
    x = torch.randn(2, 4, 4)
    text, parameters, state = repr(model), list(model.parameters()), copy.deepcopy(model.state_dict())
    expected = model(x)
    with pytest.raises(actlab.UsageError, match=reason) as error:
        actlab.swap(model, "concat_relu2", example_input=x if with_example else None)
    assert "3.act" in str(error.value)
    assert repr(model) == text
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model(x), expected)


def test_the_error_lists_the_sites_to_exclude():
    model = nn.Sequential(
        *(m for width in (3, 4, 5) for m in (nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 4)))
    )
    with pytest.raises(actlab.UsageError) as error:
        actlab.swap(model, "concat_relu2")
    assert [
        entry.name for entry in actlab.swap(model, "concat_relu2", exclude=error.value.sites).swapped
    ] == ["4"]
