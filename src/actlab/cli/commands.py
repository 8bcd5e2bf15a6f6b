"""The commands of the lab."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from actlab.cli import options as o
from actlab.cli.output import deliver


def _settings(context: Context, values: dict[str, Any]) -> dict[str, Any]:
    """A command's options, which the lab knows by the same names, less those that shape the output."""
    settings = {name: values[name] for name in context.params if name not in ("as_json", "csv")}
    return settings | {"kind": context.info_name, "command": shlex.join(["actlab", *context.obj])}


def reproduce(
    context: Context,
    quick: Annotated[bool, Option("--quick", help="A small offline version, on the digits.")] = False,
    rows: Annotated[str | None, Option(metavar="N,...", help="Run only these of rows 1 to 7.")] = None,
    task: o.Task = None,
    data: o.Data = None,
    preset: o.Preset = None,
    image_size: o.ImageSize = None,
    flip: o.Flip = None,
    seeds: o.Seeds = None,
    first_seed: o.FirstSeed = 0,
    baseline: o.Baseline = None,
    margin: o.Margin = None,
    device: o.Device = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
    out: o.Out = None,
    as_json: o.Json = False,
    csv: o.Csv = None,
) -> None:
    """Run the seven published rows, beside the published figures."""
    settings = _settings(context, locals() | {"rows": o.parse_rows(rows)})
    from actlab.lab.published import reproduction

    deliver(reproduction(**settings).run, as_json, csv)


def compare(
    context: Context,
    arms: Annotated[
        list[str],
        Argument(metavar="ARM", help="ACTIVATION[:option,...], such as gelu or relu2:skip,alternate."),
    ],
    task: o.Task = None,
    data: o.Data = None,
    preset: o.Preset = None,
    image_size: o.ImageSize = None,
    flip: o.Flip = None,
    train: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="Your own training function, in place of a task.")
    ] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="What to call your own score.")] = None,
    lower_is_better: o.LowerIsBetter = None,
    tag: Annotated[
        str | None, Option(metavar="TEXT", help="Runs are reused only under the same tag.")
    ] = None,
    seeds: o.Seeds = None,
    first_seed: o.FirstSeed = 0,
    baseline: o.Baseline = None,
    margin: o.Margin = None,
    tune: Annotated[
        int, Option(metavar="N", help="Try N settings for each arm on a validation split first.")
    ] = 0,
    space: Annotated[
        list[str] | None, Option(metavar="NAME=LOW:HIGH", help="A range for tuning to draw from. Repeatable.")
    ] = None,
    equal_time: Annotated[
        bool, Option("--equal-time", help="Also give each arm the baseline's time.")
    ] = False,
    device: o.Device = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
    out: o.Out = None,
    as_json: o.Json = False,
    csv: o.Csv = None,
) -> None:
    """Train arms over several seeds, and say which is better."""
    settings = _settings(context, locals() | {"space": o.parse_space(space)})
    from actlab.lab.comparison import Comparison

    deliver(Comparison(**settings).run, as_json, csv)


def train(
    context: Context,
    arm: Annotated[
        str, Argument(metavar="ARM", help="ACTIVATION[:option,...], such as relu2:skip,alternate.")
    ],
    task: o.Task = None,
    data: o.Data = None,
    preset: o.Preset = None,
    image_size: o.ImageSize = None,
    flip: o.Flip = None,
    seed: Annotated[int, Option(metavar="N", help="The run's seed.")] = 0,
    device: Annotated[str | None, Option(metavar="NAME", help="cpu, mps, cuda or cuda:N.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder under runs/.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace weights that are already in DIR.")
    ] = False,
    as_json: o.Json = False,
    csv: o.Csv = None,
) -> None:
    """Train one arm once, and save its weights."""
    settings = _settings(context, locals())
    from actlab.lab.single import Training

    deliver(Training(**settings).run, as_json, csv)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of earlier commands.")],
    baseline: o.Baseline = None,
    margin: o.Margin = None,
    lower_is_better: o.LowerIsBetter = None,
    as_json: o.Json = False,
    csv: o.Csv = None,
) -> None:
    """Rebuild the table and the page from stored runs."""
    from actlab.lab import current

    deliver(lambda: current.report(folder, baseline, margin, lower_is_better), as_json, csv)


def list_(as_json: o.Json = False) -> None:
    """List the activations, presets and data sets."""
    from actlab.lab.choice import catalogue

    sections = catalogue()
    if as_json:
        print(json.dumps(sections))
        return
    width = max(len(name) for entries in sections.values() for name in entries)
    for title, entries in sections.items():
        print(title.replace("_", " ").capitalize())
        print("".join(f"  {name:<{width}}  {description}\n" for name, description in entries.items()))
    print("An arm is ACTIVATION[:option,...], such as relu2:skip,alternate or gelu:lr=0.2,epochs=0.5.")
    print("file.py:function names your own activation, and --data takes a path to your own images or text.")
