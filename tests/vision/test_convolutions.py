import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab.tasks.vision import fourier, network, winograd


def results(convolve, x, weight, pool):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = convolve(x, weight, pool)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return y, *torch.autograd.grad(y, [x, weight], grad.to(y.dtype))


def sample(count, side, inputs, outputs):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, side, side, inputs, generator=generator, dtype=torch.float64).permute(0, 3, 1, 2)
    return x, torch.randn(outputs, inputs, 3, 3, generator=generator, dtype=torch.float64)


@settings(max_examples=40)
@given(count=st.integers(1, 5), side=st.integers(2, 33), inputs=st.sampled_from([33, 48]), pool=st.booleans())
def test_winograd_is_the_plain_convolution_at_any_size(count, side, inputs, pool):
    x, weight = sample(count, side, inputs, 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "CHUNK", 20_000)  # several chunks, the last one short
        found = results(winograd.convolve, x, weight, pool)
    assert "_Convolution" in found[0].grad_fn.name()
    torch.testing.assert_close(found, results(network.convolve, x, weight, pool))
    assert found[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("side", "inputs", "outputs"), [(31, 24, 64), (15, 64, 64), (7, 256, 256), (3, 256, 256)]
)
def test_winograd_in_fp32_rounds_less_than_storing_the_answer_in_fp16_would(side, inputs, outputs):
    x, weight = sample(4, side, inputs, outputs)
    exact = results(network.convolve, x, weight, False)
    for found, wanted in zip(
        results(winograd.convolve, x.float(), weight.float(), False), exact, strict=True
    ):
        assert (found - wanted).norm() < (wanted.half() - wanted).norm()


@settings(max_examples=60)
@given(count=st.integers(1, 7), side=st.integers(2, 20), wide=st.booleans(), pool=st.booleans())
def test_fourier_is_the_plain_convolution_at_any_size(count, side, wide, pool):
    x, weight = sample(count, side, 67 if wide else 3, 125)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"FEWEST": 1, "IMAGES": 2, "CHUNK": 20_000}.items():  # several uneven chunks
            patch.setattr(fourier, name, value)
        found = results(fourier.convolve, x, weight, pool)
    torch.testing.assert_close(found, results(network.convolve, x, weight, pool))
    assert found[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("side", [2, 3, 6, 7, 15])
def test_fourier_in_bf16_rounds_under_three_times_as_much_as_the_plain_convolution(side):
    x, weight = sample(2, side, 64, 64)
    exact = results(network.convolve, x, weight, False)
    fast, plain = (
        results(path, x.bfloat16(), weight.bfloat16(), False)
        for path in (fourier.transformed, network.convolve)
    )
    for found, usual, wanted in zip(fast, plain, exact, strict=True):
        assert (found - wanted).norm() < 3 * (usual - wanted).norm()
