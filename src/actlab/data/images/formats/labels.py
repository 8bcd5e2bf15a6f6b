"""Image files with a table of labels: Hugging Face's `metadata.csv`, Kaggle's `train.csv` and the like.

A table is known by its content: one of its columns names the images.
"""

import re
from collections import defaultdict
from itertools import chain, islice
from posixpath import basename, dirname, splitext
from typing import Any, NamedTuple
from unicodedata import normalize

from actlab.data.images import limits
from actlab.data.images.formats import folders
from actlab.data.images.raw import LABEL_COLUMNS, SPLIT_NAMES, Candidate, RawDataset, split_of, words
from actlab.data.images.source import Source
from actlab.data.messages import listing
from actlab.data.own_output import HEAD_BYTES, is_own_output
from actlab.data.tables import READERS, Row, read_table
from actlab.errors import UsageError

# Not `y`, which beside image files is as often the corner of a box.
_USUAL = (
    *(name for name in LABEL_COLUMNS if name != "y"),
    "class_name",
    "label_name",
    "class_id",
    "label_id",
)
_LISTS = (".txt", ".lst", ".json")
_LISTED = re.compile(
    r"""(?<![^\s"])([^\s"]+\.\w+)"?[ \t,;:]+"?([\w-]+)"?(?=\s*[,}]|[ \t\r]*$)""", re.MULTILINE
)
"""A file's name and its label: the line `a.png 3`, or `"a.png": "cat"` in JSON."""
_MISSING = {"", "nan", "NaN", "NA", "N/A", "#N/A", "null", "NULL"}


class _Labelled(NamedTuple):
    table: str
    column: str
    images: list[str]
    labels: list[str]
    splits: list[str | None]
    """From a column of the table, where it has one."""


class _Index:
    """Finds the image that a cell names: by its path, the end of its path, or either without the suffix."""

    def __init__(self, images: list[str]) -> None:
        self.by_name = defaultdict(list)
        for image in images:
            path = normalize("NFC", image)
            for form in (path, splitext(path)[0]):
                self.by_name[basename(form)].append((f"/{form}", image))
        self.by_path = defaultdict(list)
        for form, image in chain.from_iterable(self.by_name.values()):
            self.by_path[form].append(image)

    def matches(self, cell: Any, table: str) -> list[str]:
        path = "/" + normalize("NFC", _text(cell)).replace("\\", "/").removeprefix("./").lstrip("/")
        beside = f"/{dirname(table)}".rstrip("/")
        if exact := self.by_path.get(beside + path) or self.by_path.get(path):
            return exact
        ends = [
            i
            for form, i in self.by_name.get(basename(path), ())
            if form.endswith(path) or path.endswith(form)
        ]
        # `1.png` may be in both `train/` and `test/`. A table that names no split labels the training images.
        ends = [image for image in ends if f"/{image}".startswith(f"{beside}/")] or ends
        wanted = _table_split(table) or "train"
        return [image for image in ends if len(ends) > 1 and _folder_split(image) == wanted] or ends


def find(source: Source) -> list[Candidate]:
    names = [name for name in source.ending(*READERS) if "submission" not in words(basename(name))]
    if not (source.images and (names or source.ending(*_LISTS))):
        return []
    index = _Index(source.images)
    tables = [table for name in names if (table := _read_labels(source, name, index))]
    rows = _by_split(tables)
    if "train" not in rows or _follows_folders([row for found in rows.values() for row in found]):
        if not tables and len(source.image_folders) > 1:
            _refuse_lists(source, index)
        return []
    return [Candidate(source.root, lambda: _dataset(source, tables, rows))]


def _refuse_lists(source: Source, index: _Index) -> None:
    """Folders are no classes if a file that is no table gives one folder's images different labels."""
    for name in source.ending(*_LISTS):
        if index.by_name.get(splitext(basename(name))[0]):  # The caption or the boxes of one image.
            continue
        with source.open(name) as file:
            pairs = _LISTED.findall(file.read(2**22).decode(errors="replace"))
        found = [(index.matches(cell, name), label) for cell, label in pairs if not split_of(label)]
        rows = [(dirname(images[0]), label) for images, label in found if len(images) == 1]
        if len(dict(rows)) < len(set(rows)) and 2 * len({label for _, label in rows}) <= len(rows):
            raise UsageError(
                f"{source.quoted(name)} labels the images, and is no table. Save it as CSV, with the header "
                "file_name,label. If the folders are the classes, move it away."
            )


