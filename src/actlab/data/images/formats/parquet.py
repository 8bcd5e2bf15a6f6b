"""Parquet files of encoded images, as Hugging Face publishes them."""

import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actlab.data.images import limits
from actlab.data.images.formats.shards import find_shards
from actlab.data.images.pixels import read_images
from actlab.data.images.raw import LABEL_COLUMNS, RawDataset, RawSplit, as_labels, split_of
from actlab.data.images.source import Source
from actlab.data.messages import TEXT_HINT, listing
from actlab.data.tables import open_parquet
from actlab.errors import UsageError

_Shard = tuple[str, str, NDArray[np.bool_], NDArray[Any]]
"""A file, its image column, a mask of the rows that are in one split, and those rows' labels."""


def _read(source: Source, files: dict[str, list[str]]) -> RawDataset:
    """A `split` column overrides the split of its file."""
    shards: dict[str, list[_Shard]] = {}
    class_names, notes, count = {}, [], 0
    for split, name in ((split, name) for split, names in files.items() for name in names):
        where = source.quoted(name)
        with source.open(name) as stream, open_parquet(stream, where) as file:
            limits.check_count(count := count + file.metadata.num_rows)
            schema = file.schema_arrow
            encoded = [field.name for field in schema if _is_encoded(field.type)]
            image = _column(where, "image", encoded, ("image", "img", "images"), schema.names)
            rest = [column for column in schema.names if column not in (image, "split", "__index_level_0__")]
            usual, named = [c for c in rest if c.lower() in LABEL_COLUMNS], _class_names(schema)
            label = _column(where, "label", usual or list(named) or rest, LABEL_COLUMNS, schema.names)
            labels = as_labels(_values(file, label, where), f"The column {label!r} of {where}")
            splits = _splits(file, where) if "split" in schema.names else np.full(len(labels), split)
        if len({*usual, *named}) > 1 and label != "fine_label":
            notes.append(f"Labels come from the column {label!r}.")
        if label in named:
            class_names[named[label]] = source.root / name
        for each in np.unique(splits):
            shards.setdefault(str(each), []).append((name, image, splits == each, labels[splits == each]))
    if len(class_names) > 1:
        raise UsageError(f"{listing(class_names.values())} name their classes differently. Save them alike.")
    raw = {split: _raw_split(source, split, found) for split, found in shards.items()}
    return RawDataset(raw, next(iter(class_names), None), list(dict.fromkeys(notes)))


def _is_encoded(kind: Any) -> bool:
    """Whether a column's type is bytes, or Hugging Face's `{bytes, path}` struct."""
    return kind in ("binary", "large_binary") or any(
        kind.field(n).name == "bytes" for n in range(kind.num_fields)
    )


def _column(where: str, holds: str, candidates: list[str], usual: Sequence[str], columns: list[str]) -> str:
    """The candidate with the most usual name, or else the only one."""
    best = [column for name in usual for column in candidates if column.lower() == name]
    if best or len(candidates) == 1:
        return (best or candidates)[0]
    content = (
        f"the bytes of a PNG or JPEG file. {TEXT_HINT}" if holds == "image" else "a class number or name."
    )
    raise UsageError(
        f"Cannot tell the {holds} column of {where} among {listing(columns, 10)}. "
        f"Name it {usual[0]!r}, and give each row {content}"
    )


def _class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    """For each `ClassLabel` column, the names that Hugging Face keeps in the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        column: tuple(feature["names"])
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if column in schema.names and isinstance(feature, dict) and feature.get("names")
    }


def _values(file: Any, column: str, where: str) -> NDArray[Any]:
    values = file.read([column])[column].to_pylist()
    if None in values:
        raise UsageError(f"Row {values.index(None)} of {where} has no {column!r}. Fill it or remove it.")
    if len({len(value) for value in values if isinstance(value, list)}) > 1:
        raise UsageError(f"The column {column!r} of {where} holds lists. Give each image one class.")
    return np.array(values)


def _splits(file: Any, where: str) -> NDArray[np.str_]:
    values, which = np.unique(_values(file, "split", where).astype(str), return_inverse=True)
    if strange := [value for value in values if split_of(value) is None]:
        raise UsageError(f"The column 'split' of {where} holds {listing(strange)}. Use train, val or test.")
    return np.array([split_of(value) for value in values], str)[which]


def _raw_split(source: Source, title: str, shards: list[_Shard]) -> RawSplit:
    def content(cell: Any, name: str) -> bytes:
        if not isinstance(cell, dict):
            return cell or b""
        if cell["bytes"] or not cell.get("path"):
            return cell["bytes"] or b""
        return source.read(posixpath.join(posixpath.dirname(name), cell["path"]))  # It was not embedded.

    def files() -> Iterator[tuple[str, Callable[[], bytes]]]:
        for name, column, wanted, _ in shards:
            path = source.root / name
            with source.open(name) as stream, open_parquet(stream, source.quoted(name)) as file:
                batches = file.iter_batches(256, columns=[column])
                for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                    if wanted[row]:
                        yield f"{path}, row {row}", partial(content, cell, name)

    labels = np.concatenate([shard[-1] for shard in shards])
    return RawSplit(title, labels, lambda size: read_images(files(), len(labels), size))


find = partial(find_shards, ".parquet", _read)
