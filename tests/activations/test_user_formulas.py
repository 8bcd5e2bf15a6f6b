import pickle
import random
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import actlab
from actlab.activations import names, resolve
from actlab.kernels.expr import OPERATIONS, describe, evaluate, trace

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # Triton's interpreter.
LARGE = (64, 1024)

# Between them these use every operation that a kernel knows.
FORMULAS = {
    "arithmetic": lambda x: torch.div(torch.sub(torch.add(x, 1), torch.mul(x, x).neg()), 3) + 2 / (5 - x),
    "powers": lambda x: x.square().pow(3) + x.abs() ** 1.5 + (x + 5).sqrt() + (x + 5).rsqrt() + (x + 5) ** -2,
    "logarithms": lambda x: (x + 5).log() + x.abs().log1p() + x.exp() + x.expm1() + (x + 5).reciprocal(),
    "waves": lambda x: x.sin() + torch.cos(x) + torch.erf(x) + x.tanh() + torch.sigmoid(x),
    "clamps": lambda x: x.clamp(-1, 2) + x.clip(max=0) + x.clamp_min(1) * x.clamp_max(2) + F.relu6(2 * x),
    "extremes": lambda x: torch.maximum(x, x * x) + torch.minimum(x, -x) + x.max(x / 2) * torch.min(x, x * 3),
    "masks": lambda x: (x.gt(0) & ~x.ge(2) | x.eq(-1)).float() * x + x.lt(1).to(x.dtype) * x.ne(0) * x.sign(),
    "choices": lambda x: x.where(x.le(1), torch.zeros_like(x)) + torch.where(x > 0, torch.ones_like(x), x),
    "units": lambda x: F.elu(x, 0.5) + F.hardtanh(x) + F.leaky_relu(x) * F.relu(x) + F.softplus(x, beta=8),
    "smooth": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.mish(x) + F.silu(x),
    "bounds": lambda x: x.clamp(torch.tensor(-1.0), torch.tensor(2.0)) + x.clamp(min=x * x) + x.clamp_max(-x),
    "through": lambda x: x + (x.sign() - x).detach().type_as(x) * torch.tensor(0.5),
}


def test_the_formulas_here_cover_every_operation(monkeypatch):
    used = set()
    for name, operation in OPERATIONS.items():
        monkeypatch.setitem(
            OPERATIONS, name, lambda *args, name=name, f=operation, **more: used.add(name) or f(*args, **more)
        )
    for formula in FORMULAS.values():
        describe(trace(formula))
    assert used == set(OPERATIONS)


@pytest.mark.parametrize("label", FORMULAS)
def test_operations_match_pytorch(label, path):
    function = actlab.activation(name=label)(FORMULAS[label])
    x = torch.cat([torch.arange(-16, 17) / 4, torch.rand(300) * 8 - 4]).to(path.device).requires_grad_()
    ours, theirs = ((y := f(x), torch.autograd.grad(y.sum(), x)[0]) for f in (function, FORMULAS[label]))
    assert_close(ours, theirs, rtol=3e-6, atol=3e-6)
    assert len(path.launches) == 2 * path.has_kernel


def test_the_decorator_gives_a_name_a_module_and_a_function():
    @actlab.activation
    def cubic(x):
        """The cube of ReLU."""
        return actlab.relu2(x) * x

    x = torch.tensor([-1.0, 2.0])
    assert "cubic" in names()
    assert resolve("cubic").description == "The cube of ReLU."
    assert cubic(x).tolist() == actlab.get("cubic")(x).tolist() == actlab.get(cubic)(x).tolist() == [0, 8]
    with actlab.activations.wait_for_kernels():
        assert cubic(torch.ones(LARGE, requires_grad=True)).grad_fn.name() == "ActivateBackward"


def test_concat_and_learned_arguments(path):
    @actlab.activation(concat=True, learn={"slope": 0.5})
    def bent(x, slope, shift=1.0):
        return torch.where(x > 0, x, slope * x) + shift

    module, x = actlab.get("bent", dim=0).to(path.device), torch.tensor([[2.0]], device=path.device)
    y = module(x)
    y.sum().backward()
    assert (y.tolist(), module.slope.grad.item()) == ([[3], [0]], -2)
    assert bent(x, dim=0).tolist() == [[3], [0]]
    assert bent(x, x.new_tensor(2.0), shift=0).tolist() == [[2, -4]]


def test_a_changed_variable_reaches_the_kernel_and_the_fingerprint(path):
    settings = {"scale": 2.0}
    scaled = actlab.activation(name="scaled")(lambda x: settings["scale"] * x)
    x = torch.ones(4, device=path.device)
    before = scaled(x)[0].item(), resolve("scaled").fingerprint
    settings["scale"] = 3.0
    assert (before[0], scaled(x)[0].item()) == (2, 3)
    assert resolve("scaled").fingerprint != before[1]


def test_a_variable_that_changes_before_the_backward_pass_does_not_reach_it(path):
    settings = {"scale": 2.0}
    scaled = actlab.activation(name="scaled")(lambda x: settings["scale"] * x * x)
    x = torch.ones(4, device=path.device, requires_grad=True)
    y = scaled(x).sum()
    settings["scale"] = 3.0
    for again in (True, False):
        assert torch.autograd.grad(y, x, retain_graph=True, create_graph=again)[0].tolist() == [4] * 4


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_a_graph_evaluates_to_its_formula(formula):
    x = torch.linspace(-4, 4, 65, requires_grad=True)
    ours, theirs = evaluate(trace(formula), x), formula(x)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.rand])
