import json
import re
from html.parser import HTMLParser
from math import nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from actlab import UsageError, judge
from actlab.results import FORMATS, Study, summarise
from actlab.results.render import latex

BASE = [90.0, 93.0, 88.0, 95.0, 91.0, 86.0]
WINS = [92.0, 95.25, 89.75, 97.0, 93.0, 88.0]
CLOSE = [90.5, 92.75, 88.5, 95.0, 91.75, 86.0]


@pytest.fixture
def result(runs):
    records = runs("gelu", BASE) + runs("silu", CLOSE) + runs("relu2", WINS, seconds=3.0)
    return summarise(records, Study(metric="accuracy"))


def test_every_format_opens_with_the_answer_and_its_cost(result):
    answer = result.to_dict()["answer"]
    assert answer.startswith(
        "Compared with gelu on accuracy, relu2 is better by 2.00 and takes 1.50x the time;"
    )
    assert " ".join(str(result).split()).startswith(answer)
    assert all(answer in result.render(name) for name in FORMATS if name not in ("csv", "text"))
    assert json.loads(result.render("json")) == result.to_dict()
    with pytest.raises(UsageError, match="Did you mean 'markdown'"):
        result.render("markdwn")


def test_an_undecided_arm_gets_its_bound_and_the_time_of_a_verdict(result):
    one, text = result.comparisons[0], " ".join(str(result).split())
    assert one.at_most_worse == -one.ci95[0] > 0
    assert one.seconds_needed == one.more_seeds * 4.0
    assert f"silu is undecided (at most {one.at_most_worse:.2f} worse)" in text
    assert f"would take about {one.more_seeds} more seeds, or " in text
    lower = summarise(result.records, Study(lower_is_better=True)).comparisons[0]
    assert lower.at_most_worse == lower.ci95[1]


def test_the_result_says_what_its_seeds_cannot_rule_out(result):
    assert "no failure in 6 runs may still fail in up to 40%" in " ".join(str(result).split())
    assert result.to_dict()["arms"][0]["failure_rate_bound"] == pytest.approx(1 - 0.05 ** (1 / 6))


def test_a_large_table_gets_a_short_answer():
    scores = {"base": BASE, "best": [x + 50 for x in BASE]} | {f"dead{n}": [nan] * 6 for n in range(20)}
    answer = judge(scores).to_dict()["answer"]
    assert "best is better" in answer
    assert answer.endswith("; 18 more are worse.")


def test_the_page_draws_each_seeds_difference(result):
    page = result.render("html")
    drawn = re.findall(r'class="pair" cx="([\d.]+)%".*?<title>seed \d: (.*?)<', page)
    assert [float(text) for _, text in drawn] == [a - b for a, b in zip(CLOSE + WINS, BASE * 2, strict=True)]
    assert drawn[3][0] == re.search(r'class="zero" x1="([\d.]+)%', page)[1]
    assert "Paired differences" not in judge({"a": BASE, "b": WINS}).render("html")


PIECES = [*"\\`*_{}[]()<>#+-.!|~$&%^:@=\"' a1日", "<b>", "&amp;", "http://x.y", "\\input", "__", "--"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(NAMES)
def test_users_text_stays_text_in_markdown(name):
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    records = judge({"gelu": [1, 2], name: [2, 3]}).records
    markdown = summarise(records, Study(metric=name, title=name, notes=[name])).to_markdown()
    parser.feed(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))
    assert tags == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert texts.count(" ".join(name.split())) == 5


@settings(derandomize=True, deadline=None, max_examples=100)
@given(NAMES)
def test_users_text_holds_nothing_that_tex_acts_on(name):
    inert = r"\\[&%$#_{}]|\{[\[\]*`]?\}|\\text(backslash|ascii\w+|less|greater|bar)\{\}|\\texttt\{\\char34\}"
    assert not set(re.sub(inert, "", latex.escape(name))) & set("\\{}$&#^_%~<>|[]*")


def test_the_tables_in_markdown_and_latex():
    result = judge({"gelu": [2.0, 2.01, 1.99], "a_b|50%": [1.0, 1.01, 0.99]}, metric="val_loss")
    assert (
        "| arm | val_loss | diverged |\n| --- | ---: | ---: |\n| gelu | 2.000 ± 0.025 | 0/3 |"
        in result.to_markdown()
    )
    assert r"a\_b\textbar{}50\% & $-$1.000 $\pm$ " in result.to_latex()
    assert result.to_latex().count(r"\begin{tabular}") == 2
