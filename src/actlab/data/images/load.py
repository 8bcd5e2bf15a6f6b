"""From a name or a path to an `ImageSet`."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from actlab.data.images import download, known, limits
from actlab.data.images.classes import number_classes
from actlab.data.images.digits import read_digits
from actlab.data.images.locate import TEXT_HINT, locate
from actlab.data.images.names import DATASETS
from actlab.data.images.order import fingerprint, in_canonical_order
from actlab.data.images.parts import Found, choose_parts, counted, listing
from actlab.data.images.pixels import resized
from actlab.data.images.sets import Images, ImageSet
from actlab.errors import UsageError, missing_path

_DARK = 32


def load_images(source: str | Path, image_size: int | None = None) -> ImageSet:
    """The images of a named set (`DATASETS`) or at a path, scaled to `image_size` pixels square.

    A `Path` is always a path. A string that is a set's name means that set, even beside a folder so named.
    """
    size = limits.DEFAULT_SIZE if image_size is None else image_size
    if not isinstance(size, int) or size not in limits.SIZES:
        raise UsageError(
            f"The image size must be from {limits.SIZES[0]} to {limits.SIZES[-1]}, not {size!r}."
        )
    if source == "":
        raise UsageError(f"The data's name is empty. Give a path, or one of {', '.join(DATASETS)}.")
    path = Path(source).expanduser()
    try:
        if isinstance(source, str) and source in DATASETS:
            note = f"This is the built-in {source}. For the local one, give ./{source}."
            return replace(_named(source, size), notes=(note,) if path.exists() else ())
        if not path.exists():
            if source == "stdlib":
                raise UsageError(f"'stdlib' is a set of text, not of images. {TEXT_HINT}")
            raise missing_path("data set or path", path, DATASETS)
        return _decoded(locate(path), path.name if path.name not in ("", "..") else path.resolve().name, size)
    except OSError as error:
        raise UsageError(
            f"Cannot read {str(error.filename or path)!r}: {error.strerror or error}."
        ) from error


def _named(name: str, size: int) -> ImageSet:
    if name == "digits":
        data = _ordered(name, known.CLASSES[name], *read_digits(size))
    else:
        limits.check_memory(sum(known.CIFAR_COUNTS), size)
        path = download.fetch(name)
        try:
            data = _decoded(locate(path), name, size)
        except UsageError:
            print(f"{path} is damaged, so {name} is downloaded again.", file=sys.stderr)
            path.unlink(missing_ok=True)
            data = _decoded(locate(download.fetch(name)), name, size)
    return replace(data, name=name, classes=known.CLASSES[name], builtin=True)


def _decoded(found: Found, name: str, size: int) -> ImageSet:
    train, test, choices = choose_parts(found)
    parts = [train] if test is None else [train, test]
    counts = tuple(len(part.labels) for part in parts)
    limits.check_memory(sum(counts), size)
    classes, labels, absences = number_classes(train, test, found.names)

    def at(size: int) -> ImageSet:
        return _ordered(name, classes, *(Images(p.read(size), y) for p, y in zip(parts, labels, strict=True)))

    # CIFAR is recognised at its own size, whatever size is asked for.
    data = at(known.CIFAR_SIZE if counts == known.CIFAR_COUNTS else size)
    builtin = known.recognise(data)
    if data.train.pixels.shape[1] != size:
        if builtin and data.test is not None:
            scaled = (Images(resized(part.pixels, size), part.labels) for part in (data.train, data.test))
            data = _ordered(name, classes, *scaled)
        else:
            data = at(size)
    if builtin:
        # Its known duplicates are part of the benchmark, and need no note.
        notes = (*found.notes, *choices)
        return replace(data, name=builtin, classes=known.CLASSES[builtin], builtin=True, notes=notes)
    if counts == known.CIFAR_COUNTS and data.classes in (known.CLASSES["cifar10"], known.CLASSES["cifar100"]):
        choices.append("These look like CIFAR's images, but differ from them, as a JPEG copy would.")
    if name in DATASETS:
        name = f"{name} (local)"
    return replace(data, name=name, notes=(*found.notes, *choices, *absences, *data.notes))


def _ordered(name: str, classes: tuple[str, ...], train: Images, test: Images | None = None) -> ImageSet:
    """The set in its canonical order, with notes on what its content shows."""
    train, hashes = in_canonical_order(train)
    same = np.append(False, hashes[1:] == hashes[:-1])
    notes = []
    if clashes := len(np.unique(hashes[same & np.append(False, np.diff(train.labels) != 0)])):
        notes.append(f"{counted(clashes, 'image')} can be found in more than one class.")
    if train.pixels[:1000].max() < _DARK:
        notes.append("The images are nearly black. If they hold 12-bit values in 16-bit files, rescale them.")
    if test is not None:
        test, test_hashes = in_canonical_order(test)
        nearest = hashes[np.searchsorted(hashes, test_hashes).clip(max=len(hashes) - 1)]
        if shared := int((nearest == test_hashes).sum()):
            notes.append(f"{counted(shared, 'test image')} can also be found among the training images.")
        return ImageSet(
            name, classes, train, test, fingerprint((train, hashes), (test, test_hashes)), False, tuple(notes)
        )
    # A copy left in would be trained on while its twin is scored.
    if (copies := same & np.append(False, np.diff(train.labels) == 0)).any():
        notes.append(f"Left out {counted(int(copies.sum()), 'duplicate image')}, to keep the test unseen.")
        train, hashes = train.take(~copies), hashes[~copies]
    if single := [classes[label] for label in np.flatnonzero(np.bincount(train.labels) == 1)]:
        notes.append(f"There is only one image of {listing(single)}: trained on, but not scored.")
    return ImageSet(name, classes, train, None, fingerprint((train, hashes)), False, tuple(notes))
