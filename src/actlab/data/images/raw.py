"""What every format gives: splits whose labels are read and whose images are not yet decoded."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from actlab.errors import UsageError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}
_JOINED = re.compile(rf"({'|'.join(SPLIT_NAMES)})(?=set|data|image|img)", re.IGNORECASE)
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category", "y")


class RawSplit(NamedTuple):
    title: str
    """What the user calls it: a folder, a file or a key."""
    labels: NDArray[Any]
    """Whole numbers or class names, one for each image."""
    decode: Callable[[int], NDArray[np.uint8]]
    """From a size to a new array of (count, size, size, 3) pixels."""


@dataclass(frozen=True)
class RawDataset:
    splits: Mapping[str, RawSplit]
    """`train`, and perhaps `test` and `validation`."""
    names: Sequence[str] | None = None
    """The class name of each whole-number label."""
    notes: list[str] = field(default_factory=list)


class Candidate(NamedTuple):
    """A data set that a format has found, and can read."""

    path: Path
    read: Callable[[], RawDataset]


def words(name: str) -> list[str]:
    """`X_train`, `trainX`, `trainset` and `train-00000`, as lower-case words without their digits."""
    name = _JOINED.sub(r"\1_", name)
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_of(name: str) -> str | None:
    """The one split that a file, folder or key is named for."""
    splits = {SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def set_name(name: str) -> tuple[str, ...]:
    """What the splits and shards of one set have in common: the words before any digit, less the split's."""
    return tuple(word for word in words(re.split(r"\d", name)[0]) if word not in SPLIT_NAMES)


def as_labels(values: NDArray[Any], title: str) -> NDArray[Any]:
    """One whole number or name for each image, from a vector, a column or one-hot rows."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and values.dtype.kind in "biuf" and ((values != 0).sum(axis=1) == 1).all():
        values = (values != 0).argmax(axis=1)
    if values.ndim != 1:
        raise UsageError(f"{title} has shape {values.shape} and is not one-hot. Give each image one class.")
    if values.dtype.kind in "US":
        return np.char.decode(values) if values.dtype.kind == "S" else values
    if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values == np.floor(values))).all():
        raise UsageError(f"{title} does not hold classes. Labels must be whole numbers or names.")
    return values.astype(np.int64)
