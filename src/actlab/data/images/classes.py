"""From labels as they were stored to classes numbered from zero."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from actlab.data.images.raw import RawSplit
from actlab.data.messages import listing
from actlab.errors import UsageError


def number_classes(
    splits: list[RawSplit], names: Sequence[str] | None
) -> tuple[tuple[str, ...], list[NDArray[np.int64]]]:
    """The first split's class names, and each split's labels as indices of them, matched by name."""
    train, distinct = splits[0], [_distinct(split, names) for split in splits]
    classes = list(dict.fromkeys(distinct[0][0]))
    if train.labels.dtype.kind == "U":
        classes.sort(key=int if all(name.isdecimal() for name in classes) else str)
    index = {name: number for number, name in enumerate(classes)}
    if len(classes) < 2:
        raise UsageError(f"{train.title!r} has only the class {classes[0]!r}. At least two are needed.")
    if padded := [name for name in classes if name != name.strip() and name.strip() in index]:
        raise UsageError(
            f"{train.title!r} has the classes {padded[0].strip()!r} and {padded[0]!r}, which differ only by "
            "spaces. Give them one name, or clearly different ones."
        )
    if strange := [name for name in distinct[-1][0] if name not in index]:
        folded = {name.casefold(): name for name in classes}
        nearest = get_close_matches(strange[0].casefold(), folded, n=1)
        hint = f"Did you mean {folded[nearest[0]]!r}?" if nearest else "Rename or remove them."
        raise UsageError(
            f"{splits[-1].title!r} has classes that {train.title!r} lacks: {listing(strange)}. {hint}"
        )
    return tuple(classes), [np.array([index[n] for n in found], np.int64)[which] for found, which in distinct]


def _distinct(split: RawSplit, names: Sequence[str] | None) -> tuple[list[str], NDArray[Any]]:
    """The name of each distinct label, and which of them each image has."""
    values, which = np.unique(split.labels, return_inverse=True)
    if names is None or values.dtype.kind == "U":
        # A Mac may store an accented name in another Unicode form.
        return [normalize("NFC", str(value)) for value in values], which
    if values[0] < 0 or values[-1] >= len(names):
        raise UsageError(
            f"{split.title!r} has the label {values[0] if values[0] < 0 else values[-1]}, but the class "
            f"names cover 0 to {len(names) - 1}. Correct or remove those images."
        )
    times = Counter(names)  # Two classes may share a name (ImageNet has two cranes), and must stay apart.
    return [f"{names[n]} ({n})" if times[names[n]] > 1 else names[n] for n in values], which
