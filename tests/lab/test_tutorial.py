import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from actlab.cli import main
from actlab.tasks.base import Outcome
from actlab.tasks.command.task import CommandTask

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_runs_with_one_seed(capfd, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    text = re.sub(r"(seeds[ =])6", r"\g<1>1", TUTORIAL.read_text(encoding="utf-8"))
    script, first, *later, call = re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)
    Path("train.py").write_text(script)

    def run(line):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line)[1:])
        return capfd.readouterr().err

    assert re.search(r"changed to sign_square:\n +1 +was ReLU", run(first))
    assert all(json.loads(file.read_text())["score"] > 60 for file in Path("runs/digits").glob("*.json"))
    exec(call, {})
    assert "Reused 2 stored runs; 0 to do" in capfd.readouterr().err

    # The other commands would take minutes, so only their options are tried.
    monkeypatch.setattr(CommandTask, "run", lambda *_: Outcome(1.0, 1.0))
    tuned, timed = map(run, later)
    assert "tuning lr=" in tuned
    assert "x length" in timed
