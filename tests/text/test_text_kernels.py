"""The CPU's C++ kernels against the plain text network."""

import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab.activations import resolve
from actlab.kernels.cpu import missing
from actlab.kernels.matmul import product
from actlab.tasks.engine import Step
from actlab.tasks.optimiser import orthogonalise, orthogonalise_by_gram
from actlab.tasks.text import cpu
from actlab.tasks.text.engine import TextEngine, schedule
from actlab.tasks.text.network import Network, rotate_and_attend
from actlab.tasks.text.recipe import PRESETS

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(missing()), reason="needs Linux and a C++ compiler"
)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@settings(max_examples=60)
@given(st.integers(1, 320), st.integers(1, 600), st.sampled_from([3, 4, 8, 24, 32, 40, 48]), st.booleans())
def test_a_product_of_any_shape(rows, depth, columns, transposed):
    a, b = random(depth, rows).T if transposed else random(rows, depth), random(depth, columns)
    torch.testing.assert_close(product(a, b), (a.double() @ b.double()).float(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("shape", [(32, 216), (512, 128), (64, 64), (6, 54), (16, 1)])
@pytest.mark.parametrize("decay", [1, 0.5, 0])
def test_muon_through_the_gram_matrix_takes_the_same_steps(shape, decay):
    left, values, right = torch.linalg.svd(random(*shape), full_matrices=False)
    x = left * (values * decay ** torch.arange(len(values))) @ right
    (exact,) = orthogonalise([x.double()], torch.float64)
    assert (orthogonalise_by_gram(x) - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize(
    ("length", "heads", "size"), [(32, 1, 1), (96, 3, 1), (64, 2, 8), (512, 1, 1), (9, 1, 1)]
)
def test_attention_and_its_gradient(length, heads, size):
    network = Network(resolve("gelu"), replace(PRESETS["tiny"], context=length))
    qkv, g = (size * random(2, length, 96 * heads)).requires_grad_(), random(2, length, 32 * heads)
    angles = network.cos, network.sin
    ys = cpu.attend(qkv, *angles), rotate_and_attend(qkv.double(), *angles).float()
    for found, exact in zip(*((y, *torch.autograd.grad(y, qkv, g)) for y in ys), strict=True):
        assert (found - exact).norm() < 2e-5 * exact.norm()


def trained(name, plain=False, **options):
    recipe = replace(PRESETS["tiny"], layers=2, **options)
    engine = TextEngine(resolve(name), recipe, "cpu", torch.float32, plain)
    engine.network.reset(0)
    text = torch.randint(256, (recipe.batch, recipe.context + 1), generator=torch.Generator().manual_seed(0))
    for rates in schedule(recipe, 2):
        engine.step(Step((text[:, :-1], text[:, 1:]), rates))
    return engine


@pytest.mark.parametrize(("name", "gated"), [("gelu", False), ("concat_relu2", True), ("drelu", True)])
def test_training_matches_the_plain_network(name, gated):
    fast, plain = (trained(name, plain, gated=gated) for plain in (False, True))
    assert (fast.execution_mode, plain.execution_mode) == ("C++ attention", "plain")
    for ours, theirs in zip(fast.optimiser.velocities, plain.optimiser.velocities, strict=True):
        assert (ours - theirs).norm() < 1e-2 * theirs.norm()


def test_the_number_of_threads_changes_no_bit():
    before, weights = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            weights.append(trained("relu2", width=128).network.state_dict())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
