"""Several workers on one machine."""

import json
import os
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import actlab
from actlab.lab import progress
from actlab.lab.progress import Progress
from actlab.lab.settings import Settings
from actlab.lab.spec import RunSpec
from actlab.lab.store import Store
from actlab.lab.sweep import Sweep
from actlab.lab.workers import local, runner
from actlab.lab.workers.pool import Pool


def job(arm, seed=0):
    return RunSpec(arm, {}, {}, seed=seed)


def finished(spec):
    return spec.record("finished", score=1.0, seconds=1.0)


def sweep(workers):
    shown = Progress()
    return Sweep(Store(None), Pool(workers, None, shown, by_arm=True), shown)


class Fake:
    def __init__(self, starts=True, crashes_on=None):
        self.arms, self.starts, self.crashes_on = [], starts, crashes_on

    def start(self, runner):
        return self.future(self.starts, None)

    def submit(self, job, progress):
        self.arms.append(job.arm)
        return self.future(job.arm != self.crashes_on, runner.Reply(finished(job)))

    def future(self, fine, value):
        future = Future()
        future.set_result(value) if fine else future.set_exception(OSError("gone"))
        return future

    def stop(self):
        pass


def run(workers, arms, seeds):
    jobs = [job(arm, seed) for seed in range(seeds) for arm in arms]
    return sweep(workers).run(jobs)


def test_a_worker_whose_gpu_has_failed_is_replaced(monkeypatch):
    def train(make_activation, seed):
        if seed == 0:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return os.getpid()

    def synchronize(device):
        raise RuntimeError("CUDA error: device-side assert triggered")

    has_failed = runner._has_failed
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(runner, "_has_failed", lambda device: has_failed("cuda"))
    failed, later = actlab.compare(["gelu"], train=train, seeds=2, device="cpu").records
    assert (failed.status, later.status) == ("error", "finished")
    assert later.score != os.getpid()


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
    ("hip", "visible", "cards"),
    [
        (None, {}, ["0", "1"]),
        (None, {"CUDA": "3, 1"}, ["3", "1"]),
        (None, {"CUDA": "GPU-8f2a,GPU-11c0"}, ["GPU-8f2a", "GPU-11c0"]),
        ("7.0", {"CUDA": "4,5"}, ["4", "5"]),
        ("7.0", {"CUDA": "4,5", "HIP": "2,3"}, ["2", "3"]),
    ],
)
def test_each_gpu_gets_a_process_that_sees_it_alone(monkeypatch, hip, visible, cards):
    monkeypatch.setattr(local, "local_devices", lambda name: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in ("CUDA", "HIP"):
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", visible.get(name, ""))
    names = ["CUDA_VISIBLE_DEVICES"] + ["HIP_VISIBLE_DEVICES"] * bool(hip)
    workers = local.local_workers(Settings()).workers
    assert [each.environment() for each in workers] == [dict.fromkeys(names, card) for card in cards]


@pytest.mark.gpu
def test_runs_go_on_after_a_device_side_assert(write, start):
    code = "import torch\ndef train(make, seed): return torch.ones(2).cuda()[torch.tensor([seed]).cuda() - 3]"
    write("bad.py", code)
    out, _ = start("compare gelu --train bad.py:train --seeds 3 --device cuda:0 --json").communicate()
    [arm] = json.loads(out)["arms"]
    assert (arm["errors"], arm["scores"]) == (1, [1, 1])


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
