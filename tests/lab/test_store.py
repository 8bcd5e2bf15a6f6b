"""Resuming, merging and reporting."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import actlab

ARMS = ["gelu", "relu2"]


@pytest.fixture
def train():
    def train(make_activation, seed):
        train.calls.append((make_activation.name, seed))
        return len(make_activation.name) + seed / 10

    train.calls = []
    return train


def files(folder="out"):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(folder).glob("*.json")}


def scores(result):
    return {arm["name"]: arm["scores"] for arm in result.to_dict()["arms"]}


def test_more_seeds_and_arms_add_only_those(train, capsys):
    actlab.compare(ARMS, train=train, seeds=2, out="out")
    before, train.calls = files(), []
    actlab.compare([*ARMS, "elu"], train=train, seeds=3, out="out")
    assert sorted(train.calls) == [("elu", 0), ("elu", 1), ("elu", 2), ("gelu", 2), ("relu2", 2)]
    assert "Reused 4 stored runs; 5 to do" in capsys.readouterr().err
    assert before.items() < files().items()
    assert len(files()) == 9


def test_stale_runs_are_kept_but_not_reused_and_the_report_follows_the_last_command(write):
    def compare(power, tag=None):
        write("mine.py", f"def f(x): return x ** {power}")
        return actlab.compare(["gelu", "mine.py:f"], train=train, seeds=1, out="out", tag=tag)

    def train(make_activation, seed):
        import torch

        return make_activation()(torch.tensor(2.0))

    for power, stored in [(2, 2), (3, 3), (2, 3)]:
        assert scores(compare(power))["mine.py:f"] == [2**power]
        assert scores(actlab.report("out"))["mine.py:f"] == [2**power]
        assert len(files()) == stored
    assert "1 run of mine.py:f with an earlier formula" in actlab.report("out").study.notes[0]

    compare(4, tag="new data")
    result = actlab.report("out")
    assert (len(result.records), result.study.notes) == (2, ("Left out: 3 runs made with a different tag.",))


def test_the_report_keeps_the_latest_margin_and_baseline(train):
    actlab.compare(ARMS, train=train, seeds=3, out="out")
    again = actlab.compare(ARMS, train=train, seeds=3, out="out", margin=50, baseline="relu2")
    assert again.comparisons[0].verdict == "equivalent"
    assert actlab.report("out").to_dict() == again.to_dict()
    assert actlab.report("out", baseline="gelu", margin=0).comparisons[0].arm == "relu2"


@pytest.mark.parametrize("target", ["a", "a/b"])
def test_folders_merge_by_copying(train, target):
    actlab.compare(ARMS, train=train, seeds=[0, 1], out="a")
    actlab.compare(ARMS, train=train, seeds=[1, 2], out="b")
    actlab.compare(["concat_relu"], train=train, seeds=3, out="c")
    for other in "bc":
        shutil.copytree(other, target, dirs_exist_ok=True)
    merged, train.calls = actlab.report("a"), []
    assert scores(merged) == scores(actlab.compare([*ARMS, "concat_relu"], train=train, seeds=3, out="a"))
    assert (merged.study.baseline, train.calls) == ("gelu", [])


def test_a_damaged_file_is_named_kept_and_run_again(train):
    whole = actlab.compare(ARMS, train=train, seeds=2, out="out")
    damaged = min(Path("out").glob("*.json"))
    damaged.write_text('{"arm": "ge')
    assert damaged.name in actlab.report("out").study.notes[0]
    for _ in range(2):
        assert scores(actlab.compare(ARMS, train=train, seeds=2, out="out")) == scores(whole)
    assert (damaged.read_text(), len(train.calls)) == ('{"arm": "ge', 5)


def test_a_later_format_is_not_mistaken_for_damage(train):
    actlab.compare(ARMS, train=train, seeds=1, out="out")
    Path("out/later.json").write_text('{"format": 999}')
    with pytest.raises(actlab.UsageError, match=r"later\.json.*Upgrade"):
        actlab.report("out")


def test_a_full_disk_leaves_only_whole_runs(train, monkeypatch):
    def fsync(descriptor):
        if len(train.calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(actlab.UsageError, match=r"No space left.*Free some space"):
        actlab.compare(ARMS, train=train, seeds=2, out="out")
    assert [file.suffix for file in Path("out").iterdir()] == [".json"] * 2
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    actlab.compare(ARMS, train=train, seeds=2, out="out")
    assert (len(train.calls), len(files())) == (5, 4)


def test_a_page_that_cannot_be_written_does_not_cost_the_table(train, cli):
    actlab.compare(ARMS, train=train, seeds=1, out="out")
    Path("out/report.html").unlink()
    Path("out/report.html").mkdir()
    ran = cli("report out")
    assert "relu2" in ran.out
    assert "report.html is not up to date" in ran.err


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_first_of_two_writers_wins(monkeypatch, hard_links):
    calls = []
    monkeypatch.setattr(sys, "calls", calls, raising=False)  # Where it is no part of the function's state.

    def train(make_activation, seed):
        sys.calls.append(seed)
        if len(sys.calls) == 1:  # a second sweep overtakes this one
            actlab.compare(["gelu"], train=train, seeds=2, out="out")
            return -1
        return seed

    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert scores(actlab.compare(["gelu"], train=train, seeds=2, out="out")) == {"gelu": [0, 1]}
    assert (calls, len(files())) == ([0, 0, 1], 2)


GATED = """
    import os, time, torch
    from pathlib import Path

    def train(make_activation, seed):
        if seed == 1 and not Path("go").exists():
            Path(f"{os.getpid()}.waiting").touch()
            while not Path("go").exists():
                time.sleep(0.02)
        return make_activation()(torch.randn(32)).mean()
"""
LINE = "compare gelu relu2 --train gated.py:train --seeds 20 --device cpu --json --out"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_kills_and_rivals_on_one_folder_end_with_the_scores_of_an_unbroken_sweep(write, start, until, cli):
    write("gated.py", GATED)
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    killed, interrupted, *rivals = (start(f"{LINE} out", **interruptible) for _ in range(4))
    until(lambda: len(list(Path().glob("*.waiting"))) == 4)
    killed.kill()
    interrupted.send_signal(signal.SIGINT)
    assert "run the same command" in interrupted.communicate(timeout=20)[1]
    assert interrupted.returncode == 130
    survivors = files()
    assert len(survivors) == 2

    Path("go").touch()
    results = [json.loads(rival.communicate()[0]) for rival in rivals]
    assert survivors.items() < files().items()
    assert len(files()) == 40
    results += [cli(f"{LINE} out").json, cli(f"{LINE} unbroken").json]
    assert len({str([arm["scores"] for arm in result["arms"]]) for result in results}) == 1
