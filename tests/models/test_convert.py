import copy
import itertools
import json
import math

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import actlab
from actlab.cli import main
from actlab.common.durations import parse_budget
from actlab.models.convert import Conversion, measure, passes, training
from actlab.models.convert.blocks import find_blocks
from actlab.models.convert.data import Data
from actlab.models.convert.outputs import distance
from actlab.models.convert.result import Quality, Speed
from actlab.models.convert.student import Student


@pytest.fixture(autouse=True)
def counted_clock(monkeypatch):
    """Each look at the clock takes a millisecond, so a budget is the same work on any machine."""
    ticks = itertools.count()
    monkeypatch.setattr(training, "monotonic", lambda: next(ticks) / 1000)
    monkeypatch.setattr(measure, "_TIMED_ROUNDS", 1)
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))


def inputs(count=10):
    return list(torch.randn(count, 128, 8, generator=torch.Generator().manual_seed(1)))


def gpt2(vocabulary=64):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, max_position_embeddings=8, initializer_range=0.2, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def same_weights(model, other):
    pairs = zip(model.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def interrupt_at(stage):
    def progress(now):
        if now.stage == stage:
            raise KeyboardInterrupt

    return progress


def test_reaches_the_zeros_and_reports_what_the_model_does():
    model, (held, *batches) = mlp(), inputs(30)
    model[0].bias.requires_grad_(False)
    original, state = copy.deepcopy(model).eval(), torch.get_rng_state()
    result = actlab.convert(model, "relu2", batches, budget=2, zeros=0.6, held_out=[held])
    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True]
    with torch.no_grad():
        error = float((model.eval()(held) - original(held)).norm() / original(held).norm())
    (quality,) = result.quality
    assert error < 0.15
    assert quality.after == pytest.approx(error, rel=1e-3)
    assert quality.zeros_after == pytest.approx(actlab.sparsity(model, held).zeros, abs=1e-3)
    assert (quality.zeros_before, quality.zeros_after) == pytest.approx((0, 0.61), abs=0.025)
    assert result.speed.before > 0
    assert json.loads(json.dumps(result.to_dict()))["worth_it"] == result.worth_it


@pytest.mark.parametrize("build", [gpt2, llama])
def test_the_written_weights_compute_what_was_trained(build):
    model, batch = build().requires_grad_(False), {"input_ids": torch.randint(64, (16, 8))}
    blocks, left = find_blocks(model, batch)
    assert (len(blocks), left) == (2, [])
    runner = passes.Passes(model, blocks, batch)
    students = [Student(block, actlab.relu2) for block in blocks]
    for student, sample in zip(students, runner.probe(batch), strict=True):
        student.start(*sample, 0.8)
        for parameter in (each for each in student.parameters() if each.requires_grad):
            parameter.data += 0.02 * torch.randn_like(parameter)
    (trained,), _, _ = runner.both(batch, students)
    for student in students:
        student.write_back()
    actlab.swap(model, "relu2")
    torch.testing.assert_close(model(**batch).logits.flatten(0, 1), trained.values, atol=1e-3, rtol=1e-3)


def test_a_sampled_vocabulary_estimates_the_whole_divergence(monkeypatch):
    model, batch = gpt2(2000).requires_grad_(False), {"input_ids": torch.randint(2000, (4, 32))}
    blocks, _ = find_blocks(model, batch)
    whole = passes.Passes(model, blocks, batch)
    monkeypatch.setattr(passes, "_SAMPLED_CLASSES", 400)
    sampled, students = passes.Passes(model, blocks, batch), [Student(each, actlab.relu2) for each in blocks]
    for student, sample in zip(students, sampled.probe(batch), strict=True):
        student.start(*sample, 0.8)
    (exact, estimate) = (
        [each[0] for each in runner.both(batch, students)[:2]] for runner in (whole, sampled)
    )
    assert estimate[0].values.shape[1] < 700
    assert distance(*estimate).item() == pytest.approx(distance(*exact).item(), rel=0.15)


def test_perplexity_leaves_out_padding_and_labels_are_ignored():
    model, ids = gpt2(), torch.randint(64, (4, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [5], [9], [2]])).long()
    held = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    before, other = model(**held).loss.item(), copy.deepcopy(model)
    texts = torch.randint(64, (6, 4, 12))
    result = actlab.convert(model, "relu2", list(texts), budget=0.1, held_out=held)
    assert result.quality[0].predictions == 24
    assert result.quality[0].before == pytest.approx(math.exp(before), rel=1e-4)
    assert result.quality[0].after == pytest.approx(math.exp(model(**held).loss.item()), rel=1e-4)
    labelled = [{"input_ids": each, "labels": torch.zeros_like(each)} for each in texts]
    actlab.convert(other, "relu2", labelled, budget=0.1, held_out=held)
    assert same_weights(model, other)