def test_a_random_formula_draws_once_for_each_call(draw):
    def seeded(function):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        x = torch.ones(LARGE, requires_grad=True)
        return [(y := function(x), torch.autograd.grad(y.sum(), x)) for _ in range(2)]

    def noisy(x):
        return x * draw()

    with pytest.warns(RuntimeWarning, match="random numbers"):
        assert_close(seeded(actlab.activation(noisy)), seeded(noisy))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.relu(x))
    backward = staticmethod(lambda ctx, g: 2 * g)


UNFUSED = {
    "`atan`": lambda x: torch.atan(x),
    "`mean`": lambda x: x - x.mean(-1, keepdim=True),
    "own gradient": Doubled.apply,
    "branches": lambda x: x if isinstance(x, torch.Tensor) or x > 0 else -x,
    "exponent": lambda x: x.abs() ** 1.7,
    "`shape`": lambda x: x * x.shape[-1],
    "elementwise": lambda x: torch.add(x, x, alpha=3),
    "`is_cuda`": lambda x: x if x.is_cuda else -x,
    "input's dtype": lambda x: x.clamp(max=5) if x.dtype is torch.float32 else 2 * x,
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_what_cannot_be_fused_runs_plainly_and_says_why(reason):
    function = actlab.activation(name="odd")(UNFUSED[reason])
    x = torch.randn(LARGE, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=reason):
        ours, theirs = ((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (function, UNFUSED[reason]))
    assert_close(ours, theirs)


def test_fingerprints_follow_behaviour_and_not_text():
    def fingerprint(formula, **options):
        return actlab.activation(name="f", **options)(formula).activation.fingerprint

    notebook = {"torch": torch}
    exec("def f(z):\n    r = z.relu()  # No file holds this.\n    return r ** 2", notebook)
    assert fingerprint(notebook["f"]) == resolve("relu2").fingerprint
    assert fingerprint(lambda x: x.atan()) == fingerprint(lambda z: z.atan())
    different = [*UNFUSED.values(), lambda x: x.atan() * 1.001, torch.relu, lambda x: F.dropout(x)]
    assert len({fingerprint(formula) for formula in different}) == len(different)
    assert fingerprint(lambda x: F.dropout(x)) == fingerprint(lambda x: F.dropout(x))
    assert fingerprint(lambda x, a: a * x, learn={"a": 1}) != fingerprint(lambda x, a: a * x, learn={"a": 2})


def test_a_file_as_people_save_it_and_its_edits(tmp_path):
    file = tmp_path / "my 活性化.py"
    file.write_bytes("\ufeff# ²\r\ndef f(x):\r\n    return x * 2\r\n".encode())
    first = resolve(f"{file}:f")
    file.write_text("def f(x):\n    return x * 3\n")
    assert [each()(torch.ones(1)).item() for each in (first, resolve(f"{file}:f"))] == [2, 3]


def test_formulas_travel_without_their_files(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("def cube(x):\n    return x ** 3\n")
    (tmp_path / "mine.py").write_text(
        "import actlab, neighbour_of_mine\n"
        "def f(x):\n    return neighbour_of_mine.cube(x.relu())\n"
        "@actlab.activation(concat=True)\ndef g(x):\n    return f(x)\n"
    )
    sent = [resolve(f"{tmp_path}/mine.py:f"), resolve("g"), resolve("xielu")]
    message = pickle.dumps([cloudpickle.dumps(sent), actlab.get("g")])
    for file in tmp_path.glob("*.py"):
        file.unlink()
    program = (
        "import pickle, sys, torch, actlab\n"
        "packed, module = pickle.load(sys.stdin.buffer)\n"
        "print(*[each.fingerprint for each in pickle.loads(packed)])\n"
        "print(module(torch.tensor([2.0])).tolist(), actlab.get('g').activation.expansion)"
    )
    output = subprocess.run([sys.executable, "-c", program], input=message, capture_output=True, check=True)
    assert output.stdout.decode().splitlines() == [
        " ".join(each.fingerprint for each in sent),
        "[8.0, 0.0] 2",
    ]


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("def cubic(x): return x", "mine.py:cubik", "Did you mean 'cubic'"),
        ("def f(x): return x", "mien.py:f", "No such file"),
        ("def f(x): return x", "mine.py", "file.py:function"),
        ("def f(x) return x", "mine.py:f", "SyntaxError"),
        ("def f(x): return torch.relu(x)", "mine.py:f", "name 'torch' is not defined"),
        ("def f(x): return x.sum()", "mine.py:f", "input's shape"),
        ("def f(x): x * 2", "mine.py:f", "NoneType"),
        ("def f(x, y): return x", "mine.py:f", "failed on a tensor"),
        ("class f: pass", "mine.py:f", "not an activation"),
        ("import actlab\n@actlab.activation\ndef gelu(x): return x", "mine.py:gelu", "built-in"),
    ],
)
def test_mistakes_are_named(text, spec, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(actlab.UsageError, match=message):
        resolve(spec)


def test_a_formula_that_overwrites_its_input_is_refused():
    with pytest.raises(actlab.UsageError, match="overwrites its input"):
        actlab.activation(name="eager")(lambda x: F.relu(x, inplace=True))


def test_a_function_without_parameters_makes_the_module():
    a, b = (
        actlab.activations.resolve(make)
        for make in (lambda: torch.nn.LeakyReLU(0.25), lambda: torch.nn.LeakyReLU(0.5))
    )
    assert [each()(torch.tensor(-4.0)).item() for each in (a, b)] == [-1, -2]
    assert a.fingerprint != b.fingerprint
    with pytest.raises(actlab.UsageError, match="must take a tensor"):
        actlab.get(lambda: 1)
