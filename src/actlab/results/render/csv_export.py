"""A result as CSV, with one row for each run."""

import csv
import io

from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.summary import error_line, score_of

_SETUP_COLUMNS = ("task", "preset", "data", "train_images", "test_images", "precision")


def render(result: Analysis) -> str:
    records, metric = result.records, result.study.metric
    tuned = sorted({name for record in records for name in record.tuned})
    measures = sorted({name for record in records for name in record.measures})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        ["arm", "seed", "phase", "status", "metric", "score", "seconds", "compile_seconds", "budget"]
        + [f"tuned_{name}" for name in tuned]
        + measures
        + ["reason", *_SETUP_COLUMNS, "path", "hardware", "created"]
    )
    for run in records:
        score = score_of(run)
        status = "diverged" if score is None and run.status != "error" else run.status
        cells = [run.arm, run.seed, run.phase, status, metric, score, run.seconds, run.compile_seconds]
        cells += [run.budget, *(run.tuned.get(name) for name in tuned), *map(run.measures.get, measures)]
        cells += [error_line(run) if run.status == "error" else run.reason]
        cells += [*(run.setup.get(name) for name in _SETUP_COLUMNS), run.path, run.hardware, run.created]
        writer.writerow(map(_never_a_formula, cells))
    return text.getvalue()


def _never_a_formula(cell: object) -> object:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n＝＋－＠"))
    return f"'{cell}" if risky else cell
