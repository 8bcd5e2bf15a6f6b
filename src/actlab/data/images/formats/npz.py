"""`.npz` files: which arrays are the images and labels, how they are laid out, and how they are scaled."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from actlab.data.images import limits
from actlab.data.images.formats.shards import find_shards
from actlab.data.images.pixels import resized
from actlab.data.images.raw import SPLIT_NAMES, RawDataset, RawSplit, as_labels, split_of, words
from actlab.data.images.source import Source
from actlab.data.messages import listing
from actlab.errors import UsageError

_SLICE_BYTES = 2**24
# Keys without their split's name, most telling first.
_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "xs", "data", "inputs", "pixels", "features", "")
_LABEL_KEYS = ("labels", "label", "y", "ys", "targets", "target", "fine_labels", "lbls")
_NAME_KEYS = ("class_names", "label_names", "target_names", "classes", "names")
_KEYS_HINT = "Save it with np.savez(file, x_train=..., y_train=...), and x_test and y_test if there are any."

Span = tuple[float, float]


class _Array:
    """One array of an `.npz` file. It is read a slice at a time, so it may be larger than memory."""

    def __init__(self, source: Source, file: str, key: str) -> None:
        self.source, self.file, self.key = source, file, key
        with self._opened() as stream:
            self.shape, self.fortran, self.dtype = _header(stream)

    def __str__(self) -> str:
        return f"{self.key!r} in {self.source.quoted(self.file)}"

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _archive(self.source, self.file) as archive, archive.open(f"{self.key}.npy") as stream:
            yield stream

    def check(self) -> None:
        if self.dtype.hasobject:
            raise UsageError(
                f"{self} holds pickled objects, which are never loaded. Save it as numbers or strings: "
                "np.stack for images of one size, .astype(str) for names."
            )
        limits.check_count(self.shape[0] if self.shape else 0)

    def whole(self) -> NDArray[Any]:
        self.check()
        if math.prod(self.shape) * self.dtype.itemsize > limits.MOST_BYTES:
            raise UsageError(f"{self} is over the limit of {limits.MOST_BYTES / 2**30:g} GiB. Use a subset.")
        with self._opened() as stream:
            return npy.read_array(stream, allow_pickle=False)

    def slices(self) -> Iterator[NDArray[Any]]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        step, whole = max(1, _SLICE_BYTES // row_bytes), self.whole() if self.fortran else None
        with self._opened() as stream:
            _header(stream)
            for start in range(0, self.shape[0], step):
                rows = min(step, self.shape[0] - start)
                if whole is None:
                    yield np.frombuffer(stream.read(rows * row_bytes), self.dtype).reshape(
                        rows, *self.shape[1:]
                    )
                else:
                    yield whole[start : start + rows]


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(
        stream
    )


@contextmanager
def _archive(source: Source, file: str) -> Iterator[zipfile.ZipFile]:
    try:
        with source.open(file) as stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UsageError(
            f"Cannot read {source.quoted(file)} as .npz ({error}). Save or copy it again."
        ) from error


def _read(source: Source, files: dict[str, list[str]]) -> RawDataset:
    """Reads one file for each split. A key that names a split overrides the split of its file."""
    keyed: dict[str, dict[str, _Array]] = {}
    for default, names in files.items():
        if len(names) > 1:
            raise UsageError(f"Found several .npz files: {listing(names)}. Give the path of one.")
        with _archive(source, names[0]) as archive:
            keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        for split, kind, stored in _keyed([_Array(source, names[0], key) for key in keys], default):
            if keyed.setdefault(split, {}).setdefault(kind, stored) is not stored:
                raise UsageError(f"Cannot choose between {keyed[split][kind]} and {stored}. {_KEYS_HINT}")
    pairs, notes = {}, []
    for split, arrays in keyed.items():
        if (images := _first(arrays, _IMAGE_KEYS)) and (labels := _first(arrays, _LABEL_KEYS)):
            pairs[split] = images, labels
        else:
            unused = listing(stored.key for stored in arrays.values())
            notes.append(f"Not used, since they are not a pair of images and labels: {unused}.")
    if "train" not in pairs:
        found = listing((stored.key for arrays in keyed.values() for stored in arrays.values()), 10)
        raise UsageError(
            f"Cannot find training images and labels in {str(source.given)!r} among {found}. {_KEYS_HINT}"
        )
    # Scaling reads every value, so it waits until the limits have passed.
    span = cache(lambda: _span({split: images for split, (images, _) in pairs.items()}, notes))
    splits = {split: _raw_split(images, labels, span) for split, (images, labels) in pairs.items()}
    return RawDataset(splits, _names(_first(keyed["train"], _NAME_KEYS), splits["train"], notes), notes)


def _keyed(arrays: list[_Array], split: str) -> list[tuple[str, str, _Array]]:
    """Each array with its split and what its key says it holds."""
    if len(arrays) in (2, 4) and all(stored.key.startswith("arr_") for stored in arrays):
        # Saved without names: the images are the wider arrays, and the training split comes first.
        wide = sorted(arrays, key=lambda stored: math.prod(stored.shape[1:]))[len(arrays) // 2 :]
        groups = {"x": [a for a in arrays if a in wide], "y": [a for a in arrays if a not in wide]}
        return [
            (name, kind, a) for kind in groups for name, a in zip((split, "test"), groups[kind], strict=False)
        ]
    keyed = []
    for stored in arrays:
        key = re.sub(
            r"(?i)^([xy])(?=train|test|val)|(?<=train)([xy])$|(?<=test)([xy])$", r"_\g<0>_", stored.key
        )
        kind = "_".join(word for word in words(key) if word not in SPLIT_NAMES) + re.sub(r"\D", "", key)
        keyed.append((split_of(key) or split, kind if words(key) else key, stored))
    return keyed


def _first(arrays: Mapping[str, _Array], kinds: Sequence[str]) -> _Array | None:
    return next((arrays[kind] for kind in kinds if kind in arrays), None)


def _names(stored: _Array | None, train: RawSplit, notes: list[str]) -> list[str] | None:
    if stored is None or train.labels.dtype.kind == "U" or stored.dtype.kind not in "USO":
        return None
    if stored.dtype.hasobject:
        notes.append(f"Classes go by number, since {stored.key!r} is pickled.")
        return None
    names = as_labels(stored.whole(), str(stored)).tolist()
    if stored.shape[0] == len(train.labels) > len(np.unique(train.labels)):
        return None  # One for each image: these name files, not classes.
    return names


def _raw_split(images: _Array, stored_labels: _Array, span: Callable[[], Span]) -> RawSplit:
    images.check()
    if images.dtype.kind not in "biuf":
        raise UsageError(f"{images} holds {images.dtype}, not pixel values. {_KEYS_HINT}")
    _channels_last(np.broadcast_to(0, images.shape), images)
    labels = as_labels(stored_labels.whole(), str(stored_labels))
    if len(labels) != images.shape[0]:
        raise UsageError(
            f"{images} has shape {images.shape}, but {stored_labels.key!r} has {len(labels):,} labels. "
            "The first axis must count the images."
        )
    return RawSplit(images.key, labels, lambda size: _decode(images, span(), size))


def _channels_last(images: NDArray[Any], stored: _Array) -> NDArray[Any]:
    shape = images.shape
    if len(shape) == 2 and math.isqrt(shape[1]) ** 2 == shape[1] > 1:
        return images.reshape(shape[0], math.isqrt(shape[1]), math.isqrt(shape[1]), 1)
    if len(shape) == 3 and min(shape[1:]) > 4:
        return images[..., None]
    if len(shape) == 4 and shape[3] in (1, 3, 4) and min(shape[1:3]) > 0:
        return images
    if len(shape) == 4 and shape[1] in (1, 3, 4) and min(shape[2:]) > 0:
        return images.transpose(0, 2, 3, 1)
    raise UsageError(
        f"{stored} has shape {stored.shape}. Reshape it to (count, height, width), or put 1, 3 or 4 channels "
        "first or last: (count, 3, height, width) for CIFAR's flat rows."
    )


def _span(images: Mapping[str, _Array], notes: list[str]) -> Span:
    """The values that become black and white. The training images alone decide them."""
    ranges = {split: _range(stored) for split, stored in images.items() if stored.shape[0]}
    span = _usual_span(*ranges["train"], images["train"].dtype)
    if span is None:
        span = ranges["train"]
        notes.append(f"Pixel values from {span[0]:g} to {span[1]:g} are scaled to 0 to 255.")
    for split, (low, high) in ranges.items():
        # A split scaled another way would be clipped, or squeezed into a few dark values.
        slack = (span[1] - span[0]) / 2
        if low < span[0] - slack or high > span[1] + slack or 0 < high - low < slack / 16:
            raise UsageError(
                f"{images[split]} runs from {low:g} to {high:g}, but {images['train'].key!r} from "
                f"{ranges['train'][0]:g} to {ranges['train'][1]:g}. Scale them alike."
            )
    return span


def _range(stored: _Array) -> Span:
    lows, highs = [], []
    for rows in stored.slices():
        lows.append(float(rows.min()))
        highs.append(float(rows.max()))
        if stored.dtype == np.uint8 and highs[-1] > 127:
            return 0, 255
    if not np.isfinite(lows + highs).all():
        raise UsageError(f"{stored} holds NaN or infinite pixels. Replace or remove those images.")
    return min(lows), max(highs)


def _usual_span(low: float, high: float, dtype: np.dtype[Any]) -> Span | None:
    if low >= 0 and high <= 1:
        return 0, 1
    if low >= -1 and high <= 1:
        return -1, 1
    # Dimmer than this, they are more likely on a scale of their own, as the digits' 0 to 16 is.
    if low >= 0 and 63 < high <= 255:
        return 0, 255
    if dtype.kind in "iu" and low >= 0 and 2**14 <= high < 2**16:
        return 127.5, 65407.5  # The middles of the first and last 256 values, so as to keep the high byte.
    return None


def _decode(stored: _Array, span: Span, size: int) -> NDArray[np.uint8]:
    pixels = np.empty((stored.shape[0], size, size, 3), np.uint8)
    start = 0
    for rows in stored.slices():
        if rows.dtype != np.uint8 or span != (0, 255):
            scaled = (rows.astype(np.float32) - span[0]) * (255 / (span[1] - span[0] or 1))
            rows = np.rint(scaled).clip(0, 255).astype(np.uint8)
        pixels[start : start + len(rows)] = resized(_channels_last(rows, stored), size)
        start += len(rows)
    return pixels


find = partial(find_shards, ".npz", _read)
