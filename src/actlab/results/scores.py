"""Verdicts on scores that are already in hand."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat

from actlab.errors import UsageError, unknown
from actlab.results import direction
from actlab.results.record import Record, Study
from actlab.results.result import Result, summarise

_EXAMPLE = '{"gelu": [94.1, 94.0, 93.9], "relu2": [94.2, 94.3, 94.1]}'


def judge(
    scores: Mapping[str, Iterable[SupportsFloat | None]],
    *,
    baseline: str | None = None,
    metric: str = "score",
    lower_is_better: bool | None = None,
    margin: float | None = None,
) -> Result:
    """Compare arms, given each one's scores, one a seed. A NaN, infinite or None score is a diverged run.

    The first arm is the baseline unless `baseline` names another. A difference that is surely smaller
    than `margin` is called equivalent.
    """
    arms = {str(name): runs for name, runs in scores.items()} if hasattr(scores, "items") else {}
    if not arms or "" in arms:
        raise UsageError(f"judge takes each arm's name and its scores, such as {_EXAMPLE}.")
    if baseline is not None and (baseline := str(baseline)) not in arms:
        raise unknown("baseline", baseline, arms)
    lower = direction.lower_is_better(metric) if lower_is_better is None else lower_is_better
    notes = []
    if lower is None and metric != "score":
        notes = [f"The name {metric!r} does not say which way is better, so higher is taken as better."]
        warnings.warn(f"{notes[0]} Pass lower_is_better=True or False.", stacklevel=2)
    study = Study(tuple(arms), baseline, metric, bool(lower), margin, notes=tuple(notes))
    records = [
        Record(name, seed, "test", "diverged" if score is None else "finished", score, None, study=study)
        for name, runs in arms.items()
        for seed, score in enumerate(_numbers(name, runs))
    ]
    return summarise(records, study)


def _numbers(name: str, runs: Any) -> list[float | None]:
    try:
        if isinstance(runs, str | bytes | Mapping | set):
            raise TypeError(f"got a {type(runs).__name__}")
        numbers = [math.nan if score is None else float(score) for score in runs]
    except (TypeError, ValueError) as error:
        raise UsageError(f"The scores of {name!r} must be a list of numbers, one a seed: {error}.") from None
    return [number if math.isfinite(number) else None for number in numbers]
