import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import actlab


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def block(act):
    return nn.Sequential(nn.Linear(8, 32), act, nn.Dropout(), nn.Linear(32, 8))


def error_of_skipping(hidden, down, threshold):
    """The definition, unit by unit."""
    parts = hidden[:, :, None] * down.weight.detach().T
    skipped = parts.norm(dim=2) <= threshold * (1 + 1e-6)
    errors = (parts * skipped[:, :, None]).sum(1).norm(dim=1) / down(hidden).norm(dim=1)
    return skipped.float().mean().item(), errors.mean().item()


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.sampled_from(["relu2", "gelu", "concat_relu2", "sign_square"]), st.booleans(), st.floats(0.02, 0.6))
def test_the_threshold_is_the_highest_within_the_error(name, gated, cett):
    torch.manual_seed(0)
    model, x = actlab.FeedForward(8, 32, name, gated=gated), torch.randn(200, 8)
    (layer,) = actlab.sparsity(model, x, cett=cett).layers
    hidden = model.activation(model.gate(x)) * model.up(x) if gated else model.activation(model.up(x))
    share, error = error_of_skipping(hidden.detach(), model.down, layer.threshold)
    assert (layer.skippable, layer.cett) == pytest.approx((share, error), abs=2e-3)
    assert cett - 0.01 < layer.cett <= cett


def test_zeros_are_counted_over_all_batches():
    model, x = block(nn.ReLU()), torch.randn(100, 8)
    loader = DataLoader(TensorDataset(x, torch.zeros(100)), batch_size=32)
    result = actlab.sparsity(model, loader, cett=0)
    expected = (model[0](x) <= 0).float().mean().item()
    assert (result.zeros, result.skippable) == pytest.approx((expected, expected))
    assert json.loads(json.dumps(result.to_dict()))["layers"][0]["name"] == "1"
    assert f"{expected:.1%}" in str(result)
    assert model.training


def test_a_concat_activation_is_half_zeros_and_gelu_has_none():
    x = torch.randn(50, 8)
    assert actlab.sparsity(actlab.FeedForward(8, 32, "concat_relu2"), x).zeros == 0.5
    assert actlab.sparsity(block(nn.GELU()), x).zeros == 0


def test_the_sample_is_drawn_from_all_batches_and_is_repeatable():
    model = nn.Sequential(nn.ReLU(), nn.Linear(8, 8))
    batches = [torch.ones(100, 8)] * 5 + [-torch.ones(100, 8)] * 15
    first, second = (actlab.sparsity(model, iter(batches), cett=0, tokens=400) for _ in range(2))
    assert first == second
    assert first.skippable == pytest.approx(0.75, abs=0.07)


def test_only_feed_forward_blocks_have_a_skippable_share():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(), nn.Conv1d(4, 4, 1), nn.Tanh())
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

        def forward(self, x, labels=None):
            assert labels is None
            return self.down(F.relu(self.up(self.layer(self.conv(x)))).square())

    result = actlab.sparsity(Net(), [(torch.randn(5, 4, 8), torch.zeros(5))])
    assert [(each.name, each.skippable is not None) for each in result.layers] == [
        ("conv.1", False),
        ("layer.activation", True),
        ("relu()", True),
    ]


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "opt"])
def test_padding_is_not_counted(family):
    transformers = pytest.importorskip("transformers")
    size = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.AutoConfig.for_model(family, intermediate_size=16, ffn_dim=16, **size)
    model, tokens = transformers.AutoModel.from_config(config), torch.randint(2, 20, (3, 10))
    actlab.swap(model, "relu2")
    padded = {"input_ids": F.pad(tokens, (0, 10)), "attention_mask": F.pad(torch.ones_like(tokens), (0, 10))}
    plain, masked = actlab.sparsity(model, [tokens]), actlab.sparsity(model, padded)
    assert len(plain.layers) == 2
    assert (masked.zeros, masked.skippable) == pytest.approx((plain.zeros, plain.skippable), abs=2e-3)