def _dataset(source: Source, tables: list[_Labelled], rows: dict[str, list[tuple[str, str]]]) -> RawDataset:
    used = {image for found in rows.values() for image, _ in found}
    places = set(map(dirname, used))
    among = sum(dirname(image) in places for image in source.images)
    if len(set(map(basename, places))) > 1 and 2 * len(used) < among and not any(map(_folder_split, used)):
        raise UsageError(
            f"{source.quoted(tables[0].table)} labels only {len(used):,} of {among:,} images. If the folders "
            "are the classes, move it away. Otherwise remove the images that it does not list."
        )
    spellings: dict[str, str] = {}
    for label in sorted({normalize("NFC", label) for table in tables for label in table.labels}):
        # `a` and `A` may be two letters to tell apart, but `cat` and `Cat` are a slip in typing.
        other = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label and len(label) > 2:
            raise UsageError(
                f"{source.quoted(tables[0].table)} has the labels {other!r} and {label!r}. "
                "Spell them alike, or give them clearly different names."
            )
    splits = {}
    for split, found in rows.items():
        labels: dict[str, str] = {}
        for image, label in found:
            if labels.setdefault(image, label) != label:
                raise UsageError(
                    f"{source.quoted(image)} is labelled both {labels[image]!r} and {label!r}, in "
                    f"{listing(t.table for t in tables if image in t.images)}. Give each image one class."
                )
        splits[split] = source.split(split, list(labels), labels.values())
    columns = listing(dict.fromkeys(table.column for table in tables))
    note = f"Labels come from {columns} in {listing((table.table for table in tables), 3)}."
    return RawDataset(splits, notes=[note, *folders.skipped(source, used, "without a label")])


def _by_split(tables: list[_Labelled]) -> dict[str, list[tuple[str, str]]]:
    """Pairs of an image and its label. A row's split is in a column, its table's name or its folder's."""
    rows = defaultdict(list)
    for table in tables:
        in_folders, own = list(map(_folder_split, table.images)), _table_split(table.table)
        if None in in_folders:  # Then `train` is the name of a class.
            in_folders = [None] * len(in_folders)
        for image, label, given, folder in zip(
            table.images, table.labels, table.splits, in_folders, strict=True
        ):
            rows[given or own or folder or ""].append((image, label))
    unnamed = rows.pop("", [])
    if unnamed and "train" not in rows:
        held_out = {image for found in rows.values() for image, _ in found}
        rows["train"] = [row for row in unnamed if row[0] not in held_out]
    return rows


def _follows_folders(rows: list[tuple[str, str]]) -> bool:
    """Whether the labels only repeat the class folders, which are then read with their own names."""
    pairs = {(basename(dirname(image)), label) for image, label in rows}
    return len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})


def _table_split(table: str) -> str | None:
    return split_of(basename(table)) or _folder_split(table)


def _folder_split(name: str) -> str | None:
    return next(filter(None, map(split_of, reversed(name.split("/")[:-1]))), None)


def _read_labels(source: Source, name: str, index: _Index) -> _Labelled | None:
    """None for a table that is about something else, or that lists images without classes."""
    with source.open(name) as file:
        head = file.read(HEAD_BYTES)
    if is_own_output(head):
        return None
    stream = read_table(source.root / name, source.open(name))
    try:
        rows = list(islice(stream, 100))
    except UsageError:
        # Passing over a damaged table of labels could turn its folders into classes.
        lines = head.replace(b"\0", b"").decode("latin-1").splitlines()[:20]
        naming = sum(any(word in index.by_name for word in re.split(r'[\s,;|"/\\]+', line)) for line in lines)
        if 2 * naming > len(lines) and not name.lower().endswith(".json"):
            raise
        return None
    if (key := _image_column(rows, name, index)) is None:
        return None
    rows += islice(stream, limits.MOST_IMAGES)
    limits.check_count(len(rows))
    where = source.quoted(name)
    if index.matches(key, name):
        raise UsageError(f"{where} has no header. Add a first line such as: file_name,label")
    columns = {
        column: [_text(row.cells.get(column)) for row in rows] for column in _columns(rows) if column != key
    }
    splits = _pop_splits(columns, rows, where)
    found = [index.matches(row.cells.get(key), name) for row in rows]
    if not (choice := _label_column(columns, [each[0] if each else "" for each in found], rows, where)):
        return None
    column, labels = choice
    bare = not any(splitext(_text(row.cells.get(key)))[1] for row in rows)
    if bare and len(set(labels)) == len(labels) and not _table_split(name):
        return None  # A list of the classes, whose numbers happen to be names of files.
    found = [
        [image for image in each if basename(dirname(image)) == label] or each
        for each, label in zip(found, labels, strict=True)
    ]
    kept = [n for n, label in enumerate(labels) if label not in _MISSING or not _is_test(splits[n], found[n])]
    present = [n for n in kept if len(found[n]) == 1]
    if len({labels[n] for n in present}) > 1 and _follows_folders(
        [(found[n][0], labels[n]) for n in present]
    ):
        kept = present  # The folders say it all, so a row of a deleted image does no harm.
    for n in kept:
        cell = f"{where}, {rows[n].place}, names {_text(rows[n].cells.get(key))!r}"
        if not found[n]:
            raise UsageError(f"{cell}, and there is no such image. Correct or remove that row.")
        if len(found[n]) > 1:
            raise UsageError(f"{cell}, which could be {listing(found[n], 3)}. Write its whole path.")
        if labels[n] in _MISSING:
            raise UsageError(f"{cell}, with no {column!r}. Fill or remove that row.")
        if labels[n].startswith(("[", "{")) or re.fullmatch(r"-?\d+[.,]\d+", labels[n]):
            raise UsageError(f"{cell}, with the {column!r} {labels[n]}. Give it one whole number or name.")
    return _Labelled(
        name, column, [found[n][0] for n in kept], [labels[n] for n in kept], [splits[n] for n in kept]
    )


