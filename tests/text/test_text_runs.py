import json
import math
import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import actlab
from actlab.activations import resolve
from actlab.cli import main
from actlab.tasks import graphed
from actlab.tasks.base import Trial
from actlab.tasks.text.engine import BETAS, TextEngine, schedule
from actlab.tasks.text.network import Network, attend
from actlab.tasks.text.recipe import HEAD_WIDTH, PRESETS, fit
from actlab.tasks.text.task import TextTask
from actlab.tasks.text.trainer import TextTrainer, bits_per_byte

TINY = PRESETS["tiny"]


@pytest.fixture(scope="module")
def task():
    return TextTask(preset="tiny")


def test_no_logit_sees_a_later_byte():
    network = Network(resolve("relu2"), replace(TINY, layers=2))
    network.reset(0)
    text = torch.arange(32)[None]
    changed = (network(text) - network(text.where(text != 20, 99))).abs().amax(-1)[0]
    assert (changed[:20] == 0).all()
    assert (changed[20:] > 0).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["relu2", "concat_relu2"])
def test_arms_have_equal_hidden_width_unless_asked_for_equal_parameters(name, gated):
    def block(**options):
        recipe = replace(PRESETS["small"], width=128, gated=gated, **options)
        return Network(resolve(name), recipe).blocks[0].feed_forward

    assert block().down.in_features == 512
    assert sum(p.numel() for p in block(equal_params=True).parameters()) == pytest.approx(
        2 * 128 * 512, rel=0.01
    )


@settings(max_examples=20)
@given(length=st.integers(2, 200), context=st.integers(1, 40), batch=st.integers(1, 5))
def test_every_byte_but_the_first_is_scored_once(length, context, batch):
    text = torch.randint(256, (length,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    table = torch.randn(256, 256, generator=torch.Generator().manual_seed(1)).log_softmax(1)
    expected = -table[text[:-1].long(), text[1:].long()].mean().item() / math.log(2)
    assert bits_per_byte(lambda part: table[part], text, context, batch) == pytest.approx(expected, rel=1e-5)


def test_the_head_follows_pytorch_adam():
    engine = TextEngine(resolve("gelu"), TINY, "cpu", torch.float32)
    head = engine.network.head.weight
    twin = head.detach().clone()
    adam = torch.optim.Adam([twin], TINY.adam_lr, BETAS)
    generator = torch.Generator().manual_seed(0)
    for rates in schedule(TINY, 100)[:3]:
        grads = {p: torch.randn(p.shape, generator=generator) for p in engine.optimiser.parameters}
        engine.optimiser.update(list(grads.values()), rates)
        twin.grad = grads[head]
        adam.step()
    torch.testing.assert_close(head.detach(), twin, atol=1e-4, rtol=0)


def test_a_seed_gives_one_score(task):
    first, other, again = (
        task.run(resolve("star_relu"), {"steps": 8}, Trial(seed, "cpu")) for seed in (0, 1, 0)
    )
    assert first.score == again.score != other.score


def test_a_rate_that_wrecks_the_run_is_divergence(task):
    outcome = task.run(resolve("relu2"), {"adam_lr": 1000, "steps": 10}, Trial(0, "cpu"))
    assert outcome.score is None
    assert outcome.reason


def test_a_small_text_is_passed_over_four_times_at_most():
    assert fit(PRESETS["small"], 10**6) == (PRESETS["small"], [])
    for preset in ("small", "medium"):
        recipe, notes = fit(PRESETS[preset], 19 * 1024)
        assert 3.5 < recipe.steps * recipe.batch * recipe.context / (19 * 1024) <= 4
        assert len(notes) == 1


def test_the_bf16_step_compiles_whole_and_passes_its_check(task, traced_graphs):
    recipe, trial = replace(TINY, gated=True, batch=4), Trial(0, "cpu")
    engine = TextEngine(resolve("concat_relu2"), recipe, "cpu", torch.bfloat16)
    graphed.prepare(engine, TextTrainer(engine, recipe, task.on_device(trial), trial).examples())
    assert (engine.execution_mode, len(traced_graphs)) == ("CUDA graph", 3)


def test_a_comparison_learns_offline_and_shows_sparsity(tmp_path, capsys):
    command = "compare gelu relu2 --task text --preset tiny --seeds 1 --json --out"
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), str(tmp_path)])
    result = json.loads(capsys.readouterr().out)
    gelu, relu2 = result["arms"]
    assert (result["metric"], result["lower_is_better"], result["margin"]) == ("bits per byte", True, 0.005)
    assert max(gelu["mean"], relu2["mean"]) < 4
    assert (
        gelu["measures"]["zeros"] < 0.05 < 0.3 < relu2["measures"]["zeros"] < relu2["measures"]["skippable"]
    )
    weights = 4 * 64 * 64 + 2 * 64 * 256 + 64 * 256  # Attention, the block and the head.
    assert relu2["measures"]["unread"] == pytest.approx(relu2["measures"]["zeros"] * 64 * 256 / weights)
    assert f"{relu2['measures']['skippable']:.1%}" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_saved_model_prefers_what_it_was_trained_on(task, tmp_path):
    task.run(resolve("silu"), {"gated": True}, Trial(0, "cpu"))
    task.save(tmp_path)
    model = actlab.load(tmp_path)
    assert (
        model.bits_per_byte("    def __init__(self):\n        return self\n")
        < 3
        < model.bits_per_byte("二乗する")
    )
    assert model(model.preprocess("é")).shape == (1, 2, 256)


