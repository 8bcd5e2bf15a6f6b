import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import actlab

gating = pytest.mark.parametrize("gated", [False, True], ids=["ungated", "gated"])


def by_hand(block):
    module = block.activation

    def run(x):
        hidden = module.activation.plain((block.gate or block.up)(x), -1, *module.parameters())
        return block.down(hidden * block.up(x) if block.gate else hidden)

    return run


def results(function, block, x):
    y = function(x)
    wanted = [each for each in (x, *block.parameters()) if each.requires_grad]
    return y, *torch.autograd.grad(y.float().square().sum(), wanted)


def sample(path):
    return torch.randn(2, 5, 8, device=path.device, requires_grad=True)


@gating
def test_matches_the_plain_block(kind, path, gated):
    block, x = actlab.FeedForward(8, 24, kind, gated=gated).to(path.device), sample(path)
    assert_close(results(block, block, x), results(by_hand(block), block, x), rtol=1e-4, atol=1e-5)
    assert len(path.launches) == 2 * path.has_kernel * (kind != "polynorm")


GATED_UNITS = {
    "swiglu": lambda gate, up: nn.functional.silu(gate) * up,
    "geglu": lambda gate, up: nn.functional.gelu(gate) * up,
    "reglu": lambda gate, up: gate.relu() * up,
    "drelu": lambda gate, up: gate.relu() * up.relu(),
}


@pytest.mark.parametrize(
    "unit", sorted({*actlab.activations.names(gated=True)} - {*actlab.activations.names()})
)
def test_a_gated_unit_follows_its_equation(unit, path):
    block, x = copy.deepcopy(actlab.FeedForward(8, 24, unit)).to(path.device), sample(path)
    expected = results(lambda x: block.down(GATED_UNITS[unit](block.gate(x), block.up(x))), block, x)
    assert_close(results(block, block, x), expected, rtol=1e-4, atol=1e-5)
    assert any(spec.gated for spec in path.launches) == path.has_kernel


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: actlab.get("swiglu"), "gated unit.*FeedForward.*'silu'"),
        (lambda: actlab.swap(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), "drelu"), "gated unit"),
        (lambda: actlab.FeedForward(8, 24, "geglu", gated=False), "Leave gated out"),
    ],
)
def test_a_gated_unit_is_refused_where_there_is_no_gate(mistake, advice):
    with pytest.raises(actlab.UsageError, match=advice):
        mistake()