@pytest.mark.parametrize("back_end", ["eager", "grouped_mm"])
@pytest.mark.parametrize("chosen", [1, 2])
def test_padding_is_not_counted_in_routed_experts(back_end, chosen):
    transformers = pytest.importorskip("transformers")
    size = {
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 20,
    }
    config = transformers.MixtralConfig(
        **size, num_key_value_heads=2, num_experts_per_tok=chosen, hidden_act="relu2", pad_token_id=0
    )
    model = transformers.AutoModel.from_config(config, experts_implementation=back_end)
    rows = [torch.randint(1, 20, (length,)) for length in (3, 12, 3, 7)]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    (masked,) = actlab.sparsity(model, {"input_ids": padded, "attention_mask": (padded > 0).long()}).layers
    assert masked.zeros == pytest.approx(actlab.sparsity(model, [row[None] for row in rows]).zeros)


def test_int8_weights_give_the_figures_of_the_weights_that_they_stand_for():
    quantization = pytest.importorskip("torchao.quantization")
    model, plain, x = block(nn.ReLU()), block(nn.ReLU()), torch.randn(200, 8)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    for i in (0, 3):
        plain[i].load_state_dict({"weight": model[i].weight.dequantize(), "bias": model[i].bias})
    found, expected = (actlab.sparsity(each, x) for each in (model, plain))
    assert (found.zeros, found.skippable) == pytest.approx((expected.zeros, expected.skippable), abs=2e-3)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "empty"),
        ("text", {}, "batches must"),
        (["some text"], {}, "tensors"),
        (torch.ones(2, 8), {"cett": 20}, "relative error"),
        (torch.ones(2, 8), {"tokens": 0}, "tokens must"),
        (torch.full((2, 8), torch.nan), {}, "NaN at '1'"),
    ],
)
def test_mistakes_are_named(batches, options, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.sparsity(block(nn.ReLU()), batches, **options)


def test_one_of_actlabs_functions_is_measured_as_its_module_is():
    class Called(nn.Sequential):
        def forward(self, x):
            return self[1](actlab.relu2(self[0](x)))

    model, x = block(actlab.ReLU2()), torch.randn(64, 8)
    called, held = actlab.sparsity(Called(model[0], model[3]), x), actlab.sparsity(model, x)
    assert ([layer.name for layer in called.layers], called.unseen) == (["relu2()"], [])
    assert (called.zeros, called.skippable) == (held.zeros, held.skippable)


def test_one_labelled_batch_is_not_taken_for_two_batches():
    model, pair = block(nn.ReLU()), (torch.randn(8, 8), torch.rand(8))
    with pytest.raises(actlab.UsageError, match=r"\[batch\]"):
        actlab.sparsity(model, pair)
    assert actlab.sparsity(model, [pair]) == actlab.sparsity(model, pair[0])


@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_is_not_counted_in_pytorchs_transformer(batch_first):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first), 2, enable_nested_tensor=batch_first
    )
    x = torch.randn(2, 5, 8)
    padded, padding = F.pad(x, (0, 0, 0, 20)), (torch.arange(25) >= 5).expand(2, 25)
    x, padded = (each if batch_first else each.transpose(0, 1) for each in (x, padded))
    plain, masked = (actlab.sparsity(model, b) for b in (x, {"src": padded, "src_key_padding_mask": padding}))
    assert (masked.zeros, masked.skippable) == pytest.approx((plain.zeros, plain.skippable), abs=2e-3)


def test_the_mask_in_a_tuple_of_tokens_mask_and_labels_is_used():
    class Model(nn.Sequential):
        def forward(self, input_ids, attention_mask=None):
            return super().forward(input_ids)

    model, tokens = Model(nn.Embedding(9, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randint(1, 9, (3, 4))
    padded, right = F.pad(tokens, (0, 20)), actlab.sparsity(model, tokens).zeros
    assert actlab.sparsity(model, [(padded, (padded > 0).long(), torch.ones(3))]).zeros == right
    assert actlab.sparsity(model, [(tokens, torch.tensor([[1, 0, 1, 0]] * 3))]).zeros == right  # Labels.
