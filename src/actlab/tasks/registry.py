"""Tasks by name: the built-in ones, those of installed packages, and those that a program registers."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from actlab.common.user_code import load_object
from actlab.errors import UsageError, unknown
from actlab.tasks.base import Task

TASKS: dict[str, type[Task] | str] = {
    "vision": "actlab.tasks.vision.task:VisionTask",
    "text": "actlab.tasks.text.task:TextTask",
    "function": "actlab.tasks.function:FunctionTask",
    "command": "actlab.tasks.command.task:CommandTask",
}
"""Name -> the class, or where to import it from on first use."""
IMPLIED_BY = {"run": "command", "train": "function"}
"""Options that choose a task without `--task`."""


def register_task(name: str, task: type[Task]) -> None:
    """Make a subclass of `actlab.Task` available as `task=name` in this process.

    For the command line, name it as `--task file.py:Class`, or in a package's `actlab.tasks` entry points.
    """
    if isinstance(TASKS.get(name), str):
        raise UsageError(f"{name!r} is a built-in task. Give yours another name.")
    TASKS[name] = task


def all_tasks() -> dict[str, type[Task] | str]:
    return TASKS | {e.name: e.value for e in entry_points(group="actlab.tasks") if e.name not in TASKS}


def choose_task(name: str | None, given: Mapping[str, Any]) -> tuple[str, type[Task]]:
    """The name and the class of the task that `--task` and the `given` options ask for."""
    name = name or next((task for option, task in IMPLIED_BY.items() if option in given), None)
    if "model" in given and name in (None, "vision", "text"):
        return resolve_name("actlab.tasks.model.choice:task_for")(name, given["model"])  # type: ignore[no-any-return]
    return name or "vision", task_class(name or "vision")


def task_class(name: str) -> type[Task]:
    found = load_object(name, "a task") if ".py" in name else TASKS.get(name) or all_tasks().get(name)
    if found is None:
        raise unknown("task", name, all_tasks())
    task = resolve_name(found) if isinstance(found, str) else found
    if Task not in getattr(task, "__mro__", ()) or task.__abstractmethods__:
        raise UsageError(f"The task {name!r} must be a subclass of actlab.Task with a `run` method.")
    return task  # type: ignore[no-any-return]
