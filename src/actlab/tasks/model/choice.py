"""Which task trains the model that `--model` names."""

from actlab.errors import UsageError
from actlab.tasks.base import Task
from actlab.tasks.model.architectures import OwnModel, kind_of
from actlab.tasks.model.images import ImageModelTask, OwnImageModelTask
from actlab.tasks.model.text import OwnTextModelTask, TextModelTask

_TASKS: dict[str, tuple[type[Task], type[Task]]] = {
    "vision": (ImageModelTask, OwnImageModelTask),
    "text": (TextModelTask, OwnTextModelTask),
}


def task_for(name: str | None, model: object) -> tuple[str, type[Task]]:
    """The task's name and class. The lab tracks what the user's own code reads; a library has a version."""
    kind = kind_of(model)
    name = name or kind.tasks[0]
    if name not in kind.tasks:
        raise UsageError(
            f"This model trains on the data of --task {kind.tasks[0]}, not {name}. An image model is named "
            "timm/NAME or file.py:function, and any other name means a Hugging Face language model."
        )
    return name, _TASKS[name][kind is OwnModel]
