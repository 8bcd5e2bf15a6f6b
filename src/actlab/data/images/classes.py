"""From labels as they were stored to classes numbered from zero."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from actlab.data.images.parts import Part, listing
from actlab.errors import UsageError


def number_classes(
    train: Part, test: Part | None, names: Sequence[str] | None
) -> tuple[tuple[str, ...], list[NDArray[np.int64]], list[str]]:
    """The class names, each part's labels as indices of them, and notes. Parts are matched by name."""
    known, train_labels = _distinct(train, names)
    classes = list(dict.fromkeys(known))
    if train.labels.dtype.kind == "U" and all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    elif train.labels.dtype.kind == "U":
        classes.sort()
    if len(classes) < 2:
        raise UsageError(f"{train.title!r} has only the class {classes[0]!r}. At least two are needed.")
    if padded := [name for name in classes if name != name.strip() and name.strip() in classes]:
        raise UsageError(
            f"{train.title!r} has the classes {padded[0].strip()!r} and {padded[0]!r}, which differ only by "
            "spaces. Give them one name, or clearly different ones."
        )
    index = {name: number for number, name in enumerate(classes)}
    labels, notes = [np.array([index[name] for name in known], np.int64)[train_labels]], []
    if test is not None:
        tested, test_labels = _distinct(test, names)
        if strange := [name for name in tested if name not in index]:
            folded = {name.casefold(): name for name in classes}
            nearest = get_close_matches(strange[0].casefold(), folded, n=1)
            hint = f"Did you mean {folded[nearest[0]]!r}?" if nearest else "Rename or remove them."
            raise UsageError(
                f"{test.title!r} has classes that {train.title!r} lacks: {listing(strange)}. {hint}"
            )
        if absent := sorted(set(classes) - set(tested)):
            notes.append(f"{test.title!r} has no image of {listing(absent)}: trained on, but not scored.")
        labels.append(np.array([index[name] for name in tested], np.int64)[test_labels])
    return tuple(classes), labels, notes


def _distinct(part: Part, names: Sequence[str] | None) -> tuple[list[str], NDArray[Any]]:
    """The name of each distinct label, and which of them each image has."""
    values, which = np.unique(part.labels, return_inverse=True)
    if names is None or values.dtype.kind == "U":
        # A Mac may store an accented name in another Unicode form.
        return [normalize("NFC", str(value)) for value in values], which
    if values[0] < 0 or values[-1] >= len(names):
        raise UsageError(
            f"{part.title!r} has the label {values[0] if values[0] < 0 else values[-1]}, but the class names "
            f"cover 0 to {len(names) - 1}. Correct or remove those images."
        )
    # Two classes may share a name (ImageNet has two cranes), and must stay apart.
    shared = {name for name, times in Counter(names).items() if times > 1}
    return [
        f"{names[value]} ({value})" if names[value] in shared else names[value] for value in values
    ], which
