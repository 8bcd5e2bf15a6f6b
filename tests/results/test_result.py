import csv
import subprocess
import sys
from dataclasses import replace
from math import nan

import pytest
from rich.cells import cell_len
from rich.console import Console

from actlab import judge
from actlab.results import Study, summarise

TRACEBACK = "Traceback (most recent call last):\n  File \"train.py\", line 3\nKeyError: 'lr'\n"


def line_of(result, start):
    return next(line for line in str(result).splitlines() if line.startswith(start))


def test_the_dict_keeps_its_contract(runs):
    records = runs("gelu", [94.0, 94.5, 95.0]) + runs("relu2", [nan] * 3, diagnosis={"text": "It overflows."})
    found = summarise(records, Study(["gelu", "relu2"], metric="accuracy")).to_dict()
    assert found["metric"] == "accuracy"
    fields = ["name", "runs", "diverged", "mean", "ci95", "scores", "seconds", "diagnosis"]
    assert [[arm[name] for name in fields] for arm in found["arms"]] == [
        ["gelu", 3, 0, 94.5, pytest.approx([93.258, 95.742], abs=1e-3), [94.0, 94.5, 95.0], 2.0, None],
        ["relu2", 3, 3, None, None, [None] * 3, None, "It overflows."],
    ]
    expected = {"arm": "relu2", "baseline": "gelu", "difference": None, "ci95": None, "verdict": "worse"}
    assert found["comparisons"][0].items() >= expected.items()
    assert found["setup"]["preset"] == "small"
    assert "fixed test set" in found["interval_covers"]


def test_diverged_runs_and_compiling_add_no_time(runs):
    result = summarise(runs("gelu", [90.0, nan, nan], compile_seconds=7.0), Study())
    assert (result.arms[0].seconds, result.arms[0].compile_seconds) == (2.0, 21.0)
    assert "21.0 s" in str(result)
    assert "NaN at step 3" in str(result)


def test_errors_are_counted_apart(runs):
    result = summarise(runs("gelu", [90.0, nan, TRACEBACK]), Study())
    arm = result.to_dict()["arms"][0]
    assert (arm["runs"], arm["diverged"], arm["errors"], arm["scores"]) == (2, 1, 1, [90.0, None])
    assert arm["tracebacks"] == [{"seed": 2, "traceback": TRACEBACK}]
    assert "1 run raised KeyError: 'lr'" in str(result)
    assert "train.py" not in str(result)


def test_pairs_and_equal_time_share_one_correction(runs):
    records = runs("a", [1.0, 2, 3]) + runs("b", [2.0, 3, 4]) + runs("c", [3.0, 4, 5])
    alone = summarise(records, Study())
    paired = summarise(records, Study(pairs=[("c", "b"), ("b", "a")]))
    timed = summarise(records + runs("b", [4.0, 5, 6], "equal_time", budget=1.5), Study())
    assert [(one.arm, one.baseline) for one in paired.comparisons] == [("b", "a"), ("c", "a"), ("c", "b")]
    assert alone.comparisons[0].ci95[1] < paired.comparisons[0].ci95[1] == timed.comparisons[0].ci95[1]
    assert timed.arms[1].mean == 3
    assert timed.to_dict()["equal_time"]["comparisons"][0]["difference"] == 3
    assert "1.50x" in str(timed)


def test_validation_scores_reach_no_verdict(runs):
    records = runs("a", [1.0, 2, 3], tuned={"lr": 0.25}) + runs("b", [2.0, 3, 4], tuned={"lr": 0.5})
    search = [run for arm in "ab" for lr in (0.25, 0.5) for run in runs(arm, [lr], "tune", tuned={"lr": lr})]
    result = summarise(records + search, Study())
    assert result.comparisons == summarise(records, Study()).comparisons
    assert result.to_dict()["tuning_runs"] == {"a": 2, "b": 2}
    assert "lr=0.25" in str(result)
    assert "not of equal size" not in str(result)
    assert "not of equal size" in str(summarise(records + search[1:], Study()))


def test_a_killed_sweep_shows_the_arm_it_never_reached(runs):
    result = summarise(runs("gelu", [1.0, 2]), Study(["gelu", "relu2"]))
    assert "no runs yet" in line_of(result, "relu2")
    assert result.comparisons[0].verdict == "inconclusive"
    assert "no runs yet" in str(summarise([], Study(["gelu"])))


