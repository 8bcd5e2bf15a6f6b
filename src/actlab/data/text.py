"""Text from a file, a folder or Python's standard library, as UTF-8 bytes in three parts."""

import os
import re
import sysconfig
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from actlab.data.images import DATASETS as IMAGE_SETS
from actlab.errors import UsageError, missing_path

DATASETS = {"stdlib": "the source of Python's standard library: the default for --task text, offline"}
BLOCK = 1024
LEAST_BYTES, MOST_BYTES = 20 * BLOCK, 2 << 30
_TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".tex", ".csv", ".tsv", ".json", ".jsonl", ".html", ".xml"}
_NOT_OURS = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings", "pydoc_data"}
_CLUTTER = {"__pycache__", "__MACOSX", "node_modules", "Thumbs.db", "desktop.ini"}
_RECORD = re.compile(r".*-(test|tune|equal_time)-\d+-[0-9a-f]{20}(-error)?(-\d+)?\.json")
_RESULT = re.compile(rf"{_RECORD.pattern}|report\.html|weights\.(pt|meta)|[0-9a-f]{{12}}\.reused")
_IMAGE_HINT = "To train on images, leave out --task text."

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Corpus:
    name: str
    blocks: Bytes
    """Shaped (count, BLOCK)."""
    fingerprint: str
    notes: tuple[str, ...] = ()

    def split(self, which: Literal["validation", "test"], most: int) -> tuple[Bytes, Bytes]:
        """Bytes to train on, and at most `most` to score on, from all through the text.

        Of every twenty blocks one is for the test and one for validation. Tuning sees no test block.
        """
        place = np.arange(len(self.blocks)) % 20
        test = place == 19
        scored = test if which == "test" else place == 9
        held = np.flatnonzero(scored)
        held = held[np.linspace(0, len(held) - 1, min(len(held), most // BLOCK)).astype(int)]
        return self.blocks[~(test | scored)].ravel(), self.blocks[held].ravel()


def load_text(source: str | Path) -> Corpus:
    if source == "":
        raise UsageError("The data's name is empty. Give a text file or folder, or stdlib.")
    try:
        return _load(source)
    except OSError as error:
        raise UsageError(f"Cannot read {str(error.filename or source)!r}: {error.strerror}.") from error


def _load(source: str | Path) -> Corpus:
    path, notes, binary = Path(source).expanduser(), [], []
    if source == "stdlib":
        name, parts = "stdlib", _standard_library()
    elif not path.exists():
        if source in IMAGE_SETS:
            raise UsageError(f"{source!r} is a set of images. {_IMAGE_HINT}")
        raise missing_path("text file or folder", path, DATASETS)
    else:
        name, files = path.resolve().name, list(_files(path, _CLUTTER)) if path.is_dir() else [path]
        binary = [file for file in files if file != path and _is_binary(file)]
        files = sorted(set(files) - set(binary), key=lambda file: file.parts)
        if sum(file.stat().st_size for file in files) > MOST_BYTES:
            raise UsageError(
                f"{name!r} holds more than {MOST_BYTES >> 30} GiB, the limit. Pass a part of it."
            )
        if binary:
            notes.append(
                f"Files that are not text were left out: {len(binary):,}, such as {binary[0].name!r}."
            )
        parts = map(_read, files)
    text = b"".join(part.rstrip("\n").encode() + b"\n" for part in parts)
    if len(text) < LEAST_BYTES:
        short = f"{name!r} holds {len(text):,} bytes of text. Training needs at least {LEAST_BYTES:,}."
        raise UsageError(" ".join([short, *notes, _IMAGE_HINT]) if binary else short)
    blocks = np.frombuffer(text, np.uint8, len(text) // BLOCK * BLOCK).reshape(-1, BLOCK)
    return Corpus(name, blocks, sha256(blocks.data).hexdigest()[:16], tuple(notes))


def _files(folder: Path, skipped: set[str]) -> Iterator[Path]:
    root, seen = folder.resolve(), set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        real = Path(parent).resolve()
        inward = Path(parent) != folder and Path(parent).is_symlink() and real.is_relative_to(root)
        if inward or real in seen:  # a second way to the same files
            folders.clear()
            continue
        seen.add(real)
        # With `--data .` the results lie among the text, and would change it from one command to the next.
        if any(map(_RECORD.fullmatch, files)):
            files = [name for name in files if not _RESULT.fullmatch(name)]
        for names in (folders, files):
            names[:] = sorted(name for name in names if name not in skipped and not name.startswith("."))
        yield from filter(Path.is_file, (Path(parent, name) for name in files))


def _raise(error: OSError) -> None:
    raise error


def _standard_library() -> Iterator[str]:
    for file in _files(Path(sysconfig.get_path("stdlib")), _NOT_OURS):
        if file.suffix == ".py":
            with tokenize.open(file) as source:
                yield source.read()


def _is_binary(file: Path) -> bool:
    """A file named as text is never passed over: if it cannot be read, that is an error."""
    with file.open("rb") as opened:
        start = opened.read(8192)
    return file.suffix.lower() not in _TEXT_SUFFIXES and (b"\0" in start or start.startswith(b"%PDF"))


def _read(file: Path) -> str:
    """Without its byte-order mark, and with every line ending as a newline."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        fix = "Save it as UTF-8, or leave it out."
        if file.suffix.lower() not in _TEXT_SUFFIXES:
            fix = f"Unpack it, or save its text as UTF-8. {_IMAGE_HINT}"
        raise UsageError(f"{str(file)!r} is not UTF-8 text. {fix}")
    return text
