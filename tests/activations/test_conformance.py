"""An activation is an ordinary operation: every registered one, on every path, forward and backward."""

from math import inf, nan

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import actlab

# Triton's interpreter computes with NumPy, which remarks on every infinity.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def pair(name, path, **options):
    """A module, and its plain expression on the same parameters."""
    module = actlab.get(name, **options).to(path.device)
    with torch.no_grad():
        for value in module.parameters():
            value += torch.rand_like(value) / 4
    return module, lambda x: module.activation.plain(x, module.dim, *module.parameters())


def both_ways(function, x, module, g=None):
    x = x.detach().requires_grad_()
    y = function(x)
    if g is None:
        g = (torch.arange(y.numel(), device=y.device) % 7 / 4 - 0.5).reshape(y.shape)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], g.to(y.dtype))


def leaf(values, path, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=path.device, requires_grad=True)


def test_error_is_at_most_twice_that_of_pytorch(name, fuses, path, dtype):
    module, plain = pair(name, path, channels=77)
    x = (torch.randn(23, 77) * torch.logspace(-3, 1, 23)[:, None]).to(path.device, dtype)
    ours, theirs, exact = (
        both_ways(*case, module) for case in [(module, x), (plain, x), (plain, x.double())]
    )
    assert len(path.launches) == 2 * path.has_kernel * fuses
    assert ours[0].dtype == ours[1].dtype == dtype
    # The interpreter cuts bf16 short where a GPU rounds it, which can cost the last bit.
    cut = (path.name, dtype) == ("interpreter", torch.bfloat16)
    for mine, pytorch, truth in zip(ours, theirs, exact, strict=True):
        slack = (2**-7 if cut else 1e-6) * max(1, truth.abs().max())
        assert (mine - truth).abs().max() <= 2 * (pytorch - truth).abs().max() + slack
    for mine, truth in zip(ours[:2], exact[:2], strict=True):
        # With fp32 inside, small elements are right too, and not only the largest.
        if fuses and path.name != "plain":
            assert_close(mine.double(), truth.double(), rtol=4 * torch.finfo(dtype).eps, atol=4e-6)


def test_kinks_and_non_finite_values_are_as_in_pytorch(name, path):
    module, plain = pair(name, path)
    # PyTorch's own GELU gives NaN or infinity at infinity, depending on its kernel.
    infinities = {"gelu": [-inf], "concat_gelu": []}.get(name, [-inf, inf])
    x = leaf([nan, *infinities, -1, -0.0, 0, 1, 2, 1e-30, -200, 200], path)
    ours, theirs = both_ways(module, x, module), both_ways(plain, x.double(), module)
    assert ours[0][0].isnan()
    for mine, pytorch in zip(ours, theirs, strict=True):
        assert_close(mine, pytorch.float(), equal_nan=True)


def test_relu2_hides_no_nan_and_makes_none(path, dtype):
    y = actlab.relu2(leaf([nan, -inf, inf, -1, 0, 2], path, dtype))
    assert_close(y, leaf([nan, 0, inf, 0, 0, 4], path, dtype), equal_nan=True, rtol=0, atol=0)


def test_fp16_overflows_and_is_not_clamped(path):
    assert actlab.relu2(leaf([255.875, 256], path, torch.float16)).tolist() == [65472, inf]


def test_gradient_survives_a_square_that_underflows(path):
    x = leaf([1e-4], path, torch.float16)
    y = actlab.relu2(x)
    assert y.item() == 0
    assert torch.autograd.grad(y.sum(), x)[0].item() == 2 * x.item()


