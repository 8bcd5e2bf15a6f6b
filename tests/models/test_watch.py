import copy
import io
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import actlab
from actlab.models.watch import history
from actlab.models.watch.diagnosis import REMEDIES

pytestmark = pytest.mark.filterwarnings("ignore::actlab.SwapWarning")


def mlp(act=nn.ReLU, depth=3, norms=(), seed=0):
    """Sites are `b0.act`, `b1.act` and so on."""
    torch.manual_seed(seed)
    model = nn.Sequential()
    for i in range(depth):
        model.add_module(f"b{i}", block := nn.Sequential())
        block.add_module("fc", nn.Linear(32 if i else 8, 32))
        block.add_module("norm", nn.BatchNorm1d(32) if i in norms else nn.Identity())
        block.add_module("act", act())
    model.add_module("head", nn.Linear(32, 2))
    return model


def train(model, steps=120, rate=0.1, before=None, dtype=None, scaler=None, loss=F.cross_entropy, **options):
    """Learns the sign of a sum. Gives the watch and the late accuracy. `before` sees each step's batch."""
    optimiser, generator = torch.optim.SGD(model.parameters(), rate), torch.Generator().manual_seed(0)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    right = []
    with actlab.watch(model, **options) as w:
        for step in range(1, steps + 1):
            x = torch.randn(64, 8, generator=generator)
            y = (x.sum(1) > 0).long()
            if before:
                with torch.no_grad():
                    before(step, x, optimiser)
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                logits = model(x)
            optimiser.zero_grad()
            scaler.scale(loss(logits.float(), y)).backward()
            scaler.step(optimiser)
            scaler.update()
            right.append((logits.argmax(1) == y).float().mean().item())
    return w, sum(right[-10:]) / 10


def at(when, action):
    return lambda step, x, optimiser: action(x, optimiser) if step == when else None


def rate_becomes(rate):
    return lambda x, optimiser: optimiser.param_groups[0].update(lr=rate)


def check(run, kind, step, site, remedy):
    found = run[0].diagnosis()
    assert (found.kind, found.step, found.site) == (kind, step, site)
    assert found.remedy.startswith(REMEDIES[remedy])
    return found


def cured(run):
    return run[0].diagnosis() is None and run[1] > 0.85


def scaled(model, **factors):
    with torch.no_grad():
        for name, factor in factors.items():
            model.get_submodule(name).fc.weight.mul_(factor)
    return model


def test_overflow_in_half_precision_is_cured_by_a_wider_type():
    def build():
        model = mlp(depth=2)
        model.b1.norm.register_forward_hook(lambda module, args, y: y * 1e6)
        model.head.register_forward_pre_hook(lambda module, args: args[0] / 1e6)
        return model

    check(train(build(), dtype=torch.float16), "overflow", 1, "b1.act", "fp16")
    assert cured(train(build(), dtype=torch.bfloat16))
    assert cured(train(build()))


def test_a_leap_to_overflow_in_half_precision_is_blamed_on_the_rate():
    def run(rate):
        return train(mlp(), dtype=torch.float16, before=at(30, rate_becomes(rate)))

    assert REMEDIES["fp16"] in check(run(1e8), "overflow", 31, "b0.act", "rate").remedy
    assert cured(run(0.1))


def test_bad_data_is_blamed_on_the_input_and_cured_by_filling_it():
    spoil = at(20, lambda x, _: x[0].fill_(torch.nan))
    check(train(mlp(), before=spoil), "overflow", 20, "input", "data")
    assert cured(train(mlp(), before=lambda step, x, optimiser: (spoil(step, x, optimiser), x.nan_to_num_())))


def test_overflow_in_the_backward_pass_is_cured_by_skipping_the_step():
    def run(scaler):
        model, steps = mlp(), iter(range(1, 200))
        model.b2.fc.register_full_backward_hook(lambda _, g, __: (g[0] / 0,) if next(steps) == 20 else None)
        return train(model, scaler=scaler)

    check(run(None), "overflow", 20, "b1.act", "skip")
    assert cured(run(torch.amp.GradScaler("cpu")))


@pytest.mark.parametrize("block", ["b0", "b1", "b2"])
def test_an_explosion_from_the_start_is_cured_by_smaller_weights(block):
    check(train(scaled(mlp(), **{block: 1e6})), "explosion", 1, f"{block}.act", "init")
    model = scaled(mlp(), **{block: 1e6})
    model.get_submodule(block).fc.reset_parameters()
    assert cured(train(model))


@pytest.mark.parametrize("block", ["b0", "b1", "b2"])
def test_a_later_explosion_is_found_at_its_step_and_layer(block):
    model = mlp()
    run = train(model, before=at(30, lambda *_: scaled(model, **{block: 1e5})))
    check(run, "explosion", 30, f"{block}.act", "rate")


