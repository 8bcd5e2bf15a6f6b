"""A result as JSON. docs/verdicts.md lists the fields."""

import json
from typing import Any

from actlab.results.record import strict
from actlab.results.render.answer import answer
from actlab.results.render.sentences import coverage
from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.failures import rate_bound
from actlab.results.statistics.summary import ArmSummary, score_of


def render(result: Analysis) -> str:
    return json.dumps(as_dict(result), indent=2)


def as_dict(result: Analysis) -> dict[str, Any]:
    study = result.study
    equal_time = {
        "arms": [_arm(row) for row in result.equal_time_arms],
        "comparisons": [vars(comparison) for comparison in result.equal_time_comparisons],
    }
    return strict(
        {
            "answer": answer(result),
            "metric": study.metric,
            "arms": [_arm(row) | {"published": study.published.get(row.name)} for row in result.arms],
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


def _arm(arm: ArmSummary) -> dict[str, Any]:
    ran = [record for record in arm.records if record.status != "error"]
    return {
        "name": arm.name,
        "runs": arm.runs,
        "diverged": arm.diverged,
        "failure_rate_bound": rate_bound(arm.diverged, arm.runs),
        "mean": arm.mean,
        "ci95": arm.ci95,
        "scores": [score_of(record) for record in ran],
        "seconds": arm.seconds,
        "diagnosis": arm.diagnosis.get("text"),
        "seeds": [record.seed for record in ran],
        "divergences": [{"seed": record.seed, "reason": record.reason} for record in arm.divergences],
        "errors": len(arm.errors),
        "tracebacks": [{"seed": record.seed, "traceback": record.reason} for record in arm.errors],
        "compile_seconds": arm.compile_seconds,
        "budget": arm.budget,
        "tuned": arm.tuned,
        "measures": arm.measures,
        "hardware": arm.hardware,
        "paths": arm.paths,
    }
