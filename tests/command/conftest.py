import shlex
import sys
import textwrap
from pathlib import Path

import pytest

import actlab


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def compare():
    """Writes train.py, if it is given, and compares on it. Returns each arm's scores."""

    def compare(arms, script=None, arguments="", **options):
        if script:
            Path("train.py").write_text(textwrap.dedent(script))
        run = f"{shlex.quote(sys.executable)} train.py {arguments}"
        result = actlab.compare(arms, **{"run": run, "metric": "loss", "seeds": 1, "out": "out"} | options)
        return [arm["scores"] for arm in result.to_dict()["arms"]]

    return compare
