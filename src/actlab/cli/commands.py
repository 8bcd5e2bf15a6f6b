"""The commands of the lab. Their options come from `lab.settings`."""

import inspect
import json
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from actlab.cli.output import Csv, Json, deliver
from actlab.lab import api
from actlab.lab.settings import Settings, options_of

if TYPE_CHECKING:
    from actlab.lab.report import Finished

_ARM = Argument(metavar="ARM", help="ACTIVATION[:option,...], such as gelu or relu2:skip,alternate.")


def _command(work: Callable[..., "Finished"]) -> Callable[..., None]:
    """A command for Typer, from a function that takes the command's arguments and then its `settings`."""
    options = options_of(work.__name__)

    def command(context: Context, as_json: Json = False, csv: Csv = None, **values: Any) -> None:
        chosen = {}
        for option in options:
            value, parse = values.pop(option.name), option.metadata.get("parse")
            chosen[option.name] = parse(value) if parse and value is not None else value
        settings = Settings(**chosen, command_line=shlex.join(["actlab", *context.obj]))
        deliver(partial(work, **values, settings=settings), as_json, csv)

    context, *outputs, _ = inspect.signature(command).parameters.values()
    parameters = [context, *inspect.signature(work).parameters.values()][:-1]
    for option in options:
        form, kind, text = (option.metadata[name] for name in ("form", "kind", "help"))
        shown = Option(form, help=text) if kind is bool else Option(metavar=form, help=text)
        annotation = Annotated[kind | None, shown]  # type: ignore[valid-type]
        parameters.append(context.replace(name=option.name, default=option.default, annotation=annotation))
    command.__signature__ = inspect.Signature([*parameters, *outputs])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*parameters, *outputs)}
    command.__name__, command.__doc__ = work.__name__, getattr(api, work.__name__).__doc__.splitlines()[0]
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
