"""A result as JSON. docs/verdicts.md lists the fields."""

import json
from typing import Any

from actlab.results.record import strict
from actlab.results.render.sentences import coverage
from actlab.results.statistics.analysis import Analysis


def render(result: Analysis) -> str:
    return json.dumps(as_dict(result), indent=2)


def as_dict(result: Analysis) -> dict[str, Any]:
    study = result.study
    equal_time = {
        "arms": [row.to_dict() for row in result.equal_time_arms],
        "comparisons": [vars(comparison) for comparison in result.equal_time_comparisons],
    }
    return strict(
        {
            "metric": study.metric,
            "arms": [row.to_dict() | {"published": study.published.get(row.name)} for row in result.arms],
            "comparisons": [vars(comparison) for comparison in result.comparisons],
            "equal_time": equal_time if result.equal_time_arms else None,
            "tuning_runs": result.search or None,
            "baseline": study.baseline or (result.arms[0].name if result.arms else None),
            "lower_is_better": study.lower_is_better,
            "margin": study.margin,
            "title": study.title or None,
            "notes": [*study.notes, *result.setup.get("notes", ())],
            "setup": result.setup,
            "interval_covers": coverage(result.setup),
            "hardware": result.hardware,
            "commands": result.commands,
        }
    )
