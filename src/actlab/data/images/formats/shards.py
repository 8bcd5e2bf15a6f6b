"""Groups files such as `train-00000.parquet` and `test/0000.parquet` into data sets and splits."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

from actlab.common.wording import plural
from actlab.data.images.raw import Candidate, RawDataset, set_name, split_of
from actlab.data.images.source import Source
from actlab.data.messages import listing

Reader = Callable[[Source, dict[str, list[str]]], RawDataset]
"""Takes the names of each split's files."""


def find_shards(suffix: str, read: Reader, source: Source) -> list[Candidate]:
    """One set for each folder, taken together with its splits' folders, unless the names show several."""
    homes: dict[PurePosixPath, list[PurePosixPath]] = {}
    for file in map(PurePosixPath, source.ending(suffix)):
        homes.setdefault(file.parent.parent if split_of(file.parent.name) else file.parent, []).append(file)
    candidates = []
    for home, files in homes.items():
        named = [file for file in files if _split(file)] or files
        if len({set_name(file.stem) for file in named}) > 1:
            candidates += [Candidate(source.root / f, partial(_read, read, source, [f])) for f in named]
        else:
            candidates.append(Candidate(source.root / home, partial(_read, read, source, files)))
    return candidates


def _split(file: PurePosixPath) -> str:
    return split_of(file.stem) or split_of(file.parent.name) or ""


def _read(read: Reader, source: Source, files: list[PurePosixPath]) -> RawDataset:
    splits: dict[str, list[str]] = {}
    several = len(set(map(_split, files))) > 1
    for file in files:
        splits.setdefault(_split(file) if several else "train", []).append(str(file))
    unnamed = splits.pop("", [])
    raw = read(source, splits)
    if unnamed:
        raw.notes.append(
            f"Skipped {plural(len(unnamed), 'file')} not named train, val or test: {listing(unnamed)}."
        )
    one_of_a_set = source.given != source.root and _split(files[0]) and len(raw.splits) == 1
    if one_of_a_set and len(list(source.root.glob(f"*{files[0].suffix}"))) > 1:
        raw.notes.append(f"Only {files[0].name!r} is read. To use the files beside it too, give the folder.")
    return raw
