"""Results go to stdout, and everything else to stderr."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actlab.errors import UsageError

if TYPE_CHECKING:
    from actlab.lab.report import Finished

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")]
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write every run to a CSV file.")]


def deliver(work: Callable[[], "Finished"], as_json: bool, csv: Path | None) -> None:
    """Do the work and print its result. Exits 1 if a run raised an error."""
    if csv and csv.expanduser().is_dir():
        raise UsageError(f"--csv takes a file name, and {str(csv)!r} is a folder.")
    with _stdout_to_stderr():
        finished = work()
    print(json.dumps(finished.result.to_dict(), allow_nan=False) if as_json else finished.result, flush=True)
    print(file=sys.stderr)
    for label, path in finished.files.items():
        print(f"{label + ':':<7} {path}", file=sys.stderr)
    if csv:
        try:
            finished.result.to_csv(csv)
        except OSError as error:
            raise UsageError(
                f"Cannot write {str(csv)!r}: {error.strerror}. Try `actlab report DIR --csv FILE`."
            ) from error
        print(f"CSV:    {csv}", file=sys.stderr)
    if any(record.status == "error" for record in finished.result.records):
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
