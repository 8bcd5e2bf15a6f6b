"""`.npz` files: which arrays are the images and labels, how they are laid out, and how they are scaled."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actlab.data.images.arrays import Stored, stored_arrays
from actlab.data.images.parts import ROLES, Found, Part, as_labels, listing, role_of, words
from actlab.data.images.pixels import resized
from actlab.errors import UsageError

# Keys without their part's name, most telling first.
_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "xs", "data", "inputs", "pixels", "features", "")
_LABEL_KEYS = ("labels", "label", "y", "ys", "targets", "target", "fine_labels", "lbls")
_NAME_KEYS = ("class_names", "label_names", "target_names", "classes", "names")
_KEYS_HINT = "Save it with np.savez(file, x_train=..., y_train=...), and x_test and y_test if there are any."

Span = tuple[float, float]


def read_npz(files: Mapping[str, Sequence[Path]]) -> Found:
    """Reads one file for each role. A key that names a part overrides the role of its file."""
    keyed: dict[str, dict[str, Stored]] = {}
    for role, paths in files.items():
        if len(paths) > 1:
            raise UsageError(f"Found several .npz files: {listing(paths)}. Give the path of one.")
        for part, kind, stored in _keyed(stored_arrays(paths[0]), role):
            if keyed.setdefault(part, {}).setdefault(kind, stored) is not stored:
                raise UsageError(f"Cannot choose between {keyed[part][kind]} and {stored}. {_KEYS_HINT}")
    pairs, notes = {}, []
    for role, arrays in keyed.items():
        images, labels = _first(arrays, _IMAGE_KEYS), _first(arrays, _LABEL_KEYS)
        if images and labels:
            pairs[role] = images, labels
        elif role != "train":
            keys = listing(stored.key for stored in arrays.values())
            notes.append(f"Not used, since they are not a pair of images and labels: {keys}.")
    if "train" not in pairs:
        found = listing((stored.key for arrays in keyed.values() for stored in arrays.values()), 10)
        where = listing(paths[0] for paths in files.values())
        raise UsageError(f"Cannot find training images and labels in {where} among {found}. {_KEYS_HINT}")

    # Scaling reads every value, so it waits until the limits have passed.
    span = cache(lambda: _span({role: images for role, (images, _) in pairs.items()}, notes))
    parts = {role: _part(images, labels, span) for role, (images, labels) in pairs.items()}
    return Found(parts, _names(_first(keyed["train"], _NAME_KEYS), parts["train"], notes), notes)


def _keyed(arrays: list[Stored], role: str) -> list[tuple[str, str, Stored]]:
    """Each array with its part and what its key says it holds."""
    if len(arrays) in (2, 4) and all(stored.key.startswith("arr_") for stored in arrays):
        # Saved without names: the images are the wider arrays, and the training part comes first.
        wide = sorted(arrays, key=lambda stored: math.prod(stored.shape[1:]))[len(arrays) // 2 :]
        groups = {"x": [a for a in arrays if a in wide], "y": [a for a in arrays if a not in wide]}
        return [
            (part, kind, a) for kind in groups for part, a in zip((role, "test"), groups[kind], strict=False)
        ]
    keyed = []
    for stored in arrays:
        key = re.sub(
            r"(?i)^([xy])(?=train|test|val)|(?<=train)([xy])$|(?<=test)([xy])$", r"_\g<0>_", stored.key
        )
        kind = "_".join(word for word in words(key) if word not in ROLES) + re.sub(r"\D", "", key)
        keyed.append((role_of(key) or role, kind if words(key) else key, stored))
    return keyed


def _first(arrays: Mapping[str, Stored], kinds: Sequence[str]) -> Stored | None:
    return next((arrays[kind] for kind in kinds if kind in arrays), None)


def _names(stored: Stored | None, train: Part, notes: list[str]) -> list[str] | None:
    if stored is None or train.labels.dtype.kind == "U" or stored.dtype.kind not in "USO":
        return None
    if stored.dtype.hasobject:
        notes.append(f"Classes go by number, since {stored.key!r} is pickled.")
        return None
    names = as_labels(stored.whole(), str(stored)).tolist()
    if stored.shape[0] == len(train.labels) > len(np.unique(train.labels)):
        return None  # One for each image: these name files, not classes.
    return names


def _part(images: Stored, stored_labels: Stored, span: Callable[[], Span]) -> Part:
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
    return Part(images.key, labels, lambda size: _read(images, span(), size))


def _channels_last(images: NDArray[Any], stored: Stored) -> NDArray[Any]:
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


def _span(images: Mapping[str, Stored], notes: list[str]) -> Span:
    """The values that become black and white. The training images alone decide them."""
    ranges = {role: _range(stored) for role, stored in images.items() if stored.shape[0]}
    span = _usual_span(*ranges["train"], images["train"].dtype)
    if span is None:
        span = ranges["train"]
        notes.append(f"Pixel values from {span[0]:g} to {span[1]:g} are scaled to 0 to 255.")
    for role, (low, high) in ranges.items():
        # A part scaled another way would be clipped, or squeezed into a few dark values.
        slack = (span[1] - span[0]) / 2
        if low < span[0] - slack or high > span[1] + slack or 0 < high - low < slack / 16:
            raise UsageError(
                f"{images[role]} runs from {low:g} to {high:g}, but {images['train'].key!r} from "
                f"{ranges['train'][0]:g} to {ranges['train'][1]:g}. Scale them alike."
            )
    return span


def _range(stored: Stored) -> Span:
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


def _read(stored: Stored, span: Span, size: int) -> NDArray[np.uint8]:
    pixels = np.empty((stored.shape[0], size, size, 3), np.uint8)
    start = 0
    for rows in stored.slices():
        if rows.dtype != np.uint8 or span != (0, 255):
            scaled = (rows.astype(np.float32) - span[0]) * (255 / (span[1] - span[0] or 1))
            rows = np.rint(scaled).clip(0, 255).astype(np.uint8)
        pixels[start : start + len(rows)] = resized(_channels_last(rows, stored), size)
        start += len(rows)
    return pixels
