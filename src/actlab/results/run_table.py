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
from actlab.results.spreadsheet import Sheet, is_blank, key_of, short_name

_ARM = ("arm", "act", "activation", "act_fn", "activation_fn", "activation_function", "hidden_act", "variant")
_SEED = ("seed", "random_seed", "rng_seed", "random_state", "manual_seed", "run_seed")
_SCORE = ("score", "value")
_PART_OF_A_RUN = re.compile(r"(^|[/._])(step|epoch|iter|iteration|split)s?$")
_RUN_ID = ("run_id", "run_uuid")
_RUN_LABEL = (*_RUN_ID, "id", "run", "trial", "name", "run_name")
_SUMMARY = ("mean", "average", "avg", "median", "sd", "std", "stdev", "min", "max", "sum", "total")
_SECONDS = ("seconds", "runtime")
_FINISHED = ("", "finished", "complete", "completed", "done", "ok", "success", "succeeded", "diverged")
_CRASHED = ("failed", "fail", "crashed", "killed", "error", "preempted")
_UNFINISHED = ("running", "scheduled", "pending", "waiting")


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
    _refuse_summary_rows(sheet)
    sheet = _without_other_rows(sheet, notes)
    seed_column = _column(sheet, "seed", seed, sheet.named(*_SEED))
    if not seed_column and (like := [column for column in sheet.columns if "seed" in key_of(column)]):
        raise UsageError(f"Is {like[0]!r} in {sheet.name} the seed? Name it with --seed, or remove it.")

    others = [column for column in sheet.columns if column != seed_column]
    if not arm and metric and not sheet.named(metric) and _is_one_column_an_arm(sheet, others):
        seeds = _seeds(sheet, seed_column)
        runs = [run for column in others for run in _column_of_runs(sheet, column, seeds, notes)]
        return RunTable(_once_each(sheet, runs), metric, bool(seeds), notes)

    arm_columns = _arm_columns(sheet, arm)
    sheet, score_column, metric = _scores(sheet, metric, seed_column)
    # MLflow's parent runs are such rows, and so are runs that crashed before they logged their settings.
    needed = [column for column in (arm_columns[0], seed_column, score_column) if column]
    empty = {place for place, row in sheet.rows.items() if all(is_blank(row.get(c, "")) for c in needed)}
    sheet = _without(sheet, empty, "with no arm, seed or score", notes)
    if not seed_column:
        sheet = _one_row_a_run(sheet, arm_columns, notes)
    names, seeds = _arm_names(sheet, arm_columns), _seeds(sheet, seed_column)
    runs = list(_runs(sheet, names, seeds, score_column, notes))
    return RunTable(_once_each(sheet, runs), metric, bool(seeds), notes)


def _refuse_summary_rows(sheet: Sheet) -> None:
    """A word such as "mean", alone or among run numbers, starts a row that sums up the others."""
    for cells in map(sheet.cells, sheet.columns[:2]):
        counts = Counter(cells.values())
        numbered = any(map(str.isdigit, counts))
        for place, cell in cells.items():
            if cell.lower().strip(".:") in _SUMMARY and (numbered or counts[cell] == 1 < len(cells)):
                raise sheet.error(place, f"{cell!r} looks like a summary, not a run. Remove such rows.")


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
    states = {}
    for column in sheet.named("state", "status"):
        for place, cell in sheet.cells(column).items():
            if (state := cell.lower()) in (*_CRASHED, *_UNFINISHED, "diverged"):
                states[place] = state
            elif state not in _FINISHED:
                fix = "Write finished, failed or running, or remove the column."
                raise sheet.error(place, f"did a run whose {column!r} is {cell[:40]!r} finish? {fix}")
    return states


def _without_other_rows(sheet: Sheet, notes: list[str]) -> Sheet:
    """Without runs still in progress, and the tuning and equal-time runs of actlab's own CSV."""
    running = {place for place, state in _state(sheet).items() if state in _UNFINISHED}
    other = {place for place, cell in sheet.cells("phase").items() if cell in ("tune", "equal_time")}
    sheet = _without(sheet, running, "still in progress", notes)
    return _without(sheet, other, "for tuning or at equal time", notes)


def _without(sheet: Sheet, places: set[str], why: str, notes: list[str]) -> Sheet:
    notes += [f"Left out: {plural(len(places), 'run')} {why}."] * bool(places)
    rows = {place: row for place, row in sheet.rows.items() if place not in places}
    if not rows:
        raise UsageError(f"{sheet.name} holds no finished run. {' '.join(notes)}")
    return replace(sheet, rows=rows)


def _seeds(sheet: Sheet, column: str | None) -> dict[str, int]:
    return {place: _seed(sheet, place, cell) for place, cell in sheet.cells(column).items()} if column else {}


def _seed(sheet: Sheet, place: str, cell: str) -> int:
    if not (match := re.fullmatch(r"([-+]?\d{1,40})([.,]00?)?", cell)):
        problem = f"the seed {cell[:40]!r} is not a whole number" if cell else "the seed is missing"
        raise sheet.error(place, f"{problem}. Correct it, or remove the row if it is no run.")
    return int(match[1])


