"""How a built-in task's runs share a processor."""

from pathlib import Path

import pytest

import actlab
from actlab.lab.spec import RunSpec
from actlab.lab.workers import cores
from actlab.results import Record, Study, summarise

RECIPE = {"width": 128, "layers": 3, "expansion": 4, "batch": 32, "context": 64}


@pytest.mark.parametrize(
    ("preset", "count", "gigabytes", "arms", "seeds", "shares"),
    [
        ("small", 4, 64, 2, 3, (4, 1)),
        ("small", 16, 64, 2, 3, (8, 2)),
        ("small", 16, 64, 1, 1, (1, 16)),
        ("small", 16, 10, 7, 3, (4, 4)),
        ("small", 16, 1, 7, 3, (1, 16)),
        ("tiny", 4, 64, 2, 3, (1, 4)),
    ],
)
def test_runs_share_the_cores_within_the_memory(monkeypatch, preset, count, gigabytes, arms, seeds, shares):
    monkeypatch.setattr(cores, "usable_cores", lambda: count)
    monkeypatch.setattr(cores, "total_memory", lambda: gigabytes << 30)
    specs = [RunSpec("gelu", {"task": "text", "preset": preset}, {"recipe": RECIPE})] * arms
    assert cores.share_cores(specs, seeds, None) == shares


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_the_memory_limit_of_any_enclosing_cgroup_counts(line, file):
    Path("own").write_text(line)
    for name, text in {"job/step/memory.max": "max\n", file: "12345\n"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert cores.total_memory(Path(), Path("own")) == 12345


def test_a_resumed_comparison_keeps_its_threads_and_its_scores(monkeypatch, capsys):
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    monkeypatch.setattr(cores, "total_memory", lambda: 64 << 30)
    options = {"data": "digits", "preset": "small", "device": "cpu", "seeds": 2, "out": "out"}
    arm = "gelu:epochs=0.3,batch=100,views=1,width1=16,width2=16,width3=16"
    whole = actlab.compare([arm], **options)
    next(Path("out").glob("*-test-1-*.json")).unlink()
    resumed = actlab.compare([arm], **options)
    assert capsys.readouterr().err.count("on 2 cpu workers") == 2
    assert [run.score for run in resumed.records] == [run.score for run in whole.records]
    [hardware] = resumed.hardware
    assert ", 1 of " in hardware


def test_times_are_compared_only_on_the_same_threads():
    def ratio(*runs):
        records = [Record(arm, n, "test", "finished", n, time, hardware=on) for arm, n, time, on in runs]
        return summarise(records, Study(("a", "b"))).comparisons[0].time_ratio

    assert ratio(("a", 0, 1.0, "2 threads"), ("b", 0, 2.0, "1 thread")) is None
    one_thread = ("a", 1, 2.0, "1 thread"), ("b", 0, 2.0, "1 thread"), ("b", 1, 2.0, "1 thread")
    assert ratio(("a", 0, 1.0, "2 threads"), *one_thread) == 1
