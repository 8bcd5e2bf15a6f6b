import csv
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import actlab
from actlab.tasks.base import Outcome
from actlab.tasks.registry import TASKS
from actlab.tasks.vision import task as vision

SEVEN = [
    "gelu",
    "relu2",
    "gelu:skip",
    "relu2:skip",
    "relu2:skip,alternate",
    "concat_relu2:skip,alternate",
    "sign_square:skip,alternate",
]


class FakeVision(actlab.Task):
    metric, lower_is_better, margin, tracked = "accuracy", False, 0.1, False

    def __init__(self, data="cifar10", preset="small", image_size=32, flip=True):
        self.given = {"data": data, "preset": preset, "image_size": image_size}

    def setup(self):
        return {"train_images": 50_000, "test_images": 10_000} | self.given

    def configure(self, activation, options):
        return {"formula": activation.name, **options}

    def run(self, activation, options, trial):
        self.trials.append(trial)
        if activation.name == "relu2" and "alternate" not in options:
            return Outcome(
                None, 0.1, reason="overflow", diagnosis={"text": "it grew"} if trial.diagnose else None
            )
        return Outcome(90 + trial.seed / 10, 1.0)


@pytest.fixture
def trials(monkeypatch):
    trials = []
    monkeypatch.setattr(FakeVision, "trials", trials, raising=False)
    monkeypatch.setitem(TASKS, "vision", FakeVision)
    return trials


def test_reproduce_shows_the_seven_rows_and_the_articles_comparisons(cli, trials):
    ran = cli("reproduce --quick --device cpu --json")
    assert [(arm["name"], arm["runs"]) for arm in ran.json["arms"]] == [(name, 3) for name in SEVEN]
    assert [arm["published"]["score"] for arm in ran.json["arms"]] == [
        94.09,
        10,
        92.93,
        10,
        92.64,
        91.72,
        92.46,
    ]
    pairs = [
        (SEVEN.index(each["arm"]) + 1, SEVEN.index(each["baseline"]) + 1) for each in ran.json["comparisons"]
    ]
    assert pairs == [(row, 1) for row in range(2, 8)] + [(5, 3), (6, 5), (7, 5)]
    assert "it grew" in str(ran.json["arms"][1]["diagnosis"])
    assert sum(not trial.diagnose for trial in trials) == 4  # two arms diverge, and each is replayed once
    assert ran.json["commands"] == ["actlab reproduce --quick --device cpu --json"]
    assert ran.code == 0
    assert Path(ran.err.split()[-1]) == Path("runs/reproduce-digits-tiny/report.html")
    assert len(list(Path("runs/reproduce-digits-tiny").glob("*.json"))) == 21


@pytest.mark.parametrize(
    ("options", "scaled"),
    [
        ({"preset": "reference"}, False),
        ({}, True),
        ({"preset": "reference", "data": "cifar100"}, True),
        ({"preset": "reference", "image_size": 24}, True),
        ({"preset": "reference", "flip": False}, True),
    ],
)
def test_only_the_real_thing_goes_without_a_note(trials, options, scaled):
    assert ("not the published experiment" in str(actlab.reproduce(rows=[1], seeds=1, **options))) == scaled


