"""The commands of the lab. Their options come from `lab.settings`."""

import inspect
import json
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from actlab.cli.output import Csv, Format, Json, deliver
from actlab.errors import UsageError
from actlab.lab import api
from actlab.lab.settings import Settings, options_of

if TYPE_CHECKING:
    from actlab.lab.report import Finished

_ARM = Argument(metavar="ARM", help="ACTIVATION[:option,...], such as gelu or relu2:skip,alternate.")


def _command(work: Callable[..., "Finished"]) -> Callable[..., None]:
    """A command for Typer, from a function that takes the command's arguments and then its `settings`."""
    options = options_of(work.__name__)

    def command(
        context: Context, as_json: Json = False, format: Format = None, csv: Csv = None, **values: Any
    ) -> None:
        if csv and "file" in values and csv.expanduser().resolve() == values["file"].expanduser().resolve():
            raise UsageError(f"--csv would overwrite {str(csv)!r}, the file to judge. Choose another name.")
        chosen = {}
        for option in options:
            value, parse = values.pop(option.name), option.metadata.get("parse")
            chosen[option.name] = parse(value) if parse and value is not None else value
        settings = Settings(**chosen, command_line=shlex.join(["actlab", *context.obj]))
        deliver(partial(work, **values, settings=settings), as_json, format, csv)

    context, *outputs, _ = inspect.signature(command).parameters.values()
    parameters = [context, *inspect.signature(work).parameters.values()][:-1]
    for option in options:
        form, kind, text = (option.metadata[name] for name in ("form", "kind", "help"))
        shown = Option(form, help=text) if kind is bool else Option(metavar=form, help=text)
        annotation = Annotated[kind | None, shown]  # type: ignore[valid-type]
        parameters.append(context.replace(name=option.name, default=option.default, annotation=annotation))
    command.__signature__ = inspect.Signature([*parameters, *outputs])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*parameters, *outputs)}
    command.__name__ = work.__name__
    command.__doc__ = work.__doc__ or getattr(api, work.__name__).__doc__.splitlines()[0]
    return command


@_command
def reproduce(settings: Settings) -> "Finished":
    from actlab.lab.published import Reproduction

    return Reproduction(settings).run()


@_command
def compare(arms: Annotated[list[str], _ARM], settings: Settings) -> "Finished":
    from actlab.lab.comparison import Comparison

    return Comparison(arms, settings).run()


@_command
def train(arm: Annotated[str, _ARM], settings: Settings) -> "Finished":
    from actlab.lab.training import train_and_save

    return train_and_save(arm, settings)


@_command
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="An --out folder.")], settings: Settings
) -> "Finished":
    from actlab.lab.report import report_folder

    return report_folder(folder, settings)


def _column(text: str) -> Any:
    return Option(metavar="COLUMN", help=f"{text} Default: the one with a usual name.")


@_command
def judge(
    file: Annotated[Path, Argument(metavar="FILE", help="CSV or JSONL, with a row for each run.")],
    arm: Annotated[str | None, _column("What names the arm, or several with commas between.")] = None,
    seed: Annotated[str | None, _column("The seeds, by which runs are paired.")] = None,
    metric: Annotated[str | None, _column("The score.")] = None,
    *,
    settings: Settings,
) -> "Finished":
    """Give verdicts on runs that you already have, from a tracker or a spreadsheet."""
    from actlab import results
    from actlab.lab.report import Finished

    shared = {option.name: getattr(settings, option.name) for option in options_of("judge")}
    return Finished(results.judge(file, arm=arm, seed=seed, metric=metric, **shared), {})


def list_(as_json: Json = False) -> None:
    """List the activations, tasks, presets and data sets."""
    sections = api.catalogue()
    if as_json:
        print(json.dumps(sections))
        return
    width = max(len(name) for entries in sections.values() for name in entries)
    for title, entries in sections.items():
        print(title.replace("_", " ").capitalize())
        print("".join(f"  {name:<{width}}  {description}\n" for name, description in entries.items()))
    print("An arm is ACTIVATION[:option,...], such as relu2:skip,alternate or gelu:lr=0.2,epochs=0.5.")
    print("file.py:function names your own activation, and --data takes a path to your own images or text.")
