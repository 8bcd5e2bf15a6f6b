"""One reader for each format. To add one, write a module with a `find` function and put it in FORMATS."""

from collections.abc import Callable
from pathlib import Path

from actlab.data.images.formats import cifar, folders, labels, npz, parquet
from actlab.data.images.raw import Candidate, RawDataset
from actlab.data.images.source import TAR_SUFFIXES, Source, open_source
from actlab.data.messages import TEXT_HINT, listing
from actlab.errors import UsageError

FORMATS: list[list[Callable[[Source], list[Candidate]]]] = [
    [cifar.find],
    [labels.find],
    [folders.find],
    [parquet.find, npz.find],
]
"""The first row that finds anything is used: a stray `.npz` file does not hide the class folders."""
_FORMS = "Give class folders or images with a labels table (zipped or not), CIFAR's batches, parquet or .npz."


def read_path(path: Path) -> RawDataset:
    source = open_source(path)
    for row in FORMATS:
        candidates = [candidate for find in row for candidate in find(source)]
        if len(candidates) > 1:
            paths = listing(candidate.path for candidate in candidates)
            raise UsageError(f"{str(path)!r} holds several data sets: {paths}. Give the path of one.")
        if candidates:
            raw = candidates[0].read()
            if path.is_dir() and candidates[0].path != path:
                raw.notes.append(f"Read {candidates[0].path.relative_to(path).as_posix()!r}.")
            return raw
    if source.images and source.root == path:
        return folders.read(source)  # Too few folders, which it will say.
    if unread := folders.unread_images(source):
        raise UsageError(
            f"Files such as {source.quoted(unread[0])} are of a type that is not read. Convert them to PNG."
        )
    if archives := source.ending(".zip", *TAR_SUFFIXES):
        raise UsageError(
            f"Found no images, but the archive {source.quoted(archives[0])}. Give it, or unpack it."
        )
    raise UsageError(f"Found no images with labels in {str(path)!r}. {_FORMS} {TEXT_HINT}")
