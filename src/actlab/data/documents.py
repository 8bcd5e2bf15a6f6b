"""The documents in one file: the whole of a text file, or the text field of each row of a table."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from actlab.data.messages import IMAGE_HINT, listing
from actlab.data.tables import READERS, Row, read_table
from actlab.errors import UsageError

TEXT_FIELDS = ("text", "content", "document", "body", "code")
_SHEETS = (".csv", ".tsv")
_COMPRESSED = (".gz", ".zst", ".bz2")
_TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".tex", ".html", ".xml", *READERS}


class NoTextFieldError(UsageError):
    """A table in which no one field is the text."""


def is_binary(file: Path, head: bytes) -> bool:
    """A file named as text is never passed over: if it cannot be read, that is an error."""
    named = file.suffix.lower() in _TEXT_SUFFIXES or _unpacked(file).suffix.lower() in READERS
    return not named and (b"\0" in head[:8192] or head.startswith(b"%PDF"))


def read_documents(file: Path) -> Iterator[str]:
    """Without byte-order marks, and with every line ending as a newline."""
    plain = _unpacked(file)
    if (suffix := plain.suffix.lower()) not in READERS:
        if not (file.is_file() and _starts_a_table(file, rb'\{(?:".*, ?)?"(?:%s)": ?"')):
            return iter([_read_text(file)])
        rows = read_table(file, suffix=".jsonl")  # Under another name, such as `wiki_00`.
    elif plain == file:
        rows = read_table(file)
    else:
        import pyarrow as pa  # Slow to import.

        rows = read_table(plain, pa.input_stream(file))
    try:
        first = list(islice(rows, 100))
    except UsageError as error:
        if plain != file or suffix not in (*_SHEETS, ".json") or _starts_a_table(file, rb".*\b(?:%s)\b"):
            raise
        if suffix == ".json":  # Such as a project's settings.
            raise NoTextFieldError(str(error)) from None
        first = []
    named = [
        name for usual in TEXT_FIELDS for row in first[:1] for name in row.cells if name.lower() == usual
    ]
    if not named and file.suffix.lower() in _SHEETS:
        return iter([_read_text(file)])
    if not first:
        return iter([])
    return _texts(chain(first, rows), named[0] if named else _only_text_field(first, file), file)


def _unpacked(file: Path) -> Path:
    return file.with_suffix("") if file.suffix in _COMPRESSED else file


def _starts_a_table(file: Path, pattern: bytes) -> bool:
    """Whether the file's start fits a pattern in which `%s` is the name of a text field."""
    with file.open("rb") as opened:
        start = opened.readline(500).removeprefix(BOM_UTF8)
    return bool(re.match(pattern % "|".join(TEXT_FIELDS).encode(), start, re.IGNORECASE))


def _only_text_field(rows: list[Row], file: Path) -> str:
    """The one field that is not a number, if it holds strings."""
    cells = [
        cell for row in rows for cell in row.cells.items() if not isinstance(cell[1], int | float | None)
    ]
    if len({name for name, _ in cells}) == 1 and all(isinstance(value, str) for _, value in cells):
        return cells[0][0]
    raise NoTextFieldError(
        f"Cannot tell the text field of {str(file)!r} among {listing(rows[0].cells, 10)}. "
        f"Name it 'text', with a string in each row. {IMAGE_HINT}"
    )


def _texts(rows: Iterator[Row], field: str, file: Path) -> Iterator[str]:
    for place, cells, _ in rows:
        if field not in cells or not isinstance(text := cells[field], str | None):
            raise UsageError(f"{str(file)!r}, {place}, has no string in {field!r}. Correct or remove it.")
        yield (text or "").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        fix = "Save it as UTF-8, or leave it out."
        if file.suffix.lower() not in _TEXT_SUFFIXES:
            fix = f"Unpack it, or save its text as UTF-8. {IMAGE_HINT}"
        raise UsageError(f"{str(file)!r} is not UTF-8 text. {fix}")
    return text
