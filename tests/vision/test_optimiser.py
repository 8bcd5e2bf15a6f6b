import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab.activations import resolve
from actlab.tasks.optimiser import orthogonalise
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.optimiser import FILTERS, WHITENING, schedule


def through_singular_values(matrix):
    """What three Newton-Schulz steps do, by their definition."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from([3, 8]), st.integers(2, 20)), min_size=1, max_size=5))
def test_batching_changes_no_matrix(shapes):
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    expected = [through_singular_values(matrix) for matrix in matrices]
    torch.testing.assert_close(orthogonalise(matrices, torch.float64), expected, atol=1e-5, rtol=0)


def test_rates_fall_in_a_line_and_the_whitening_bias_stops_early(recipe):
    rates = schedule(recipe, [8, 8, 8], 2)[:, 0, :, 0]
    torch.testing.assert_close(rates[:, FILTERS], 0.24 * torch.arange(8, 0, -1) / 8)
    torch.testing.assert_close(rates[:, WHITENING], torch.tensor([0.053, 0.0265, 0, 0, 0, 0, 0, 0]))


def test_a_part_that_is_frozen_early_ends_its_fall_by_then(recipe):
    rates = schedule(recipe, [2, 3, 4], 4)[:, :, FILTERS, 0].T / 0.24
    torch.testing.assert_close(rates, torch.tensor([[12, 6, 0, 0], [12, 8, 4, 0], [12, 9, 6, 3]]) / 12)


def test_three_updates_follow_pytorch_sgd_and_the_definition_of_muon(recipe, start):
    engine = VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float32)
    rates = start(engine).rates
    head, conv = engine.network.head.weight, engine.network.group2.conv1.weight
    twin, filters, velocity = head.detach().clone(), conv.detach().clone(), torch.zeros_like(conv)
    sgd = torch.optim.SGD([twin], 0.67, momentum=0.85, nesterov=True, weight_decay=2e-6 * recipe.batch / 0.67)
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        grads = {p: torch.randn(p.shape, generator=generator) for p in engine.optimiser.parameters}
        engine.optimiser.update(list(grads.values()), rates)
        twin.grad = grads[head]
        sgd.step()
        velocity = 0.6 * velocity + grads[conv]
        direction = through_singular_values((grads[conv] + 0.6 * velocity).flatten(1)).view(conv.shape)
        filters = filters * len(filters) ** 0.5 / filters.norm() - 0.24 * direction
    torch.testing.assert_close(head.detach(), twin)
    torch.testing.assert_close(conv.detach(), filters, atol=1e-4, rtol=0)
