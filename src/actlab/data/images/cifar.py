"""CIFAR's own files: binary or pickled batches, in a folder or still in their archive."""

import tarfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from actlab.data.images import limits, pickles
from actlab.data.images.parts import Found, Part, listing
from actlab.data.images.pixels import resized
from actlab.errors import UsageError

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_IMAGE_BYTES = 3 * 32 * 32
_MOST_MEMBERS = 100


@dataclass(frozen=True)
class Layout:
    name: str
    train: tuple[str, ...]
    test: str
    label: int | str
    """The label's byte in a binary record, or its key in a pickle."""
    names: str
    """The file of class names, which may be missing."""

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test)


_LAYOUTS = (
    Layout(
        "cifar10", tuple(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", 0, "batches.meta.txt"
    ),
    Layout("cifar10", tuple(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "labels", "batches.meta"),
    Layout("cifar100", ("train.bin",), "test.bin", 1, "fine_label_names.txt"),
    Layout("cifar100", ("train",), "test", "fine_labels", "meta"),
)
BATCH_NAMES = {name for layout in _LAYOUTS for name in (*layout.files, layout.names)}


def layout_of(names: Collection[str]) -> Layout | None:
    """The layout that these file names belong to. One with files missing counts, so as to name them."""
    matching = [layout for layout in _LAYOUTS if any(name in names for name in layout.files)]
    return min(matching, key=lambda layout: sum(name not in names for name in layout.files), default=None)


def read_batches(folder: Path, layout: Layout) -> Found:
    present = [folder / name for name in (*layout.files, layout.names) if (folder / name).is_file()]
    limits.check_count(sum(file.stat().st_size for file in present) // _IMAGE_BYTES)
    return _found(folder, layout, {file.name: file.read_bytes() for file in present})


def read_archive(path: Path) -> Found:
    """Reads the batches straight from the archive, and writes nothing to disk."""
    contents, total = {}, 0
    try:
        with tarfile.open(path) as archive:
            for number, member in enumerate(archive):
                if number == _MOST_MEMBERS:
                    break
                total += member.size
                limits.check_count(total // _IMAGE_BYTES)
                name = PurePosixPath(member.name).name
                if name in BATCH_NAMES and member.isfile() and (file := archive.extractfile(member)):
                    contents[name] = file.read()
            else:
                # gzip checks its sum only at the very end, which the last member stops short of.
                archive.fileobj.read(2**20)
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise UsageError(f"Cannot read {str(path)!r} ({reason}). Download it again.") from error
    if (layout := layout_of(contents)) is None:
        raise UsageError(f"{str(path)!r} holds no CIFAR batches. Unpack it, and give the folder.")
    return _found(path, layout, contents)


def _found(source: Path, layout: Layout, contents: Mapping[str, bytes]) -> Found:
    if missing := [name for name in layout.files if name not in contents]:
        raise UsageError(f"{str(source)!r} lacks {listing(missing)}. Copy or unpack all of the batches.")

    def part(title: str, names: tuple[str, ...]) -> Part:
        planes, labels = zip(*(_batch(source / name, contents[name], layout) for name in names), strict=True)

        def read(size: int) -> NDArray[np.uint8]:
            return resized(np.concatenate(planes).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), size)

        return Part(title, np.concatenate(labels).astype(np.int64), read)

    parts = {"train": part(layout.train[0], layout.train), "test": part(layout.test, (layout.test,))}
    if not contents.get(layout.names, b"").strip():
        return Found(parts)
    return Found(parts, _class_names(source / layout.names, contents[layout.names], layout))


def _class_names(path: Path, content: bytes, layout: Layout) -> list[str]:
    try:
        if isinstance(layout.label, int):
            return [line.strip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
        return [pickles.text(name) for name in pickles.parse(content)[f"{layout.label[:-1]}_names"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"{str(path)!r} holds no readable class names. Copy it again, or remove it."
        ) from error


def _batch(path: Path, content: bytes, layout: Layout) -> tuple[NDArray[np.uint8], NDArray[np.integer]]:
    """A batch's images, as rows of three colour planes, and its labels."""
    try:
        if isinstance(layout.label, int):
            width = layout.label + 1 + _IMAGE_BYTES
            if not content or len(content) % width:
                raise ValueError(f"its length is not a multiple of {width:,} bytes")
            rows = np.frombuffer(content, np.uint8).reshape(-1, width)
            planes, labels = rows[:, -_IMAGE_BYTES:], rows[:, layout.label]
        else:
            batch = pickles.parse(content)
            if not isinstance(batch, dict) or not {"data", layout.label} <= batch.keys():
                raise ValueError(f"it lacks 'data' or {layout.label!r}")
            planes, labels = pickles.array(batch["data"]), pickles.array(batch[layout.label]).ravel()
            if planes.dtype != np.uint8 or planes.shape != (len(labels), _IMAGE_BYTES):
                raise ValueError(
                    f"it has {len(labels):,} labels for {planes.dtype} data of shape {planes.shape}"
                )
    except ValueError as error:
        raise UsageError(
            f"{str(path)!r} is not a whole CIFAR batch: {error}. Copy or download it again."
        ) from error
    return planes, labels
