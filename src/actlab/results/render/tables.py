"""A result's tables, as cells of plain text. Each output format only lays them out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from actlab.results.render.numbers import NOTHING, Numbers, in_seconds
from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.summary import ArmSummary, distinct
from actlab.results.statistics.verdicts import Contrast


@dataclass(frozen=True)
class Table:
    header: list[str]
    kinds: list[str]
    """For each column: "name", "number", "verdict" or "text"."""
    rows: list[list[str]]
    caption: str = ""


def tables(result: Analysis) -> list[Table]:
    numbers = Numbers(result)
    found = [_arms(result, result.arms, numbers), *_comparisons(result.comparisons, numbers)]
    if result.equal_time_arms:
        found.append(_arms(result, result.equal_time_arms, numbers, equal_time=True))
        found += _comparisons(result.equal_time_comparisons, numbers, ", at equal time")
    if search := result.search:
        rows = [[row.name, str(search[row.name]), _options(row.tuned)] for row in result.arms]
        caption = "Tuned on a validation split; no verdict uses those scores"
        found.append(Table(["arm", "search runs", "chosen"], ["name", "number", "text"], rows, caption))
    return found


def _options(tuned: dict[str, float]) -> str:
    shown = (
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in tuned.items()
    )
    return ", ".join(shown) or NOTHING


def _arms(result: Analysis, rows: Sequence[ArmSummary], numbers: Numbers, equal_time: bool = False) -> Table:
    def score(row: ArmSummary) -> str:
        if row.finished:
            return numbers(row.mean, row.ci95)
        return "diverged" if row.diverged else "error" if row.errors else "no runs yet"

    def published(row: ArmSummary) -> str:
        figures = result.study.published.get(row.name, {})
        seconds = f" ({figures['seconds']} s)" if figures.get("seconds") else ""
        return numbers(figures.get("score")) + seconds

    columns = [
        (result.study.metric, [score(row) for row in rows]),
        ("diverged", [f"{row.diverged}/{row.runs}" if row.runs else NOTHING for row in rows]),
    ]
    # 80 columns have no room for both, and the sentences under the table count the errors too.
    if any(row.errors for row in rows) and not result.study.published:
        columns.append(("errors", [str(len(row.errors)) for row in rows]))
    if any(record.seconds is not None for record in result.records):
        columns.append(("seconds", [in_seconds(row.seconds) for row in rows]))
    for name in distinct(name for row in rows for name in row.measures):
        columns.append(
            (name, [f"{row.measures[name]:.1%}" if name in row.measures else NOTHING for row in rows])
        )
    if equal_time:
        columns.append(("length", [f"{row.budget:.2f}x" if row.budget else NOTHING for row in rows]))
    kinds = ["name"] + ["number"] * len(columns)
    if result.study.published and not equal_time:
        columns.append(("published", [published(row) for row in rows]))
        kinds.append("text")
    cells = [[row.name, *(column[index] for _, column in columns)] for index, row in enumerate(rows)]
    caption = "At equal time: each arm trains for as long as the baseline" if equal_time else ""
    return Table(["arm", *(name for name, _ in columns)], kinds, cells, caption)


def interval_is_hidden(one: Contrast) -> bool:
    """Whether it rests on two seeds and decides nothing. It can then be a thousand times their spread."""
    undecided = one.verdict == "inconclusive" and one.ci95 is not None and one.ci95[0] <= 0 <= one.ci95[1]
    return one.seeds == 2 and undecided


def _comparisons(comparisons: Sequence[Contrast], numbers: Numbers, suffix: str = "") -> Iterator[Table]:
    def difference(one: Contrast) -> str:
        return numbers(one.difference, None if interval_is_hidden(one) else one.ci95, "+")

    for baseline in distinct(comparison.baseline for comparison in comparisons):
        rows = [
            [one.arm, difference(one), one.verdict, one.reason or ""]
            for one in comparisons
            if one.baseline == baseline
        ]
        header, kinds = ["arm", "difference", "verdict", "note"], ["name", "number", "verdict", "text"]
        yield Table(header, kinds, rows, f"Against {baseline}{suffix}")


def labelled_rows(result: Analysis) -> list[tuple[str, ArmSummary]]:
    """Every row once, with a label that tells an equal-time row from the arm's ordinary one."""
    timed = [
        (f"{row.name} at equal time", row)
        for row in result.equal_time_arms
        if row.records and row.records[0].phase == "equal_time"
    ]
    return [(row.name, row) for row in result.arms] + timed
