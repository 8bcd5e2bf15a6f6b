"""Each faster path against the plain network. Without a GPU, a stand-in plays the CUDA graph."""

import warnings
from dataclasses import replace

import pytest
import torch

from actlab.activations import resolve
from actlab.tasks import devices, graphed
from actlab.tasks.base import Trial
from actlab.tasks.vision import fourier
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.task import VisionTask, precision


@pytest.mark.parametrize("name", ["gelu", "concat_relu2"])
def test_winograd_trains_as_the_plain_network_does(name, recipe, start):
    recipe = replace(recipe, skip=True, alternate=True, width1=64, width2=64)
    engines = [
        VisionEngine(resolve(name), recipe, 10, "cpu", torch.float32, plain) for plain in (False, True)
    ]
    assert [engine.path for engine in engines] == ["Winograd", "plain"]
    signs = [engine.step(*start(engine)) for engine in engines]
    torch.testing.assert_close(*signs, rtol=1e-3, atol=0)
    fast, plain = (engine.network.state_dict() for engine in engines)
    torch.testing.assert_close(fast, plain, rtol=0, atol=5e-3)


@pytest.mark.parametrize("name", ["gelu", "concat_relu2"])
def test_fourier_in_bf16_is_as_close_to_fp32_as_the_plain_network_in_bf16(name, recipe, start, monkeypatch):
    monkeypatch.setattr(fourier, "FEWEST", 1)
    recipe = replace(recipe, skip=True, alternate=True, width1=64, width2=128, width3=64)
    paths = (torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)
    engines = [VisionEngine(resolve(name), recipe, 10, "cpu", *path) for path in paths]
    assert [engine.path for engine in engines] == ["Fourier", "plain", "plain"]
    for engine in engines:
        engine.step(*start(engine))
    fast, plain, exact = (torch.cat([v.flatten() for v in e.optimiser.velocities]) for e in engines)
    assert not torch.equal(fast, plain)
    assert (fast - exact).norm() < 1.5 * (plain - exact).norm() < 0.5 * exact.norm()


def test_each_image_size_gets_its_own_graph(rehearsal, monkeypatch):
    monkeypatch.setattr("actlab.tasks.trainer.has_triton", lambda device: True)
    monkeypatch.setattr(
        VisionTask,
        "make_engine",
        lambda _, activation, recipe, device: VisionEngine(
            activation, recipe, 10, device, torch.float32, True
        ),
    )
    task = VisionTask("digits")
    # Unlike a graph, the stand-in would notice a frozen bias.
    options = {"shrink": 0.25, "focus": 0.6, "epochs": 4, "whiten_epochs": 4}
    first = task.run(resolve("gelu"), options, Trial(0, "cpu"))
    second = task.run(resolve("gelu"), options | {"shrink_until": 0.3}, Trial(1, "cpu"))
    assert first.path == second.path == "CUDA graph"
    assert len(rehearsal) == 5  # three losses, the update and the test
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
    torch.testing.assert_close(engine.step(*start(engine)), plain.step(*start(plain)), rtol=0.05, atol=0)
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
    batch = start(VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float32))
    engine = VisionEngine(resolve("concat_relu2"), replace(recipe, skip=True), 10, "meta", torch.float32)
    assert engine.step(*[part.to("meta") for part in batch]).shape == (
        2,
    )  # meta tensors have no values to read


def test_an_arm_compiles_once_with_no_graph_break_and_past_the_limit_on_variants(rehearsal, recipe, start):
    recipe = replace(recipe, skip=True, alternate=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("concat_relu2", "star_relu"):
            rehearsal.clear()
            engine = VisionEngine(resolve(name), recipe, 10, "cpu", torch.float32, plain=True)
            for seed in range(2):
                graphed.prepare(engine, start(engine, seed))
                pixels, moves, labels, rates = start(engine, seed)
                engine.step(pixels, moves, labels, rates * 0.5**seed)
            assert (engine.path, len(rehearsal)) == ("CUDA graph", 3)
    engine.network.eval()
    torch.testing.assert_close(engine.predict(pixels[:5], moves[:5]), engine.logits(pixels[:5], moves[:5]))


def stale(position):
    """A capture that forgets to refresh one input."""
    return lambda f, *old: (
        lambda *new: f(*[a if i == position else b for i, (a, b) in enumerate(zip(old, new, strict=True))])
    )


def broken(function, *examples):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("capture", [broken, *map(stale, range(4))])
def test_a_faulty_graph_falls_back_and_says_so_once(capture, recipe, start, monkeypatch):
    monkeypatch.setattr(graphed, "_compile", lambda function: function)
    monkeypatch.setattr(graphed, "capture", capture)
    engine, plain = (
        VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float32, plain=True) for _ in range(2)
    )
    with pytest.warns(UserWarning, match="plain path") as caught:  # noqa: PT031
        graphed.prepare(engine, start(engine))
        graphed.prepare(engine, start(engine))
    assert (len(caught), engine.path) == (1, "plain")
    assert torch.equal(engine.step(*start(engine)), plain.step(*start(plain)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gelu", {}),
        ("gelu", {"shrink": 0.25, "focus": 0.6, "epochs": 4}),
        ("concat_relu2", {"skip": True, "alternate": True}),
    ],
)
def test_the_cuda_graph_learns_and_compiles_once(name, options):
    task = VisionTask("digits", device="cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The compiled step")
        first = task.run(resolve(name), options, Trial(0, "cuda"))
        with torch.compiler.set_stance("fail_on_recompile"):
            second = task.run(resolve(name), options, Trial(1, "cuda"))
    assert first.path == second.path == "CUDA graph"
    assert min(first.score, second.score) > 93


@pytest.mark.gpu
def test_a_replayed_step_does_not_wait_for_the_gpu(recipe, start):
    engine = VisionEngine(resolve("gelu"), recipe, 10, "cuda", torch.float16)
    graphed.prepare(engine, start(engine))
    batch = start(engine)
    torch.cuda.set_sync_debug_mode("error")
    try:
        signs = engine.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.path == "CUDA graph"
    assert signs.isfinite().all()
