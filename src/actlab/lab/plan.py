"""From a command's settings and arms to a task, and to a run spec for each arm."""

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

from actlab.activations import ORIGINAL, ActivationLike
from actlab.errors import UsageError
from actlab.lab.arms import Arm, arms_by_name, parse_arms
from actlab.lab.provenance.tracker import Tracker
from actlab.lab.settings import Settings
from actlab.lab.spec import RunSpec
from actlab.lab.tuning import tuning_config
from actlab.lab.workers.runner import Runner
from actlab.results import Study, lower_is_better
from actlab.tasks.base import Options
from actlab.tasks.registry import choose_task


def arms_for(settings: Settings, given: Iterable[ActivationLike]) -> list[Arm]:
    builds = choose_task(settings.task, settings.for_task())[1].builds_activations(settings.for_task())
    return parse_arms(given) if builds else arms_by_name(given)


class TaskChoice:
    """Finds the mistakes that can be found without data, so that none waits behind a download."""

    def __init__(self, settings: Settings, options: list[Options]) -> None:
        self.settings, self.given = settings, settings.for_task()
        self.name, self.task = choose_task(settings.task, self.given)
        self.parameters = signature(self.task.__init__).parameters
        for name in self.given.keys() - self.parameters:
            raise UsageError(f"The {self.name} task has no setting {name!r}. Leave it out.")
        for name, parameter in list(self.parameters.items())[1:]:
            required = (
                parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            )
            if required and name not in (*self.given, "device", "bf16"):
                raise UsageError(f"The {self.name} task needs the setting {name!r}.")
        if {self.task.lower_is_better, settings.lower_is_better} == {True, False}:
            raise UsageError(
                f"The {self.name} task knows which way is better. That flag is for your own score."
            )
        self.task.check(self.given, options)

    @contextmanager
    def load(self, arms: list[Arm], device: str, has_bf16: Callable[[], bool]) -> Iterator["Plan"]:
        given = self.given | ({"device": device} if "device" in self.parameters else {})
        given |= {"bf16": has_bf16()} if "bf16" in self.parameters else {}
        tracker, task = Tracker() if self.task.tracked else None, None
        try:
            with tracker.watching() if tracker else nullcontext():
                task = self.task(**given)
            setup = {"task": self.name, "device_type": device.partition(":")[0]} | task.setup()
            if tracker:
                tracker.adopt(task)
                setup["source"] = tracker.source
            setup |= {name: value for name in ("tag", "tune") if (value := getattr(self.settings, name))}
            yield Plan(self.settings, Runner(task, {arm.name: arm for arm in arms}, tracker), setup)
        finally:
            if tracker:
                tracker.close(task)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    runner: Runner
    setup: dict[str, Any]

    def study(self, baseline: str | None = None) -> Study:
        settings, task = self.settings, self.runner.task
        directions = settings.lower_is_better, task.lower_is_better, lower_is_better(task.metric)
        lower = next((each for each in directions if each is not None), False)
        margin = task.margin if settings.margin is None else settings.margin
        return Study(tuple(self.runner.arms), baseline, task.metric, lower, margin)

    def spec(self, arm: Arm, study: Study) -> RunSpec:
        """The arm's test run with seed 0, from which all its other runs are made."""
        settings, task = self.settings, self.runner.task
        if arm.activation is ORIGINAL and not task.has_original:
            raise UsageError(
                f"'original' is a model as its author wrote it, and the {self.setup['task']} task builds its "
                "own. Use it with --run or --model, or name an activation, such as gelu."
            )
        config = (
            tuning_config(task, arm, settings)
            if settings.tune
            else task.configure(arm.activation, arm.options)
        )
        program, *arguments = sys.orig_argv or ["python"]
        command = settings.command_line or shlex.join([Path(program).name, *arguments])
        return RunSpec(arm.name, self.setup, config, study, command)
