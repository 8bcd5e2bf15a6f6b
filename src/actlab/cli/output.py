"""Results go to stdout, and everything else to stderr."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actlab.errors import UsageError, unknown

if TYPE_CHECKING:
    from actlab.lab.report import Finished

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")]
Format = Annotated[
    str | None, typer.Option(metavar="NAME", help="Print markdown, latex, html, csv or json, not text.")
]
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write every run to a CSV file.")]


def deliver(work: Callable[[], "Finished"], as_json: bool, format: str | None, csv: Path | None) -> None:
    """Do the work and print its result. Exits 1 if a run raised an error."""
    from actlab.results import FORMATS

    if format is not None and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if as_json and format not in (None, "json"):
        raise UsageError(f"--json and --format {format} ask for two formats. Keep one.")
    if csv and csv.expanduser().is_dir():
        raise UsageError(f"--csv takes a file name, and {str(csv)!r} is a folder.")
    with _stdout_to_stderr():
        finished = work()
    result = finished.result
    text = json.dumps(result.to_dict(), allow_nan=False) if as_json else result.render(format or "text")
    print(text, end="" if text.endswith("\n") else "\n", flush=True)
    if finished.files or csv:
        print(file=sys.stderr)
    for label, path in finished.files.items():
        print(f"{label + ':':<7} {path}", file=sys.stderr)
    if csv:
        try:
            result.to_csv(csv)
        except OSError as error:
            raise UsageError(
                f"Cannot write {str(csv)!r}: {error.strerror}. Try `actlab report DIR --csv FILE`."
            ) from error
        print(f"CSV:    {csv}", file=sys.stderr)
    if any(record.status == "error" for record in result.records):
        raise typer.Exit(1)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What a user's code prints, or a program that it starts, must not land in the middle of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
