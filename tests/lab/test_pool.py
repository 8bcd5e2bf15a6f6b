"""Several workers on one machine."""

import os
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import actlab
from actlab.lab import local, progress
from actlab.lab.jobs import Job
from actlab.lab.pool import Pool
from actlab.lab.progress import Progress
from actlab.lab.sweep import blank
from actlab.results import Study


def job(arm, seed=0):
    return Job(replace(blank(arm, {}, {}, Study(), ""), seed=seed))


def finished(job):
    return replace(job.blank, status="finished", score=1.0, seconds=1.0)


class Fake:
    def __init__(self, starts=True, crashes_on=None):
        self.arms, self.starts, self.crashes_on = [], starts, crashes_on

    def start(self, runner):
        return self.future(self.starts, None)

    def submit(self, job, progress):
        self.arms.append(job.blank.arm)
        return self.future(job.blank.arm != self.crashes_on, finished(job))

    def future(self, fine, value):
        future = Future()
        future.set_result(value) if fine else future.set_exception(OSError("gone"))
        return future

    def stop(self):
        pass


def run(workers, arms, seeds):
    jobs = [job(arm, seed) for seed in range(seeds) for arm in arms]
    return [record for _, record in Pool(workers, None, Progress()).run(jobs, lambda blank: None)]


def test_an_arm_stays_on_its_worker():
    workers = [Fake() for _ in range(3)]
    assert len(run(workers, "abcdef", 5)) == 30
    assert [len(set(worker.arms)) for worker in workers] == [2, 2, 2]


def test_spare_workers_share_an_arm():
    workers = [Fake() for _ in range(4)]
    run(workers, "ab", 6)
    assert sorted("".join(worker.arms) for worker in workers) == ["aaa", "aaa", "bbb", "bbb"]


def test_a_run_that_always_kills_its_worker_becomes_an_error():
    records = run([Fake(crashes_on="b"), Fake(crashes_on="b")], "ab", 2)
    assert (
        sorted((record.arm, record.status) for record in records)
        == [("a", "finished")] * 2 + [("b", "error")] * 2
    )


def test_the_sweep_needs_only_one_worker_that_starts():
    assert len(run([Fake(starts=False), Fake()], "ab", 2)) == 4
    with pytest.raises(actlab.UsageError, match="No worker could start: gone"):
        run([Fake(starts=False), Fake(starts=False)], "ab", 2)


def test_processes_give_the_same_scores_as_one_even_when_one_dies(capfd):
    parent = os.getpid()

    def train(make_activation, seed, trial):
        print("from the function")
        trial.progress(0.5)
        if (
            os.getpid() != parent
            and seed == 1
            and make_activation.name == "gelu"
            and not Path("died").exists()
        ):
            Path("died").touch()
            os._exit(3)
        return make_activation()(torch.randn(32)).mean()

    spread = actlab.compare(["gelu", "relu2"], train=train, seeds=3, device="cpu", workers=2)
    out, err = capfd.readouterr()
    assert (out, err.count("from the function")) == ("", 7)
    assert "Lost a worker (its process ended with code 3)" in err
    alone = actlab.compare(["gelu", "relu2"], train=train, seeds=3, device="cpu")
    assert [record.score for record in spread.records] == [record.score for record in alone.records]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_ends_when_its_parent_is_killed(write, start, until):
    write(
        "slow.py", "import os, time\ndef train(make, seed): open(f'{os.getpid()}.pid', 'w'); time.sleep(300)"
    )
    parent = start("compare gelu --train slow.py:train --seeds 1 --device cpu --workers 2")
    [file] = until(lambda: list(Path().glob("*.pid")))
    assert int(file.stem) != parent.pid
    parent.kill()
    parent.communicate(timeout=60)  # the worker holds the same stderr, so this returns when it is gone


def test_a_function_that_cannot_travel_is_named():
    held = (number for number in range(2))
    with pytest.raises(actlab.UsageError, match=r"Cannot send your function.*generator"):
        actlab.compare(["gelu"], train=lambda make, seed: next(held), device="cpu", workers=2)


@pytest.mark.parametrize(
    ("visible", "cards"),
    [(None, ["0", "1"]), ("3, 1", ["3", "1"]), ("GPU-8f2a,GPU-11c0", ["GPU-8f2a", "GPU-11c0"])],
)
def test_each_gpu_gets_a_process_that_sees_it_alone(monkeypatch, visible, cards):
    monkeypatch.setattr(local, "local_devices", lambda name: ["cuda:0", "cuda:1"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    workers = local.local_workers(None, None)
    assert [(each.device, each.environment["CUDA_VISIBLE_DEVICES"]) for each in workers] == [
        ("cuda:0", c) for c in cards
    ]


@pytest.mark.gpu
def test_every_gpu_is_used():
    def train(make_activation, seed, trial):
        import time

        time.sleep(5)
        card = torch.cuda.get_device_properties(trial.device).uuid
        return float(int(str(card)[:8], 16) * make_activation()(torch.ones(1, device=trial.device).double()))

    count = torch.cuda.device_count()
    assert (
        len({record.score for record in actlab.compare(["relu"], train=train, seeds=3 * count).records})
        == count
    )


def test_time_remaining_reaches_a_pipe_during_the_first_run(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    shown, first = Progress(), job("<b>x</b>")
    shown.expect("<b>x</b>", 3)
    shown.started(first)
    for clock.now, share in [(6, 0.01), (60, 0.1), (66, 0.11)]:
        shown.advanced(first, share)
    clock.now = 600
    shown.finished(first, finished(first))
    assert capsys.readouterr().err.splitlines() == [
        "[0/3] <b>x</b>, seed 0 at 10%; about 29 min left",
        "[1/3] <b>x</b>, seed 0: 1 in 1.0 s; about 20 min left",
    ]
