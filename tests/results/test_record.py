import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from math import inf, nan
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import UsageError
from actlab.results import FORMAT, NewerFormatError, Record, Study, summarise

STORED = Path(__file__).parent / "stored"
RECORD = Record(
    "gelu", 0, "test", "finished", 94.0, 2.0, setup={"a": 1, "b": [2]}, curve=[(1, 2.5), (2, 1.5)]
)
FINITE = st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(), FINITE, st.lists(st.tuples(FINITE, FINITE), max_size=5))
def test_a_record_comes_back_as_it_went(text, score, curve):
    study = Study([text, "b"], notes=[text], pairs=[[text, "b"]], published={text: {"score": score}})
    record = replace(RECORD, arm=text, score=score, curve=curve, study=study, diagnosis={"text": text})
    back = Record.from_json(record.to_json())
    assert back == record == pickle.loads(pickle.dumps(back))
    assert back.key == record.key
    assert [back.curve[index] for index in range(-len(curve), len(curve))] == curve * 2
    assert back.curve[1:] == curve[1:]


def test_non_finite_numbers_never_reach_the_file():
    record = replace(RECORD, score=nan, curve=[(1, 2.0), (2, inf)], diagnosis={"scale": [[1.0, inf]]})
    stored = json.loads(record.to_json(), parse_constant=pytest.fail)
    assert (stored["score"], stored["curve"], stored["diagnosis"]) == (None, [[1, 2]], {"scale": [[1, None]]})
    assert summarise([record], Study()).arms[0].diverged == 1


def test_the_key_holds_what_decides_a_result_and_nothing_else():
    decides = {
        "arm": "x",
        "seed": 1,
        "phase": "tune",
        "budget": 2,
        "tuned": {"lr": 1},
        "setup": {},
        "config": {"x": 1},
    }
    keys = {replace(RECORD, **{name: value}).key for name, value in decides.items()}
    assert len(keys | {RECORD.key}) == len(decides) + 1
    same = replace(
        RECORD, score=1.0, hardware="H100", study=Study(["x"]), budget=1, setup={"b": (2,), "a": 1}
    )
    assert same.key == RECORD.key


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(NewerFormatError, match=rf"format {FORMAT + 1}.*Upgrade"):
        Record.from_json(json.dumps({"format": FORMAT + 1, "all": "different"}))


def test_a_resaved_file_and_added_fields_are_read():
    text = json.dumps(json.loads(RECORD.to_json()) | {"added": 1}, indent=2).replace("\n", "\r\n")
    assert Record.from_json(text.encode("utf-8-sig")) == RECORD


def changed(**fields):
    return json.dumps(json.loads(RECORD.to_json()) | fields)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "{}", b"\xff\x00\xff", RECORD.to_json()[:-9]),
        *(changed(score="94"), changed(status="done"), changed(format="1"), changed(curve=[[1]])),
        *(changed(setup=[]), changed(created=None), changed(budget="long")),
    ],
)
def test_what_is_no_record_is_refused(text):
    with pytest.raises(UsageError, match="Not an actlab record"):
        Record.from_json(text)


# Never edit or remake a folder under stored/: it stands for the results that users already have.
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_stored_format_is_read_whole(version):
    files = list((STORED / f"format-{version}").rglob("*.json"))
    assert files
    for file in files:
        record = Record.from_json(file.read_bytes())
        assert json.loads(record.to_json()).items() >= json.loads(file.read_bytes()).items()
        assert file.stem.endswith(record.key)


def test_a_format_1_folder_still_gives_its_report(tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "runs")
    command = [sys.executable, "-m", "actlab", "report", folder, "--json"]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    means = [
        [arm["mean"] and round(arm["mean"], 2) for arm in table["arms"]]
        for table in (found, found["equal_time"])
    ]
    assert means == [[93.70, 87.91, 14.61], [93.70, 99.50, None]]
    assert [arm["diverged"] for arm in found["arms"]] == [0, 0, 1]
    assert list(found["tuning_runs"].values()) == [2, 2, 2]
    assert "Training curves" in (folder / "report.html").read_text(encoding="utf-8")