def test_an_explosion_is_cured_by_a_lower_rate():
    w, _ = train(mlp(nn.LeakyReLU), before=at(30, rate_becomes(1e6)))
    found = check((w,), "explosion", 31, "b0.act", "rate")
    assert found.then.kind == "overflow"
    assert f"It led to overflow at step {found.then.step}" in str(found)
    assert cured(train(mlp(nn.LeakyReLU), before=at(30, rate_becomes(0.1))))


@pytest.mark.parametrize(("dtype", "kind"), [(None, "explosion"), (torch.float16, "overflow")])
def test_stacked_squares_are_cured_by_smelu(dtype, kind):
    def build(**options):
        model = scaled(mlp(depth=5), **{f"b{i}": 2.4 for i in range(5)})
        actlab.swap(model, "relu2", **options)
        return model

    found = train(build(), rate=0.05, dtype=dtype)[0].diagnosis()
    assert (found.kind, found.step, found.remedy) == (kind, 1, REMEDIES["squares"])
    actlab.swap(model := build(), "smelu")
    assert cured(train(model, rate=0.05, dtype=dtype))


def test_the_arms_that_the_remedy_for_stacked_squares_names_do_train():
    arms = ["smelu", "relu2:alternate,bias_start=2.5"]
    assert all(arm in REMEDIES["squares"] for arm in arms)
    result = actlab.compare(arms, data="digits", preset="tiny", seeds=1, progress=False)
    assert min(arm["mean"] for arm in result.to_dict()["arms"]) > 80


@pytest.mark.parametrize("act", [nn.ReLU, nn.GELU, nn.SiLU, actlab.ReLU2, actlab.StarReLU])
@pytest.mark.parametrize("block", [0, 2])
def test_units_dead_from_the_start_are_cured_by_a_norm(act, block):
    def build(norms):
        model = mlp(norms=norms)
        model[block].act = act()
        nn.init.constant_(model[block].fc.bias, -30)
        return model

    check(train(build(())), "dead units", 1, f"b{block}.act", "norm")
    assert cured(train(build([block])))


def test_units_dead_behind_a_norm_are_cured_by_its_bias():
    model = mlp(norms=[1])
    nn.init.constant_(model.b1.norm.bias, -30)
    check(train(model), "dead units", 1, "b1.act", "norm")
    nn.init.zeros_(model.b1.norm.bias)
    assert cured(train(model))


def test_units_killed_by_a_step_are_cured_by_a_lower_rate():
    def run(rate):
        """A penalty pushes one layer's biases down, and that layer's biases have a rate of their own."""
        model = mlp()
        bias = model.b1.fc.bias

        def own_rate(x, optimiser):
            optimiser.param_groups[0]["params"] = [p for p in model.parameters() if p is not bias]
            optimiser.add_param_group({"params": [bias], "lr": rate})

        return train(model, before=at(20, own_rate), loss=lambda *a: F.cross_entropy(*a) + 0.05 * bias.sum())

    check(run(1e3), "dead units", 21, "b1.act", "rate")
    assert cured(run(0.01))


def test_a_mostly_dead_layer_is_found_within_ten_steps():
    model = mlp()
    w, _ = train(model, before=at(25, lambda *_: model.b1.fc.bias[:30].fill_(-30)))
    assert "of its units never fire" in check((w,), "dead units", 30, "b1.act", "rate").evidence


def test_a_gradient_that_vanishes_with_depth_is_cured_by_norms():
    w, accuracy = train(mlp(nn.Sigmoid, depth=12))
    found, data = w.diagnosis(), w.to_dict()
    assert (found.kind, found.step, found.remedy) == ("vanishing gradient", 1, REMEDIES["norms"])
    assert data["gradient"][data["sites"].index(found.site)][0] < 1e-6 / 64
    assert accuracy < 0.7
    assert cured(train(mlp(nn.Sigmoid, depth=12, norms=range(12))))


def test_a_gradient_cut_at_one_layer_is_found_there():
    model = mlp(depth=4)
    model.b2.fc.weight.requires_grad_(False)
    run = train(model, before=at(15, lambda *_: scaled(model, b2=1e-9)))
    check(run, "vanishing gradient", 15, "b1.act", "norms")


@settings(derandomize=True, max_examples=15, deadline=None)
@given(
    st.sampled_from([nn.ReLU, nn.GELU, nn.Tanh, actlab.SmeLU]),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 99),
)
def test_a_healthy_run_gets_no_diagnosis(act, depth, normed, seed):
    assert train(mlp(act, depth, range(depth) if normed else (), seed), steps=30)[0].diagnosis() is None


