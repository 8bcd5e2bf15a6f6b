"""Class folders: `DIR/CLASS/`, or `DIR/train/CLASS/` beside `DIR/test/CLASS/` or `DIR/val/CLASS/`."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from actlab.data.images.parts import ROLES, Found, Part, counted, listing, role_of, stem
from actlab.data.images.pixels import read_images
from actlab.data.images.tree import Folder
from actlab.errors import UsageError

_LAYOUT = "Arrange the images as DIR/CLASS/, or as DIR/train/CLASS/ and DIR/test/CLASS/."


def read_folders(root: Folder) -> Found:
    def relative(paths: Iterable[str | Path]) -> list[str]:
        return sorted(Path(path).relative_to(root.path).as_posix() for path in paths)

    holders = _part_folders(_unwrapped(root))
    parts, notes = {}, []
    used: set[str] = set()
    for role, holder in holders.items():
        title = f"{holder.name}/"
        classes = _class_folders(holder)
        if not classes and role == "train":
            raise UsageError(f"The images in {str(holder.path)!r} are not in class folders. {_LAYOUT}")
        files = [folder.all_images() for folder in classes]
        parts[role] = _part(title, [folder.name for folder in classes], files)
        used.update(*files)
        if empty := [folder.path for folder in holder.folders if not folder.total]:
            notes.append(f"Not classes, since they hold no images: {listing(relative(empty))}.")
    if len(used) < root.total:
        stray = relative(image for image in root.all_images() if image not in used)
        notes.append(
            f"Skipped {counted(len(stray), 'image')} outside the class folders: {listing(stray, 3)}."
        )
    if unread := relative(root.unread_images()):
        notes.append(
            f"Skipped {counted(len(unread), 'file')} of a type that is not read: {listing(unread, 3)}."
        )
    return Found(parts, notes=notes)


def _part(title: str, names: list[str], files: list[list[str]]) -> Part:
    labels = np.repeat(np.array(names, str), [len(paths) for paths in files])
    return Part(
        title,
        labels,
        lambda size: read_images(((path, path) for paths in files for path in paths), len(labels), size),
    )


def _unwrapped(folder: Folder, classes: Collection[str] = ()) -> Folder:
    """Steps into lone folders, such as unpacking an archive leaves, until it reaches one that branches."""
    while len(inner := folder.with_images()) == 1 and inner[0].with_images() and inner[0].name not in classes:
        folder = inner[0]
    return folder


def _part_folders(top: Folder) -> dict[str, Folder]:
    """The folder that holds each part's class folders."""
    named: dict[str | None, list[Folder]] = {}
    for folder in top.with_images():
        named.setdefault(role_of(folder.name), []).append(folder)
    trains, rest = named.pop("train", []), named.pop(None, [])
    # A class can be called "train" too, as one of CIFAR-100's is. It holds images, not class folders.
    if not any(folder.with_images() for folder in trains):
        if named and not rest and any(folder.name.lower() in ROLES for folder in top.with_images()):
            raise UsageError(f"{str(top.path)!r} has no train/ folder with class folders in it. {_LAYOUT}")
        return {"train": top}
    # Beside other folders, it is a part only if it has a partner: `seg_test` for `seg_train`.
    partners = {stem(folder.name) for folders in named.values() for folder in folders}
    if rest and not any(stem(folder.name) in partners for folder in trains):
        raise UsageError(
            f"Cannot tell whether {str(trains[0].path)!r} is the training part or a class beside "
            f"{listing(folder.name for folder in rest)}. {_LAYOUT}"
        )
    chosen = {}
    for role, folders in {"train": trains, **named}.items():
        plain = [folder for folder in folders if folder.name.lower() in ROLES] or folders
        if len(plain) > 1:
            names = listing(folder.name for folder in plain)
            raise UsageError(f"{str(top.path)!r} has several {role} folders: {names}. Keep one there.")
        chosen[str(role)] = plain[0]
    classes = {folder.name for folder in _unwrapped(chosen["train"]).with_images()}
    return {role: _unwrapped(folder, () if role == "train" else classes) for role, folder in chosen.items()}


def _class_folders(holder: Folder) -> list[Folder]:
    classes = holder.with_images()
    for folder in classes:
        roles = {ROLES.get(inner.name.lower()) for inner in folder.with_images()} - {None}
        if "train" in roles and len(roles) > 1:
            raise UsageError(
                f"{str(folder.path)!r} has its own training and test folders, so it is not read as a class. "
                f"If it is the data set, give that path. Otherwise: {_LAYOUT}"
            )
    return classes