def _pop_splits(columns: dict[str, list[str]], rows: list[Row], where: str) -> list[str | None]:
    """Each row's split, from a column of their names or a flag such as fastai's `is_valid`."""
    for column, cells in columns.items():
        name, values = words(column), {cell.lower() for cell in cells}
        if name[:1] == ["is"] and (flagged := split_of(column)) and values <= {"true", "false", "1", "0"}:
            other = "test" if flagged == "train" else "train"
            return [flagged if cell.lower() in ("true", "1") else other for cell in columns.pop(column)]
        if values <= SPLIT_NAMES.keys() or (name == ["split"] and any(map(split_of, values))):
            for row, cell in zip(rows, cells, strict=True):
                if not split_of(cell):
                    raise UsageError(
                        f"{where}, {row.place}, has the split {cell!r}. Write train, val or test."
                    )
            return list(map(split_of, columns.pop(column)))
    return [None] * len(rows)


def _is_test(split: str | None, images: list[str]) -> bool:
    return (split or _folder_split(images[0] if images else "")) == "test"


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.cells))


def _image_column(rows: list[Row], table: str, index: _Index) -> str | None:
    """The column that names the most images. A row number may match `7.png` by chance, so a suffix wins."""

    def score(column: str) -> tuple[bool, int]:
        cells = {_text(row.cells.get(column)) for row in rows}
        named = [cell for cell in cells if index.matches(cell, table)]
        return any("." in cell for cell in named), len(named)

    scores = {column: score(column) for column in _columns(rows)}
    likely = [column for column, (suffix, count) in scores.items() if suffix or 2 * count > len(rows)]
    # Where files are numbered, row numbers fit as well as ids do. They come first, and `id` says which it is.
    return max(reversed(likely), key=lambda c: (scores[c][0], "id" in words(c), scores[c][1]), default=None)


def _label_column(
    columns: dict[str, list[str]], images: list[str], rows: list[Row], where: str
) -> tuple[str, list[str]] | None:
    """A column with a usual name, one-hot columns, or the only column whose values repeat as classes do."""
    by_words = {
        "_".join(words(column)): column for column in reversed(columns) if not re.search(r"\d", column)
    }
    usual = next((by_words[name] for name in _USUAL if name in by_words), None)
    if len(columns) > 1 and all(set(cells) <= {"0", "1"} for cells in columns.values()):
        ones = [[name for name, cells in columns.items() if cells[n] == "1"] for n in range(len(rows))]
        odd = [n for n, names in enumerate(ones) if len(names) != 1]
        if not odd:
            return "one-hot columns", [names[0] for names in ones]
        if usual is None and any(ones):
            raise UsageError(
                f"{where}, {rows[odd[0]].place}, marks {len(ones[odd[0]])} of the classes "
                f"{listing(columns)}. Give each image one class."
            )
    if usual is not None:
        # One value throughout is a placeholder, as in the test table of a competition.
        return (usual, columns[usual]) if len(set(columns[usual])) > 1 else None
    repeating = [name for name, cells in columns.items() if 1 < len(set(cells)) <= len(cells) / 2]
    if all(
        _follows_folders([row for row in zip(images, columns[name], strict=True) if row[0]])
        for name in repeating
    ):
        return (repeating[0], columns[repeating[0]]) if repeating else None
    class_folders = {
        basename(dirname(image)) for image in images if image and not split_of(basename(dirname(image)))
    }
    if len(repeating) > 1 or len(class_folders) > 1:
        raise UsageError(
            f"Cannot tell which column of {where} holds the classes: {listing(repeating, 10)}. "
            "Name it 'label'. If the folders are the classes, move the table away."
        )
    return repeating[0], columns[repeating[0]]


def _text(cell: Any) -> str:
    """A cell as CSV would hold it. Spreadsheets and pandas may write the whole number 1 as 1.0."""
    text = "" if cell is None else str(cell).strip()
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", text) else text
