"""The CPU's C++ kernels, put together, against the plain network."""

import sys
import warnings
from dataclasses import replace

import pytest
import torch

from actlab.activations import names, resolve
from actlab.activations.fused import graph_of
from actlab.kernels import cpu, launch, library
from actlab.tasks.vision.augment import move
from actlab.tasks.vision.cpu import maps, norm, winograd
from actlab.tasks.vision.engine import Stage, VisionEngine
from actlab.tasks.vision.network import Norm

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(cpu.missing()), reason="needs Linux and a C++ compiler"
)


def engine_for(name, recipe, plain=False):
    return VisionEngine(resolve(name), recipe, 10, "cpu", torch.float32, plain)


@pytest.mark.parametrize(
    ("name", "options", "stage"),
    [
        ("gelu", {}, Stage(32)),
        ("gelu", {"kernel1": 2, "kernel2": 2, "kernel3": 2, "deep": True}, Stage(24, whitening=False)),
        ("gelu", {"skip": True, "width1": 6, "width2": 32}, Stage(32)),
        ("gelu", {"skip": True}, Stage(32, frozen=1)),
        ("concat_relu2", {"skip": True, "sites": 124}, Stage(32)),
        ("star_relu", {"sites": 13}, Stage(32, whitening=False)),
        ("prelu", {}, Stage(32)),
        (torch.nn.RReLU(0.2, 0.2), {"skip": True}, Stage(32)),  # no formula to fuse
    ],
)
def test_a_step_and_a_test_match_the_plain_network(name, options, stage, recipe, start):
    engines = [engine_for(name, replace(recipe, **options), plain) for plain in (False, True)]
    steps = [start(engine)._replace(stage=stage) for engine in engines]
    for engine in engines:  # Identity filters pass zeros on exactly, and such ties may be pooled either way.
        for weight in (each for each in engine.optimiser.parameters if each.dim() == 4):
            weight.data += torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 50
    metrics = [engine.step(step) for engine, step in zip(engines, steps, strict=True)]
    assert [engine.execution_mode for engine in engines] == ["Winograd", "plain"]
    torch.testing.assert_close(*metrics, rtol=1e-4, atol=0)
    for fast, plain in zip(*(engine.optimiser.velocities for engine in engines), strict=True):
        assert (fast - plain).norm() <= 0.02 * plain.norm() + 1e-3  # a near tie in a pool may go either way
    buffers = (dict(engine.network.named_buffers()) for engine in engines)
    torch.testing.assert_close(*buffers, rtol=1e-4, atol=1e-4)
    engines[0].network.load_state_dict(engines[1].network.state_dict())
    for engine in engines:
        engine.network.eval()
    fast, plain = (engine.predict(*steps[0].batch[:2]) for engine in engines)
    assert (fast - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("name", ["gelu", "concat_relu2", "star_relu"])
@pytest.mark.parametrize("shape", [(3, 16, 1, 1), (5, 32, 11, 11)])
def test_norm_residual_and_activation_match_their_modules(name, shape, recipe):
    generator = torch.Generator().manual_seed(0)
    y, residual = (torch.randn(shape, generator=generator) for _ in range(2))
    leaves = [(y + 100).requires_grad_(), residual.requires_grad_()]  # far from zero, to try the variance
    layer, act = Norm(shape[1], recipe, 0.3), resolve(name)(dim=1, channels=shape[1])
    fast = norm.normalise_and_activate(leaves[0], layer, act, residual)
    plain = act(layer(leaves[0]) + residual)
    g = torch.randn(plain.shape, generator=generator)
    leaves += [layer.bias, *act.parameters()]
    found, wanted = ((out, *torch.autograd.grad(out, leaves, g)) for out in (fast, plain))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("side", [2, 7, 8])
def test_pooling_is_exact_with_ties_and_nan(side):
    x = torch.randint(3, (5, 16, side, side), generator=torch.Generator().manual_seed(0)).float()
    x[0, 0, 0, 1] = torch.nan
    x.requires_grad_()
    ys = maps.channels_first(maps.MaxPool.apply(maps.channels_last(x))), torch.nn.functional.max_pool2d(x, 2)
    g = torch.arange(ys[0].numel()).view(ys[0].shape).float()
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, x, g)) for y in ys), rtol=0, atol=0, equal_nan=True
    )


def test_moved_images_are_exact(recipe, start):
    engine = engine_for("gelu", recipe)
    pixels = start(engine).batch[0]
    moves = torch.randint(-8, 9, (len(pixels), 3), generator=torch.Generator().manual_seed(0))
    moves[:, 2] %= 2
    wanted = engine.network.normalise(move(pixels, moves))
    assert torch.equal(maps.moved_images(engine.network, pixels, moves), wanted)


def test_the_number_of_threads_changes_no_bit(recipe, start, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", 5)
    before, trained = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            engine = engine_for("gelu", replace(recipe, skip=True, width2=64, width3=64))
            step = start(engine)
            engine.step(step), engine.step(step)
            trained.append(engine.network.state_dict())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*trained, rtol=0, atol=0)


@pytest.mark.parametrize(("command", "reason"), [([], "no C++ compiler"), (["false"], "false failed")])
def test_without_a_working_compiler_the_plain_network_trains(command, reason, recipe, start, monkeypatch):
    monkeypatch.setattr(library, "compiler", lambda: command)
    monkeypatch.setattr(library.Library, "is_built", lambda self: False)
    monkeypatch.setattr(launch, "_warned", set())
    gelu = replace(resolve("gelu"), fuse_from=sys.maxsize)
    with warnings.catch_warnings(record=True, action="always") as caught:
        engines = [VisionEngine(gelu, recipe, 10, "cpu", torch.float32, plain) for plain in (False, True)]
        for engine in engines:
            engine.step(start(engine))
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert engines[0].execution_mode == "plain"
    torch.testing.assert_close(*(engine.network.state_dict() for engine in engines), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gelu", torch.nn.RReLU])
def test_hooks_see_each_step_once_and_change_no_bit(name, recipe, start):
    engines, seen = [engine_for(name, recipe) for _ in range(2)], []
    engines[0].network.group2.act1.register_forward_hook(lambda *_: seen.append(None))
    for engine in engines:
        step = start(engine)
        torch.manual_seed(0)
        engine.step(step), engine.step(step)
    assert len(seen) == 2
    torch.testing.assert_close(*(engine.network.state_dict() for engine in engines), rtol=0, atol=0)


def test_every_traced_formula_is_fused_unless_it_treats_a_tensor_otherwise():
    def two_faced(x):
        return x.relu() if isinstance(x, torch.Tensor) else x.tanh()

    assert norm.formula_of(resolve(two_faced)(), 8)[0] is None
    for activation in map(resolve, names()):
        if not activation.gated and graph_of(activation) is not None:
            assert norm.formula_of(activation(), 8)[0] is not None, activation
