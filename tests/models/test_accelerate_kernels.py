"""The products that skip units, on a CPU, in Triton's interpreter and on a GPU."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import actlab
from actlab.kernels import cpu as compiler
from actlab.kernels import gpu as triton_support
from actlab.models.accelerate import cpu, gpu, prepared
from actlab.models.accelerate.weights import unit_weights

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.filterwarnings("error:actlab")


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """The class of the products, and their device."""
    if request.param == "cpu":
        if compiler.missing():
            pytest.skip("needs a C++ compiler")
        return cpu.Products, "cpu"
    if request.param == "interpreter" and (triton_support.missing() or os.getenv("TRITON_INTERPRET") != "1"):
        pytest.skip("needs Triton's interpreter, which runs where there is no GPU")
    return gpu.Products, "cuda" if request.param == "cuda" else "cpu"


def close(y, exact, terms):
    """Within the rounding of a sum whose terms' sizes add up to `terms`."""
    info = torch.finfo(y.dtype)
    return (y.double() - exact).abs() <= info.eps * exact.abs() + 1e-6 * terms + info.tiny


def check_products(products, rows, x, bias, hidden):
    weights, exact = unit_weights(rows, screened=True), rows.double()
    z, terms = x.double() @ exact.T, x.double().abs() @ exact.abs().T
    if bias is not None:
        z, terms = z + bias, terms + bias.abs()
    screened = products.project(x, weights, bias, None)
    assert close(screened.relu(), z.relu(), terms).all()
    masked = products.project(x, weights, bias, hidden)
    assert close(masked, z * (hidden != 0), terms).all()
    y = products.combine(hidden, weights, x[0])
    assert close(y, hidden.double() @ exact + x[0], hidden.double() @ exact.abs() + x[0].abs()).all()
    return screened


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_agree_and_the_screen_skips(backend, dtype):
    kind, device = backend
    torch.manual_seed(0)
    rows, x, hidden = (torch.randn(shape).to(device, dtype) for shape in [(37, 70), (1, 70), (1, 37)])
    screened = check_products(kind(dtype), rows, x, rows.new_full((37,), -12), hidden.relu())
    assert (screened == 0).float().mean() > 0.75


@pytest.mark.skipif(bool(compiler.missing()), reason="needs a C++ compiler")
@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 600), st.integers(1, 200)),
    st.sampled_from(DTYPES[:2]),
    st.tuples(*[st.sampled_from([1e-25, 1e-3, 1, 1e9])] * 2),
    st.sampled_from([1, 5]),
    st.booleans(),
)
def test_cpu_products_at_any_shape_and_scale(sizes, dtype, scales, tails, biased):
    torch.manual_seed(sum(sizes))
    tokens, units, width = sizes
    rows, x = (torch.randn(n, width) ** tails * s for n, s in zip((units, tokens), scales, strict=True))
    bias = (-(x @ rows.T)[0] * (1 + torch.randn(units) / 100)).to(dtype) if biased else None
    hidden = (torch.randn(tokens, units) * (torch.arange(units) % 4 == 3)).relu()
    check_products(cpu.Products(dtype), rows.to(dtype), x.to(dtype), bias, hidden.to(dtype))


@pytest.mark.parametrize("rounded", ["weights", "input"])
def test_the_screen_keeps_a_unit_that_only_rounding_errors_lift_above_zero(backend, rounded):
    """The worst case: every small value rounds to 0, and all their products have one sign."""
    kind, device = backend
    rows, x = torch.ones(8, 256, device=device), torch.ones(1, 256, device=device)
    large, small = (rows, x) if rounded == "weights" else (x, rows)
    large[:, 0], small[:, 0] = (255 if rounded == "weights" else 65000), 0
    bias = rows.new_full((8,), -254.0)
    assert kind(x.dtype).project(x, unit_weights(rows, True), bias, None).tolist() == [[1.0] * 8]


@pytest.mark.filterwarnings("ignore:.*value encountered", "ignore:overflow encountered")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_propagate(backend, value):
    kind, device = backend
    products, weights = kind(torch.float32), unit_weights(-torch.eye(8, device=device), True)
    x = torch.tensor([[value] + [1.0] * 7], device=device)
    assert not products.project(x, weights, None, None).isfinite().any()
    assert not products.project(x, weights, None, torch.zeros_like(x)).isfinite().any()
    assert not products.combine(x, weights, None).isfinite().any()


@pytest.mark.parametrize("role", ["up", "value", "down"])
def test_the_check_on_first_use_passes_right_kernels_only(backend, role, monkeypatch):
    kind, device = backend
    monkeypatch.setattr(prepared, "backend", lambda _: kind)
    torch.manual_seed(0)
    rows = torch.randn(40, 24, device=device).bfloat16()
    assert isinstance(prepared.prepare(rows, None, role, True).products, kind)
    name = "combine" if role == "down" else "project"
    right = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *arguments: right(*arguments) * 1.05)
    with pytest.raises(prepared.Unsuited, match="disagrees"):
        prepared.prepare(rows, None, role, True)


COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from actlab.kernels.program import DTYPES
from actlab.models.accelerate import gpu, triton_kernels
from actlab.models.accelerate.weights import unit_weights

def launch(self, name, grid, *arguments, **constants):
    kernel, types = getattr(triton_kernels, name), DTYPES | {torch.int8: "i8"}
    given = dict(zip(kernel.arg_names, arguments))
    constants |= {name: None for name, value in given.items() if value is None}
    tensors = {name: value for name, value in given.items() if torch.is_tensor(value)}
    signature = {name: "constexpr" if name in constants else "fp32" for name in kernel.arg_names}
    signature |= {name: "*" + types[value.dtype] for name, value in tensors.items()}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in tensors}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    print(name, "ld.global.v" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])

gpu.Products.launch = launch
x = torch.ones(1, 1024).bfloat16()
products, weights = gpu.Products(x.dtype), unit_weights(x.repeat(1024, 1), True)
products.project(x, weights, x, None), products.project(x, weights, None, x), products.combine(x, weights, x)
"""


@pytest.mark.skipif(bool(triton_support.missing()), reason="needs Triton")
def test_triton_kernels_compile_for_an_h100_with_vector_loads():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.stdout.split()[1::2] == ["True"] * 4, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@torch.no_grad()
def test_a_block_on_a_gpu_and_in_a_cuda_graph(dtype, monkeypatch):
    monkeypatch.setattr(gpu, "EAGER_BYTES", 0)
    torch.manual_seed(0)
    dense = actlab.FeedForward(512, gated=True).to("cuda", dtype).eval()
    fast, x = copy.deepcopy(dense), torch.randn(1, 512).to("cuda", dtype)
    assert actlab.accelerate(fast).blocks
    launched, launch = [], gpu.Products.launch
    monkeypatch.setattr(gpu.Products, "launch", lambda *a, **k: (launched.append(a[1]), launch(*a, **k)))
    tolerance = {"atol": 0.01, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(fast(x), dense(x), **tolerance)
    assert launched == ["project", "project", "sum_parts", "finish"]
    launched.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    assert launched == ["project", "sum_parts", "finish"]
    for model in (dense, fast):
        model.load_state_dict({name: -value for name, value in model.state_dict().items()})
    graph.replay()
    torch.testing.assert_close(y, dense(x), **tolerance)
