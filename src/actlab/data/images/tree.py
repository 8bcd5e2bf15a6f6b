"""One walk over a folder, which sorts its files by what they could be."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from actlab.data.images import limits
from actlab.data.images.pixels import SUFFIXES
from actlab.errors import UsageError

_IMAGES = {suffix for suffixes in SUFFIXES.values() for suffix in suffixes}
_UNREAD_IMAGES = {
    *(".heic", ".heif", ".jxl", ".svg", ".psd", ".eps", ".ico", ".tga", ".exr", ".hdr", ".fits"),
    *(".dcm", ".nii", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".raw"),
}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


@dataclass
class Folder:
    path: Path
    folders: list["Folder"] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    """Paths of the images directly inside."""
    others: list[str] = field(default_factory=list)
    """Names of the other files directly inside."""
    total: int = 0
    """The number of images at any depth."""

    @property
    def name(self) -> str:
        return self.path.name

    def descend(self) -> list["Folder"]:
        """This folder and every one below it."""
        return [self, *(below for folder in self.folders for below in folder.descend())]

    def all_images(self) -> list[str]:
        return [image for folder in self.descend() for image in folder.images]

    def with_images(self) -> list["Folder"]:
        return [folder for folder in self.folders if folder.total]

    def unread_images(self) -> list[Path]:
        """Files at any depth that look like images, in a format that is not read or with no suffix."""
        return [
            folder.path / name
            for folder in self.descend()
            for name in folder.others
            if _suffix(name) in _UNREAD_IMAGES or ("." not in name and folder.images)
        ]


def walk(root: Path) -> Folder:
    """Everything under `root` but hidden files and system clutter. Links are followed, except in a circle."""
    images = others = 0

    def visit(path: Path, above: tuple[Path, ...]) -> Folder:
        nonlocal images, others
        folder, below = Folder(path), []
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _CLUTTER:
                    continue
                if entry.is_dir():
                    below.append(path / entry.name)
                    others += 1
                elif _suffix(entry.name) in _IMAGES:
                    folder.images.append(entry.path)
                    images += 1
                else:
                    folder.others.append(entry.name)
                    others += 1
                limits.check_count(images)
                if others > limits.MOST_IMAGES:
                    raise UsageError(f"{str(root)!r} holds too many other files. Give the data's own folder.")
        for child in sorted(below):
            real = child.resolve()
            if not any(ancestor.is_relative_to(real) for ancestor in above):
                folder.folders.append(visit(child, (*above, real)))
        folder.others.sort()
        folder.total = len(folder.images) + sum(child.total for child in folder.folders)
        return folder

    return visit(root, (root.resolve(),))


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()
