"""Parquet files of encoded images, as Hugging Face publishes them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from actlab.data.images import limits
from actlab.data.images.parts import Found, Part, as_labels, listing, role_of
from actlab.data.images.pixels import read_images
from actlab.errors import UsageError

_IMAGE_COLUMNS = ("image", "img", "images")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category", "y")


@dataclass(frozen=True)
class _Rows:
    """The rows of one file that belong to one part."""

    path: Path
    column: str
    wanted: NDArray[np.bool_]
    labels: NDArray[Any]


def read_parquet(files: Mapping[str, Sequence[Path]]) -> Found:
    """Reads each role's shards. A `split` column overrides the role of its file."""
    count = 0
    for path in (path for paths in files.values() for path in paths):
        with _opened(path) as file:
            count += file.metadata.num_rows
        limits.check_count(count)
    shards: dict[str, list[_Rows]] = {}
    all_names, notes = {}, []
    for role, path in ((role, path) for role, paths in files.items() for path in paths):
        with _opened(path) as file:
            schema = file.schema_arrow
            named = _class_names(schema)
            image = _column(
                path, "image", [f.name for f in schema if _is_image(f.type)], _IMAGE_COLUMNS, schema
            )
            rest = [name for name in schema.names if name not in (image, "split", "__index_level_0__")]
            usual = [name for name in rest if name.lower() in _LABEL_COLUMNS]
            label = _column(path, "label", usual or list(named) or rest, _LABEL_COLUMNS, schema)
            if len({*usual, *named}) > 1 and label != "fine_label":
                notes.append(f"Labels come from the column {label!r}.")
            labels = as_labels(_values(file, label, path), f"The column {label!r} of {str(path)!r}")
            roles = _roles(file, path) if "split" in schema.names else np.full(len(labels), role)
        all_names[named.get(label)] = path
        for part in np.unique(roles):
            shards.setdefault(str(part), []).append(_Rows(path, image, roles == part, labels[roles == part]))
    all_names.pop(None, None)
    if len(all_names) > 1:
        raise UsageError(f"{listing(all_names.values())} name their classes differently. Save them alike.")
    parts = {role: _part(role, rows) for role, rows in shards.items()}
    return Found(parts, next(iter(all_names), None), list(dict.fromkeys(notes)))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UsageError(
            f"Cannot read {str(path)!r} as parquet: {str(error).strip().rstrip('.')}. "
            "If it came from git, run `git lfs pull`; otherwise copy it again."
        ) from error


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _column(path: Path, holds: str, candidates: list[str], usual: Sequence[str], schema: pa.Schema) -> str:
    """The candidate with the most usual name, or else the only one."""
    by_name = {name.lower(): name for name in candidates}
    for name in usual:
        if name in by_name:
            return by_name[name]
    if len(candidates) == 1:
        return candidates[0]
    content = "the bytes of a PNG or JPEG file" if holds == "image" else "a class number or name"
    raise UsageError(
        f"Cannot tell the {holds} column of {str(path)!r} among {listing(schema.names, 10)}. "
        f"Name it {usual[0]!r}, with {content} in each row."
    )


def _class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """For each `ClassLabel` column, the names that Hugging Face keeps in the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        column: tuple(feature["names"])
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if column in schema.names and isinstance(feature, dict) and feature.get("names")
    }


def _values(file: pq.ParquetFile, column: str, path: Path) -> NDArray[Any]:
    values = file.read([column])[column].to_pylist()
    if None in values:
        raise UsageError(
            f"Row {values.index(None)} of {str(path)!r} has no {column!r}. Fill it or remove it."
        )
    if len({len(value) for value in values if isinstance(value, list)}) > 1:
        raise UsageError(f"The column {column!r} of {str(path)!r} holds lists. Give each image one class.")
    return np.array(values)


def _roles(file: pq.ParquetFile, path: Path) -> NDArray[np.str_]:
    values, which = np.unique(_values(file, "split", path).astype(str), return_inverse=True)
    if strange := [value for value in values if role_of(value) is None]:
        raise UsageError(
            f"The column 'split' of {str(path)!r} holds {listing(strange)}. Use train, val or test."
        )
    return np.array([role_of(value) for value in values], str)[which]


def _part(role: str, shards: list[_Rows]) -> Part:
    def files() -> Iterator[tuple[str, str | bytes]]:
        for shard in shards:
            with _opened(shard.path) as file:
                batches = file.iter_batches(256, columns=[shard.column])
                for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                    if shard.wanted[row]:
                        yield f"{shard.path}, row {row}", _content(cell, shard.path.parent)

    labels = np.concatenate([shard.labels for shard in shards])
    return Part(role, labels, lambda size: read_images(files(), len(labels), size))


def _content(cell: dict[str, Any] | bytes | None, folder: Path) -> str | bytes:
    """A cell's bytes or, where Hugging Face did not embed them, the path of its file."""
    if isinstance(cell, dict):
        return cell["bytes"] or (str(folder / cell["path"]) if cell.get("path") else b"")
    return cell or b""