@pytest.mark.parametrize("form", [list, iter, itertools.cycle, "shuffled"])
def test_held_out_examples_are_never_trained_on(form):
    rows = torch.arange(400.0)[:, None].expand(-1, 8)
    loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True)
    data = Data(mlp(), loader if form == "shuffled" else form(list(loader)), None)
    held = set(torch.cat(data.held_out["held-out data"])[:, 0].tolist())
    trained = set(torch.cat(list(itertools.islice(data, 300)))[:, 0].tolist())
    assert held
    assert trained == set(range(400)) - held


@pytest.mark.parametrize("stage", ["measuring", "fitting", "distilling", "testing"])
def test_an_interrupt_leaves_the_model_as_it_was(stage):
    model = gpt2().train()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    with pytest.raises(KeyboardInterrupt):
        actlab.convert(
            model, "relu2", list(torch.randint(64, (4, 2, 8))), budget=0.05, progress=interrupt_at(stage)
        )
    assert same_weights(model, original)
    assert all(a is b and a.requires_grad for a, b in zip(parameters, model.parameters(), strict=True))
    assert (repr(model), model.config, model.training) == (repr(original), original.config, True)
    assert not any(each._forward_hooks or "forward" in vars(each) for each in model.modules())


def test_resumes_its_own_checkpoint_only(tmp_path):
    model, options = mlp(), {"budget": 1, "zeros": 0.6, "checkpoint": tmp_path / "progress"}
    with pytest.raises(KeyboardInterrupt):
        actlab.convert(model, "relu2", inputs(), progress=interrupt_at("distilling"), **options)
    with pytest.raises(actlab.UsageError, match="differs in its model"):
        actlab.convert(mlp(), "relu2", inputs(), **options)
    seen = []
    result = actlab.convert(model, "relu2", inputs(), progress=seen.append, **options)
    assert seen[0].stage == "distilling"
    assert seen[0].seconds > 0.5
    assert result.quality[0].after < 0.25
    (tmp_path / "progress").write_text("notes")
    with pytest.raises(actlab.UsageError, match="not a conversion's checkpoint"):
        actlab.convert(mlp(), "relu2", inputs(), **options)
    assert (tmp_path / "progress").read_text() == "notes"


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv1d(8, 8, 1), nn.GELU()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        x = self.act(self.stem(x[..., None]))[..., 0]
        return x + self.down(nn.functional.silu(self.up(x)))


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=16, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    batches = [{"input_ids": ids, "labels": ids[:, :5].clone()} for ids in torch.randint(64, (4, 4, 8))]
    return transformers.T5ForConditionalGeneration(config), batches


@pytest.mark.filterwarnings("ignore::actlab.SwapWarning")
@pytest.mark.parametrize(
    ("build", "blocks", "left"),
    [
        (lambda: (Functional(), [(x, torch.zeros(128)) for x in inputs()]), 1, ["act"]),
        (lambda: (mlp().bfloat16(), [x.bfloat16() for x in inputs()]), 1, []),
        (
            lambda: (nn.TransformerEncoderLayer(8, 2, 32, batch_first=True), [x[None] for x in inputs()]),
            1,
            [],
        ),
        (t5, 2, []),
    ],
)
def test_other_kinds_of_model(build, blocks, left):
    model, batches = build()
    with torch.no_grad():
        result = actlab.convert(model, "relu2", batches, budget=0.3, zeros=0.6)
    assert (len(result.blocks), result.left) == (blocks, left)
    assert result.quality[0].zeros_after > 0.55
    assert result.quality[0].divergence < 0.15
    assert result.speed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "gelu"}, "zero for negative inputs"),
        ({"zeros": 80}, "between 0 and 1"),
        ({"budget": "soon"}, "such as 90s"),
        ({"batches": []}, "empty"),
        ({"batches": inputs(1)}, "two batches"),
        ({"batches": inputs(1) * 3}, "also a held-out one"),
        ({"batches": ["some", "text"]}, "Tokenise"),
        ({"batches": list(torch.ones(3, 2, 5))}, "fails on a batch"),
        ({"batches": [each * math.inf for each in inputs()]}, "inf or NaN"),
        (
            {"model": nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 8))},
            "Nothing to",
        ),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(actlab.UsageError, match=message):
        actlab.convert(**{"model": mlp(), "activation": "relu2", "batches": inputs(), "budget": 0.1} | change)


