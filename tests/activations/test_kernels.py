"""Building, caching and checking kernels, and what they do with awkward shapes."""

import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import actlab
from actlab.activations import compile_seconds, eligible, fused, wait_for_kernels
from actlab.kernels import cache, cpu, gpu, launch, layout, library

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(cpu.missing()), reason="needs Linux and a C++ compiler"
)
real_folder = cache.folder.__wrapped__


@pytest.fixture
def cold(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(launch, "_slots", {})


@pytest.fixture
def x():
    return torch.randn(300, 301, requires_grad=True)


def assert_relu2(x):
    y = actlab.relu2(x)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (x.relu() ** 2, 2 * x.relu()))


def ready():
    return sum(slot.ready is not None for slot in launch._slots.values())


@st.composite
def strided(draw, shape):
    """Any view that slicing, permuting and expanding can give."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [draw(st.sampled_from([(0, 1)] * 4 + [(3, 1), (0, 2), (0, 0)])) for _ in shape]
    strides, span = [0] * len(shape), 1
    for axis in order:
        gap, step = cuts[axis]
        strides[axis] = span * step
        span *= shape[axis] * step + gap or 1
    return torch.randn(span + 1).as_strided(shape, strides, draw(st.integers(0, 1)))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_strides_of_input_and_gradient(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 5, 12, 37]), min_size=1, max_size=4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    name = data.draw(st.sampled_from(["relu2", "concat_relu2", "asqu", "xielu"]))
    module = actlab.get(name, dim, channels=shape[dim])
    x, values = data.draw(strided(shape)).requires_grad_(), list(module.parameters())
    with wait_for_kernels():
        y, expected = fused.apply(module.activation, x, dim, values), module.activation.plain(x, dim, *values)
        g = data.draw(strided(y.shape))
        before = g.clone()
        ours, theirs = (torch.autograd.grad(each, [x, *values], g) for each in (y, expected))
    assert_close((y, ours[0], g), (expected, theirs[0], before))
    assert_close(ours[1:], theirs[1:], rtol=1e-3, atol=1e-2)
    if 1 not in shape and 0 not in x.stride():  # Else the order of dimensions is ambiguous.
        assert y.stride() == expected.stride()


@pytest.mark.parametrize(
    "path", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", ["concat_relu2", "star_relu", "asqu"])
def test_many_tiles_with_ragged_edges(name, path):
    for shape in [(2, 16411), (70, 531) if path.name == "cpu" else (35, 131)]:
        module = actlab.get(name, channels=shape[1]).to(path.device)
        if (name, path.name, shape[0]) == ("asqu", "interpreter", 2):
            shape, module = (2, 300), actlab.get(name, channels=300)
        x, values = torch.randn(shape, device=path.device, requires_grad=True), list(module.parameters())
        ours, theirs = (
            (y, *torch.autograd.grad(y, [x, *values], y.detach().abs()))
            for y in (module(x), module.activation.plain(x, -1, *values))
        )
        assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lanes", [lanes for lanes in (4, 8, 16) if lanes <= library.lanes()])
def test_every_16_bit_value_is_rounded_as_in_pytorch(dtype, lanes, monkeypatch):
    monkeypatch.setattr(library, "lanes", lambda: lanes)
    monkeypatch.setattr(launch, "_slots", {})
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    with wait_for_kernels():
        assert_close(actlab.sign_square(x), x * x.abs(), rtol=0, atol=0, equal_nan=True)
    assert not launch._warned


def test_exp_over_its_whole_range():
    x = torch.linspace(-110, 95, 100_001)
    with wait_for_kernels():
        y = actlab.activation(name="exp")(lambda x: x.exp())(x)
    assert_close(y, x.double().exp().float(), rtol=2.5e-7, atol=2e-45)


@pytest.mark.parametrize("name", ["xielu", "asqu"])
def test_results_do_not_depend_on_the_number_of_threads(name, x):
    module, threads, results = actlab.get(name, channels=301), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with wait_for_kernels():
                results.append(
                    (y := module(x), *torch.autograd.grad(y, [x, *module.parameters()], x.detach()))
                )
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("change", [torch.Tensor.contiguous, torch.Tensor.bfloat16])
def test_saved_tensors_that_come_back_changed(change):
    module = actlab.ASQU(dim=1, channels=8)
    x = torch.randint(-4, 5, (8, 8, 16, 16)).float().contiguous(memory_format=torch.channels_last)
    leaves = [x.requires_grad_(), module.beta]
    with wait_for_kernels():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: change(saved.detach()), lambda saved: saved
        ):
            y = module(x)
        ours = torch.autograd.grad(y.sum(), leaves)
    assert_close(
        ours, torch.autograd.grad(module.activation.plain(x, 1, module.beta).sum(), leaves), rtol=0.01, atol=0
    )


def test_more_than_2_to_the_31_elements():
    count = 2**31 + 1000
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 5 * count:
        pytest.skip("needs 11 GB of free memory")
    x = layout.empty(torch.empty(0, dtype=torch.bfloat16), (count,), (1,))
    places = [0, 2**31 - 1, 2**31, count - 1]
    x[places] = torch.tensor([1.0, 2, 3, 4], dtype=x.dtype)
    with wait_for_kernels():
        assert actlab.relu2(x)[places].tolist() == [1, 4, 9, 16]


@pytest.fixture
def held(cold, monkeypatch):
    """Compilation does not end until this is set."""
    release, publish = threading.Event(), cache.publish
    monkeypatch.setattr(cache, "publish", lambda *args: release.wait(60) and publish(*args))
    yield release
    release.set()


def test_a_first_call_does_not_wait_and_checkpointing_does_not_notice(held, x):
    assert_relu2(x)
    y = checkpoint(actlab.relu2, x, use_reentrant=False)
    assert ready() == 0
    held.set()
    before = compile_seconds()
    with wait_for_kernels():
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.relu())
    assert ready() == 2
    assert compile_seconds() > before


def test_calls_wait_once_patience_runs_out(cold, x, monkeypatch):
    monkeypatch.setattr(launch, "BACKGROUND_SECONDS", -1)
    assert_relu2(x)
    assert ready() == 2


def test_the_disk_cache_is_shared_and_used(cold, x, tmp_path, monkeypatch):
    spec = fused.KernelSpec(fused.graph_of(actlab.activations.resolve("relu2")), torch.float32)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda build: build(), [cpu.prepare(spec, None)[1] for _ in range(2)]))
    assert len(list(tmp_path.iterdir())) == 1
    monkeypatch.setattr(library, "compiler", lambda: ["false"])
    actlab.relu2(x)
    assert ready() == 1


DAMAGE = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:4096] + bytes(len(content) - 4096),
    "one bit": lambda content: content[:4200] + bytes([content[4200] ^ 1]) + content[4201:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_is_rebuilt_and_never_loaded(damage, cold, x, tmp_path):
    spec = fused.KernelSpec(fused.graph_of(actlab.activations.resolve("relu2")), torch.float32)
    cpu.prepare(spec, None)[1]()
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    file.unlink()  # This process has the old file mapped.
    file.write_bytes(DAMAGE[damage](content))
    assert cpu.prepare(spec, None)[0] is None
    with wait_for_kernels():
        assert_close(actlab.relu2(x), x.relu() ** 2)
    assert ready() == 1
    assert cpu.prepare(spec, None)[0] is not None


@pytest.mark.parametrize("step", ["source", "compiler", "Loop"])
def test_a_failed_build_keeps_no_tensor_alive(step, cold, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of luck")

    monkeypatch.setattr(cpu, "missing", lambda: None)
    monkeypatch.setattr(library if step == "compiler" else cpu, step, fail)
    x = torch.randn(300, 301, requires_grad=True).exp()
    with wait_for_kernels(), pytest.warns(RuntimeWarning, match="out of luck"):
        actlab.relu2(x)
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_the_cache_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("ACTLAB_CACHE", str(tmp_path))
    assert real_folder() == tmp_path / "kernels"
    assert real_folder().stat().st_mode & 0o777 == 0o700
    (tmp_path / "kernels").chmod(0o777)
    assert tmp_path not in real_folder().parents


@pytest.mark.parametrize(
    ("target", "replacement", "reason"),
    [
        ("compiler", lambda: [], "no C.. compiler"),
        ("compiler", lambda: ["false"], "false failed"),
        ("_SYNTAX", cpu._SYNTAX | {"mul": "{} + {}"}, "disagrees"),
    ],
)
def test_falls_back_and_says_so_once(target, replacement, reason, cold, x, monkeypatch):
    monkeypatch.setattr(library if target == "compiler" else cpu, target, replacement)
    with wait_for_kernels(), pytest.warns(RuntimeWarning, match=reason) as said:
        [assert_relu2(x) for _ in range(2)]
    assert (len(said), ready()) == (1, 0)


@pytest.mark.parametrize("change", [(sys, "platform", "darwin"), (eligible, "ENABLED", False)])
def test_runs_plainly_where_kernels_are_off(change, cold, x, monkeypatch):
    monkeypatch.setattr(*change)
    assert_relu2(x)
    assert not launch._slots
    assert not launch._warned


def test_a_first_call_imports_nothing_heavy(tmp_path):
    program = (
        "import sys, torch, actlab\n"
        "actlab.relu2(torch.ones(512, 512, requires_grad=True)).sum().backward()\n"
        "print(*{'sympy', 'triton', 'torch._dynamo', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    environment = os.environ | {"ACTLAB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True)
    assert (done.stdout.strip(), done.stderr) == (b"", b"")
    assert len(list((tmp_path / "kernels").glob("*.so"))) == 2


@pytest.mark.skipif(bool(gpu.missing()), reason="needs Triton")
def test_triton_kernels_compile_for_sm_90(request, tmp_path):
    """In a process of its own, because this one has Triton's interpreter on."""
    script = request.config.rootpath / "benchmarks" / "compile_kernels.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "ACTLAB_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, script, "--quick"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    with_kernels = set(actlab.activations.names()) - {"polynorm"}
    assert done.stdout.startswith(f"{len(with_kernels)} kernels compiled for sm_90")
