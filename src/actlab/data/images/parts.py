"""What every reader finds: labelled parts, not yet decoded, and which of them trains and which tests."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actlab.errors import UsageError

ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}


@dataclass(frozen=True)
class Part:
    title: str
    """What the user calls it: a folder, a file or a key."""
    labels: NDArray[Any]
    """Whole numbers or class names, one for each image."""
    read: Callable[[int], NDArray[np.uint8]]
    """Decodes the images at a size, into a new array."""


@dataclass(frozen=True)
class Found:
    parts: Mapping[str, Part]
    """By role: `train`, and perhaps `test` and `validation`."""
    names: Sequence[str] | None = None
    """The class name of each whole-number label."""
    notes: list[str] = field(default_factory=list)


def words(name: str) -> list[str]:
    """`X_train`, `trainX` and `train-00000-of-00001`, as lower-case words without their digits."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def role_of(name: str) -> str | None:
    """The one part that a file, folder or key is named for."""
    roles = {ROLES[word] for word in words(name) if word in ROLES}
    return roles.pop() if len(roles) == 1 else None


def stem(name: str) -> tuple[str, ...]:
    """What the parts and shards of one set have in common: the words before any digit, less the part's."""
    return tuple(word for word in words(re.split(r"\d", name)[0]) if word not in ROLES)


def listing(items: Iterable[object], most: int = 5) -> str:
    quoted = [repr(str(item)) for item in items]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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


def choose_parts(found: Found) -> tuple[Part, Part | None, list[str]]:
    """The training part, the part to score on, and notes on the choice."""
    parts = {role: part for role, part in found.parts.items() if len(part.labels)}
    if not parts:
        raise UsageError("The data holds no images.")
    if "train" not in parts:
        titles = listing(part.title for part in parts.values())
        raise UsageError(f"Found {titles}, but no training images. Add a part named 'train'.")
    train, test, notes = parts["train"], None, []
    for part in (parts[role] for role in ("test", "validation") if role in parts):
        if (part.labels.astype(str) == "-1").all() and "-1" not in train.labels.astype(str):
            notes.append(f"{part.title!r} is not used: its labels are all -1, which means unlabelled.")
        elif test is not None:
            notes.append(f"{part.title!r} is not used: scores come from {test.title!r}.")
        else:
            test = part
    if test is not None and test is parts.get("validation"):
        notes.append(f"{test.title!r} serves as the test part.")
    return train, test, notes
