"""Tables as rows of named cells: CSV, JSON Lines, JSON and Parquet. Needs no torch."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from actlab.errors import UsageError


class Row(NamedTuple):
    place: str
    """For messages: `line 7` or `row 7`."""
    cells: dict[str, Any]
    """By column name. A CSV file's cells are strings, without spaces at their ends."""
    label: str = ""
    """A CSV row's first cell, if that column has no name."""


def read_table(path: str | Path, stream: IO[bytes] | None = None, suffix: str = "") -> Iterator[Row]:
    """The rows of the file at `path`, or of `stream` if it is given. The suffix names the format."""
    name = repr(str(path))
    if (reader := READERS.get(suffix or Path(path).suffix.lower())) is None:
        raise UsageError(f"Cannot read {name} as a table. Give one of these: {', '.join(READERS)}.")
    try:
        with stream or Path(path).open("rb") as opened:
            yield from reader(opened, name)
    except UnicodeError as error:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror or error}.") from error


@contextmanager
def open_parquet(stream: IO[bytes], name: str) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`, whose errors become messages."""
    import pyarrow as pa  # Slow to import.
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UsageError(
            f"Cannot read {name} as parquet: {str(error).strip().rstrip('.')}. "
            "If it came from git, run `git lfs pull`; otherwise copy it again."
        ) from error


def _lines(stream: IO[bytes]) -> Iterator[str]:
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        for line in text:
            if "\0" in line:  # UTF-16 without a byte-order mark is valid UTF-8.
                raise UnicodeError
            yield line


def _csv(stream: IO[bytes], name: str) -> Iterator[Row]:
    """Blank rows are passed over, and so are titles and comments above the header."""
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
    lines = _lines(stream)
    start = list(islice(lines, 50))
    delimiter = max(",\t;|", key=lambda delimiter: _regular_rows(start, delimiter))
    least = 2 if _regular_rows(start, delimiter) else 1
    reader = csv.reader(chain(start, lines), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    for cells in ([cell.strip() for cell in row] for row in reader):
        place = f"line {reader.line_num}"
        if not header:
            filled = [cell for cell in cells if cell]
            if len(filled) >= least and not cells[0].startswith("# "):
                header = cells
                if repeated := [cell for cell, times in Counter(filled).items() if times > 1]:
                    raise UsageError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
        elif any(cells[len(header) :]):
            raise UsageError(
                f"{name}, {place}, has {len(cells)} cells, and its header {len(header)}. "
                f"Put quotes around any cell that holds {delimiter!r}."
            )
        elif any(cells) and cells != header:  # Files that were joined repeat their header.
            padded = cells + [""] * len(header)
            named = {column: cell for column, cell in zip(header, padded, strict=False) if column}
            yield Row(place, named, "" if header[0] else cells[0])


def _regular_rows(lines: list[str], delimiter: str) -> int:
    """How many rows this delimiter cuts into the same number of cells, of two or more."""
    widths = Counter(len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return max((times for width, times in widths.items() if width > 1), default=0)


def _json(stream: IO[bytes], name: str) -> Iterator[Row]:
    """An object on each line, or one list of objects: both are published under either suffix."""
    lines = _lines(stream)
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("["):
            for row, value in enumerate(_parsed(line + "".join(lines), name, number), 1):
                yield _object(value, name, f"row {row}")
        elif line := line.lstrip("\ufeff").strip():
            yield _object(_parsed(line, name, number), name, f"line {number}")


def _parsed(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{name}, line {line + error.lineno - 1}, is not whole JSON ({error.msg}). "
            "Write one object on each line, or a list of objects."
        ) from error


def _object(value: Any, name: str, place: str) -> Row:
    if not isinstance(value, dict):
        raise UsageError(f'{name}, {place}, is not a JSON object. Write each row as {{"name": value}}.')
    return Row(place, value)


def _parquet(stream: IO[bytes], name: str) -> Iterator[Row]:
    with open_parquet(stream, name) as file:
        rows = (cells for batch in file.iter_batches(256) for cells in batch.to_pylist())
        yield from (Row(f"row {number}", cells) for number, cells in enumerate(rows))


READERS: dict[str, Callable[[IO[bytes], str], Iterator[Row]]] = {
    ".csv": _csv,
    ".tsv": _csv,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
}
