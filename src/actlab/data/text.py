"""Text from a file, a folder or Python's standard library, as UTF-8 bytes in three splits."""

import sysconfig
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from actlab.common.wording import plural
from actlab.data.documents import NoTextFieldError, is_binary, read_documents
from actlab.data.files import walk
from actlab.data.images import DATASETS as IMAGE_SETS
from actlab.data.messages import IMAGE_HINT
from actlab.data.own_output import HEAD_BYTES, is_own_output, without_runs
from actlab.data.repeats import without_repeats
from actlab.errors import UsageError, missing_path

DATASETS = {"stdlib": "the source of Python's standard library: the default for --task text, offline"}
BLOCK = 1024
LEAST_BYTES, MOST_BYTES = 20 * BLOCK, 2 << 30
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings", "pydoc_data"}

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
    """The text of `stdlib`, a file or a folder. What it repeats counts once."""
    if source == "":
        raise UsageError("The data's name is empty. Give a text file or folder, or stdlib.")
    path, notes = Path(source).expanduser(), list[str]()
    try:
        if source == "stdlib":
            name, text = "stdlib", without_repeats(b"".join(map(_encoded, _standard_library())))
        elif path.exists():
            name, text = path.resolve().name, _distinct(_documents(path, notes), path, notes)
        elif source in IMAGE_SETS:
            raise UsageError(f"{source!r} is a set of images. {IMAGE_HINT}")
        else:
            raise missing_path("text file or folder", path, DATASETS)
    except OSError as error:
        raise UsageError(
            f"Cannot read {str(error.filename or source)!r}: {error.strerror or error}."
        ) from error
    if len(text) < LEAST_BYTES:
        short = f"{name!r} holds {len(text):,} bytes of text. Training needs at least {LEAST_BYTES:,}."
        raise UsageError(" ".join([short, *notes, *([] if text else [IMAGE_HINT])]))
    blocks = np.frombuffer(text, np.uint8, len(text) // BLOCK * BLOCK).reshape(-1, BLOCK)
    return Corpus(name, blocks, sha256(blocks.data).hexdigest()[:16], tuple(notes))


def _encoded(document: str) -> bytes:
    return document.rstrip("\n").encode(errors="replace") + b"\n"  # JSON can hold half of a character.


def _standard_library() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    files = [root / name for name in walk(root, _NOT_STDLIB) if name.endswith(".py")]
    for file in sorted(files, key=lambda file: (file.parent.parts, file.name)):
        with tokenize.open(file) as source:
            yield source.read()


def _documents(path: Path, notes: list[str]) -> Iterator[str]:
    if not path.is_dir():
        _check_size(path.stat().st_size, path)
        if path.is_file() and is_own_output(_head(path)):
            raise UsageError(f"{str(path)!r} is actlab's own output. Give the text to train on.")
        yield from read_documents(path)
        return
    sizes, binary, own = {}, [], []
    for file in (path / name for name in without_runs(walk(path))):
        if file.is_file():
            if is_binary(file, head := _head(file)):
                binary.append(file)
            elif is_own_output(head):
                own.append(file)
            else:
                sizes[file] = file.stat().st_size
    _check_size(total := sum(sizes.values()), path)
    unread = 0
    for file, size in sizes.items():
        try:
            yield from read_documents(file)
        except NoTextFieldError:
            # A small table beside the text is a log or an index. A large one is the data.
            binary.append(file)
            if 2 * (unread := unread + size) > total:
                raise
    for files, why in ((binary, "are not text"), (own, "actlab wrote")):
        if files:
            notes.append(f"Files that {why} were left out: {len(files):,}, such as {files[0].name!r}.")


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(HEAD_BYTES)


def _distinct(documents: Iterator[str], path: Path, notes: list[str]) -> bytes:
    """The documents joined, with one copy of each, and of each long passage."""
    distinct, total = dict[bytes, None](), 0
    for document in map(_encoded, documents):
        if document != b"\n":
            distinct[document] = None
            _check_size(total := total + len(document), path)
    text = b"".join(distinct)
    distinct.clear()
    text = without_repeats(text)
    if repeated := total - len(text):
        notes.append(f"Left out {plural(repeated, 'byte')} of repeated text, to keep the test unseen.")
    return text


def _check_size(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise UsageError(
            f"{str(path)!r} holds more than {MOST_BYTES >> 30} GiB, the limit. Pass a part of it."
        )
