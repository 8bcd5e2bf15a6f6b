import csv
import re
from dataclasses import fields
from pathlib import Path

from actlab import judge
from actlab.results import Record, Study

DOCS = Path(__file__).parents[2] / "docs"


def test_the_example_prints_what_the_docs_show(capsys):
    text = (DOCS / "verdicts.md").read_text(encoding="utf-8")
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out.startswith(shown)


def test_every_field_is_documented(tmp_path):
    result = judge({"a": [1], "b": [2]})
    found = result.to_dict()
    columns = next(csv.reader(result.to_csv(tmp_path / "runs.csv").read_text().splitlines()))
    stored = [field.name for field in fields(Record) + fields(Study)]
    documented = re.findall(r"`(\w+)`", (DOCS / "verdicts.md").read_text(encoding="utf-8"))
    assert {*found, *found["arms"][0], *found["comparisons"][0], *columns, *stored} <= set(documented)
