import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import actlab
from actlab.activations import resolve
from actlab.errors import UsageError
from actlab.tasks.base import Trial
from actlab.tasks.model.network import example_batch
from actlab.tasks.model.text import TextModelTask
from actlab.tasks.model.tokens import Tokenizer, score_text

QUICK = {"data": "sums.txt", "preset": "tiny", "device": "cpu"}
FAMILIES = ["gpt2", "llama", "gpt_neox", "opt", "mixtral"]


def add_tokenizer(folder, lowercase=False):
    import tokenizers
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer(lowercase=lowercase)
    tokenizer.train(["sums.txt"], vocab_size=300, show_progress=False)
    tokenizer.enable_truncation(16)
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_families_learn_and_a_seed_repeats(folder, family):
    task = TextModelTask(folder(family), **QUICK)
    assert "reads bytes" in task.setup()["notes"][0]

    def score(task, name):
        return task.run(resolve(name), {"steps": 12}, Trial(0, "cpu")).score

    original, squared = score(task, "original"), score(task, "relu2")
    assert original != squared
    assert max(original, squared) < 7.5
    assert score(pickle.loads(pickle.dumps(task)), "relu2") == squared


def test_a_gated_arm_is_a_gated_models_own_activation(folder):
    result = actlab.compare(["original", "swiglu", "concat_relu2"], model=folder("llama"), seeds=1, **QUICK)
    original, swiglu, concat = (row.records[0].score for row in result.arms)
    assert swiglu == pytest.approx(original, abs=1e-4)
    assert concat < 6
    assert result.study.lower_is_better


def test_the_experts_auxiliary_loss_is_added_with_the_configs_weight(folder):
    task, original = TextModelTask(folder("mixtral"), **QUICK), resolve("original")
    engine = task.make_engine(original, task.recipe, "cpu")
    inputs, labels = example_batch(task.sizes(task.recipe))
    loss, metrics = engine._forward(inputs, labels)
    theirs = engine.network(inputs, labels=labels, shift_labels=labels)
    torch.testing.assert_close(loss, theirs.loss)
    torch.testing.assert_close(loss - metrics[0], 0.02 * theirs.aux_loss)


def test_bits_per_byte_counts_bytes_whatever_the_tokenizer(folder):
    text = Path("sums.txt").read_text(encoding="utf-8")[:3000]
    for tokenizer in (Tokenizer(), Tokenizer.of(add_tokenizer(folder("gpt_neox")))):
        tokens = tokenizer.encode(text)
        assert tokenizer.decode(tokens) == text.encode()

        def guess(inputs, size=tokenizer.size):
            return torch.zeros(*inputs.shape, size)

        found = score_text(guess, tokens, tokenizer.bytes_per_token(text, tokens), 32, 8)
        assert found == pytest.approx(
            (len(tokens) - 1) * math.log2(tokenizer.size) / (len(text.encode()) - 1)
        )
    assert len(tokens) < len(text.encode()) / 1.5


def test_a_saved_model_needs_nothing_but_its_folder(folder):
    model = add_tokenizer(folder("gpt_neox", vocab_size=100))
    result = actlab.train("relu2", model=model, out="saved", **QUICK)
    assert any("vocabulary is the tokenizer's" in note for note in result.setup["notes"])
    assert not any("loses" in note for note in result.setup["notes"])
    held = TextModelTask(model, **QUICK)._split("test")[1].tobytes().decode(errors="ignore")
    Path(model).rename("gone")
    assert actlab.load("saved").bits_per_byte(held) == pytest.approx(result.arms[0].records[0].score)


def test_the_config_and_the_tokenizer_decide_which_runs_are_reused(folder):
    def setup(model):
        return TextModelTask(model, **QUICK).setup()

    first = setup(folder("gpt2"))
    assert setup(folder("gpt2", transformers_version="4.0.0")) == first
    assert setup(folder("gpt2", n_layer=2))["model_fingerprint"] != first["model_fingerprint"]
    assert setup(add_tokenizer(folder("gpt_neox")))["tokenizer"] != first["tokenizer"]


def test_your_own_language_model():
    result = actlab.train("relu2:lr=0.02", model="own.py:bigram", task="text", out="saved", **QUICK)
    assert result.arms[0].records[0].score < 4
    assert actlab.load("saved", model="own.py:bigram").bits_per_byte("3 times 3 is 9") < 5


class Peeking(nn.Module):
    """Its head starts at zero, so only training shows that it reads the next token."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 16), nn.Linear(16, 256, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens):
        return self.head(self.embedding(tokens.roll(-1, 1)))


def test_a_model_that_sees_the_future_is_refused(folder):
    with pytest.raises(UsageError, match="sees later tokens"):
        TextModelTask(folder("bert"), **QUICK)
    TextModelTask(folder("bert", is_decoder=True), **QUICK)
    with pytest.raises(UsageError, match="sees later tokens"):
        actlab.compare(["original"], model=Peeking, task="text", seeds=2, **QUICK)


def test_no_code_or_weights_of_a_model_folder_are_touched(folder):
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    unknown, known = folder("unheard_of", auto_map=auto_map), folder("llama", auto_map=auto_map)
    for each in (unknown, known):
        Path(each, "custom.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
        Path(each, "pytorch_model.bin").write_text("not weights")
    with pytest.raises(UsageError, match="code of its own"):
        TextModelTask(unknown, **QUICK)
    folder("llama", auto_map=auto_map, attn_implementation="someone/kernel")
    assert "someone" not in str(TextModelTask(known, **QUICK).description())
    assert not Path("ran").exists()


def test_mistakes_are_named_before_any_run(folder, monkeypatch):
    Path("empty").mkdir()
    for arm, model, message in [
        ("gelu", "./gpt", "No such model folder"),
        ("gelu", "empty", "no config.json"),
        ("gelu", folder("vit"), "is a vit model"),
        ("gelu:context=64", folder("gpt2"), "at most 48 tokens"),
        ("gelu:context=60000", folder("mixtral"), "too few for a context"),
        ("swiglu", folder("gpt2"), "Use 'silu'"),
        ("gelu", folder("llama", hidden_size=1 << 20), "takes over .* GiB"),
    ]:
        with pytest.raises(UsageError, match=message):
            actlab.compare([arm], model=model, seeds=1, **QUICK)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"pip install 'actlab\[transformers\]'"):
        actlab.compare(["gelu"], model="gpt2", **QUICK)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu_it_scores_as_on_a_cpu(folder, family):
    def score(device):
        result = actlab.train(
            "relu2:steps=60", model=folder(family), out=device, **QUICK | {"device": device}
        )
        return result.arms[0].records[0].score

    assert score("cuda") == pytest.approx(score("cpu"), rel=0.1)