def _is_numeric(sheet: Sheet, column: str) -> bool:
    cells = [cell for cell in sheet.cells(column).values() if re.search(r"\w", cell)]
    return any(re.fullmatch(r"[-+−]?[\d.,]+(e[-+]?\d+)?\s?%?", cell, re.IGNORECASE) for cell in cells)


def _is_one_column_an_arm(sheet: Sheet, columns: list[str]) -> bool:
    if len(columns) < 2 or sheet.named(*_ARM, *_SCORE, *_RUN_LABEL, "index", "fold") or _steps(sheet):
        return False
    return all(_is_numeric(sheet, column) and lower_is_better(column) is None for column in columns)


def _steps(sheet: Sheet) -> list[str]:
    """The columns that say which part of a run a row is about. "val_loss_epoch" is a metric."""
    return [c for c in sheet.columns if _PART_OF_A_RUN.search(key_of(c)) and lower_is_better(c) is None]


def _column_of_runs(
    sheet: Sheet, column: str, seeds: dict[str, int], notes: list[str]
) -> list[tuple[str, Record]]:
    """The runs of an arm that has a column to itself. A shorter column ends in blanks, which are no runs."""
    scores = list(sheet.numbers(column).items())
    values = [score for _, score in scores]
    if len(values) > 2 and values in (list(range(len(values))), list(range(1, len(values) + 1))):
        raise UsageError(f"{column!r} in {sheet.name} counts the rows. Name it with --seed, or remove it.")
    last = max(index for index, score in enumerate(values) if score is not None)
    if holes := values[:last].count(None):
        notes.append(_blanks_diverged(holes, column))
    if end := len(values) - last - 1:
        notes.append(
            f"Left out: {plural(end, 'blank')} at the end of {column!r}. Write nan for a divergence."
        )
    return [
        (place, as_record(column, seeds.get(place, index), score))
        for index, (place, score) in enumerate(scores[: last + 1])
    ]


def _arm_columns(sheet: Sheet, asked: str | None) -> list[str]:
    parts = [asked] if not asked or sheet.named(asked) else [part.strip() for part in asked.split(",")]
    columns = [column for part in parts if (column := _column(sheet, "arm", part, sheet.named(*_ARM)))]
    if not columns:
        raise UsageError(
            f"Which column of {sheet.name} names the arm? Choose one with --arm: "
            f"{', '.join(sheet.columns[:60])}. "
            "If each arm has its own column of scores, keep only those and the seed, and name the --metric."
        )
    return columns


def _arm_names(sheet: Sheet, columns: list[str]) -> dict[str, str]:
    """Place -> its arm. Several columns, as in "act,lr", give names such as "relu2:lr=0.1"."""
    names: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for place, row in sheet.rows.items():
        if not (name := row.get(columns[0], "")):
            raise sheet.error(
                place, f"{columns[0]!r} is empty. Name the arm, or remove the row if it is no run."
            )
        name = re.sub(r"^'(?=[-=+@])", "", name)  # the apostrophe that keeps a spreadsheet from running it
        name = unicodedata.normalize("NFC", name)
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
        times = sheet.named(*_SECONDS, "compile_seconds") + _steps(sheet)
        numeric = [c for c in sheet.columns if c != seed_column and c not in times and _is_numeric(sheet, c)]
        usual = [c for c in numeric if lower_is_better(short_name(c)) is not None or c in values] or numeric
    if not (column := _column(sheet, "metric", asked, usual)):
        raise UsageError(f"Which column of {sheet.name} holds the score? Name it with --metric.")
    return sheet, column, short_name(column)


def _one_row_a_run(sheet: Sheet, arm_columns: list[str], notes: list[str]) -> Sheet:
    """Without seeds, a run's steps, or its copies in exports that were joined, would pass for more runs."""

    def count(*columns: str) -> int:
        return len({tuple(map(row.get, (*arm_columns, *columns))) for row in sheet.rows.values()})

    if any(count(column) == count(*sheet.columns) for column in sheet.named(*_RUN_LABEL)):
        firsts = {tuple(map(row.get, sheet.columns)): place for place, row in reversed(sheet.rows.items())}
        return _without(sheet, sheet.rows.keys() - firsts.values(), "listed again", notes)
    signs = [f"differ in {column!r}" for column in _steps(sheet) if count(column) > count()]
    signs += [f"repeat a {column!r}" for column in sheet.named(*_RUN_ID)]
    if signs:
        raise UsageError(
            f"The rows of {sheet.name} {signs[0]}, so they may be steps and not runs. "
            "Keep each run's last row, and add its seed."
        )
    return sheet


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
        notes.append(_blanks_diverged(blanks, column))


def _blanks_diverged(count: int, column: str) -> str:
    return f"Counted as diverged: {plural(count, 'run')} with a blank {column!r}, as NaN is often saved."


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
