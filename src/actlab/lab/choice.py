"""Which task a comparison trains: a built-in one by name, or the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actlab.activations import names, resolve
from actlab.errors import UsageError, unknown
from actlab.lab.arms import Arm
from actlab.tasks.base import Task

TASKS = ("vision",)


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
            for name in ("task", "data", "preset", "image_size", "flip"):
                if getattr(self, name) is not None:
                    raise UsageError(
                        f"{name!r} is a setting of the built-in task, and your own training function "
                        "replaces that. Leave one of them out."
                    )
            return
        if self.task is not None and self.task not in TASKS:
            raise unknown("task", self.task, TASKS)
        from actlab.tasks.vision.recipe import PRESETS, check_options

        if self.preset is not None and self.preset not in PRESETS:
            raise unknown("preset", self.preset, PRESETS)
        for arm in arms:
            check_options(arm.options)

    def build(self, device: str) -> Task:
        if self.train is None:
            from actlab.tasks.vision.task import VisionTask

            data = "cifar10" if self.data is None else self.data
            return VisionTask(data, self.preset, device, self.image_size, self.flip)

        from actlab.lab.function import FunctionTask, load_function

        function = load_function(self.train) if isinstance(self.train, str) else self.train
        if not callable(function):
            raise UsageError(f"The training function must be a function, not a {type(function).__name__}.")
        return FunctionTask(function, device.partition(":")[0])


def catalogue() -> dict[str, dict[str, str]]:
    """The names that commands accept, each with its description."""
    from actlab.tasks.vision.data.names import DATASETS
    from actlab.tasks.vision.recipe import PRESETS

    return {
        "activations": {name: resolve(name).description for name in names()},
        "presets": {name: recipe.description for name, recipe in PRESETS.items()},
        "data_sets": dict(DATASETS),
    }
