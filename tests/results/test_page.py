import errno
import re
from html.parser import HTMLParser
from math import nan
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import judge
from actlab.results import Study, summarise
from actlab.results.render import plots
from actlab.results.render.page import render as page

MARKUP = '<b onclick="x">日本語 $a$ {{ 1 }}</b></title></svg>'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def of_class(self, name):
        return [attrs for _, attrs in self.tags if name in attrs.get("class", "").split()]


@pytest.fixture
def result(runs):
    """A result with every section, and markup wherever a user's text can be."""
    diagnosis = {
        "text": MARKUP,
        "sites": ["stem", MARKUP],
        "steps": [0, 1, 2],
        "scale": [[1, 2, 0], [5, 1e4, None]],
    }
    shared = {
        "curve": [(0, 2.0), (1, 1.0)],
        "hardware": f"H100 {MARKUP}",
        "command": f"actlab compare {MARKUP}",
        "path": MARKUP,
        "config": {MARKUP: MARKUP},
        "tuned": {MARKUP: 0.5},
        "setup": {"data": MARKUP, "classes": [MARKUP], "notes": [MARKUP]},
    }
    records = runs("gelu", [90.0, 91.0, 92.0], **shared) + runs("gelu", [7.0], "tune", **shared)
    records += runs(
        MARKUP, [93.0, nan, f"Traceback:\n  line 3 {MARKUP}\nKeyError"], diagnosis=diagnosis, **shared
    )
    records += runs(MARKUP, [94.0, 95.0], "equal_time", **shared)
    return summarise(records, Study(metric=MARKUP, title=MARKUP, notes=[MARKUP]))


def test_the_page_holds_every_part(result, tmp_path):
    parsed = Parsed(result.to_html(tmp_path / "report.html").read_text(encoding="utf-8"))
    for part in (
        "Training curves",
        "Score against time",
        "H100",
        f"actlab compare {MARKUP}",
        f"line 3 {MARKUP}",
    ):
        assert part in parsed.text
    places = [float(dot["cx"].rstrip("%")) for dot in parsed.of_class("dot")]
    assert len(places) == 6
    assert 0 < places[0] < places[1] < places[-1] < 100
    assert [attrs["title"] for _, attrs in parsed.tags if "title" in attrs][-2:] == [
        "step 1: 1e+04",
        "step 2: not finite",
    ]


def test_users_text_stays_text_and_nothing_is_fetched(result):
    for html in (page(result), result._repr_html_()):
        parsed = Parsed(html)
        assert MARKUP in parsed.text
        assert not {tag for tag, _ in parsed.tags} & {"b", "script", "link", "img"}
        assert not {name for _, attrs in parsed.tags for name in attrs} & {"onclick", "src", "href"}
        assert not re.search(r"url\(|@import", html)


def test_a_notebook_gets_no_global_styles(result):
    rules = re.search(r"<style>(.*?)</style>", result._repr_html_(), re.DOTALL)[1].strip().splitlines()
    assert all(rule.startswith(".actlab ") for rule in rules)


def test_a_full_disk_leaves_the_old_page(result, tmp_path, monkeypatch):
    def fill_up(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "report.html").write_text("old")
    monkeypatch.setattr(Path, "write_text", fill_up)
    with pytest.raises(OSError, match="No space"):
        result.to_html(tmp_path / "report.html")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_exploding_curve_does_not_flatten_the_rest(runs):
    records = runs("a", [1.0], curve=[(0, 2.0), (1, 1.0)]) + runs("b", [nan], curve=[(0, 2.0), (1, 1e300)])
    assert plots.curves(summarise(records, Study()))["y"].high < 3


def test_a_long_curve_keeps_the_page_small(runs):
    records = runs("a", [1.0], curve=[(step, 1 / (1 + step)) for step in range(100_000)])
    assert len(page(summarise(records, Study()))) < 30_000


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.lists(st.floats(-1e300, 1e300) | st.just(nan), max_size=4), min_size=1, max_size=3))
def test_any_scores_can_be_drawn(table):
    parsed = Parsed(page(judge(dict(enumerate(table)))))
    assert all(0 <= float(dot["cx"].rstrip("%")) <= 100 for dot in parsed.of_class("dot"))
