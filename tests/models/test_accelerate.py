"""`accelerate` gives the dense model's outputs, whatever is done to the model afterwards."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import actlab
from actlab.kernels import cpu as compiler
from actlab.kernels import launch, library
from actlab.models.accelerate import blocks, cpu, layer, prepared

pytestmark = [
    pytest.mark.skipif(bool(compiler.missing()), reason="needs a C++ compiler"),
    pytest.mark.filterwarnings("error:actlab"),
]
WIDTH, HIDDEN = 72, 200


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(launch, "_warned", set())
    torch.manual_seed(0)


@pytest.fixture
def used(monkeypatch):
    """The roles whose kernels have run."""
    roles = set()
    project, combine = cpu.Products.project, cpu.Products.combine

    def projected(self, x, weights, bias, factor):
        roles.add("up" if factor is None else "value")
        return project(self, x, weights, bias, factor)

    def combined(self, *arguments):
        y = combine(self, *arguments)
        roles.update([] if y is None else ["down"])
        return y

    monkeypatch.setattr(cpu.Products, "project", projected)
    monkeypatch.setattr(cpu.Products, "combine", combined)
    return roles


class Block(nn.Module):
    def __init__(self, act=None, gated=False):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.value = nn.Linear(WIDTH, HIDDEN) if gated else None
        self.act = act or actlab.ReLU2()
        nn.init.constant_(self.up.bias, -0.7)

    def forward(self, x):
        hidden = self.act(self.up(x))
        return self.down(hidden if self.value is None else hidden * self.value(x))


class Called(Block):
    def forward(self, x):
        return self.down(F.dropout(F.relu(self.up(x)).square(), 0.1, self.training))


class Keeps(Block):
    def forward(self, x, peek=False):
        self.kept = z = self.up(x)
        return self.down(self.act(z)) + (z.mean() if peek else 0)


def pair(model):
    """The dense model, and an accelerated copy."""
    fast = copy.deepcopy(model.eval())
    assert actlab.accelerate(fast).blocks
    return model, fast


@torch.no_grad()
def agree(dense, fast, used=None, roles=("up", "down"), dtype=torch.float32):
    """On every call, from the first after a change to those after the layers were prepared again."""
    for _ in range(layer.STEADY_CALLS + 2):
        if used is not None:
            used.clear()
        x = torch.randn(1, WIDTH).to(dtype)
        tolerance = {"atol": 5e-5, "rtol": 1e-5} if dtype.itemsize > 2 else {"atol": 0.02, "rtol": 0.02}
        torch.testing.assert_close(fast(x), dense(x), **tolerance)
    assert used is None or used == set(roles)


KINDS = {
    "relu2": (Block, "up down"),
    "in place": (lambda: Block(nn.ReLU(inplace=True)), "up down"),
    "relu6": (lambda: Block(nn.ReLU6()), "down"),
    "gated": (lambda: Block(gated=True), "up value down"),
    "called": (Called, "up down"),
    "ours": (lambda: actlab.FeedForward(WIDTH, HIDDEN), "up down"),
    "ours gated": (lambda: actlab.FeedForward(WIDTH, HIDDEN, gated=True, bias=False), "up value down"),
    "concat": (lambda: actlab.FeedForward(WIDTH, HIDDEN, "concat_relu2"), "down"),
    "drelu": (lambda: actlab.FeedForward(WIDTH, HIDDEN, "drelu", bias=False), "up down"),
    "chain": (
        lambda: nn.Sequential(
            nn.Linear(WIDTH, 99), nn.ReLU(), nn.Linear(99, 99), nn.ReLU(), nn.Linear(99, 3)
        ),
        "up down",
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_block_skips_and_agrees(kind, dtype, used):
    make, roles = KINDS[kind]
    agree(*pair(make().to(dtype)), used, roles.split(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 2), (7,), (3, 50)])
@pytest.mark.parametrize("bias", [-0.9, 5.0])
@torch.no_grad()
def test_error_is_within_twice_the_dense_one_at_any_batch_and_density(shape, bias, dtype):
    model = Block(gated=True).to(dtype)
    model.up.bias.fill_(bias)
    dense, fast = pair(model)
    x = torch.randn(*shape, 2 * WIDTH).to(dtype)[..., ::2]
    exact = copy.deepcopy(dense).double()(x.double())
    assert fast(x).shape == exact.shape
    assert fast(x).dtype == dtype
    assert (fast(x) - exact).norm() <= 2 * (dense(x) - exact).norm()


@torch.no_grad()
def test_large_and_dense_batches_take_the_dense_path(used):
    _, fast = pair(Block())
    used.clear()
    fast(torch.randn(cpu.Products.most_combined + 1, WIDTH))
    fast.up.bias.fill_(5)
    fast(torch.randn(9, WIDTH))
    assert not used


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "bias"), [(100, -0.7), (12, 5.0)])
@torch.no_grad()
def test_the_layout_follows_most_calls_and_not_one_prompt(tokens, bias, dtype, used):
    dense, fast = pair(Block().to(dtype))
    x = torch.randn(tokens, WIDTH).to(dtype)
    for model in (dense, fast):
        model.up.bias.fill_(bias)
    for _ in range(layer.SWITCH_CALLS):
        assert not fast.down.weight.is_contiguous()
        fast(x)
    for _ in range(layer.SWITCH_CALLS - 1):
        fast(x[:1])
        assert fast.down.weight.is_contiguous()
    assert torch.equal(fast(x), dense(x))
    for model in (dense, fast):
        model.up.bias.fill_(-0.7)
    for _ in range(layer.SWITCH_CALLS):
        agree(dense, fast, dtype=dtype)
    agree(dense, fast, used, dtype=dtype)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
@torch.no_grad()
def test_inputs_and_biases_that_are_not_finite_propagate(value, gated):
    dense, fast = pair(Block(gated=gated))
    x = torch.randn(2, WIDTH)
    x[0, 3] = value
    assert torch.equal(fast(x).isfinite(), dense(x).isfinite())
    for model in (dense, fast):
        (model.value or model.up).bias[:] = value
    assert torch.equal(fast(x).isfinite(), dense(x).isfinite())


@pytest.mark.parametrize("name", ["up", "value", "down"])
@torch.no_grad()
def test_a_nan_weight_in_a_unit_that_is_zero_propagates(name):
    _, fast = pair(Block(gated=True))
    fast.up.bias[0] = -100
    getattr(fast, name).weight[0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="NaN or inf"):
        assert all(fast(torch.randn(1, WIDTH))[0, 0].isnan() for _ in range(6))


def train(model):
    optimiser = torch.optim.Adam(model.train().parameters(), lr=0.01, fused=True)
    for _ in range(2):
        model(torch.ones(1, WIDTH)).sum().backward()
        with torch.no_grad():
            for _ in range(5):
                model(torch.ones(1, WIDTH))
        optimiser.step()
    model.eval()


def train_in_eval_mode(model):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    model(torch.ones(1, WIDTH)).sum().backward()
    with torch.no_grad():
        for _ in range(5):
            model(torch.ones(1, WIDTH))
    optimiser.step()


def train_compiled(model):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(2):
        torch.compile(model, backend="eager")(torch.ones(1, WIDTH)).sum().backward()
        optimiser.step()
        model.state_dict()


def negated(model):
    return {name: -value if "weight" in name else value for name, value in model.state_dict().items()}


CHANGES = {
    "training": train,
    "training in eval mode": train_in_eval_mode,
    "compiled training with checkpoints": train_compiled,
    "load": lambda m: m.load_state_dict(negated(m)),
    "assign": lambda m: m.load_state_dict(negated(m), assign=True),
    "through data": lambda m: m.up.weight.data.neg_(),
    "new data": lambda m: setattr(m.up.weight, "data", -m.up.weight.data),
    "new parameter": lambda m: setattr(m.down, "weight", nn.Parameter(-m.down.weight)),
    "through the state dict": lambda m: [value.neg_() for value in m.state_dict().values()],
    "there and back": lambda m: m.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_followed(change, used):
    models = pair(Block())
    for model in models:
        CHANGES[change](model)
    agree(*models, used)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_change_of_dtype_is_followed(dtype, used):
    agree(*(model.to(dtype) for model in pair(Block())), used, dtype=dtype)


def test_weights_that_numpy_can_write_take_the_dense_path(used):
    models = pair(Block())
    arrays = [model.up.weight.detach().numpy() for model in models]
    with pytest.warns(RuntimeWarning, match="shares memory"):
        agree(*models)
    for array in arrays:
        array *= -1
    agree(*models, used, ["down"])
    actlab.accelerate(models[1])
    agree(*models, used)


@torch.inference_mode()
def test_a_model_made_in_inference_mode(used):
    models = pair(Block(gated=True))
    for model in models:
        model.up.weight.neg_()
    agree(*models, used, ["up", "value", "down"])


def test_gradients_are_the_dense_ones_after_inference_mode():
    dense, fast = pair(Block().bfloat16().float())
    fast.state_dict()
    with torch.inference_mode():
        agree(dense, fast)
    x = torch.randn(1, WIDTH)
    for model in (dense, fast):
        model(x).sum().backward()
    for ours, theirs in zip(fast.parameters(), dense.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
        assert ours.is_contiguous()


@pytest.mark.parametrize("where", ["up", "act", "down"])
@torch.no_grad()
def test_hooks_see_and_change_true_values(where):
    models, seen = pair(Block()), []
    for model in models:
        module = getattr(model, where)
        module.register_forward_pre_hook(lambda _, args: (args[0] + 0.5,))
        module.register_forward_hook(lambda _, args, y: seen.append((args[0], y)))
    agree(*models)
    torch.testing.assert_close(seen[-1], seen[-2])


@torch.no_grad()
def test_other_readers_of_the_first_layer_get_its_true_output():
    dense, fast = pair(Keeps())
    x = torch.randn(1, WIDTH)
    expected = dense.up(x)
    assert type(fast.up(x)) is torch.Tensor
    assert torch.equal(fast.up(x), expected)
    torch.testing.assert_close(fast(x, peek=True), dense(x, peek=True))
    fast(x)
    for tensor in (x, fast.up.weight, fast.up.bias):
        tensor.zero_()
    torch.testing.assert_close(fast.kept, expected)


def test_a_later_swap_is_followed(used):
    models = pair(Block(gated=True))
    for model in models:
        actlab.swap(model, "gelu")
    agree(*models)


def test_lora_added_and_merged(used):
    peft = pytest.importorskip("peft")
    wrapped = []
    for model in pair(Block()):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["up", "down"], init_lora_weights=False, lora_alpha=64)
        wrapped.append(peft.get_peft_model(model, config).eval())
    agree(*wrapped, used, ["down"])
    assert actlab.accelerate(copy.deepcopy(wrapped[0])).blocks[0].layers[0].endswith("down.base_layer")
    agree(*(model.merge_and_unload() for model in wrapped), used)


def test_copies_pickles_and_safetensors(used):
    dense, fast = pair(Block())
    torch.save(fast, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        agree(dense, twin, used)
        twin.up.weight.data.zero_()
    safetensors = pytest.importorskip("safetensors.torch")
    assert safetensors.save(fast.state_dict()) == safetensors.save(dense.state_dict())
    agree(dense, fast, used)


@torch.no_grad()
def test_compilers_autocast_and_transforms_take_the_dense_path():
    dense, fast = pair(Block(nn.ReLU()))
    x = torch.randn(1, WIDTH)
    agree(dense, torch.compile(fast, backend="eager", fullgraph=True))
    agree(dense, torch.export.export(fast, (x,)).module())
    agree(dense, torch.fx.symbolic_trace(fast))
    agree(dense, torch.vmap(fast))
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(x), dense(x))
    fast.act.compile(backend="aot_eager")
    agree(dense, fast)


@pytest.mark.parametrize("shape", [(1,), (2, 3)])
def test_a_compiled_model_in_bf16_and_its_gradients(shape, monkeypatch):
    monkeypatch.setattr(cpu, "EMULATED", (torch.bfloat16,))
    dense, fast = pair(Block().bfloat16())
    x, results = torch.randn(*shape, WIDTH).bfloat16(), []
    for model in (dense, torch.compile(fast, backend="aot_eager", fullgraph=True)):
        results.append((y := model(x), torch.autograd.grad(y.sum(), list(model.parameters()))))
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@torch.no_grad()
def test_a_wrong_input_raises_pytorchs_error():
    _, fast = pair(Block())
    for x in (torch.ones(1, WIDTH + 1), torch.ones(1, WIDTH).double()):
        with pytest.raises(RuntimeError, match=r"mat1 and mat2|same dtype"):
            fast(x)


def test_memory_grows_by_at_most_30_percent():
    narrow = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 4))
    for model, screened in ((actlab.FeedForward(256, bias=False), True), (narrow, False)):
        size = sum(p.nbytes for p in model.bfloat16().parameters())
        extra = actlab.accelerate(model).extra_bytes
        assert extra <= 0.3 * size
        assert bool(extra) == screened


def test_the_result_names_blocks_and_reasons_and_undoes(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST_WEIGHTS", 1000)
    model = nn.Sequential(Block(), Block(nn.GELU()), actlab.FeedForward(4))
    before = copy.deepcopy(model.state_dict())
    result = actlab.accelerate(model)
    assert result.to_dict()["blocks"] == [{"name": "0.act", "layers": ("0.up", "0.down")}]
    assert "1.act: GELU is not zero" in str(result)
    assert "2.activation: it is too small" in str(result)
    assert actlab.accelerate(model) == result
    result.undo()
    assert type(model[0].down) is nn.Linear
    assert all(p.is_contiguous() for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(actlab.UsageError, match="takes a torch"):
        actlab.accelerate("gpt2")


@pytest.mark.parametrize("fault", ["no compiler", "wrong kernel"])
def test_a_kernel_that_fails_leaves_the_model_dense(fault, monkeypatch):
    if fault == "no compiler":
        monkeypatch.setattr(library, "compiler", list)
        monkeypatch.setattr(prepared, "_products", prepared._products.__wrapped__)
    else:
        monkeypatch.setattr(cpu.Products, "combine", lambda *_: torch.zeros(WIDTH))
    model = Block()
    with pytest.warns(RuntimeWarning, match="no C|disagrees"):
        assert not actlab.accelerate(model).blocks
    assert type(model.up) is type(model.down) is nn.Linear
    assert model.down.weight.is_contiguous()


SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": ({**SMALL, "activation_function": "relu2"}, "up down"),
    "llama": ({**SMALL, "intermediate_size": 64, "hidden_act": "relu2"}, "up value down"),
    "opt": ({**SMALL, "ffn_dim": 64}, "up down"),
    "t5": ({**SMALL, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 0}, "up down"),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_generate_and_save_as_before(name, used, tmp_path):
    transformers = pytest.importorskip("transformers")
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    settings, roles = MODELS[name]
    dense, fast = pair(auto.from_config(transformers.AutoConfig.for_model(name, **settings)))

    def logits(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 4}
        return model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, **options).logits

    used.clear()
    torch.testing.assert_close(logits(fast), logits(dense))
    assert used == set(roles.split())
    fast.save_pretrained(tmp_path)
    loaded = auto.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert len(actlab.accelerate(loaded).blocks) >= 2
    torch.testing.assert_close(logits(loaded), logits(dense))


@torch.no_grad()
def test_an_encoder_layer_is_taken_once_a_swap_has_turned_its_fused_path_off(used):
    model = nn.TransformerEncoderLayer(WIDTH, 4, HIDDEN, batch_first=True).eval()
    assert not actlab.accelerate(model).blocks
    actlab.swap(model, "relu2")
    model.linear1.bias.fill_(-0.7)
    agree(*pair(model), used)
