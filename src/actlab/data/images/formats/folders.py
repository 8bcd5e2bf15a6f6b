"""Class folders: `DIR/CLASS/`, or `DIR/train/CLASS/` beside `DIR/test/CLASS/` or `DIR/val/CLASS/`."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename, dirname
from unicodedata import normalize

from actlab.common.wording import plural
from actlab.data.images.raw import SPLIT_NAMES, Candidate, RawDataset, set_name, split_of
from actlab.data.images.source import Source
from actlab.data.messages import listing
from actlab.errors import UsageError

_LAYOUT = "Arrange the images as DIR/CLASS/, or as DIR/train/CLASS/ and DIR/test/CLASS/."
_UNLABELLED = re.compile(r"(^|/)unlabell?ed/", re.IGNORECASE)
_UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".svg", ".psd", ".eps", ".ico", ".tga", ".exr", ".hdr", ".fits"),
    *(".dcm", ".nii", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".raw"),
)


@dataclass
class _Folder:
    prefix: str
    name: str
    images: list[str]
    """At any depth."""

    @cached_property
    def inner(self) -> list["_Folder"]:
        """The folders directly inside that hold images."""
        groups: dict[str, list[str]] = {}
        for image in self.images:
            if (end := image.find("/", len(self.prefix))) >= 0:
                groups.setdefault(image[len(self.prefix) : end], []).append(image)
        return [_Folder(f"{self.prefix}{name}/", name, groups[name]) for name in sorted(groups)]

    def unwrapped(self, classes: Collection[str] = ()) -> "_Folder":
        """Steps into lone folders, such as unpacking an archive leaves, until one branches."""
        lone = len(self.inner) == 1 and self.inner[0].inner and self.inner[0].name not in classes
        return self.inner[0].unwrapped(classes) if lone else self


def find(source: Source) -> list[Candidate]:
    # A picture or two beside the data, as in a README, does not make class folders.
    several = len(source.image_folders - {""}) > 1
    return [Candidate(source.root, lambda: read(source))] if several else []


def read(source: Source) -> RawDataset:
    splits, notes, used = {}, [], set()
    for name in source.ending(".xlsx", ".xls", ".ods", ".mat"):
        if re.search("label|annotation|metadata|train", basename(name), re.IGNORECASE):
            raise UsageError(
                f"{source.quoted(name)} may hold the labels, and is not read. Save it as CSV. If the folders "
                "are the classes, move it away."
            )
    labelled = [image for image in source.images if not _UNLABELLED.search(image)]
    for split, folder in _split_folders(source, _Folder("", source.root.name, labelled)).items():
        if len(folder.inner) < 2 and split == "train":
            raise UsageError(
                f"The images in {source.quoted(folder.prefix)} are not in class folders (two or more), "
                f"and no table gives their labels. {_LAYOUT}"
            )
        images = [image for inner in folder.inner for image in inner.images]
        splits[split] = source.split(
            f"{folder.name}/", images, (f.name for f in folder.inner for _ in f.images)
        )
        used.update(images)
        if split == "train" and (nested := [f.name for f in folder.inner if len(f.inner) > 1]):
            notes.append(f"The folders inside {listing(nested, 3)} are not classes: their images are pooled.")
        beside = {name[:-1] for name in source.ending("/") if dirname(name[:-1]) == folder.prefix[:-1]}
        beside = {name for name in beside if not _UNLABELLED.search(f"{name}/")}
        if empty := sorted(beside - {inner.prefix[:-1] for inner in folder.inner}):
            notes.append(f"Not classes, since they hold no images: {listing(empty)}.")
    return RawDataset(splits, notes=notes + skipped(source, used, "outside the class folders"))


def skipped(source: Source, used: set[str], why: str) -> list[str]:
    """Notes on the images that are not used, and on those that cannot be read."""
    notes = []
    if stray := [image for image in source.images if image not in used]:
        notes.append(f"Skipped {plural(len(stray), 'image')} {why}: {listing(stray, 3)}.")
    if unread := unread_images(source):
        notes.append(
            f"Skipped {plural(len(unread), 'file')} of a type that is not read: {listing(unread, 3)}."
        )
    return notes


def unread_images(source: Source) -> list[str]:
    """Images in a format that is not read, and files without a suffix that lie among images."""
    folders = source.image_folders
    bare = [
        name
        for name in source.names
        if "." not in (name.rpartition("/")[2] or ".") and dirname(name) in folders
    ]
    return sorted(source.ending(*_UNREAD_SUFFIXES) + bare)


def _split_folders(source: Source, root: _Folder) -> dict[str, _Folder]:
    """The folder that holds each split's class folders."""
    top, named = root.unwrapped(), dict[str, list[_Folder]]()
    for folder in top.inner:
        named.setdefault(split_of(folder.name) or "", []).append(folder)
    trains, rest = named.pop("train", []), named.pop("", [])
    partners = {set_name(folder.name) for folders in named.values() for folder in folders}
    paired = any(set_name(folder.name) in partners for folder in trains)  # `seg_train` with `seg_test`
    # A class can be called "train" too, as one of CIFAR-100's is. It holds images, not class folders.
    if not any(folder.inner for folder in trains):
        if paired or (named and not rest and any(f.name.lower() in SPLIT_NAMES for f in top.inner)):
            raise UsageError(
                f"{source.quoted(top.prefix)} has no train/ folder with class folders in it, and no table "
                f"that labels its images. {_LAYOUT}"
            )
        _check_classes(source, top)
        return {"train": top}
    if rest and not paired:
        raise UsageError(
            f"Cannot tell whether {source.quoted(trains[0].prefix)} is the training part or a class beside "
            f"{listing(folder.name for folder in rest)}. {_LAYOUT}"
        )
    chosen: dict[str, _Folder] = {}
    for split, folders in {"train": trains, **named}.items():
        plain = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES] or folders
        if len(plain) > 1:
            names = listing(folder.name for folder in plain)
            raise UsageError(
                f"{source.quoted(top.prefix)} has several {split} folders: {names}. Keep one there."
            )
        classes = {folder.name for folder in chosen["train"].inner} if chosen else set()
        folder = plain[0].unwrapped(classes)
        # Loaders that need a class folder get one such as `test/unknown/` around unlabelled images.
        if not (classes and len(folder.inner) == 1 and _is_foreign(folder.inner[0].name, classes)):
            chosen[split] = folder
    return chosen


