"""A real Ray cluster of two nodes, on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import actlab
from actlab.lab.plan import TaskChoice
from actlab.lab.settings import Settings
from actlab.lab.workers import cluster as ray_cluster
from actlab.tasks.devices import has_bf16

TRAINER = """
    import os, time
    from pathlib import Path
    import torch
    from scoring import score

    def train(make_activation, seed):
        if (node := os.environ.get("TEST_NODE")) and not Path("go").exists():
            Path(f"{node}.busy").touch()
            while node == "second" or not Path("go").exists():
                time.sleep(0.05)
        return score(make_activation()(torch.randn(64)))
"""


@pytest.fixture
def cluster():
    if not find_spec("ray") or sys.platform == "win32":
        pytest.skip("needs Ray, which has no clusters on Windows")
    # A short path, as the sockets in it have a limit on their length.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Without this Ray swaps 127.0.0.1 for the address that routes to a public name server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "300",
        }
        command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, cwd=home, **pipes) as nodes:

            def kill_second():
                print(file=nodes.stdin, flush=True)
                assert nodes.stdout.readline() == "killed\n"

            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, kill_second, environment


def test_a_sweep_that_loses_a_node_ends_with_the_scores_of_an_unbroken_one(cluster, write, start, until, cli):
    address, kill_second, environment = cluster
    Path("code").mkdir()
    write("code/trainer.py", TRAINER)
    write("code/scoring.py", "def score(y): return y.mean()")
    line = "compare gelu relu2 --train code/trainer.py:train --json"
    text = start(f"compare gelu --task text --preset tiny --seeds 1 --json --ray {address}", env=environment)
    out, err = text.communicate(timeout=180)
    assert text.returncode == 0, err
    assert json.loads(out)["setup"]["precision"] == ("bf16" if has_bf16("cpu") else "fp32")

    sweep = start(f"{line} --ray {address} --out broken", env=environment)
    until(lambda: len(list(Path().glob("*.busy"))) == 2 or sweep.poll() is not None)
    kill_second()
    Path("go").touch()
    out, err = sweep.communicate(timeout=180)

    assert sweep.returncode == 0, err
    assert "2 cpu workers" in err
    assert "Lost a worker" in err
    unbroken = cli(f"{line} --device cpu").json
    assert len(list(Path("broken").glob("*.json"))) == sum(arm["runs"] for arm in unbroken["arms"]) > 6
    assert [arm["scores"] for arm in json.loads(out)["arms"]] == [arm["scores"] for arm in unbroken["arms"]]


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_a_wrong_address_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with pytest.raises(actlab.UsageError, match="HOST:PORT"):
        actlab.compare(["gelu"], ray="local")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        with pytest.raises(actlab.UsageError, match=r"No Ray cluster answers.*token"):
            actlab.compare(["gelu"], ray=f"127.0.0.1:{ours.getsockname()[1]}")
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.parametrize(
    ("device", "count", "kind", "shares"),
    [
        (None, None, "cuda", [(8, 1)] * 2),
        ("cpu", None, "cpu", [(16, 0), (4, 0)]),
        ("cpu", 2, "cpu", [(8, 0), (8, 0), (2, 0), (2, 0)]),
    ],
)
def test_a_cluster_gets_a_worker_for_each_gpu_or_else_for_each_node(device, count, kind, shares):
    team = ray_cluster._team({"a": {"CPU": 4.0}, "b": {"CPU": 16.0, "GPU": 2.0}, "c": {}}, device, count)
    assert (team.device, [(worker.cores, worker.gpus) for worker in team.workers]) == (kind, shares)


@pytest.mark.parametrize(("answer", "precision"), [(True, "bf16"), (False, "fp32")])
def test_the_workers_decide_the_precision_where_the_head_has_no_gpu(monkeypatch, answer, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: pytest.fail("the head was asked"))
    choice = TaskChoice(Settings(task="text", preset="tiny"), [])
    with choice.load([], "cuda", lambda: answer) as plan:
        assert plan.setup["precision"] == precision


def test_without_ray_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(ray_cluster, "find_spec", lambda name: None)
    with pytest.raises(actlab.UsageError, match=r"needs Ray 2\.61.*pip install"):
        actlab.compare(["gelu"], ray="auto")
