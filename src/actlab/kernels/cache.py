"""Where generated code is kept between runs."""

import os
import tempfile
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path

import platformdirs

from actlab.common.files import atomic_write


@cache
def folder() -> Path:
    """The user's own cache, or a private folder for this process where that cannot be written."""
    path = Path(os.environ.get("ACTLAB_CACHE") or platformdirs.user_cache_dir("actlab")).expanduser()
    path = path.absolute() / "kernels"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return Path(_temporary().name)
    # What is here gets run, so nobody else may be able to put it here.
    private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return path if private and os.access(path, os.W_OK) else Path(_temporary().name)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="actlab-")


def path_for(content: str, suffix: str) -> Path:
    return folder() / f"k{sha256(content.encode()).hexdigest()[:24]}{suffix}"


def seal(path: Path) -> None:
    """Append a checksum to a shared library. The loader ignores bytes after the last section."""
    content = path.read_bytes()
    path.write_bytes(content + sha256(content).digest())


def is_intact(path: Path) -> bool:
    """Whether a sealed file is there and whole. Loading a damaged library can kill the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return sha256(content[:-32]).digest() == content[-32:]


def publish(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a file, then move it to `path`, so that other processes see all of it or none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as draft:
        write(draft)