def test_state_dict_is_ordinary_and_concat_halves_the_first_layer():
    def shapes(*args, **options):
        state = actlab.FeedForward(8, 24, *args, bias=False, **options).state_dict()
        return {key: tuple(value.shape) for key, value in state.items()}

    assert shapes("concat_relu2") == {"up.weight": (12, 8), "down.weight": (8, 24)}
    assert shapes("concat_relu2", gated=True)["gate.weight"] == (12, 8)
    assert shapes("asqu") == {"up.weight": (24, 8), "activation.beta": (24,), "down.weight": (8, 24)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((8, 25, "concat_relu2"), "even"), ((8, 0), "at least 1"), ((8, "gelu"), "activation='gelu'")],
)
def test_bad_sizes(arguments, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.FeedForward(*arguments)


@gating
def test_keeps_the_pre_activations_alone(kind, path, gated):
    if kind == "polynorm":
        pytest.skip("has no kernel")
    block, x = actlab.FeedForward(8, 24, kind, gated=gated).to(path.device), sample(path)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = block(x)
    for tensor in (x, *block.parameters()):
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    assert y.requires_grad
    assert sum(saved.values()) == 10 * (block.up.out_features + (block.gate.out_features if gated else 0))


@pytest.mark.parametrize("hooked", [False, True])
def test_gated_intermediates_are_fp32(path, hooked):
    block = actlab.FeedForward(1, 1, "relu2", gated=True, bias=False).half().to(path.device)
    for layer, weight in [(block.gate, 300), (block.up, 2**-7), (block.down, 1)]:
        nn.init.constant_(layer.weight, weight)
    if hooked:
        block.down.register_forward_hook(lambda *_: None)
    assert block(torch.ones(1, dtype=torch.float16, device=path.device)).item() == 703


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.extra = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.extra(x)


def patch_forward(block, layer):
    original = getattr(block, layer).forward
    getattr(block, layer).forward = lambda x: 2 * original(x)


CHANGES = {
    "wrapped": lambda block, layer: setattr(block, layer, LowRank(getattr(block, layer))),
    "hooked": lambda block, layer: getattr(block, layer).register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hooked": lambda block, layer: getattr(block, layer).register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward-hooked": lambda block, layer: getattr(block, layer).register_full_backward_hook(
        lambda _, inward, outward: (2 * inward[0],)
    ),
    "patched": patch_forward,
    "parametrized": lambda block, layer: nn.utils.parametrizations.weight_norm(getattr(block, layer)),
    "frozen": lambda block, layer: getattr(block, layer).requires_grad_(False),
}


@gating
@pytest.mark.parametrize("layer", ["up", "down"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_linear_layer_is_honoured(change, layer, gated, path):
    block, x = actlab.FeedForward(8, 24, gated=gated), sample(path)
    CHANGES[change](block, layer)
    block.to(path.device)
    assert_close(results(block, block, x), results(by_hand(block), block, x), rtol=1e-4, atol=1e-5)


def test_only_the_last_layer_trains(path):
    block, x = actlab.FeedForward(8, 24).to(path.device), sample(path).detach()
    block.up.requires_grad_(False)
    assert_close(results(block, block, x), results(by_hand(block), block, x))


def test_a_hooked_or_replaced_activation_is_called():
    block, x, seen = actlab.FeedForward(8, 24), torch.randn(3, 8), []
    with block.activation.register_forward_hook(lambda _, x, y: seen.append(y.shape)):
        block(x)
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: seen.append(type(module))):
        block(x)
    assert seen == [(3, 24), nn.Linear, actlab.ReLU2, nn.Linear, actlab.FeedForward]
    block.activation = nn.Tanh()
    assert_close(block(x), block.down(block.up(x).tanh()))


@gating
def test_autocast(path, gated):
    block, x = actlab.FeedForward(8, 24, "star_relu", gated=gated).to(path.device), sample(path)
    ours, theirs = (
        results(torch.autocast(path.device, torch.float16)(each), block, x)
        for each in (block.forward, by_hand(block))
    )
    assert ours[0].dtype == torch.float16
    assert_close(ours, theirs, rtol=0.02, atol=0.02)


@gating
def test_is_an_ordinary_operation(path, gated):
    block, x = actlab.FeedForward(8, 24, "xielu", gated=gated).to(path.device), sample(path)

    def penalty(f):
        (slope,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *block.parameters()])

    def twice(f):
        total = f(x).sum()
        return [torch.autograd.grad(total, [x, *block.parameters()], retain_graph=True) for _ in range(2)]

    uses = [
        penalty,
        twice,
        lambda f: results(lambda x: checkpoint(f, x, use_reentrant=False), block, x),
        lambda f: results(lambda x: f(x).add_(x), block, x),
        lambda f: results(f, block, x[:0]),
        lambda f: torch.func.vmap(torch.func.jacfwd(f))(x),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ]
    for use in uses:
        assert_close(use(block), use(by_hand(block)), rtol=1e-4, atol=1e-5)


@gating
def test_float64_gradients_match_finite_differences(gated):
    block = actlab.FeedForward(3, 4, "concat_relu2", gated=gated).double()
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(block, x)
    assert torch.autograd.gradgradcheck(block, x)


def test_distributed_data_parallel(path, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = nn.Sequential(actlab.FeedForward(8, 24, "asqu", gated=True), actlab.StarReLU()).to(path.device)
    twin, x = copy.deepcopy(model), sample(path)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # The second step fails if the first missed a parameter.
            wrapped(x).sum().backward()
            twin[1].activation.plain(by_hand(twin[0])(x), -1, *twin[1].parameters()).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([each.grad for each in net.parameters()] for net in (model, twin)), rtol=1e-4, atol=1e-5)
