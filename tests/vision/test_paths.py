"""Each faster path against the plain network. Without a GPU, a stand-in plays the CUDA graph."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch

from actlab.activations import resolve
from actlab.tasks import devices, graphed
from actlab.tasks.base import Trial
from actlab.tasks.engine import Step
from actlab.tasks.vision.cpu import fourier
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.optimiser import ACTIVATIONS
from actlab.tasks.vision.task import VisionTask, precision


@pytest.mark.parametrize("name", ["gelu", "concat_relu2"])
def test_winograd_trains_as_the_plain_network_does(name, recipe, start):
    recipe = replace(recipe, skip=True, alternate=True, width1=64, width2=64)
    engines = [
        VisionEngine(resolve(name), recipe, 10, "cpu", torch.float32, plain) for plain in (False, True)
    ]
    assert [engine.execution_mode for engine in engines] == ["Winograd", "plain"]
    metrics = [engine.step(start(engine)) for engine in engines]
    torch.testing.assert_close(*metrics, rtol=1e-3, atol=0)
    fast, plain = (engine.network.state_dict() for engine in engines)
    torch.testing.assert_close(fast, plain, rtol=0, atol=5e-3)


@pytest.mark.parametrize("name", ["gelu", "concat_relu2"])
def test_fourier_in_bf16_is_as_close_to_fp32_as_the_plain_network_in_bf16(name, recipe, start, monkeypatch):
    monkeypatch.setattr(fourier, "FEWEST", 1)
    recipe = replace(recipe, skip=True, alternate=True, width1=64, width2=128, width3=64)
    paths = (torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)
    engines = [VisionEngine(resolve(name), recipe, 10, "cpu", *path) for path in paths]
    assert [engine.execution_mode for engine in engines] == ["Fourier", "plain", "plain"]
    for engine in engines:
        engine.step(start(engine))
    fast, plain, exact = (torch.cat([v.flatten() for v in e.optimiser.velocities]) for e in engines)
    assert not torch.equal(fast, plain)
    assert (fast - exact).norm() < 1.5 * (plain - exact).norm() < 0.5 * exact.norm()


def test_each_image_size_gets_its_own_graph(traced_graphs, monkeypatch):
    monkeypatch.setattr("actlab.tasks.trainer.has_triton", lambda device: True)
    monkeypatch.setattr(
        VisionTask,
        "make_engine",
        lambda _, activation, recipe, device: VisionEngine(
            activation, recipe, 10, device, torch.float32, True
        ),
    )
    task = VisionTask("digits")
    options = {"shrink": 0.25, "focus": 0.6, "epochs": 4, "whiten_epochs": 4}
    first = task.run(resolve("gelu"), options, Trial(0, "cpu"))
    second = task.run(resolve("gelu"), options | {"shrink_until": 0.3}, Trial(1, "cpu"))
    assert first.execution_mode == second.execution_mode == "CUDA graph"
    assert len(traced_graphs) == 5  # a loss for each size, the update and the test
    assert min(first.score, second.score) > 90


@pytest.mark.parametrize(("instructions", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_is_used_only_where_the_processor_has_it(instructions, dtype, recipe, start, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    engine, plain = (
        VisionEngine(resolve("gelu"), recipe, 10, "cpu", precision("cpu")),
        VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float32),
    )
    seen = []
    engine.network.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    torch.testing.assert_close(engine.step(start(engine)), plain.step(start(plain)), rtol=0.05, atol=0)
    assert seen[0].dtype == dtype
    assert seen[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("capability", "bf16", "triton"), [((6, 1), False, False), ((7, 5), False, True), ((9, 0), True, True)]
)
def test_an_old_card_gets_a_path_that_it_supports(capability, bf16, triton, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    assert (devices.has_bf16("cuda"), devices.has_triton("cuda")) == (bf16, triton)
    assert precision("cuda") == torch.float16


def test_a_step_never_reads_a_value_back(recipe, start):
    batch, rates, stage = start(VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float32))
    engine = VisionEngine(resolve("concat_relu2"), replace(recipe, skip=True), 10, "meta", torch.float32)
    step = Step(tuple(part.to("meta") for part in batch), rates.to("meta"), stage)  # no values to read
    assert engine.step(step).shape == (2,)


def test_an_arm_compiles_once_with_no_graph_break_and_past_the_limit_on_variants(
    traced_graphs, recipe, start
):
    recipe = replace(recipe, skip=True, alternate=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("concat_relu2", "star_relu"):
            traced_graphs.clear()
            engine = VisionEngine(resolve(name), recipe, 10, "cpu", torch.float32, plain=True)
            for seed in range(2):
                graphed.prepare(engine, [start(engine, seed)])
                (pixels, moves, labels), rates, stage = start(engine, seed)
                engine.step(Step((pixels, moves, labels), rates * 0.5**seed, stage))
            assert (engine.execution_mode, len(traced_graphs)) == ("CUDA graph", 3)
    engine.network.eval()
    torch.testing.assert_close(engine.predict(pixels[:5], moves[:5]), engine.logits(pixels[:5], moves[:5]))


def stale(position):
    """A capture that forgets to refresh one input."""
    return lambda f, *old, pool: (
        lambda *new: f(*[a if i == position else b for i, (a, b) in enumerate(zip(old, new, strict=True))])
    )


def broken(function, *examples, pool):
    raise RuntimeError("no kernel image is available")


def prepared(engine, step):
    """The warnings that two attempts give."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        graphed.prepare(engine, [step()])
        graphed.prepare(engine, [step()])
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("capture", [broken, *map(stale, range(4))])
def test_a_faulty_graph_falls_back_and_says_so_once(capture, recipe, start, monkeypatch):
    monkeypatch.setattr("actlab.tasks.engine.compiled", lambda function: function)
    monkeypatch.setattr(graphed, "capture", capture)
    engine, plain = (
        VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float32, plain=True) for _ in range(2)
    )
    (message,) = prepared(engine, lambda: start(engine))
    assert "plain path" in message
    assert engine.execution_mode == "plain"
    assert torch.equal(engine.step(start(engine)), plain.step(start(plain)))


def lose_momentum(optimiser, grads, rates):
    optimiser.reset()
    optimiser.update(grads, rates)


def lower_rates(optimiser, grads, rates):
    optimiser.update(grads, rates * torch.tensor([0.6, 1.0]))


def freeze_activations(optimiser, grads, rates):
    kinds = [kind for _, kind in optimiser.groups]
    optimiser.update([None if k == ACTIVATIONS else g for g, k in zip(grads, kinds, strict=True)], rates)


def halve_gradients(optimiser, grads, rates):
    optimiser.update([grad / 2 for grad in grads], rates)


@pytest.mark.parametrize("fault", [None, lose_momentum, lower_rates, freeze_activations, halve_gradients])
def test_the_check_catches_a_wrong_update_and_passes_a_right_one(fault, recipe, start, monkeypatch):
    engine = VisionEngine(
        resolve("star_relu"), replace(recipe, alternate=True), 10, "cpu", torch.float32, True
    )
    update = engine.optimiser.update
    planted = partial(fault, engine.optimiser) if fault else update
    monkeypatch.setattr("actlab.tasks.engine.compiled", lambda f: planted if f == update else f)
    monkeypatch.setattr(graphed, "capture", lambda function, *examples, pool: function)
    assert len(prepared(engine, lambda: start(engine))) == bool(fault)
    assert engine.execution_mode == ("plain" if fault else "CUDA graph")
