"""Compilers and exporters see the plain formula, even at sizes where an eager call runs a kernel."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import actlab


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.cubic = actlab.activation(name="cubic")(lambda x: torch.relu(x) ** 3)
        parts = [actlab.get(name) for name in actlab.activations.names()]
        parts += [actlab.FeedForward(64, 16, "concat_relu2"), actlab.FeedForward(64, 16, "asqu", gated=True)]
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        return (actlab.relu2(x), self.cubic(x), *[part(x) for part in self.parts])


@pytest.fixture
def model():
    return Everything().eval()


@pytest.fixture
def x():
    return torch.randn(1024, 64)


def test_compiles_without_a_break_or_a_guard_on_size(model, x):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(1024, "default"), (5, "fail_on_recompile")]:
        leaf = x[:rows].clone().requires_grad_()
        with torch.compiler.set_stance(stance):
            ours, theirs = (
                (ys := f(leaf), torch.autograd.grad(sum(y.mean() for y in ys), [leaf, *model.parameters()]))
                for f in (compiled, model)
            )
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_an_eager_forward_pass_and_a_backward_call_in_compiled_code(model, x):
    def total():
        return sum(y.mean() for y in model(x))

    x.requires_grad_()
    (expected,) = torch.autograd.grad(total(), x)
    torch.compile(lambda loss: (1 * loss).backward(), backend="aot_eager")(total())
    assert_close(x.grad, expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("strict", [False, True])
def test_export_uses_standard_operators(model, x, strict):
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls} == {"aten"}
    assert_close(program.module()(x[:7]), model(x[:7]))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx_runs_without_actlab(model, x, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert_close([torch.from_numpy(y) for y in session.run(None, {"x": x.numpy()})], list(model(x)))


@pytest.mark.parametrize(
    "tracer",
    [lambda model, x: make_fx(model)(x), lambda model, x: torch.fx.symbolic_trace(model)],
    ids=["make_fx", "fx"],
)
def test_tracers_record_the_arithmetic(model, x, tracer):
    with actlab.activations.wait_for_kernels():
        assert_close(tracer(model, x)(-x), model(-x))


def test_meta_tensors(model, x):
    shapes = [y.shape for y in model(x)]
    assert [y.shape for y in model.to("meta")(x.to("meta"))] == shapes
