"""The lab's commands as Python calls. Their options are declared in `settings`."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.errors import unknown
from actlab.lab.settings import Settings, options_of

if TYPE_CHECKING:
    from actlab.results import Result


def _with_options[F: Callable[..., Any]](function: F) -> F:
    """Show the command's options in the function's signature and docstring."""
    options, signature = options_of(function.__name__), inspect.signature(function)
    keywords = [
        inspect.Parameter(o.name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=o.type)
        for o in options
    ]
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values()][:-1] + keywords)  # type: ignore[attr-defined]
    function.__doc__ = f"{inspect.getdoc(function)}\n\n" + "\n".join(
        f"{o.name}: {o.metadata['help']}" for o in options
    )
    return function


def _settings(command: str, options: dict[str, Any]) -> Settings:
    known = [option.name for option in options_of(command)]
    for name in options.keys() - known:
        raise unknown(f"option of {command}", name, known)
    return Settings(**options)


@_with_options
def compare(arms: Sequence[str], **options: Any) -> "Result":
    """Train each arm over several seeds, and say which are better or worse than the baseline.

    An arm is `ACTIVATION[:option,...]`, such as "relu2:skip,alternate". Without `out`, nothing is stored.
    Without `seeds`, it adds seeds until every arm is decided, it has 30, or `budget` is spent.
    """
    from actlab.lab.comparison import Comparison

    return Comparison(arms, _settings("compare", options)).run().result


@_with_options
def reproduce(**options: Any) -> "Result":
    """Run the seven published rows, beside the published figures."""
    from actlab.lab.published import Reproduction

    return Reproduction(_settings("reproduce", options)).run().result


@_with_options
def train(arm: str, **options: Any) -> "Result":
    """Train one arm once, and save its weights in `out`, or in a new folder under runs/."""
    from actlab.lab.training import train_and_save

    return train_and_save(arm, _settings("train", options)).result


@_with_options
def report(folder: str | Path, **options: Any) -> "Result":
    """Rebuild the table and the page from stored runs."""
    from actlab.lab.report import report_folder

    return report_folder(Path(folder), _settings("report", options)).result


def catalogue() -> dict[str, dict[str, str]]:
    """List the activations, tasks, presets and data sets, each with its description."""
    from actlab.activations import names, resolve
    from actlab.tasks.registry import all_tasks, task_class

    tasks = {name: task_class(name) for name in all_tasks()}
    sections = {
        "activations": {name: resolve(name).description for name in names(gated=True)},
        "tasks": {name: (task.__doc__ or "").strip().partition("\n")[0] for name, task in tasks.items()},
    }
    for task in tasks.values():
        for title, entries in task.listing().items():
            sections.setdefault(title, {}).update(entries)
    return sections
