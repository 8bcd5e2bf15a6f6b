"""Scripts that do not import torch, and so start at once."""

import json
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

import actlab
from actlab.data.own_output import is_own_output

PRINTS = "import random; print('loss', random.random())"


def test_an_arm_and_a_path_reach_the_script_as_plain_arguments(compare):
    arm, path = """it's "x"; touch gone $(id) {seed}""", "my data/a;'b\".txt"
    Path("my train.py").write_text("import json, sys; print(json.dumps(sys.argv[1:])); print('loss 1')")
    compare([arm + ":note=a b"], run=[sys.executable, "my train.py", "{arm}", path, "--n={note}", "{seed}"])
    [log] = Path("out/logs").glob("*.log")
    assert is_own_output(log.read_bytes())
    assert json.loads(log.read_text().splitlines()[1]) == [arm, path, "--n=a b", "0"]


@pytest.mark.parametrize(
    ("arm", "script", "message"),
    [
        ("original", "print('val_loss 1.5')", r"(?s)no number after 'loss'.*'val_loss'.*val_loss 1\.5"),
        ("original", "import missing", r"(?s)exit code 1.*No module named 'missing'"),
        ("relu2", PRINTS, "Nothing in the script was changed.*trained no"),
    ],
)
def test_a_useless_script_stops_after_one_run(compare, arm, script, message):
    with pytest.raises(actlab.UsageError, match=message):
        compare([arm], script, seeds=3)
    assert len(list(Path("out/logs").glob("*.log"))) == 1


def test_nan_is_a_divergence_and_a_crash_is_no_score(compare):
    script = """
        import sys
        print("loss 2.0", end="\\r")
        print("loss", {"0": 1.0, "1": "nan"}.get(sys.argv[1], 1.5), file=sys.stderr)
        assert sys.argv[1] != "2"
    """
    compare(["original"], script, "{seed}", seeds=3)
    runs = [json.loads(file.read_text()) for file in sorted(Path("out").glob("*.json"))]
    assert [(run["status"], run["score"]) for run in runs] == [
        ("finished", 1),
        ("diverged", None),
        ("error", None),
    ]


def test_a_score_file_must_come_from_the_run(compare):
    Path("score.json").write_text('{"loss": 9}')
    script = "import json; json.dump({'loss': 1.5}, open('score.json', 'w'), indent=2)"
    assert compare(["original"], script, score_file="score.json") == [[1.5]]
    with pytest.raises(actlab.UsageError, match="did not write"):
        compare(["original"], PRINTS, score_file="score.json")


def test_the_runs_seed_takes_the_place_of_a_fixed_one_but_not_of_a_splits(compare):
    script = """
        import random
        import numpy as np
        random.seed({0}); np.random.seed({0})
        first = random.random()
        random.seed({0} + 1)
        print("loss", first + random.random() + np.random.rand() + np.random.default_rng(42).random())
    """
    [scores] = compare(["original"], script.format(42), seeds=[42, 7])
    for seed, score in zip((7, 42), scores, strict=True):
        code = "\n".join(line.strip() for line in script.format(seed).splitlines())
        assert f"loss {score}\n" == subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_run_is_reused_until_something_that_it_read_changes(compare):
    Path("model.py").write_text("size = 1")
    Path("data.txt").write_text("10")
    script = """
        import os, model
        open("made.txt", "w").write(os.environ["STEPS"])
        print("loss", model.size + int(open("data.txt").read()) + int(open("made.txt").read()))
    """
    run = f"STEPS=100 {sys.executable} -m train"
    assert compare(["original"], script, run=run) == [[111]]
    Path("unread.txt").touch()
    assert compare(["original"], run=run) == [[111]]
    assert len(list(Path("out").glob("*.json"))) == 1
    Path("model.py").write_text("size = 2")
    assert compare(["original"], run=run) == [[112]]
    Path("data.txt").write_text("20")
    assert compare(["original"], run=run) == [[122]]