def test_rows_run_apart_are_reported_together(cli, trials):
    assert len(cli("reproduce --rows 5,3 --seeds 1 --out out --json").json["comparisons"]) == 1
    second = cli("reproduce --rows 1 --seeds 2 --out out --json").json
    assert [(arm["name"], arm["runs"]) for arm in second["arms"]] == [
        (SEVEN[0], 2),
        (SEVEN[2], 1),
        (SEVEN[4], 1),
    ]
    reported = cli("report out --json").json["arms"]
    assert [arm["name"] for arm in reported] == SEVEN
    assert ([arm for arm in reported if arm["runs"]], len(trials)) == (second["arms"], 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare gelu relu3", "Did you mean 'relu"),
        ("compare gelu relu2:skp", "Did you mean 'skip'"),
        ("compare gelu relu2:lr=fast", "takes a number"),
        ("compare gelu --preset smal", "Did you mean 'small'"),
        ("compare gelu --task visoin", "Did you mean 'vision'"),
        ("compare gelu --device gpu", "Unknown device"),
        ("compare gelu --seed 3", "--seeds"),
        ("compare gelu --seeds 0", "at least one"),
        ("compare gelu --budget soon", "such as 90s"),
        ("compare gelu --budget 5m --seeds 4", "one of the two"),
        ("compare gelu --format markdwn", "Did you mean 'markdown'"),
        ("report . --format latex --json", "Keep one"),
        ("judge nowhere.csv", "No such file"),
        ("judge own.py --csv ./own.py", "would overwrite"),
        ("compare gelu --lower-is-better", "your own"),
        ("compare gelu --equal-time", "at least one other arm"),
        ("compare gelu --tune 2 --space lrr=0.1:1", "Did you mean 'lr'"),
        ("compare gelu --tune 2 --space lr=1", "NAME=LOW:HIGH"),
        ("compare gelu --out own.py", "is a file"),
        ("compare gelu --csv .", "is a folder"),
        ("compare gelu --train own.py", "file.py:function"),
        ("compare gelu --train onw.py:train", "Did you mean 'own.py'"),
        ("compare gelu --train own.py:trian", "Did you mean 'train'"),
        ("train gelu:skp", "Did you mean 'skip'"),
        ("reproduce --rows 8", "1 to 7"),
        ("reproduce --rows first", "such as 1,5"),
        ("reproduce --quick --data cifar10", "--quick means"),
        ("report .", "holds no runs"),
        ("report nowhere", "No such results folder"),
    ],
)
def test_a_mistake_exits_2_before_any_data_is_loaded(cli, write, monkeypatch, line, message):
    write("own.py", "def train(make_activation, seed): return 1")
    monkeypatch.setattr(vision, "load_images", lambda *arguments: pytest.fail("data was loaded"))
    ran = cli(line)
    assert (ran.code, ran.out) == (2, "")
    assert message in ran.err
    assert not Path("runs").exists()


def test_stdout_holds_the_result_alone_and_an_error_exits_1(cli, write):
    noisy = "import os\nprint('a')\ndef train(make, seed): print('b'); os.write(1, b'c'); return 1 / seed"
    write("own.py", noisy)
    line = "compare gelu --train own.py:train --seeds 2 --device cpu --json --csv new/runs.csv --metric loss"
    ran = cli(line)
    assert (ran.code, ran.json["metric"], ran.json["comparisons"]) == (1, "loss", [])
    rows = csv.DictReader(Path("new/runs.csv").read_text().splitlines())
    assert [(row["seed"], row["status"]) for row in rows] == [("0", "error"), ("1", "finished")]
    assert "Reused" not in cli(line).err
    assert len(list(Path("runs").iterdir())) == 2


def test_train_saves_weights_that_load_and_are_not_overwritten_silently(cli):
    line = "train gelu:epochs=0.5 --data digits --device cpu --out net --json"
    [arm] = cli(line).json["arms"]
    assert (arm["runs"], arm["diverged"]) == (1, 0)
    first = Path("net/weights.pt").read_bytes()
    assert isinstance(actlab.load("net"), torch.nn.Module)

    refused = cli(f"{line} --seed 1")
    assert (refused.code, Path("net/weights.pt").read_bytes()) == (2, first)
    assert "--overwrite" in refused.err
    assert cli(f"{line} --seed 1 --overwrite").code == 0
    assert Path("net/weights.pt").read_bytes() != first


def test_weights_and_report_come_from_the_same_run_after_an_overwrite_that_diverges(cli):
    def folder():
        return {file.name: file.read_bytes() for file in Path("net").iterdir()}

    settings = {"data": "digits", "device": "cpu", "out": "net", "overwrite": True}
    actlab.train("gelu:epochs=0.2", seed=1, **settings)
    kept = actlab.train("gelu:epochs=0.2", **settings)
    before = folder()
    assert actlab.train("relu2:head_lr=1000", **settings).arms[0].diverged == 1
    assert folder() == before
    assert [run.score for run in actlab.report("net").records] == [kept.records[0].score]
    [elsewhere] = Path("runs").iterdir()
    assert actlab.report(elsewhere).arms[0].diverged == 1


@pytest.mark.parametrize("command", ["compare", "reproduce", "train", "report", "judge"])
def test_a_command_and_its_python_call_have_the_same_options(cli, command):
    flags = set(re.findall(r"^  --([\w-]+)", cli(f"{command} --help").out, re.MULTILINE))
    flags -= {"json", "csv", "format"}
    parameters = inspect.signature(getattr(actlab, command)).parameters.values()
    assert flags == {p.name.replace("_", "-") for p in parameters if p.kind == p.KEYWORD_ONLY}


