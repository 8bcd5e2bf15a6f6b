"""From a name or a path to an `ImageSet`."""

import sys
from pathlib import Path

import numpy as np

from actlab.common.wording import plural
from actlab.data.images import builtin, download, limits
from actlab.data.images.builtin import CLASSES, DATASETS
from actlab.data.images.classes import number_classes
from actlab.data.images.dataset import Images, ImageSet, fingerprint
from actlab.data.images.formats import read_path
from actlab.data.images.pixels import resized
from actlab.data.images.raw import RawDataset, RawSplit
from actlab.data.messages import TEXT_HINT, listing
from actlab.errors import UsageError, missing_path

_DARK = 32


def load_images(source: str | Path, image_size: int | None = None) -> ImageSet:
    """The images of a named set (`DATASETS`) or at a path, scaled to `image_size` pixels square.

    A `Path` is always a path. A string that is a set's name means that set, even beside a folder so named.
    """
    size, sizes = limits.DEFAULT_SIZE if image_size is None else image_size, limits.SIZES
    if not isinstance(size, int) or size not in sizes:
        raise UsageError(f"The image size must be from {sizes[0]} to {sizes[-1]}, not {size!r}.")
    if source == "":
        raise UsageError(f"The data's name is empty. Give a path, or one of {', '.join(DATASETS)}.")
    path = Path(source).expanduser()
    try:
        if isinstance(source, str) and source in DATASETS:
            note = f"This is the built-in {source}. For the local one, give ./{source}."
            return _builtin(source, _read_builtin(source, size), [note] if path.exists() else [])
        if not path.exists():
            if source == "stdlib":
                raise UsageError(f"'stdlib' is a set of text, not of images. {TEXT_HINT}")
            raise missing_path("data set or path", path, DATASETS)
        return _decoded(
            read_path(path), path.name if path.name not in ("", "..") else path.resolve().name, size
        )
    except OSError as error:
        raise UsageError(
            f"Cannot read {str(error.filename or path)!r}: {error.strerror or error}."
        ) from error


def _builtin(name: str, splits: list[Images], notes: list[str]) -> ImageSet:
    """A benchmark is used as it was published, with whatever duplicates it has."""
    return ImageSet(name, CLASSES[name], splits[0], splits[1], fingerprint(*splits), True, tuple(notes))


def _read_builtin(name: str, size: int) -> list[Images]:
    if name == "digits":
        return builtin.read_digits(size)
    limits.check_memory(sum(builtin.CIFAR_COUNTS), size)

    def read(path: Path) -> list[Images]:
        splits = read_path(path).splits
        return [Images(splits[key].decode(size), splits[key].labels).sort() for key in ("train", "test")]

    path = download.fetch(name)
    try:
        return read(path)
    except UsageError:
        print(f"{path} is damaged, so {name} is downloaded again.", file=sys.stderr)
        path.unlink(missing_ok=True)
        return read(download.fetch(name))


def _decoded(raw: RawDataset, name: str, size: int) -> ImageSet:
    chosen, notes = _train_and_test(raw), raw.notes
    counts = tuple(len(split.labels) for split in chosen)
    limits.check_memory(sum(counts), size)
    classes, labels = number_classes(chosen, raw.names)

    def at(size: int) -> list[Images]:
        return [Images(split.decode(size), y.copy()).sort() for split, y in zip(chosen, labels, strict=True)]

    # CIFAR is recognised at its own size, whatever size is asked for.
    splits = at(builtin.CIFAR_SIZE if counts == builtin.CIFAR_COUNTS else size)
    known = builtin.recognise(classes, splits)
    if splits[0].pixels.shape[1] != size:
        splits = [Images(resized(s.pixels, size), s.labels).sort() for s in splits] if known else at(size)
    if known:
        return _builtin(known, splits, notes)
    if counts == builtin.CIFAR_COUNTS and classes in (CLASSES["cifar10"], CLASSES["cifar100"]):
        notes.append("These look like CIFAR's images, but differ from them, as a JPEG copy would.")
    if splits[0].pixels[:1000].max() < _DARK:
        notes.append("The images are nearly black. If they hold 12-bit values in 16-bit files, rescale them.")
    test = splits[1] if len(splits) > 1 else None
    train = splits[0] = _without_leaks(splits[0], test, notes)
    sizes = np.bincount(train.labels, minlength=len(classes))
    if emptied := [classes[label] for label in np.flatnonzero(sizes == 0)]:
        other = "another class" if test is None else repr(chosen[1].title)
        raise UsageError(f"Every training image of {listing(emptied)} is also in {other}. Remove the copies.")
    if test is None and (single := [classes[label] for label in np.flatnonzero(sizes == 1)]):
        notes.append(f"There is only one image of {listing(single)}: trained on, but not scored.")
    if test is not None and (absent := sorted(set(classes) - {classes[n] for n in np.unique(test.labels)})):
        notes.append(f"{chosen[1].title!r} has no image of {listing(absent)}: trained on, but not scored.")
    name = f"{name} (local)" if name in DATASETS else name
    return ImageSet(name, classes, train, test, fingerprint(*splits), False, tuple(notes))


def _train_and_test(raw: RawDataset) -> list[RawSplit]:
    """The training split, then the one to score on if there is one. Adds notes on the choice."""
    splits = {key: split for key, split in raw.splits.items() if len(split.labels)}
    if not splits:
        raise UsageError("The data holds no images.")
    if "train" not in splits:
        titles = listing(split.title for split in splits.values())
        raise UsageError(f"Found {titles}, but no training images. Add a part named 'train'.")
    chosen = [splits["train"]]
    for key, split in ((key, splits[key]) for key in ("test", "validation") if key in splits):
        if (split.labels.astype(str) == "-1").all() and "-1" not in chosen[0].labels.astype(str):
            raw.notes.append(f"{split.title!r} is not used: its labels are all -1, which means unlabelled.")
        elif len(chosen) > 1:
            raw.notes.append(f"{split.title!r} is not used: scores come from {chosen[1].title!r}.")
        else:
            chosen.append(split)
            if key == "validation":
                raw.notes.append(f"{split.title!r} serves as the test part.")
    return chosen


def _without_leaks(train: Images, test: Images | None, notes: list[str]) -> Images:
    """The sorted training images, less the copies through which a scored image would be trained on."""
    repeated = np.append(False, train.hashes[1:] == train.hashes[:-1])
    clashes = np.unique(train.hashes[repeated & np.append(False, np.diff(train.labels) != 0)])
    if clashes.size:
        action = ": left out" if test is None else ""
        notes.append(f"{plural(len(clashes), 'image')} can be found in more than one class{action}.")
    if test is None:
        leaks = np.isin(train.hashes, clashes)
        if copies := int((repeated & ~leaks).sum()):
            notes.append(f"Left out {plural(copies, 'duplicate image')}, to keep the test unseen.")
        leaks |= repeated
    elif (leaks := np.isin(train.hashes, test.hashes)).any():
        notes.append(f"Left out {plural(int(leaks.sum()), 'training image')} that the test also holds.")
    return train.take(~leaks) if leaks.any() else train