def test_parallel_runs_keep_their_files_apart_and_leave_the_users(compare, tmp_path):
    Path("saved").mkdir()
    (tmp_path / "met").mkdir()
    (tmp_path / "data.txt").write_text("0")
    mine = {Path("saved/big.pt"): "9" * 2**21, Path("small.pt"): "9", tmp_path / "shared.pt": "9"}
    for path, text in mine.items():
        path.write_text(text)
    script = f"""
        import os, sys, time
        from pathlib import Path
        files = [Path("saved/big.pt"), Path("small.pt"), Path({str(tmp_path / "shared.pt")!r})]
        for file in files[:2]:
            file.write_text(sys.argv[1])
        Path("../met", sys.argv[1]).touch()
        while len(os.listdir("../met")) < 2:
            time.sleep(0.02)
        files[2].write_text(sys.argv[1])
        time.sleep(0.3)
        print("loss", sum(int(file.read_text()) for file in [*files, Path("../data.txt")]))
    """
    assert compare(["original"], script, "{seed}", seeds=[1, 2], workers=2, device="cpu") == [[3, 6]]
    assert all(path.read_text() == text for path, text in mine.items())
    assert Path("out/logs/original-seed-2/saved/big.pt").read_text() == "2"


def test_runs_that_append_to_one_score_file_each_get_their_own_score(compare, tmp_path):
    (scores := tmp_path / "scores.csv").write_text("loss\n9\n")
    (tmp_path / "met").mkdir()
    script = f"""
        import os, sys, time
        open("../met/" + sys.argv[1], "x").close()
        while len(os.listdir("../met")) < 2:
            time.sleep(0.02)
        print(sys.argv[1], file=open({str(scores)!r}, "a"), flush=True)
        time.sleep(0.2)
    """
    options = {"seeds": [1, 2], "workers": 2, "device": "cpu", "score_file": scores}
    assert compare(["original"], script, "{seed}", **options) == [[1, 2]]
    assert scores.read_text() == "loss\n9\n"


def test_a_run_may_not_start_from_another_runs_checkpoint(compare, tmp_path):
    script = f"""
        import pathlib, random
        last = pathlib.Path({str(tmp_path / "last.pt")!r})
        if not last.exists():
            last.write_text(str(random.random()))
        print("loss", last.read_text())
    """
    with pytest.raises(actlab.UsageError, match=r"last\.pt, which another run wrote"):
        compare(["original"], script, seeds=2)


def test_tuning_and_equal_time_fill_in_the_split_and_the_length(compare):
    script = (
        "import sys, time; time.sleep(int(sys.argv[4]) / 1000 * len(sys.argv[1])); print('loss', sys.argv[3])"
    )
    options = {"tune": 3, "space": {"lr": (0.01, 1.0)}, "equal_time": True}
    scores = compare(["a", "bbb"], script, "{arm} {split} {lr} {budget*100}", **options)
    assert scores == [[0.03162]] * 2
    commands = [log.read_text().splitlines()[0] for log in Path("out/logs").glob("*.log")]
    assert sum(" validation " in line for line in commands) == 6
    assert any("bbb test 0.03162" in line and " 100" not in line for line in commands)


def test_a_shell_script_another_environment_and_its_sitecustomize(compare, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    next((tmp_path / "bare").glob("lib/*/site-packages")).joinpath("sitecustomize.py").write_text("x = 5")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("run.sh").write_text(f"{tmp_path}/bare/bin/python train.py | tee log.txt")
    script = "import random, sitecustomize; random.seed(1); print('loss', sitecustomize.x + random.random())"
    [[first, second]] = compare(["original"], script, run="sh run.sh", seeds=2)
    assert 5 < first != second > 5
    assert not Path("log.txt").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_actlab(tmp_path, stop):
    (mine := tmp_path / "mine.pt").write_text("mine")
    Path("train.py").write_text(
        "import os, subprocess, time\n"
        f"open({str(mine)!r}, 'w').close()\n"
        "child = subprocess.Popen(['sleep', '300'], start_new_session=True)\n"
        f"print(os.getpid(), child.pid, file=open({str(tmp_path / 'pids')!r}, 'w'), flush=True)\n"
        "time.sleep(300)"
    )

    def wait_until(condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    command = [sys.executable, "-m", "actlab", "compare", "original", "--run", f"{sys.executable} train.py"]
    # A shell's background job ignores SIGINT, and so would its children.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as lab:
        try:
            wait_until(lambda: (tmp_path / "pids").exists() and "\n" in (tmp_path / "pids").read_text(), 90)
            processes = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
            lab.send_signal(stop)
            lab.wait(20)
        finally:
            lab.kill()
    wait_until(lambda: mine.exists() and mine.read_text() == "mine")
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))