def test_a_seed_counts_once(runs):
    records = runs("a", [1.0, 2.0], created="2")
    copies = runs("a", [5.0, 5.0], created="3") + runs("a", [TRACEBACK], created="1")
    assert summarise(copies + records, Study()).arms[0].values == [1.0, 2.0]


def test_mixed_hardware_is_said(runs):
    one, two = runs("a", [1.0, 2.0], hardware="H100")
    assert "mix hardware" not in str(summarise([one, two], Study()))
    assert "mix hardware: H100; A100" in str(summarise([one, replace(two, hardware="A100")], Study()))


def test_the_published_table_fits_80_columns(runs):
    long = "concat_relu2:skip,alternate"
    study = Study(
        metric="accuracy",
        notes=["This is a scaled-down run."],
        published={long: {"score": 91.72, "seconds": "9.7-10.3"}},
    )
    result = summarise(runs("gelu", [94.0, 94.5, 95.0]) + runs(long, [91.0, 91.25, 91.5]), study)
    assert line_of(result, long).split() == [
        long,
        "91.25",
        "±",
        "0.62",
        "0/3",
        "2.00",
        "91.72",
        "(9.7-10.3",
        "s)",
    ]
    assert max(map(cell_len, str(result).splitlines())) <= 80
    for words in ("scaled-down", "preset small", "10,000 training images", "400 test images", "Two files"):
        assert words in str(result)


@pytest.mark.parametrize(
    ("scale", "shown"), [(1e-3, "0.002000"), (1, "2.000"), (1e4, "20000"), (1e-12, "2e-12")]
)
def test_small_and_large_scores_keep_their_digits(scale, shown):
    assert line_of(judge({"x": [scale, 2 * scale, 3 * scale]}), "x").split()[1] == shown


def test_names_stay_text_in_the_terminal():
    names = ["[bold]x[/bold]", "<b>x</b>", ":smile:", "日本語", "[/]"]
    result = judge({name: [1, 2] for name in [*names, "\x1b[2Jwipe"]}, metric="[red]loss")
    console = Console(width=80)
    with console.capture() as captured:
        console.print(result)
    for text in (str(result), repr(result), captured.get()):
        assert all(name in text for name in [*names, "[red]loss", r"\x1b[2Jwipe"])
        assert "\x1b[2J" not in text


def test_csv_has_one_row_a_run_and_no_formula(runs, tmp_path):
    records = runs("=1+1", [-1.5, nan, "x\n@SUM(A1)"]) + runs('日本語,"a"', [3.0], "tune", tuned={"lr": 0.1})
    with summarise(records, Study()).to_csv(tmp_path / "new" / "runs.csv").open(encoding="utf-8") as file:
        rows = [
            [row[name] for name in ("arm", "status", "score", "reason", "tuned_lr")]
            for row in csv.DictReader(file)
        ]
    assert rows == [
        ["'=1+1", "finished", "-1.5", "", ""],
        ["'=1+1", "diverged", "", "NaN at step 3", ""],
        ["'=1+1", "error", "", "'@SUM(A1)", ""],
        ['日本語,"a"', "finished", "3.0", "", "0.1"],
    ]


def test_results_never_import_torch(tmp_path):
    program = """
import sys, actlab
result = actlab.judge({"a": [1, 2], "b": [2, 3]})
str(result), result.to_dict(), result.to_html(sys.argv[1])
assert not {"torch", "scipy.stats"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "report.html"], check=True)


def test_two_seeds_show_a_difference_without_an_interval_that_says_nothing():
    result = judge({"gelu": [90.0, 96.0], "relu2": [80.0, 94.0]})
    [line] = [line for line in str(result).splitlines() if "inconclusive" in line]
    assert line.split()[:3] == ["relu2", "-6.00", "inconclusive"]
    assert "too few finished runs" in str(result)
    assert result.to_dict()["comparisons"][0]["ci95"][1] > 100


def test_two_seeds_that_decide_keep_their_interval():
    result = judge({"gelu": [90.0, 90.01], "relu2": [10.0, 10.01]})
    [line] = [line for line in str(result).splitlines() if line.startswith("relu2") and "worse" in line]
    assert "±" in line
    assert "too few finished runs" not in str(result)
