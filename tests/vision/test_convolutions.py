import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab.kernels import cpu
from actlab.tasks.vision import network
from actlab.tasks.vision.cpu import fourier, winograd

needs_kernels = pytest.mark.skipif(
    sys.platform != "linux" or bool(cpu.missing()), reason="needs Linux and a C++ compiler"
)


def results(convolve, x, weight, pool):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = convolve(x, weight, pool)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return y, *torch.autograd.grad(y, [x, weight], grad.to(y.dtype))


def sample(count, side, inputs, outputs, size=3):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, side, side, inputs, generator=generator, dtype=torch.float64).permute(0, 3, 1, 2)
    return x, torch.randn(outputs, inputs, size, size, generator=generator, dtype=torch.float64)


@needs_kernels
@settings(max_examples=60)
@given(
    count=st.integers(1, 5),
    side=st.integers(2, 33),
    channels=st.sampled_from([(16, 16), (48, 32), (16, 48)]),
    kind=st.sampled_from([(3, False), (3, True), (2, True)]),
)
def test_winograd_is_the_plain_convolution_at_any_size(count, side, channels, kind):
    assert_winograd_is_plain(*sample(count, side, *channels, kind[0]), kind[1])


@needs_kernels
@pytest.mark.parametrize(("inputs", "outputs"), [(24, 8), (4, 20), (40, 12), (264, 280), (6, 16), (16, 7)])
def test_winograd_takes_any_number_of_channels(inputs, outputs):
    assert_winograd_is_plain(*sample(3, 7, inputs, outputs), True)


@needs_kernels
def test_winograd_takes_a_single_pixel_and_refuses_the_wrong_channels():
    x, weight = sample(3, 1, 16, 16)
    assert_winograd_is_plain(x, weight, False)
    with pytest.raises(RuntimeError, match="channels"):
        winograd.convolve(x[:, :8].float(), weight.float(), False)


@needs_kernels
@pytest.mark.parametrize("pool", [False, True])
def test_winograd_gives_the_same_bits_whether_threads_share_chunks_or_take_their_own(pool, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", 9)
    x, weight = (each.float() for each in sample(11, 15, 24, 32))
    before, found, workers = torch.get_num_threads(), [], []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            found.append(results(winograd.convolve, x, weight, pool))
            workers.append(winograd._Layer(11, 15, weight, pool).workers)
    finally:
        torch.set_num_threads(before)
    assert (workers[1], workers[3]) == (2, 1)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def assert_winograd_is_plain(x, weight, pool):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "TILES", 2)  # several chunks, of unequal sizes
        found = results(winograd.convolve, x.float(), weight.float(), pool)
    for ours, exact in zip(found, results(network.convolve, x, weight, pool), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=3e-4 * exact.abs().max().item())
    assert found[0].is_contiguous(memory_format=torch.channels_last)


@needs_kernels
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
