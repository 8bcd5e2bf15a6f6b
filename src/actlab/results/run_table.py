"""Runs that another tool logged, as records: which columns hold the arm, the seed and the score."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from actlab.common.wording import plural
from actlab.errors import UsageError, unknown
from actlab.results import spreadsheet
from actlab.results.direction import lower_is_better
from actlab.results.record import Record, Status
from actlab.results.spreadsheet import Sheet, key_of, short_name

_ARM = ("arm", "act", "activation", "act_fn", "activation_fn", "activation_function", "hidden_act", "variant")
_SEED = ("seed", "random_seed", "rng_seed", "random_state", "manual_seed", "run_seed")
_SCORE = ("score", "value")
_STEP = ("step", "epoch", "global_step", "iter", "iteration", "trainer/global_step")
_SECONDS = ("seconds", "runtime")
_CRASHED = ("failed", "crashed", "killed", "error", "preempted")
_UNFINISHED = ("running", "scheduled", "pending")


@dataclass(frozen=True)
class RunTable:
    records: list[Record]
    metric: str
    paired: bool
    notes: list[str]


def read(path: Path, arm: str | None, seed: str | None, metric: str | None) -> RunTable:
    """The runs in a CSV or JSONL file. A column that is not named is found, if only one can be meant."""
    sheet = spreadsheet.read(path)
    notes: list[str] = []
    sheet = _without_other_rows(sheet, notes)
    seed_column = _column(sheet, "seed", seed, sheet.named(*_SEED))
    if not seed_column and (like := [column for column in sheet.columns if "seed" in key_of(column)]):
        raise UsageError(f"Is {like[0]!r} in {sheet.name} the seed? Name it with --seed, or remove it.")
    seeds = (
        {place: _seed(sheet, place, cell) for place, cell in sheet.cells(seed_column).items()}
        if seed_column
        else {}
    )

    others = [column for column in sheet.columns if column != seed_column]
    if not arm and metric and not sheet.named(metric) and _is_one_column_an_arm(sheet, others):
        runs = [
            (place, as_record(column, seeds.get(place, index), score))
            for column in others
            for index, (place, score) in enumerate(sheet.numbers(column).items())
            if score is not None  # Columns of unequal length end in blanks.
        ]
        return RunTable(_once_each(sheet, runs), metric, bool(seeds), notes)

    names = _arm_names(sheet, arm)
    sheet, score_column, metric = _scores(sheet, metric, seed_column)
    if not seeds:
        _refuse_a_history(sheet, names)
    runs = list(_runs(sheet, names, seeds, score_column, notes))
    return RunTable(_once_each(sheet, runs), metric, bool(seeds), notes)


def _column(sheet: Sheet, option: str, asked: str | None, usual: list[str]) -> str | None:
    found = sheet.named(asked) if asked else usual
    if asked and not found:
        raise unknown(f"column of {sheet.name} for --{option}:", asked, sheet.columns[:60])
    # Trackers often log one value twice, as in config.seed and summary.seed.
    if any(sheet.cells(column) != sheet.cells(found[0]) for column in found[1:]):
        listed = ", ".join(repr(column) for column in found[:10])
        fix = f"Choose one with --{option}"
        raise UsageError(f"Several columns of {sheet.name} could be the {option}: {listed}. {fix}.")
    return found[0] if found else None


def _state(sheet: Sheet) -> dict[str, str]:
    """Place -> the state that a tracker gave the run, such as "finished" or "crashed"."""
    known = (*_CRASHED, *_UNFINISHED, "diverged")
    cells = (item for column in sheet.named("state", "status") for item in sheet.cells(column).items())
    return {place: cell.lower() for place, cell in cells if cell.lower() in known}


def _without_other_rows(sheet: Sheet, notes: list[str]) -> Sheet:
    """Without runs still in progress, and the tuning and equal-time runs of actlab's own CSV."""
    running = {place for place, state in _state(sheet).items() if state in _UNFINISHED}
    other = {place for place, cell in sheet.cells("phase").items() if cell in ("tune", "equal_time")}
    for places, why in ((running, "still in progress"), (other, "for tuning or at equal time")):
        notes += [f"Left out: {plural(len(places), 'run')} {why}."] * bool(places)
    rows = {place: row for place, row in sheet.rows.items() if place not in running and place not in other}
    if not rows:
        raise UsageError(f"{sheet.name} holds no finished run. {' '.join(notes)}")
    return replace(sheet, rows=rows)


def _seed(sheet: Sheet, place: str, cell: str) -> int:
    if not (match := re.fullmatch(r"([-+]?\d{1,40})([.,]00?)?", cell)):
        problem = f"the seed {cell[:40]!r} is not a whole number" if cell else "the seed is missing"
        raise sheet.error(place, f"{problem}. Correct it, or remove the row if it is no run.")
    return int(match[1])


def _is_numeric(sheet: Sheet, column: str) -> bool:
    cells = [cell for cell in sheet.cells(column).values() if re.search(r"\w", cell)]
    return any(re.fullmatch(r"[-+−]?[\d.,]+(e[-+]?\d+)?\s?%?", cell, re.IGNORECASE) for cell in cells)


def _is_one_column_an_arm(sheet: Sheet, columns: list[str]) -> bool:
    if len(columns) < 2 or sheet.named(*_ARM, *_SCORE, *_STEP, "run", "id", "index", "trial", "fold"):
        return False
    return all(_is_numeric(sheet, column) and lower_is_better(column) is None for column in columns)