def _is_foreign(name: str, classes: set[str]) -> bool:
    return normalize("NFC", name).casefold().strip() not in {normalize("NFC", c).casefold() for c in classes}


def _check_classes(source: Source, top: _Folder) -> None:
    """Refuses folders that could as well be splits, in any language, with the classes one level down."""
    below = {
        folder.name: {inner.name.casefold() for inner in folder.unwrapped().inner} for folder in top.inner
    }
    times = Counter(name for names in below.values() for name in names)
    for folder in top.inner:
        inner = folder.unwrapped().inner
        own_splits = {SPLIT_NAMES.get(name) for name in below[folder.name]}
        if "train" in own_splits and own_splits & {"test", "validation"}:
            raise UsageError(
                f"{source.quoted(folder.prefix)} has its own training and test folders, so it is not read as "
                f"a class. If it is the data set, give that path. Otherwise: {_LAYOUT}"
            )
        branches = len(inner) > 1 and 2 * sum(len(f.images) for f in inner) > len(folder.images)
        shared = any(times[name] > 1 for name in below[folder.name])
        # A set has three splits at most, and an unlabelled one has no class folders.
        beside_unlabelled = len(below) <= 3 and min(map(len, below.values())) <= 1
        if branches and (shared or beside_unlabelled) and split_of(top.name) != "train":
            raise UsageError(
                f"Cannot tell whether the classes in {source.quoted(top.prefix)} are {listing(below, 3)}, or "
                f"{listing((f.name for f in inner), 3)} one level down. If the outer folders are splits, "
                "name them train and test. If they are classes, move them into a folder named train."
            )
