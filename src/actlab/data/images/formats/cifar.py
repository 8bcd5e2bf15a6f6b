"""CIFAR's own binary or pickled batches, as https://www.cs.toronto.edu/~kriz/cifar.html describes them."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actlab.data.images import limits
from actlab.data.images.formats import folders, pickles
from actlab.data.images.pixels import resized
from actlab.data.images.raw import Candidate, RawDataset, RawSplit, words
from actlab.data.images.source import TAR_SUFFIXES, Source, open_source
from actlab.data.messages import listing
from actlab.errors import UsageError

_IMAGE_BYTES = 3 * 32 * 32


class _Layout(NamedTuple):
    name: str
    batches: list[str]
    """The test batch comes last."""
    label: int | str
    """The label's byte in a binary record, or its key in a pickle."""
    names: str
    """The file of class names, which may be missing."""


_TEN = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
_LAYOUTS = (
    _Layout("cifar10", [f"{batch}.bin" for batch in _TEN], 0, "batches.meta.txt"),
    _Layout("cifar10", _TEN, "labels", "batches.meta"),
    _Layout("cifar100", ["train.bin", "test.bin"], 1, "fine_label_names.txt"),
    _Layout("cifar100", ["train", "test"], "fine_labels", "meta"),
)
_FILES = {name for layout in _LAYOUTS for name in (*layout.batches, layout.names)}


def find(source: Source) -> list[Candidate]:
    """One copy of each set: unpacked if there is one, and then the nearest."""
    if source.given != source.root and source.given.name in _FILES:
        raise UsageError(
            f"{str(source.given)!r} is one batch of a CIFAR set. Give its folder, {str(source.root)!r}."
        )
    present: dict[str, set[str]] = {}
    for folder, slash, file in (name.rpartition("/") for name in source.names):
        if file in _FILES:
            present.setdefault(folder + slash, set()).add(file)
    copies: dict[str, Candidate] = {}
    for folder in sorted(present, key=lambda folder: folder.count("/")):
        path, files = source.root / folder, present[folder]
        layout = max(_LAYOUTS, key=lambda layout: len(files & {*layout.batches}) / len(layout.batches))
        # CIFAR-100's file names are too plain to go by alone: language models have a `train.bin` too.
        whole = files >= {*layout.batches} and not source.images
        if files & {*layout.batches} and (layout.name == "cifar10" or "cifar" in words(path.name) or whole):
            copies.setdefault(layout.name, Candidate(path, partial(_read, source, folder, layout, files)))
    for name in source.ending(*TAR_SUFFIXES):
        if match := re.match(r"cifar-(100?)-", (path := source.root / name).name):
            copies.setdefault(f"cifar{match[1]}", Candidate(path, partial(_read_archive, path)))
    candidates = list(copies.values())
    if candidates and candidates[0].path != source.root and folders.find(source):
        raise UsageError(
            f"{str(source.root)!r} holds both {str(candidates[0].path)!r} and folders of images. "
            "Give the path of one."
        )
    return candidates


def _read_archive(path: Path) -> RawDataset:
    if not (candidates := find(open_source(path))):
        raise UsageError(f"{str(path)!r} holds no CIFAR batches. Give the path of the data itself.")
    return candidates[0].read()


def _read(source: Source, folder: str, layout: _Layout, files: set[str]) -> RawDataset:
    if missing := [name for name in layout.batches if name not in files]:
        raise UsageError(
            f"{source.quoted(folder)} lacks {listing(missing)}. Copy or unpack all of the batches."
        )

    def split(batches: list[str]) -> RawSplit:
        planes, labels = zip(*(_batch(source, folder + name, layout) for name in batches), strict=True)
        return RawSplit(
            batches[0],
            np.concatenate(labels).astype(np.int64),
            lambda size: resized(np.concatenate(planes).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), size),
        )

    names = _class_names(source, folder + layout.names, layout) if layout.names in files else None
    return RawDataset(
        {"train": split(layout.batches[:-1]), "test": split(layout.batches[-1:])}, names or None
    )


def _class_names(source: Source, name: str, layout: _Layout) -> list[str]:
    content = source.read(name)
    try:
        if isinstance(layout.label, int) or not content.strip():
            return [line.strip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
        return [pickles.text(name) for name in pickles.parse(content)[f"{layout.label[:-1]}_names"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"{source.quoted(name)} holds no class names. Copy it again, or remove it."
        ) from error


def _batch(source: Source, name: str, layout: _Layout) -> tuple[NDArray[np.uint8], NDArray[np.integer]]:
    """A batch's images, as (count, 3072) rows of three colour planes, and its labels."""
    with source.open(name) as file:
        limits.check_count(file.seek(0, 2) // _IMAGE_BYTES)
    content = source.read(name)
    try:
        if isinstance(layout.label, int):
            width = layout.label + 1 + _IMAGE_BYTES
            if not content or len(content) % width:
                raise ValueError(f"its length is not a multiple of {width:,} bytes")
            rows = np.frombuffer(content, np.uint8).reshape(-1, width)
            return rows[:, -_IMAGE_BYTES:], rows[:, layout.label]
        batch = pickles.parse(content)
        if not isinstance(batch, dict) or not {"data", layout.label} <= batch.keys():
            raise ValueError(f"it lacks 'data' or {layout.label!r}")
        planes, labels = pickles.array(batch["data"]), pickles.array(batch[layout.label]).ravel()
        if planes.dtype != np.uint8 or planes.shape != (len(labels), _IMAGE_BYTES):
            raise ValueError(f"it has {len(labels):,} labels for {planes.dtype} data of shape {planes.shape}")
        return planes, labels
    except ValueError as error:
        raise UsageError(
            f"{source.quoted(name)} is not a whole CIFAR batch: {error}. Copy it again."
        ) from error