def _arm_names(sheet: Sheet, asked: str | None) -> dict[str, str]:
    """Place -> its arm. Several columns, as in "act,lr", give names such as "relu2:lr=0.1"."""
    parts = [asked] if not asked or sheet.named(asked) else [part.strip() for part in asked.split(",")]
    columns = [column for part in parts if (column := _column(sheet, "arm", part, sheet.named(*_ARM)))]
    if not columns:
        raise UsageError(
            f"Which column of {sheet.name} names the arm? Choose one with --arm: "
            f"{', '.join(sheet.columns[:60])}. "
            "If each arm has its own column of scores, keep only those and the seed, and name the --metric."
        )
    names: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for place, row in sheet.rows.items():
        if not (name := row.get(columns[0], "")):
            raise sheet.error(
                place, f"{columns[0]!r} is empty. Name the arm, or remove the row if it is no run."
            )
        name = re.sub(r"^'(?=[-=+@])", "", name)  # the apostrophe that keeps a spreadsheet from running it
        spelling = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if spellings.setdefault(spelling, name) != name:
            raise sheet.error(
                place, f"is {name!r} the arm {spellings[spelling]!r}? Spell them alike, or apart."
            )
        options = ",".join(f"{short_name(column)}={row[column]}" for column in columns[1:] if row.get(column))
        names[place] = f"{name}:{options}" if options else name
    return names


def _scores(sheet: Sheet, asked: str | None, seed_column: str | None) -> tuple[Sheet, str, str]:
    """The rows to use, their column of scores, and the metric's name."""
    labels, values = sheet.named("metric", "key"), sheet.named(*_SCORE)
    if len(labels) == len(values) == 1 and (not asked or sheet.named(asked) in ([], values)):
        # One row for each run and metric, with the metric's name in a cell.
        cells = sheet.cells(labels[0])
        metrics = list(dict.fromkeys(cells.values()))
        name = asked if asked and not sheet.named(asked) else metrics[0] if len(metrics) == 1 else None
        if name is None:
            raise UsageError(
                f"{sheet.name} holds several metrics. Choose one with --metric: {', '.join(metrics[:60])}."
            )
        if name not in metrics:
            raise unknown("metric", name, metrics[:60])
        rows = {place: row for place, row in sheet.rows.items() if cells[place] == name}
        return replace(sheet, rows=rows), values[0], name
    usual = []
    if not asked:
        times = sheet.named(*_SECONDS, *_STEP, "compile_seconds")
        numeric = [c for c in sheet.columns if c != seed_column and c not in times and _is_numeric(sheet, c)]
        usual = [c for c in numeric if lower_is_better(short_name(c)) is not None or c in values] or numeric
    if not (column := _column(sheet, "metric", asked, usual)):
        raise UsageError(f"Which column of {sheet.name} holds the score? Name it with --metric.")
    return sheet, column, short_name(column)


def _refuse_a_history(sheet: Sheet, names: dict[str, str]) -> None:
    """Without seeds, the steps of one run would pass for so many runs."""
    for column in sheet.named("run_id", "run", "id", "name"):
        if len(set(sheet.cells(column).values())) == len(sheet.rows):
            return
    for column in sheet.named(*_STEP):
        steps = {(names[place], cell) for place, cell in sheet.cells(column).items()}
        if len(steps) > len({name for name, _ in steps}):
            raise UsageError(
                f"The rows of {sheet.name} differ in {column!r}, so they may be steps and not runs. "
                "Keep each run's last row, and add its seed."
            )


def _runs(
    sheet: Sheet, names: dict[str, str], seeds: dict[str, int], column: str, notes: list[str]
) -> Iterator[tuple[str, Record]]:
    scores, states = sheet.numbers(column), _state(sheet)
    seconds: dict[str, float | None] = {}
    if times := sheet.named(*_SECONDS):
        with suppress(UsageError):  # Times such as "2m 10s" are only not shown.
            seconds = sheet.numbers(times[0])
    scored = {names[place] for place, score in scores.items() if score is not None}
    counts, blanks = Counter[str](), 0
    for place, score in scores.items():
        name, state, time = names[place], states.get(place), seconds.get(place)
        record = as_record(name, seeds.get(place, counts[name]), None if state == "diverged" else score)
        counts[name] += 1
        if state in _CRASHED:  # Whatever score it has is from part of the way.
            record = replace(record, status="error", score=None, reason=f"an error (its state is {state!r})")
        elif name not in scored and state != "diverged":
            record = replace(record, status="error", reason=f"an error, or never logged {column!r}")
        elif score is None and state != "diverged":
            blanks += 1
        yield place, replace(record, seconds=time if time and 0 < time < math.inf else None)
    if blanks:
        notes.append(
            f"Counted as diverged: {plural(blanks, 'run')} with a blank {column!r}, as NaN is often saved."
        )


def as_record(arm: str, seed: int, score: float | None) -> Record:
    status: Status = "finished" if score is not None and math.isfinite(score) else "diverged"
    return Record(arm, seed, "test", status, score if status == "finished" else None, None)


def _once_each(sheet: Sheet, runs: list[tuple[str, Record]]) -> list[Record]:
    """A repeated row counts once, and a rerun replaces a crash. Two results for one seed are ambiguous."""
    kept: dict[tuple[str, int], tuple[str, Record]] = {}
    for place, record in runs:
        first, other = kept.setdefault((record.arm, record.seed), (place, record))
        if other.status == "error":
            kept[record.arm, record.seed] = place, record
        elif record.status != "error" and record.score != other.score:
            a, b = sheet.rows[first], sheet.rows[place]
            differ = ", ".join([column for column in sheet.columns if a.get(column) != b.get(column)][:8])
            raise UsageError(
                f"{sheet.name}, {first} and {place}: {record.arm!r} has seed {record.seed} twice. "
                f"The rows differ in {differ}. Keep one row for each run (its last step), or add a setting "
                "to --arm, as in 'act,lr'."
            )
    return [record for _, record in kept.values()]
