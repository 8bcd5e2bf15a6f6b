"""The files of a folder or an archive, behind one interface. Nothing is unpacked to disk."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from io import BytesIO, FileIO
from pathlib import Path
from threading import Lock
from typing import IO

import numpy as np

from actlab.data.files import is_clutter, walk
from actlab.data.images import limits
from actlab.data.images.pixels import SUFFIXES, read_images
from actlab.data.images.raw import RawSplit
from actlab.errors import UsageError

TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".tar.xz", ".tar.bz2")
_IMAGE_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)


@dataclass
class Source:
    given: Path
    """The path that the user gave."""
    root: Path
    """What the names start from: the folder, the archive, or a lone file's folder."""
    names: list[str]
    """Such as `train/cat/1.png`. A folder's name ends with a slash."""
    open: Callable[[str], IO[bytes]]

    @cached_property
    def images(self) -> list[str]:
        return sorted(name for name in self.names if name.lower().endswith(_IMAGE_SUFFIXES))

    @cached_property
    def image_folders(self) -> set[str]:
        return {name.rpartition("/")[0] for name in self.images}

    def ending(self, *suffixes: str) -> list[str]:
        return sorted(name for name in self.names if name.lower().endswith(suffixes))

    def quoted(self, name: str) -> str:
        """A file's whole path, for messages."""
        return repr(str(self.root / name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def split(self, title: str, images: list[str], labels: Iterable[str]) -> RawSplit:
        def decode(size: int) -> np.ndarray:
            files = ((f"{self.root}{os.sep}{name}", partial(self.read, name)) for name in images)
            return read_images(files, len(images), size)

        return RawSplit(title, np.array(list(labels), str), decode)


def open_source(path: Path) -> Source:
    if path.is_dir():
        return Source(path, path, _listed(walk(path), path), partial(_open_file, path))
    if path.name.lower().endswith(TAR_SUFFIXES):
        contents = _read_tar(path)
        return Source(path, path, _listed(contents, path), lambda name: BytesIO(contents[name]))
    if path.suffix.lower() == ".zip":
        return _open_zip(path)
    if path.suffix.lower() in (".7z", ".rar", ".xz", ".bz2"):
        raise UsageError(f"{str(path)!r} is an archive that is not read. Unpack it, and give the folder.")
    return Source(path, path.parent, [path.name], partial(_open_file, path.parent))


def _open_file(folder: Path, name: str) -> IO[bytes]:
    return FileIO(os.path.join(folder, name))  # noqa: PTH118  A Path and a buffer for each image are slow.


def _listed(names: Iterable[str], path: Path) -> list[str]:
    listed, images = [], 0
    for name in names:
        listed.append(name)
        images += name.lower().endswith(_IMAGE_SUFFIXES)
        limits.check_count(images)
        if len(listed) - images > limits.MOST_IMAGES:
            raise UsageError(f"{str(path)!r} holds too many other files. Give the data's own folder.")
    return listed


def _open_zip(path: Path) -> Source:
    try:
        archive, lock = zipfile.ZipFile(path), Lock()
    except zipfile.BadZipFile as error:
        raise _damaged(path, error) from error
    members = {_member_name(member.filename): member for member in archive.infolist()}
    members.pop("", None)

    def open_member(name: str) -> IO[bytes]:
        if members[name].file_size > limits.MOST_PACKED_BYTES:
            raise _too_large(path)
        try:
            with lock:
                return BytesIO(archive.read(members[name]))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # The last: a password.
            raise _damaged(path, error) from error

    return Source(path, path, _listed(members, path), open_member)


def _member_name(stored: str) -> str:
    """Empty for clutter. Some Windows tools store backslashes."""
    name = stored.replace("\\", "/").removeprefix("./").lstrip("/")
    return "" if any(map(is_clutter, name.split("/"))) else name


def _too_large(path: Path) -> UsageError:
    return UsageError(f"{str(path)!r} is too large to read packed. Unpack it, and give the folder.")


def _damaged(path: Path, error: Exception) -> UsageError:
    reason = "it has a password" if "password" in str(error) else str(error).partition("\n")[0].rstrip(":")
    return UsageError(f"Cannot read {str(path)!r} ({reason}). Download it again, or unpack it.")


def _read_tar(path: Path) -> dict[str, bytes]:
    """A compressed tar file can only be read from its start, so it is held in memory."""
    contents, total = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                total += member.size
                if max(total, path.stat().st_size) > limits.MOST_PACKED_BYTES:
                    raise _too_large(path)
                if member.isfile() and (name := _member_name(member.name)):
                    contents[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
            archive.fileobj.read(2**20)  # gzip checks its sum only at the very end.
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise _damaged(path, error) from error
    return contents