def test_second_derivative_of_relu2(path):
    x = leaf([-1, 0, 2], path)
    (slope,) = torch.autograd.grad(actlab.relu2(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [0, 0, 2]


def test_gradient_penalty(name, path):
    module, plain = pair(name, path)
    x = torch.randn(3, 4, device=path.device, requires_grad=True)

    def penalty(function):
        (slope,) = torch.autograd.grad(function(x * 2).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *module.parameters()])

    assert_close(penalty(module), penalty(plain), rtol=1e-4, atol=1e-4)


def test_jvp_of_relu2(path):
    x = torch.tensor([1.0, 2.0], device=path.device)
    assert torch.func.jvp(actlab.relu2, (x,), (torch.ones_like(x),))[1].tolist() == [2, 4]


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def vmapped_backward(function, x):
    y = function(x := x.clone().requires_grad_())
    return torch.func.vmap(lambda g: torch.autograd.grad(y, x, g))(torch.stack([y.detach(), -y.detach()]))


TRANSFORMS = [
    lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    lambda f, x: torch.func.jvp(f, (x,), (x,)),
    lambda f, x: torch.func.vmap(f)(x),
    lambda f, x: torch.func.vmap(torch.func.jacrev(f))(x),
    lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
    lambda f, x: torch.func.functionalize(f)(x),
    lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    dual,
    vmapped_backward,
]


@pytest.mark.parametrize("path", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_function_transforms(name, path):
    module, plain = pair(name, path)
    x = torch.randn(3, 4, device=path.device)
    for transform in TRANSFORMS:
        assert_close(transform(module, x), transform(plain, x))


def test_two_backward_passes_agree_and_overwrite_nothing(kind, path):
    module, _ = pair(kind, path, inplace=True)
    x = torch.randn(3, 4, device=path.device, requires_grad=True)
    inner = x.exp()
    y = module(inner)
    g = torch.randn_like(y)
    before = inner.clone(), y.clone(), g.clone()
    first, second = (torch.autograd.grad(y, x, g, retain_graph=True) for _ in range(2))
    assert_close((first, inner, y, g), (second, *before), rtol=0, atol=0)


def test_gradient_through_exp(path):
    x = leaf([0, 1], path)
    actlab.ReLU2(inplace=True)(x.exp()).sum().backward()
    assert x.grad.tolist() == pytest.approx([2, 14.778], abs=1e-3)


LAYOUTS = {
    "sliced": lambda x: x[..., 4:20],
    "stepped": lambda x: x[:, ::2, :, ::3],
    "transposed": lambda x: x.transpose(1, 3),
    "expanded": lambda x: x[:1, :, :1].expand(2, 4, 3, 24),
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced channels-last": lambda x: x.contiguous(memory_format=torch.channels_last)[:, :2],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dim", [1, -1])
def test_layouts(kind, path, dim):
    for label, layout in LAYOUTS.items():
        x = layout(torch.randn(2, 4, 3, 24, device=path.device))
        module, plain = pair(kind, path, dim=dim, channels=x.shape[dim])
        ours, theirs = both_ways(module, x, module), both_ways(plain, x, module)
        assert_close(ours, theirs, rtol=1e-5, atol=2e-5, msg=lambda text, label=label: f"{label}: {text}")
        if "channels-last" in label:
            assert ours[0].is_contiguous(memory_format=torch.channels_last)


def test_zero_dimensions(name, path):
    module, plain = pair(name, path)
    x = leaf(1.5, path)
    if module.activation.expansion == 2:
        with pytest.raises(RuntimeError, match="zero-dimensional"):
            module(x)
    else:
        assert module(x).shape == ()
        assert_close(both_ways(module, x, module), both_ways(plain, x, module))


def test_offsets_past_32_bits(kind, path):
    """The rows are 2^30 elements apart. The memory between them is never touched."""
    module, plain = pair(kind, path)
    x = torch.empty(2**31 + 16, dtype=torch.float16, device=path.device).as_strided((3, 16), (2**30, 1))
    x.copy_(torch.randn(3, 16))
    assert_close(both_ways(module, x, module), both_ways(module, x.contiguous(), module))
    assert_close(module(x).float(), plain(x.float()), rtol=1e-2, atol=1e-2)


def test_autocast_keeps_the_dtype(name, path, dtype):
    module, _ = pair(name, path)
    x = torch.randn(3, 4, device=path.device, dtype=dtype)
    with torch.autocast(path.device, torch.bfloat16 if dtype == torch.float32 else dtype):
        assert module(x).dtype == dtype


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, path, reentrant):
    module, plain = pair(kind, path)
    x = torch.randn(3, 4, device=path.device, requires_grad=True)
    checkpoint(module, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(plain(x).sum(), x)[0])


def test_inference_mode(kind, path):
    module, plain = pair(kind, path)
    with torch.inference_mode():
        x = torch.randn(3, 4, device=path.device)
        assert_close(module(x), plain(x))


@pytest.mark.gpu
def test_runs_on_the_tensors_own_gpu(kind):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two NVIDIA GPUs")
    module = actlab.get(kind).to("cuda:1")
    x = torch.randn(4096, 2048, device="cuda:1")
    with torch.cuda.device(0), actlab.activations.wait_for_kernels():
        y = module(x)
    assert y.device == x.device
    assert_close(y, module.activation.plain(x, -1, *module.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_cuda_graph_capture(kind, warm, monkeypatch):
    monkeypatch.setattr(actlab.kernels.launch, "_slots", {})
    module = actlab.get(kind).cuda()
    x = torch.randn(4096, 2048, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with actlab.activations.wait_for_kernels():
        with torch.cuda.stream(stream):
            both_ways(module, x if warm else x[:1], module)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            captured = both_ways(module, x, module)
        x.normal_()
        graph.replay()
        assert_close(captured[:2], both_ways(module, x, module)[:2], rtol=1e-4, atol=1e-4)
