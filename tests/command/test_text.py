"""Placeholders in a command, and scores in its output. No process is started."""

import json
import math
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import actlab
from actlab.tasks.command.scores import printed_values, stored_values
from actlab.tasks.command.template import fill, split_command


@pytest.mark.parametrize(
    ("metric", "text", "score"),
    [
        ("val loss", "step 5: train loss 2.1, val loss 1.93", 1.93),
        ("val loss", "val_loss=1.93", 1.93),
        ("val_loss", '{"val_loss": 1.93, "val_loss_ema": 7}', 1.93),
        ("eval_loss", "{'eval_loss': '1.93', 'eval_runtime': '0.1'}", 1.93),
        ("val loss", "val loss 2\nval loss 1.93, best val loss 1.5\nbest_val_loss=1.5", 1.93),
        ("best val loss", "best val loss 1.5, val loss 1.93", 1.5),
        ("loss", "loss 0.5 val_loss 0.7 val/loss 0.8 test loss 0.9 loss_scale 1024", 0.5),
        ("accuracy", "Test accuracy: 93.5%", 93.5),
        ("acc", "acc5 99 acc@5 99 final acc (%): 76.1.", 76.1),
        ("Acc@1", " * Acc@1 76.130 Acc@5 92.862", 76.13),
        ("val_acc", "│    val_acc    │    0.93    │", 0.93),
        ("loss", "\x1b[1;32mloss\x1b[0m: \x1b[36m-1.5e-03\x1b[0m", -1.5e-3),
        ("loss", "100%|██| 5/5 [00:01<00:00, 4.2it/s, loss=.25]", 0.25),
        ("loss", "loss: tensor(0.25, grad_fn=<Mean>)\nloss information saved", 0.25),
        ("loss", "loss: tensor([0.25], grad_fn=<Mean>)\nloss (500 images): 0.3\nloss: [0.9, 0.5]", 0.25),
        ("acc (500 images)", "acc (500 images): 0.9", 0.9),
        ("ppl", "ppl 1,234.5", 1234.5),
        ("val_loss", "val_loss=0.4\nsaved epoch=1-val_loss=0.32.ckpt", 0.4),
    ],
)
def test_the_score_is_the_last_number_after_the_name(metric, text, score):
    assert printed_values(text.splitlines(), metric)[-1] == score


@pytest.mark.parametrize("last", ["nan", "NaN,", "-inf", "nan.0", "tensor(nan)", "Infinity", "null"])
def test_a_last_value_that_is_not_finite_is_not_passed_over(last):
    assert not math.isfinite(printed_values(["loss 1.0", f"loss {last}"], "loss")[-1])


def test_a_name_that_could_mean_two_metrics_is_refused():
    with pytest.raises(actlab.UsageError, match="'train loss', 'val loss'"):
        printed_values(["train loss 1, val loss 2"], "loss")


@given(st.floats(allow_nan=False), st.sampled_from(["loss {}", "loss={!r},", '{{"loss": {:.17e}}}']))
def test_any_number_is_read_back(value, form):
    assert printed_values([form.format(value)], "loss") == [value]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"loss": 9, "val_loss": 1.5}, indent=2)),
        ("a.json", json.dumps({"val": {"loss": 1.5}, "train": {"loss": 9}})),
        ("a.json", json.dumps({"history": [{"val_loss": 3}, {"val_loss": 1.5}, {"loss": 9}]})),
        ("a.json", "1.5"),
        ("a.jsonl", '{"val_loss": 3}\n{"val_loss": 1.5}\n'),
        ("a.csv", "\ufeffstep,val_loss,loss\r\n1,3,\r\n2,1.5,\r\n3,,9\r\n"),
    ],
)
def test_a_score_file_gives_its_last_value(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert stored_values(tmp_path / name, "val_loss")[-1] == 1.5


@given(st.text())
def test_any_value_stays_one_word(value):
    assert fill(split_command("t --a {arm} --b={arm}"), {"arm": value, "seed": 1}) == [
        *("t", "--a", value, f"--b={value}")
    ]


def test_defaults_lengths_and_literal_braces():
    words = ["{lr=0.1}", "{wd=0}", "{budget*200}", '{"a": {"b": {seed}}}', "{{seed}}", "${seed}", "{}"]
    filled = fill(split_command(shlex.join(words)), {"seed": 3, "wd": 0.5, "budget": 0.333})
    assert filled == ["0.1", "0.5", "67", '{"a": {"b": 3}}', "{seed}", "${seed}", "{}"]


@pytest.mark.parametrize(
    ("arms", "run", "options", "message"),
    [
        (["gelu"], "python t.py --seed {sead}", {}, r"Did you mean \{seed\}"),
        (["gelu:lr=1"], "python t.py", {}, r"Add \{lr\}"),
        (["gelu", "relu:lr=1"], "python t.py {lr}", {}, r"no value for \{lr\}"),
        (["gelu"], "python t.py && python e.py", {}, "No shell"),
        (["gelu"], "python 't.py", {}, "closing quotation"),
        (["a;b"], "sh -c 'python t.py {arm}'", {}, "as code"),
        (["gelu"], "python t.py {lr}", {"tune": 2, "space": {"lr": (1, 2)}}, r"needs \{split\}"),
        (["gelu", "relu"], "python t.py", {"equal_time": True}, r"\{budget\*"),
        (["gelu"], "no-such-program", {}, "Cannot run"),
    ],
)
def test_a_mistake_in_the_command_is_named(arms, run, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(actlab.UsageError, match=message):
        actlab.compare(arms, run=run, **options)
