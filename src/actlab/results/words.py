"""What a result says, as plain cells and sentences. The terminal and the page only lay them out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from actlab.results.result import Result
from actlab.results.rows import Interval, Row, distinct
from actlab.results.verdicts import TOO_CLOSE, Comparison

NOTHING = "-"


@dataclass(frozen=True)
class Table:
    header: list[str]
    kinds: list[str]
    """For each column: "name", "number", "verdict" or "text"."""
    rows: list[list[str]]
    caption: str = ""


class Numbers:
    """Formats every score of one result alike, with the digits that its spread can support."""

    def __init__(self, result: Result) -> None:
        rows = result.arms + result.equal_time_arms
        sizes = sorted(abs(row.mean) for row in rows if row.mean) or [1.0]
        halves = [(row.ci95[1] - row.ci95[0]) / 2 for row in rows if row.ci95]
        finest = min((half for half in halves if half > 0), default=sizes[0] / 100)
        leading = math.floor(math.log10(sizes[0]))
        decimals = min(max(1 - math.floor(math.log10(max(finest, 1e-300))), 3 - leading), 5 - leading)
        in_percent = result.study.metric == "accuracy" and "test_images" in result.setup
        self.format = ".2f" if in_percent else f".{max(decimals, 0)}f" if decimals <= 8 else ".4g"

    def __call__(self, value: float | None, interval: Interval | None = None, sign: str = "") -> str:
        if value is None:
            return NOTHING
        text = format(value, sign + (self.format if abs(value) < 1e7 else ".4g"))
        if not interval:
            return text
        half = (interval[1] - interval[0]) / 2
        return f"{text} ± {half:.0f}" if 100 <= half < 1e7 else f"{text} ± {self(half)}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{seconds:,.0f}" if seconds >= 99.95 else f"{seconds:#.3g}" if seconds >= 1 else f"{seconds:.3f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def title(result: Result) -> str:
    return result.study.title or "Comparison of activations"


def context(setup: dict[str, Any]) -> str:
    """One line on what was trained: the data, the preset and how much of it."""
    forms = {
        "function": "{}",
        "tag": "tag {}",
        "data": "{}",
        "preset": "preset {}",
        "train_images": "{:,} training images",
        "test_images": "{:,} test images",
        "train_bytes": "{:,} training bytes",
        "test_bytes": "{:,} test bytes",
        "precision": "{}",
    }
    return ", ".join(form.format(setup[name]) for name, form in forms.items() if setup.get(name))


def coverage(setup: dict[str, Any]) -> str:
    """Which kinds of chance the intervals take in."""
    if setup.get("test_split") == "fixed":
        return "the variation between seeds on one fixed test set, not the choice of that set"
    if setup.get("test_split"):
        return "the variation between seeds, each with its own train and test split of the same data"
    return "the variation between seeds, and nothing that all seeds share"


def tables(result: Result) -> list[Table]:
    numbers = Numbers(result)
    found = [_arms(result, result.arms, numbers), *_comparisons(result.comparisons, result.arms, numbers)]
    if result.equal_time_arms:
        found.append(_arms(result, result.equal_time_arms, numbers, equal_time=True))
        found += _comparisons(
            result.equal_time_comparisons, result.equal_time_arms, numbers, ", at equal time"
        )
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


def _arms(result: Result, rows: Sequence[Row], numbers: Numbers, equal_time: bool = False) -> Table:
    def score(row: Row) -> str:
        if row.finished:
            return numbers(row.mean, row.ci95)
        return "diverged" if row.diverged else "error" if row.errors else "no runs yet"

    def published(row: Row) -> str:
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
        columns.append(("seconds", [duration(row.seconds) for row in rows]))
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


def _says_nothing(one: Comparison, arms: Sequence[Row]) -> bool:
    """Whether its interval rests on two runs and decides nothing. It can be a thousand times their spread."""
    two = any(len(row.values) == 2 for row in arms if row.name in (one.arm, one.baseline))
    return two and one.verdict == "inconclusive" and one.ci95 is not None and one.ci95[0] <= 0 <= one.ci95[1]


def _comparisons(
    comparisons: Sequence[Comparison], arms: Sequence[Row], numbers: Numbers, suffix: str = ""
) -> Iterator[Table]:
    def difference(one: Comparison) -> str:
        return numbers(one.difference, None if _says_nothing(one, arms) else one.ci95, "+")

    for baseline in distinct(comparison.baseline for comparison in comparisons):
        rows = [
            [one.arm, difference(one), one.verdict, one.reason or ""]
            for one in comparisons
            if one.baseline == baseline
        ]
        header, kinds = ["arm", "difference", "verdict", "note"], ["name", "number", "verdict", "text"]
        yield Table(header, kinds, rows, f"Against {baseline}{suffix}")


def labelled_rows(result: Result) -> list[tuple[str, Row]]:
    """Every row once, with a label that tells an equal-time row from the arm's ordinary one."""
    timed = [(f"{row.name} at equal time", row) for row in result.equal_time_arms[1:]]
    return [(row.name, row) for row in result.arms] + timed


