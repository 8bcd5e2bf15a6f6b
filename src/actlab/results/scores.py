"""Verdicts on scores that are already in hand, or in a file."""

import math
import operator
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, SupportsFloat

from actlab.errors import UsageError, unknown
from actlab.results import direction, run_table
from actlab.results.record import Record, Study
from actlab.results.result import Result, summarise

Scores = Mapping[int, SupportsFloat | None] | Iterable[SupportsFloat | None]
MOST_ARMS = 2000
_EXAMPLE = '{"gelu": [94.1, 94.0, 93.9], "relu2": [94.2, 94.3, 94.1]}'


def judge(
    scores: Mapping[str, Scores] | str | PathLike[str],
    *,
    baseline: str | None = None,
    metric: str | None = None,
    lower_is_better: bool | None = None,
    margin: float | None = None,
    arm: str | None = None,
    seed: str | None = None,
) -> Result:
    """Compare arms on scores that you already have. A NaN, infinite or None score is a diverged run.

    Args:
        scores: Each arm's name and its scores: a dict from seed to score, which is paired by seed, or a list,
            which is not. Or a CSV or JSONL file with one row for each run.
        baseline: The arm that the others are judged against. By default the first.
        metric: What the score is called; in a file, its column.
        lower_is_better: By default, what the metric's name says.
        margin: A difference that is surely smaller than this is called equivalent.
        arm: A file's column that names the arm, or several joined by commas.
        seed: A file's column of seeds. Without one, runs are not paired.
    """
    from_file = isinstance(scores, str | PathLike)
    if isinstance(scores, str | PathLike):
        table = run_table.read(Path(scores).expanduser(), arm, seed, metric)
        records, metric, paired, notes = table.records, table.metric, table.paired, table.notes
        names = list(dict.fromkeys(record.arm for record in records))
    else:
        arms = {str(name): runs for name, runs in scores.items()} if hasattr(scores, "items") else {}
        if not arms or "" in arms:
            raise UsageError(f"judge takes a file, or each arm's name and its scores, such as {_EXAMPLE}.")
        if arm or seed:
            raise UsageError("`arm` and `seed` name a file's columns. Leave them out, or pass a file.")
        records = [record for name, runs in arms.items() for record in _records(name, runs)]
        names, metric, notes = list(arms), metric or "score", []
        paired = all(isinstance(runs, Mapping) for runs in arms.values())
    if len(names) > MOST_ARMS:
        raise UsageError(
            f"There are {len(names):,} arms, and the limit is {MOST_ARMS:,}. Is each run its own arm?"
        )
    if baseline is not None and (baseline := str(baseline)) not in names:
        raise unknown("baseline", baseline, names)

    lower = direction.lower_is_better(metric) if lower_is_better is None else lower_is_better
    if lower is None and metric.lower() != "score":
        problem = f"The name {metric!r} does not say which way is better"
        if from_file:
            raise UsageError(
                f"{problem}. Pass --lower-is-better or --higher-is-better (Python: lower_is_better=)."
            )
        notes.append(f"{problem}, so higher is taken as better.")
        warnings.warn(f"{notes[-1]} Pass lower_is_better=True or False.", stacklevel=2)
    study = Study(tuple(names), baseline, metric, bool(lower), margin, notes=tuple(notes))
    return summarise([replace(record, study=study) for record in records], study, paired=paired)


def _records(name: str, runs: Any) -> list[Record]:
    try:
        if isinstance(runs, str | bytes | set):
            raise TypeError(f"got a {type(runs).__name__}")
        items = list(runs.items() if isinstance(runs, Mapping) else enumerate(runs))
        # JSON turns a dict's keys into text.
        seeds = [int(seed) if isinstance(seed, str) else operator.index(seed) for seed, _ in items]
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is there twice")
        numbers = [math.nan if score is None else float(score) for _, score in items]
    except (TypeError, ValueError) as error:
        expected = "a list of numbers, or a dict from whole-number seeds to numbers"
        raise UsageError(f"The scores of {name!r} must be {expected}: {error}.") from None
    return [run_table.as_record(name, seed, score) for seed, score in zip(seeds, numbers, strict=True)]