def test_judge_gives_the_python_calls_result_in_any_format(cli, write):
    rows = [f"{arm},{n},{n + gap + n % 2 / 100}" for arm, gap in (("a", 0), ("b", 1)) for n in range(6)]
    write("runs.csv", "\n".join(["kind,repeat,cost", *rows]))
    line = "judge runs.csv --arm kind --seed repeat --metric cost --baseline b --margin 0.1"
    options = {"arm": "kind", "seed": "repeat", "metric": "cost", "baseline": "b", "margin": 0.1}
    for flag, lower, verdict in (
        ("--lower-is-better", True, "better"),
        ("--higher-is-better", False, "worse"),
    ):
        result = actlab.judge("runs.csv", lower_is_better=lower, **options)
        assert cli(f"{line} {flag} --json").json["comparisons"][0]["verdict"] == verdict
        assert cli(f"{line} {flag} --format latex").out.strip() == result.to_latex().strip()


def test_report_prints_markdown(cli, trials):
    cli("compare gelu relu --seeds 2 --out out")
    assert cli("report out --format markdown").out.strip() == actlab.report("out").to_markdown().strip()


def test_bench_has_a_python_call():
    from actlab.tools.bench import bench

    assert actlab.bench is bench


def test_a_misspelt_keyword_is_named():
    with pytest.raises(actlab.UsageError, match="Did you mean 'seeds'"):
        actlab.compare(["gelu"], seed=3)


def test_list_names_what_commands_accept(cli):
    listed = cli("list --json").json
    assert {"relu2", "tiny", "digits"} <= {name for section in listed.values() for name in section}
    assert all(name in cli("list").out for name in listed["presets"])
    assert actlab.list() == listed


@pytest.mark.parametrize(
    ("line", "absent"),
    [
        ("--help", "numpy"),
        ("report out --format latex", "torch"),
        ("judge runs.csv --format markdown", "torch"),
    ],
)
def test_light_commands_stay_light(line, absent):
    actlab.compare(["gelu", "relu2"], train=lambda make, seed: make()(torch.randn(())), seeds=2, out="out")
    Path("runs.csv").write_text("arm,seed,loss\na,0,1\nb,0,2\n")
    command = [sys.executable, "-X", "importtime", "-m", "actlab", *line.split()]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in ran.stderr.splitlines()}
    assert "typer" in imported
    assert absent not in imported


def test_a_renamed_data_folder_keeps_its_runs(cli, trials):
    cli("compare gelu --data before --seeds 2 --out out")
    assert cli("compare gelu --data after --seeds 3 --out out --json").json["setup"]["data"] == "after"
    assert len(trials) == 3
    assert cli("report out --json").json["arms"][0]["runs"] == 3


def test_a_report_on_a_stopped_sweep_shows_the_arms_that_have_not_run(cli, trials):
    cli("compare gelu relu silu --seeds 2 --out out")
    for file in Path("out").glob("gelu-*.json"):
        file.unlink()
    found = cli("report out --json").json
    assert [(arm["name"], arm["runs"]) for arm in found["arms"]] == [("gelu", 0), ("relu", 2), ("silu", 2)]
    assert "gelu has no runs yet, so relu is the baseline." in found["notes"]


def test_a_csv_path_with_a_tilde_makes_no_folder_of_that_name(cli, write, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    write("one.py", "def train(make_activation, seed): return 1")
    assert cli("compare gelu --train one.py:train --seeds 1 --csv=~/new/runs.csv").code == 0
    assert (tmp_path / "home" / "new" / "runs.csv").is_file()
    assert not (tmp_path / "~").exists()


def test_a_users_objects_are_finalised_at_exit_although_pytorchs_are_frozen(write, tmp_path):
    write(
        "mine.py",
        """
        import gc, torch

        class Log:
            def __init__(self):
                self.itself, self.lines = self, []

            def __del__(self, open=open):
                with open("log.txt", "w") as file:
                    file.write(" ".join(self.lines))

        log = Log()

        def train(make_activation, seed):
            log.lines.append(f"frozen={gc.get_freeze_count() > 10_000}")
            return make_activation()(torch.rand(()))
        """,
    )
    line = "-m actlab compare gelu --train mine.py:train --seeds 2 --device cpu --out runs"
    subprocess.run([sys.executable, *line.split()], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "log.txt").read_text() == "frozen=True frozen=True"
