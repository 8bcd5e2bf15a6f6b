"""The options that commands share, and the parsing of those that are more than one value."""

from pathlib import Path
from typing import Annotated

from typer import Option

from actlab.errors import UsageError

Task = Annotated[str | None, Option(metavar="NAME", help="The built-in task: vision (the default) or text.")]
Data = Annotated[
    str | None,
    Option(
        metavar="NAME_OR_PATH", help="A set from `actlab list`, or your own images or text. Default: cifar10."
    ),
]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="See `actlab list`. Default for images: reference on a GPU, else small."),
]
ImageSize = Annotated[int | None, Option(metavar="PIXELS", help="The side that images are scaled to.")]
Flip = Annotated[
    bool | None, Option("--flip/--no-flip", help="Turn flips off where a mirror image changes the label.")
]
Seeds = Annotated[int | None, Option(metavar="N", help="Runs of each arm. Default: 10 on a GPU, else 3.")]
FirstSeed = Annotated[int, Option(metavar="N", help="Where seeds start, to split them between machines.")]
Baseline = Annotated[
    str | None, Option(metavar="ARM", help="What the others are judged against. Default: the first.")
]
Margin = Annotated[
    float | None,
    Option(metavar="X", help="The largest difference that is equivalent. Default for accuracy: 0.1."),
]
LowerIsBetter = Annotated[
    bool | None, Option("--lower-is-better", help="Your own score is a loss or an error.")
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, mps, cuda or cuda:N. Default: every local GPU.")
]
Workers = Annotated[
    int | None, Option(metavar="N", help="Runs at once on a machine. Default: one a GPU, else one.")
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT of its head, or auto.")
]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where runs are stored and reused. Default: a folder under runs/."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]
Csv = Annotated[Path | None, Option(metavar="FILE", help="Also write every run to a CSV file.")]


def parse_rows(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(row) for row in text.split(",")]
    except ValueError:
        raise UsageError(
            f"--rows takes row numbers with commas between, such as 1,5, not {text!r}."
        ) from None


def parse_space(texts: list[str] | None) -> dict[str, tuple[float, float]] | None:
    space = {}
    for text in ",".join(texts).split(",") if texts else ():
        name, _, bounds = (part.strip() for part in text.partition("="))
        try:
            low, high = (int(x) if x.strip().lstrip("-").isdigit() else float(x) for x in bounds.split(":"))
        except ValueError:
            raise UsageError(f"--space takes NAME=LOW:HIGH, such as lr=1e-4:1e-2, not {text!r}.") from None
        space[name] = (low, high)
    return space or None
