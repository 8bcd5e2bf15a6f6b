import re
import runpy
import sys
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_runs_as_written(cli, capfd, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    ran, names = [], {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL):
        if code.startswith("# train.py"):
            Path("train.py").write_text(code)
            runpy.run_path("train.py")
        elif language == "sh":
            ran += [cli(line.removeprefix("actlab ")) for line in code.splitlines()]
        else:
            exec(code, names)
            del sys.modules["train"]

    assert [each.code for each in ran] == [0] * 5
    assert "Reused 30 stored runs; 18 to do" in ran[1].err
    assert re.search(r"sign_square .* better", ran[1].out)
    assert "Reused 12 stored tuning runs; 0 to do" in ran[3].err
    assert "At equal time" in ran[4].out
    assert not re.search(r"\[\d+/\d+\]", capfd.readouterr().err), "the call from Python trained again"
    result = names["result"].to_dict()
    assert all(arm["mean"] > 80 for arm in result["arms"])
