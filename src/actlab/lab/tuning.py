"""Tuning: every arm tries the same points of its search space, on the validation split."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from actlab.errors import UsageError
from actlab.lab.arms import Arm
from actlab.lab.settings import Settings, Space
from actlab.lab.spec import SEARCH_SEED, RunSpec
from actlab.lab.sweep import Sweep
from actlab.results import Record
from actlab.tasks.base import Task


def checked(space: Space) -> dict[str, list[float]]:
    """The space as JSON values, in a fixed order."""
    for name, bounds in space.items():
        numbers = isinstance(bounds, tuple | list) and all(
            isinstance(bound, Real) and math.isfinite(bound) for bound in bounds
        )
        if not numbers or len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise UsageError(f"The range of {name!r} must be two numbers, low then high, not {bounds!r}.")
    return {name: [x if isinstance(x, int) else float(x) for x in space[name]] for name in sorted(space)}


def arm_space(task: Task, arm: Arm, space: Space | None) -> dict[str, list[float]]:
    """The ranges to draw from. An option that the arm sets stays as it is set."""
    ranges = checked(space or task.space(arm.options))
    ranges = {name: bounds for name, bounds in ranges.items() if name not in arm.options}
    if not ranges:
        raise UsageError(
            f"Nothing to tune for {arm.name!r}. Give a range for an option that the arm does not set: "
            'space={"lr": (1e-4, 1e-2)}, or --space lr=1e-4:1e-2.'
        )
    # A built-in task knows which of its options take fractions, however the range was written.
    recipe = task.configure(arm.activation, {**arm.options, **draws(ranges, 1)[0]}).get("recipe", {})
    return {
        name: list(map(float, bounds)) if isinstance(recipe.get(name), float) else bounds
        for name, bounds in ranges.items()
    }


def tuning_config(task: Task, arm: Arm, settings: Settings) -> dict[str, Any]:
    """The arm's config at the centre of its space. Every other point is checked too, before any training."""
    space = arm_space(task, arm, settings.space)
    centre, *_ = (
        task.configure(arm.activation, arm.options | tuned) for tuned in draws(space, settings.tune)
    )
    return centre | {"space": space}


def draws(space: Mapping[str, list[float]], count: int) -> list[dict[str, float]]:
    """The centre of the space, then a Sobol sequence. A larger count starts with the same points."""
    from scipy.stats import qmc

    points = qmc.Sobol(len(space), scramble=False).random_base2(count.bit_length())[1 : count + 1]
    return [
        {name: _scale(float(unit), *space[name]) for name, unit in zip(space, point, strict=True)}
        for point in points
    ]


def _scale(unit: float, low: float, high: float) -> float:
    value = low * (high / low) ** unit if low > 0 else low + (high - low) * unit
    if isinstance(low, int) and isinstance(high, int) and (low, high) != (0, 1):
        return round(value)
    return min(max(float(f"{value:.4g}"), low), high)


def tune(sweep: Sweep, arms: list[RunSpec], count: int) -> tuple[list[Record], list[RunSpec]]:
    """The records of the search, and each arm's spec with its best options."""
    # A tuning run does not depend on how many there are, so a larger search reuses a smaller one.
    setup = {name: value for name, value in arms[0].setup.items() if name != "tune"}
    specs = [
        replace(
            arm, phase="tune", seed=SEARCH_SEED, tuned=tuned, setup=setup, config=arm.config | {"draw": draw}
        )
        for arm in arms
        for draw, tuned in enumerate(draws(arm.config["space"], count))
    ]
    records = sorted(sweep.run(specs, "tuning run"), key=lambda record: record.config["draw"])
    sign = 1 if arms[0].study.lower_is_better else -1
    chosen = []
    for arm in arms:
        tried = (record for record in records if record.arm == arm.arm)
        best = min(tried, key=lambda record: math.inf if record.score is None else sign * record.score)
        if best.score is None:
            sweep.progress.say(f"No tuning run of {arm.arm} finished. It runs at the centre of its ranges.")
        chosen.append(replace(arm, tuned=best.tuned))
    return records, chosen
