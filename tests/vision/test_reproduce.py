import json
import subprocess
import sys

ROWS = [
    "gelu",
    "relu2",
    "gelu:skip",
    "relu2:skip",
    "relu2:skip,alternate",
    "concat_relu2:skip,alternate",
    "sign_square:skip,alternate",
]


def test_the_quick_run_shows_the_published_pattern(tmp_path):
    command = [
        sys.executable,
        "-m",
        "actlab",
        "reproduce",
        "--quick",
        "--seeds",
        "1",
        "--json",
        "--out",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    arms = json.loads(done.stdout)["arms"]
    assert [arm["name"] for arm in arms] == ROWS
    assert [arm["diverged"] for arm in arms] == [0, 1, 0, 1, 0, 0, 0]
    for arm in arms:
        if arm["diverged"]:
            assert (arm["mean"], arm["seconds"]) == (None, None)
        else:
            assert arm["mean"] >= (93 if arm["name"].startswith("gelu") else 90)
    assert len(list(tmp_path.rglob("*.json"))) == 7
    assert "not the published experiment" in (tmp_path / "report.html").read_text(encoding="utf-8")