def test_sparsity_does_not_pass_a_bare_swap_off_as_a_gain():
    model, ids = gpt2(), torch.randint(64, (3, 2, 8))
    model.name_or_path = "pretrained"
    converted = copy.deepcopy(model)
    with pytest.warns(actlab.SwapWarning, match="actlab.convert"):
        actlab.swap(model, "relu2")
    assert "likely broken" in repr(actlab.sparsity(copy.deepcopy(model).bfloat16(), ids[0]))
    model(ids[0], labels=ids[0]).loss.backward()
    torch.optim.Adam(model.parameters(), 1e-5).step()
    assert not actlab.sparsity(model, ids[0]).warnings
    assert not actlab.convert(converted, "relu2", list(ids), budget=0.02).warnings
    assert not actlab.sparsity(converted, ids[0]).warnings


def test_budgets():
    assert [parse_budget(each) for each in (90, "90", "90s", "1.5m", "2 h")] == [90, 90, 90, 90, 7200]
    for bad in (0, -1, True, math.nan, "1y"):
        with pytest.raises(actlab.UsageError):
            parse_budget(bad)


@pytest.mark.parametrize(
    ("first", "second", "rate", "verdict"),
    [
        (104, 119, 12, "Worth it"),
        (106, 100, 12, "Not worth it: perplexity rose by 6.0% on prose"),
        (100, 121, 12, "Not worth it: perplexity rose by 21.0% on code"),
        (100, 100, 10.2, "Not worth it: it runs at 1.02x"),
    ],
)
def test_the_verdict(first, second, rate, verdict):
    pairs = ("prose", first), ("code", second)
    quality = [Quality(name, "perplexity", 100, after, 0.1, 0, 0.8, 1000) for name, after in pairs]
    result = Conversion("relu2", ["act"], [], quality, Speed("tokens a second", 10, rate, "cpu"), 60, 1, 1)
    assert repr(result).splitlines()[-1].startswith(verdict)


@pytest.fixture
def command(tmp_path):
    """The command's arguments, for a tiny model in `source`."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "source")
    gpt2().save_pretrained(tmp_path / "source")
    (tmp_path / "text.txt").write_text(" ".join(map(str, torch.randint(64, (9000,)).tolist())))
    paths = [tmp_path / "source", "--data", tmp_path / "text.txt", "--out", tmp_path / "out"]
    return ["convert", *map(str, paths), "--budget", "0.1s", "--device", "cpu"]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_command_resumes_and_saves_what_transformers_loads(command, tmp_path, capsys, monkeypatch):
    source = contents(tmp_path / "source")
    with monkeypatch.context() as patch:
        patch.setattr("actlab.cli.convert._progress_lines", lambda: interrupt_at("distilling"))
        with pytest.raises(SystemExit, match="130"):
            main(command)
    assert "same command to resume" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--json"])
    printed = capsys.readouterr()
    assert "distilling" in printed.err
    assert "fitting" not in printed.err
    report, saved = json.loads(printed.out), contents(tmp_path / "out")
    assert report == json.loads(saved["conversion.json"])
    assert "conversion.checkpoint" not in saved
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded.config.activation_function == "relu2"
    zeros = actlab.sparsity(loaded, torch.randint(64, (16, 32))).zeros
    assert zeros == pytest.approx(report["quality"][0]["zeros_after"], abs=0.03)
    for out in ("out", "source", "source/inside"):
        with pytest.raises(SystemExit, match="2"):
            main([*command, "--out", str(tmp_path / out)])
        assert "Choose a new folder" in capsys.readouterr().err
    assert (contents(tmp_path / "source"), contents(tmp_path / "out")) == (source, saved)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, "pickles are never loaded"),
        ({"transformers_weights": "adapter_model.bin"}, "pickles are never loaded"),
        ({"attn_implementation": "flash_attention_2"}, "such code is never run"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "custom code"),
    ],
)
def test_the_command_runs_no_code_from_the_model(command, tmp_path, capsys, fields, message):
    source = tmp_path / "source"
    if fields is None:
        (source / "model.safetensors").rename(source / "pytorch_model.bin")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | (fields or {})))
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