def test_healthy_runs_that_look_failed_get_no_diagnosis():
    zero_head, frozen, spiky, masked = mlp(), mlp(), mlp(), mlp()
    nn.init.zeros_(zero_head.head.weight)
    frozen.b0.requires_grad_(False)
    masked.register_forward_hook(lambda _, args, y: F.pad(y, (0, 1), value=-torch.inf))
    assert cured(train(zero_head, steps=150))
    assert cured(train(frozen, steps=150))
    assert cured(train(masked))
    spike = at(30, lambda x, optimiser: (x.mul_(1e5), optimiser.param_groups[0].update(lr=0)))
    assert cured(train(spiky, before=lambda *a: (spike(*a), at(31, rate_becomes(0.1))(*a))))
    assert cured(train(mlp(), dtype=torch.float16, scaler=torch.amp.GradScaler("cpu", 2.0**30)))


def test_a_scaled_down_residual_branch_is_no_vanishing_gradient():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return x + 1e-8 * super().forward(x)

    branch = Scaled(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    assert cured(train(nn.Sequential(nn.Linear(8, 8), branch, nn.Linear(8, 2))))


def test_units_that_take_turns_are_not_dead():
    model = nn.Sequential(nn.ReLU())
    with actlab.watch(model) as w:
        for step in range(10):
            model(torch.eye(16)[step].expand(64, 16) - 0.5)
    assert w.diagnosis() is None


def test_a_site_with_one_value_is_not_dead():
    with actlab.watch(model := nn.Sequential(nn.ReLU())) as w:
        for step in range(1, 9):
            model(torch.tensor([float(step)]))
    assert w.diagnosis() is None


def test_evaluation_with_padding_works_inside_the_watch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with actlab.watch(model):
            assert torch.allclose(model(x, src_key_padding_mask=padding), expected, atol=1e-5)


def test_readings_are_the_true_values():
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(inplace=True)).to(memory_format=torch.channels_last)
    model[0].weight.data, model[0].bias.data = (
        torch.tensor([2.0, 1, 1, 1]).view(4, 1, 1, 1),
        torch.tensor([0.0, 0, 0, -99]),
    )
    with actlab.watch(model) as w:
        (-3 * model(torch.linspace(0, 5, 64).view(1, 1, 8, 8))).sum().backward()
        with torch.no_grad():
            model(torch.full((1, 1, 8, 8), 1e3))
    data = w.to_dict()
    assert [data[key] for key in ("sites", "steps", "scale", "gradient", "dead")] == [
        ["1"],
        [1],
        [[10]],
        [[3]],
        [[0.25]],
    ]
    assert str(w).splitlines()[-1].split() == ["1", "10", "3", "25%"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.GELU()
        self.body = nn.Sequential(nn.Linear(8, 8), shared, nn.Linear(8, 8), shared)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        self.block, self.relu, self.head = actlab.FeedForward(8), nn.ReLU(), nn.Linear(8, 2)

    def forward(self, x):
        x = F.relu(self.block(self.layer(self.body(x))))
        return self.head(self.relu(self.relu(F.relu(x) - 0.01) - 0.01) + actlab.smelu(x))


def test_every_kind_of_site_is_read_in_the_order_it_runs():
    data = train(Mixed(), steps=2)[0].to_dict()
    expected = [
        "body.1",
        "body.3",
        "layer.activation",
        "block.activation",
        "relu()",
        "relu()#2",
        "relu",
        "relu#2",
    ]
    assert data["sites"][:8] == expected
    assert (data["sites"][8:], data["unseen"]) == (["smelu()"], [])


def cubic(x):
    return torch.relu(x) ** 3


@pytest.mark.parametrize("rows", [4, 16384], ids=["plain", "kernel"])
def test_actlabs_functions_are_read_whole(rows, monkeypatch):
    monkeypatch.setattr("actlab.activations.user.REGISTERED", {})
    monkeypatch.setitem(globals(), "cubic", actlab.activation(cubic))

    class Functions(nn.Module):
        def forward(self, x):
            return cubic(actlab.concat_relu2(x, dim=0)) + F.relu(x).sum()

    model, x = Functions(), torch.full((rows, 4), -2.0, requires_grad=True)
    with actlab.watch(model) as w, actlab.activations.wait_for_kernels():
        model(x).sum().backward()
    data = w.to_dict()
    assert data["sites"] == ["concat_relu2()", "cubic()", "relu()"]
    assert (data["scale"], data["gradient"][:2]) == ([[4], [64], [0]], [[48], [1]])


def test_watching_changes_nothing_and_leaves_nothing():
    model, x = Mixed(), torch.randn(64, 8)
    twin = copy.deepcopy(model)
    with actlab.watch(model) as w:
        model(x).sum().backward()
        file = io.BytesIO()
        torch.save(model, file)
        for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            assert other.layer.activation is F.relu
            assert torch.allclose(other(x), twin(x), atol=1e-6)
    twin(x).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    model(x)
    assert w.steps == 1
    assert model.layer.activation is F.relu
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_the_loop_passes_through(error):
    def fail(*_):
        raise error

    model = Mixed()
    model.head.register_forward_pre_hook(fail)
    with pytest.raises(error), actlab.watch(model) as w:
        model(torch.randn(4, 8))
    assert not torch._C._len_torch_function_stack()
    assert w.diagnosis() is None


@pytest.mark.parametrize("every", [1, 2])
def test_a_loop_that_calls_parts_of_the_model(every):
    model = nn.ModuleDict({"a": mlp(depth=1), "b": nn.Sequential(nn.Linear(2, 2), nn.ReLU())})
    with actlab.watch(model, every=every) as w:
        for _ in range(3):
            model.b(model.a(torch.randn(4, 8))).sum().backward()
    assert (w.steps, w.to_dict()["sites"]) == (3, ["a.b0.act", "b.1"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_a_checkpoint_is_no_step(reentrant):
    class Saver(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    w, _ = train(Saver(*mlp(depth=2)), steps=7)
    assert (w.steps, w.to_dict()["sites"], w.diagnosis()) == (7, ["0.act", "1.act"], None)


@pytest.mark.parametrize("whole", [True, False])
def test_gradients_are_the_same_under_reentrant_checkpointing(whole):
    class Saver(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    def readings(kind):
        torch.manual_seed(0)
        shared = nn.Sigmoid()
        model = nn.Sequential(*(kind(nn.Linear(8, 8), shared, nn.Linear(8, 8), shared) for _ in range(6)))
        model.append(nn.Linear(8, 2))
        with actlab.watch(model) as w:
            for _ in range(6):
                (model if whole else model.forward)(torch.randn(64, 8, requires_grad=True)).sum().backward()
        return w.to_dict()

    assert readings(Saver) == readings(nn.Sequential)
    assert readings(Saver)["diagnosis"]["kind"] == "vanishing gradient"


def test_squares_in_separate_residual_blocks_are_not_blamed():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = nn.Sequential(*(Residual(actlab.FeedForward(8)) for _ in range(2)), nn.Linear(8, 2))
    model[1][0].up.weight.data.mul_(1e4)
    check(train(model, steps=10), "explosion", 1, "1.0.activation", "init")


def test_a_compiled_model_is_watched_uncompiled():
    model = torch.compile(mlp(), backend="eager")
    model(torch.randn(64, 8))
    with pytest.warns(UserWarning, match="uncompiled"):
        w, _ = train(model, steps=3)
    assert (w.steps, w.to_dict()["sites"]) == (3, ["b0.act", "b1.act", "b2.act"])


def test_a_hugging_face_model_that_returns_its_loss():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=8, n_layer=3, n_head=2, vocab_size=20)
    )
    tokens = torch.arange(80).view(4, 20) % 20
    with actlab.watch(model) as w:
        for step in range(1, 17):
            if step == 11:
                assert w.diagnosis() is None
                model.transformer.h[1].mlp.c_fc.weight.data.mul_(1e6)
            model(input_ids=tokens, labels=tokens).loss.backward()
    check((w,), "explosion", 11, "transformer.h.1.mlp.act", "rate")


def test_only_one_step_in_every_is_read():
    w, _ = train(mlp(), before=at(20, lambda x, _: x.fill_(torch.nan)), every=8)
    assert w.to_dict()["steps"] == list(range(1, 121, 8))
    check((w,), "overflow", 25, "b0.act", "every")


def test_a_long_run_stays_bounded_and_keeps_its_first_bad_step():
    model, x = nn.Sequential(nn.ReLU()), torch.ones(2, 2).cumsum(1)
    with actlab.watch(model) as w:
        for step in range(1, 4 * history.MOST_ROWS):
            model(x * (torch.inf if step >= 777 else 1))
    assert len(w._history.steps) <= history.MOST_ROWS + 64
    data = json.loads(json.dumps(w.to_dict(), allow_nan=False))
    assert len(data["steps"]) == len(data["scale"][0]) == 200
    assert (data["scale"][0][0], data["scale"][0][-1]) == (2, None)
    assert (data["diagnosis"]["step"], data["text"]) == (777, str(w.diagnosis()))


def test_mistakes_are_named():
    with pytest.raises(actlab.UsageError, match="Nothing to watch"):
        actlab.watch(nn.Linear(2, 2))
    with pytest.raises(actlab.UsageError, match="every must"):
        actlab.watch(mlp(), every=0)
    with actlab.watch(model := mlp()) as w, torch.no_grad():
        model(torch.randn(2, 8))
    with pytest.raises(actlab.UsageError, match="No training step"):
        w.diagnosis()
