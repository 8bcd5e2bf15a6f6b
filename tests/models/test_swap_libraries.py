import copy

import pytest
import torch

import actlab

pytestmark = pytest.mark.filterwarnings("ignore::actlab.SwapWarning")

SIZE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = SIZE | {"vocab_size": 20}
T5 = {"d_model": 8, "d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
TOKENS = {"input_ids": torch.arange(12).view(2, 6)}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32)}
BOTH_SIDES = TOKENS | {"decoder_input_ids": TOKENS["input_ids"]}
FAMILIES = {
    "bert": ("BertModel", TEXT, TOKENS),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 20}, TOKENS),
    "llama": ("LlamaForCausalLM", TEXT, TOKENS),
    "vit": ("ViTModel", SIZE | {"image_size": 32}, PIXELS),
    "t5": ("T5Model", T5, BOTH_SIDES),
    "gated t5": ("T5Model", T5 | {"feed_forward_proj": "gated-gelu"}, BOTH_SIDES),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": SIZE | {"image_size": 32}}, TOKENS | PIXELS),
}


def build(family):
    name, options, inputs = FAMILIES[family]
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**options)).eval(), inputs


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_follows_the_swap(family, tmp_path):
    model, inputs = build(family)
    before = model(**inputs)[0]
    assert actlab.swap(model, "relu2").warnings == []
    after = model(**inputs)[0]
    assert not torch.allclose(after, before, atol=1e-6)
    assert torch.allclose(reloaded(model, tmp_path)(**inputs)[0], after, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_concat_activation_needs_no_example(family):
    model, inputs = build(family)
    shape = model(**inputs)[0].shape
    result = actlab.swap(model, "concat_relu2")
    assert all(len(entry.resized) == 1 for entry in result.swapped)
    assert model(**inputs)[0].shape == shape


@pytest.mark.parametrize(
    ("name", "options"),
    [("sign_square", {}), ("star_relu", {}), ("concat_relu2", {}), ("relu2", {"alternate": True})],
)
def test_a_config_that_cannot_follow_is_warned_of_and_the_advice_works(name, options):
    (model, inputs), (fresh, _) = build("bert"), build("bert")
    with pytest.warns(actlab.SwapWarning, match="from_pretrained will not"):
        actlab.swap(model, name, **options)
    assert model.config.hidden_act == "gelu"
    actlab.swap(fresh, name, **options)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(**inputs)[0], model(**inputs)[0])


def test_a_baseline_built_from_the_same_config_keeps_its_own():
    baseline, _ = build("bert")
    variant = type(baseline)(baseline.config)
    actlab.swap(variant, "relu2")
    assert (baseline.config.hidden_act, variant.config.hidden_act) == ("gelu", "relu2")
    assert variant.encoder.config is variant.config


@pytest.mark.parametrize(
    ("family", "part"), [("llama", "model.layers"), ("llama", "model"), ("clip", "vision_model")]
)
def test_swapping_a_part_is_warned_of_and_the_advice_works(family, part, tmp_path):
    with pytest.warns(actlab.SwapWarning, match="from_pretrained will not.*whole model.*include="):
        actlab.swap((whole := build(family)[0]).get_submodule(part), "relu2")
    model, inputs = build(family)
    assert actlab.swap(model, "relu2", include=part).warnings == []
    assert torch.allclose(reloaded(model, tmp_path)(**inputs)[0], model(**inputs)[0], atol=1e-6)
    assert repr(model) == repr(whole)


def causal(family, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    size = TEXT | experts | {"num_key_value_heads": 2, "head_dim": 4, "initializer_range": 0.3}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **size | options)
    ).eval()


def logits(model):
    return model(**TOKENS, use_cache=False).logits


@pytest.mark.parametrize("example", [None, TOKENS | {"use_cache": False}])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_routed_experts_are_swapped_and_do_not_stack(family, example):
    model, built = (
        causal(family, shared_expert_intermediate_size=8, hidden_act=act) for act in ("silu", "relu2")
    )
    assert actlab.swap(model, "relu2", example_input=example).warnings == []
    torch.testing.assert_close(logits(model), logits(built))


@pytest.mark.parametrize("back_end", ["eager", "grouped_mm", "batched_mm"])
def test_experts_that_spell_out_their_activation(back_end, monkeypatch):
    def by_hand(self, both):
        gate, up = both[..., ::2].clamp(max=self.limit), both[..., 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * gate.relu().square()

    model, edited = (causal("gpt_oss", experts_implementation=back_end) for _ in range(2))
    assert len(actlab.swap(model, "relu2").swapped) == 2
    monkeypatch.setattr(type(edited.model.layers[0].mlp.experts), "_apply_gate", by_hand)
    torch.testing.assert_close(logits(copy.deepcopy(model)), logits(edited))


def test_a_fused_experts_back_end_is_refused_and_the_advice_works():
    model = causal("mixtral")
    model.config._experts_implementation = "sonicmoe"
    with pytest.raises(actlab.UsageError, match=r"no effect.*set_experts_implementation\('grouped_mm'\)"):
        actlab.swap(model, "relu2")
    model.set_experts_implementation("grouped_mm")
    actlab.swap(model, "relu2")
    torch.testing.assert_close(logits(model), logits(causal("mixtral", hidden_act="relu2")))


def test_a_config_field_that_also_sets_another_activation_is_not_edited():
    heads = {f"linear_{kind}_head_dim": 4 for kind in ("key", "value")}
    model = causal("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **heads)
    with pytest.warns(actlab.SwapWarning, match="from_pretrained will not"):
        actlab.swap(model, "relu2")
    assert model.config.hidden_act == "silu"


def test_an_adapter_is_warned_of_and_the_advice_works(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        causal("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    with pytest.warns(actlab.SwapWarning, match="adapter.*repeat the swap.*PeftModel.from_pretrained"):
        actlab.swap(model, "relu2")
    model.eval().save_pretrained(tmp_path)
    actlab.swap(base := causal("llama"), "relu2")
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


def test_a_timm_model_is_warned_of():
    with pytest.warns(actlab.SwapWarning, match="create_model.*load_state_dict"):
        actlab.swap(pytest.importorskip("timm").create_model("test_vit"), "relu2")


def test_a_pretrained_model_is_warned_of_and_its_pooler_left(tmp_path):
    model = reloaded(build("bert")[0], tmp_path)
    with pytest.warns(actlab.SwapWarning, match="pretrained.*training again"):
        result = actlab.swap(model, "relu2")
    assert [entry.name for entry in result.skipped] == ["pooler.activation"]


@pytest.mark.parametrize(
    ("name", "include"), [("test_vit", None), ("test_convnext", None), ("resnet10t", "layer*.act1")]
)
def test_timm_takes_a_concat_activation(name, include):
    model = pytest.importorskip("timm").create_model(name).eval()
    assert all(entry.resized for entry in actlab.swap(model, "concat_relu2", include=include).swapped)
    assert model(torch.randn(1, 3, 160, 160)).shape == (1, 1000)