@pytest.mark.parametrize(
    ("arm", "settings", "message"),
    [
        ("relu2:skip", {}, "already has skip"),
        ("relu2:sites=25", {}, "'sites' is for images"),
        ("relu2:gatd", {}, "Did you mean 'gated'"),
        ("relu2:width=100", {}, "multiple of 32"),
        ("relu2", {"image_size": 64}, "no setting 'image_size'"),
        ("relu2", {"preset": "medum"}, "Did you mean 'medium'"),
    ],
)
def test_a_mistake_is_named(arm, settings, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.compare([arm], task="text", **settings)


@pytest.mark.gpu
def test_the_cuda_graph_learns():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The compiled step")
        outcome = TextTask(preset="tiny", device="cuda").run(resolve("relu2"), {}, Trial(0, "cuda"))
    assert outcome.execution_mode == "CUDA graph"
    assert outcome.score < 4


@pytest.mark.parametrize("length", [1, 17, 256])
def test_attention_in_bf16_matches_pytorch(length):
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(3, 2, 2, length, HEAD_WIDTH, generator=generator).bfloat16().requires_grad_()
    found = attend(*parts).float()
    wanted = torch.nn.functional.scaled_dot_product_attention(*parts.float(), is_causal=True)
    grads = [torch.autograd.grad(y, parts, wanted.detach())[0] for y in (found, wanted)]
    for ours, theirs in ((found, wanted), grads):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [("concat_relu2", {}), ("silu", {"gated": True}), ("swiglu", {"gated": True, "equal_params": True})],
)
def test_the_arms_of_a_seed_share_their_starting_weights(name, options):
    plain, other = Network(resolve("gelu"), TINY), Network(resolve(name), replace(TINY, **options))
    plain.reset(3)
    other.reset(3)
    ours, theirs = (network.blocks[0].feed_forward for network in (other, plain))
    feeding = (ours.up if ours.gate is None else ours.gate).weight
    assert torch.equal(feeding, theirs.up.weight[: len(feeding)])
    hidden = ours.down.in_features
    torch.testing.assert_close(ours.down.weight * hidden**0.5, theirs.down.weight[:, :hidden] * 16)
    assert torch.equal(other.head.weight, plain.head.weight)
    assert ours.gate is None or not torch.equal(ours.up.weight, feeding)
