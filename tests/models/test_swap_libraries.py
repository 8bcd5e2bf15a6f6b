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


@pytest.mark.parametrize(("family", "part"), [("llama", "model.layers"), ("clip", "vision_model")])
def test_swapping_a_part_updates_the_config_of_the_whole(family, part, tmp_path):
    model, inputs = build(family)
    assert actlab.swap(model.get_submodule(part), "relu2").warnings == []
    assert torch.allclose(reloaded(model, tmp_path)(**inputs)[0], model(**inputs)[0], atol=1e-6)


def test_a_pretrained_model_is_warned_of_and_its_pooler_left(tmp_path):
    model = reloaded(build("bert")[0], tmp_path)
    with pytest.warns(actlab.SwapWarning, match="pretrained.*training again"):
        result = actlab.swap(model, "relu2")
    assert [entry.name for entry in result.skipped] == ["pooler.activation"]


def test_torchvision_resnet():
    model = pytest.importorskip("torchvision").models.resnet18()
    with pytest.warns(actlab.SwapWarning, match="Squares stack"):
        result = actlab.swap(model, "relu2")
    assert [entry.calls for entry in result.swapped] == [1] + [2] * 8


@pytest.mark.parametrize(
    ("name", "include"), [("test_vit", None), ("test_convnext", None), ("resnet10t", "layer*.act1")]
)
def test_timm_takes_a_concat_activation(name, include):
    model = pytest.importorskip("timm").create_model(name).eval()
    assert all(entry.resized for entry in actlab.swap(model, "concat_relu2", include=include).swapped)
    assert model(torch.randn(1, 3, 160, 160)).shape == (1, 1000)