def findings(result: Result) -> Iterator[tuple[str, str]]:
    """(arm, sentence) for all that a reader should know about a row beyond its numbers."""
    for label, row in labelled_rows(result):
        if text := row.diagnosis.get("text"):
            yield label, text
        elif run := next((run for run in row.divergences if run.reason), None):
            yield label, f"{row.diverged} of {count(row.runs, 'run')} diverged. Seed {run.seed}: {run.reason}"
        for line, times in row.error_lines.most_common(3):
            yield label, f"{count(times, 'run')} raised {line}"
        if len(row.values) > 2 and len(set(row.values)) == 1 and "preset" not in result.setup:
            yield label, "Every run scored the same. If that is not chance, check that the seed is used."
        if len(row.hardware) > 1:
            yield label, f"Its runs and their time mix hardware: {'; '.join(row.hardware)}."
    failed = [run for run in result.records if run.phase == "tune" and run.status == "error"]
    for name in distinct(run.arm for run in failed):
        own = Row(name, [run for run in failed if run.arm == name], 0)
        for line, times in own.error_lines.most_common(3):
            yield name, f"{count(times, 'search run')} raised {line}"


def footnotes(result: Result) -> Iterator[str]:
    """How to read the tables."""
    study = result.study
    if len({tuple(row.hardware) for row in result.arms if row.hardware}) > 1:
        yield "The arms ran on different hardware, so their times do not compare."
    if len(set(result.search.values())) > 1:
        yield "The arms' searches are not of equal size yet, so the tuning is not a fair one."
    direction = "Lower" if study.lower_is_better else "Higher"
    yield (
        f"{direction} is better. Means cover finished runs; ± is a 95% interval for {coverage(result.setup)}."
    )
    if result.family:
        corrected = f"{result.family} comparisons and for " if result.family > 1 else ""
        margin = f" Equivalent means surely within {study.margin:g}." if study.margin else ""
        yield f"A difference's interval is corrected for {corrected}seeds added later.{margin}"
    comparisons = result.comparisons + result.equal_time_comparisons
    if result.family and max(len(row.values) for row in result.arms) in (1, 2):
        yield "Fewer than three seeds can decide almost nothing."
    groups = (result.comparisons, result.arms), (result.equal_time_comparisons, result.equal_time_arms)
    if any(_says_nothing(one, arms) for group, arms in groups for one in group):
        yield "A difference without ± rests on too few finished runs for a useful interval."
    if any(one.reason == TOO_CLOSE for one in comparisons):
        wider = "wider " if study.margin else ""
        yield f"Arms too close to tell apart can be shown equivalent with a {wider}margin."
    if any(one.seeds_needed for one in comparisons):
        yield "Seeds needed are for each arm, for 80% power if the difference and spreads seen so far hold."
    if any(row.measures for row in result.arms):
        yield (
            "Zeros is the share of activations that are exactly zero. Skippable is the share of hidden units "
            "that can be left out for a 20% error in their block's output (CETT 0.2)."
        )
    if any(row.seconds is not None for row in result.arms):
        compiling = sum(record.compile_seconds or 0.0 for record in result.records)
        apart = f" Compiling took another {duration(compiling)} s in all." if compiling >= 0.05 else ""
        where = f", on {'; '.join(result.hardware)}" if result.hardware else ""
        yield f"Seconds are the median finished run{where}.{apart}"
