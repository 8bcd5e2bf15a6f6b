"""Which task a comparison trains: a built-in one by name, or the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from actlab.activations import names, resolve
from actlab.errors import UsageError, unknown
from actlab.lab.arms import Arm
from actlab.tasks.base import Task

TASKS = {"vision": "VisionTask", "text": "TextTask"}
_DATA_SETTINGS = ("data", "preset", "image_size", "flip")


def _task_class(name: str) -> Any:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return getattr(import_module(f"actlab.tasks.{name}.task"), TASKS[name])


@dataclass(frozen=True, kw_only=True)
class TaskChoice:
    task: str | None = None
    data: str | Path | None = None
    preset: str | None = None
    image_size: int | None = None
    flip: bool | None = None
    train: Callable[..., Any] | str | None = None

    def check(self, arms: list[Arm]) -> None:
        """Find the mistakes that can be found without data, so that none waits behind a download."""
        if self.train is not None:
            for name in ("task", *_DATA_SETTINGS):
                if getattr(self, name) is not None:
                    raise UsageError(
                        f"{name!r} is a setting of the built-in task, and your own training function "
                        "replaces that. Leave one of them out."
                    )
            return
        task = _task_class(self.task or "vision")
        for name in self._settings().keys() - signature(task).parameters:
            raise UsageError(f"The {task.name} task has no setting {name!r}. Leave it out.")
        task.check_preset(self.preset)
        for arm in arms:
            task.check_options(arm.options)

    def _settings(self) -> dict[str, Any]:
        return {name: value for name in _DATA_SETTINGS if (value := getattr(self, name)) is not None}

    def build(self, device: str) -> Task:
        if self.train is None:
            return _task_class(self.task or "vision")(device=device, **self._settings())

        from actlab.lab.function import FunctionTask, load_function

        function = load_function(self.train) if isinstance(self.train, str) else self.train
        if not callable(function):
            raise UsageError(f"The training function must be a function, not a {type(function).__name__}.")
        return FunctionTask(function, device.partition(":")[0])


def catalogue() -> dict[str, dict[str, str]]:
    """The names that commands accept, each with its description."""
    vision, text = map(_task_class, TASKS)
    return {
        "activations": {name: resolve(name).description for name in names(gated=True)},
        "presets": {name: recipe.description for name, recipe in vision.presets.items()},
        "text_presets": {name: recipe.description for name, recipe in text.presets.items()},
        "data_sets": {**vision.data_sets, **text.data_sets},
    }
