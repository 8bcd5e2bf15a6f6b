"""Works out what a path holds, and hands it to that form's reader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from actlab.data.images import cifar
from actlab.data.images.folders import read_folders
from actlab.data.images.npz import read_npz
from actlab.data.images.parts import Found, counted, listing, role_of, stem, words
from actlab.data.images.tree import Folder, walk
from actlab.errors import UsageError

_TABLES = (".parquet", ".npz")
_FORMS = "Give a folder of class folders, CIFAR's batches or their .tar.gz, parquet files or an .npz file."
TEXT_HINT = "To train on text, add --task text."


@dataclass(frozen=True)
class _Candidate:
    path: Path
    read: Callable[[], Found]
    copy_of: str | None = None
    """The CIFAR set that its file names promise."""


def locate(path: Path) -> Found:
    return _in_folder(walk(path)) if path.is_dir() else _in_file(path)


def read_tables(paths: Sequence[Path]) -> Found:
    """Parquet or `.npz` files of one set, each in the part that it or its folder is named for."""
    roles = _roles(paths)
    files: dict[str, list[Path]] = {}
    if len(set(roles.values())) == 1:
        files["train"] = list(paths)
    else:
        for path, role in roles.items():
            files.setdefault(role or "", []).append(path)
    unnamed = files.pop("", [])
    if paths[0].suffix.lower() == ".npz":
        found = read_npz(files)
    else:
        from actlab.data.images.parquet import read_parquet  # PyArrow is slow to import.

        found = read_parquet(files)
    if unnamed:
        names = listing(path.name for path in unnamed)
        found.notes.append(f"Skipped {counted(len(unnamed), 'file')} not named train, val or test: {names}.")
    return found


def _roles(paths: Sequence[Path]) -> dict[Path, str | None]:
    apart = len({path.parent for path in paths}) > 1
    return {path: role_of(path.stem) or (role_of(path.parent.name) if apart else None) for path in paths}


def _in_file(path: Path) -> Found:
    if path.name.lower().endswith(cifar.ARCHIVE_SUFFIXES):
        return cifar.read_archive(path)
    if path.suffix.lower() in _TABLES:
        found = read_tables([path])
        if (
            role_of(path.stem)
            and len(found.parts) == 1
            and len(list(path.parent.glob(f"*{path.suffix}"))) > 1
        ):
            found.notes.append(
                f"Only {path.name!r} is read. To use the files beside it too, give the folder."
            )
        return found
    if path.name in cifar.BATCH_NAMES:
        raise UsageError(f"{str(path)!r} is one batch of a CIFAR set. Give its folder, {str(path.parent)!r}.")
    if path.suffix.lower() in (".zip", ".7z", ".rar", ".xz", ".bz2"):
        raise UsageError(f"{str(path)!r} is an archive. Unpack it, and give the folder.")
    raise UsageError(f"Cannot read images from {str(path)!r}. {_FORMS} {TEXT_HINT}")


def _in_folder(root: Folder) -> Found:
    folders = root.descend()
    copies = [copy for folder in folders for copy in _cifar_copies(folder)]
    # A picture or two beside the data, as in a README, does not make class folders.
    has_classes = sum(bool(folder.images) for folder in folders[1:]) > 1
    if has_classes and not copies:
        return read_folders(root)
    if has_classes and copies[0].path != root.path:
        raise UsageError(
            f"{str(root.path)!r} holds both {str(copies[0].path)!r} and folders of images. "
            "Give the path of one."
        )
    # Unpacked batches are quicker to read than the archive that usually lies beside them.
    candidates = sorted(copies, key=lambda copy: (copy.path.is_file(), len(copy.path.parts))) or _tables(
        folders
    )
    if len({candidate.copy_of or candidate.path for candidate in candidates}) > 1:
        paths = listing(candidate.path for candidate in candidates)
        raise UsageError(f"{str(root.path)!r} holds several data sets: {paths}. Give the path of one.")
    if candidates:
        found = candidates[0].read()
        if candidates[0].path != root.path:
            found.notes.append(f"Read {candidates[0].path.relative_to(root.path).as_posix()!r}.")
        return found
    if root.total:
        return read_folders(root)
    if unread := root.unread_images():
        raise UsageError(
            f"Files such as {str(unread[0])!r} are of a type that is not read. Convert them to PNG."
        )
    raise UsageError(f"Found no images in {str(root.path)!r}. {_FORMS} {TEXT_HINT}")


def _cifar_copies(folder: Folder) -> list[_Candidate]:
    copies = []
    if layout := cifar.layout_of(folder.others):
        # CIFAR-100's file names are too plain to go by alone: language models have a `train.bin` too.
        whole = set(layout.files) <= set(folder.others)
        if layout.name == "cifar10" or "cifar" in words(folder.name) or (whole and not folder.images):
            copies.append(
                _Candidate(folder.path, partial(cifar.read_batches, folder.path, layout), layout.name)
            )
    for name in folder.others:
        if name.endswith(cifar.ARCHIVE_SUFFIXES) and name.startswith(("cifar-10-", "cifar-100-")):
            path, copy_of = folder.path / name, "".join(name.split("-")[:2])
            copies.append(_Candidate(path, partial(cifar.read_archive, path), copy_of))
    return copies


def _tables(folders: list[Folder]) -> list[_Candidate]:
    """Each group of parquet or `.npz` files that is one set: those in a folder, or in its parts' folders."""
    groups: dict[tuple[Path, str], list[Path]] = {}
    for folder in folders:
        home = folder.path.parent if folder is not folders[0] and role_of(folder.name) else folder.path
        for path in (folder.path / name for name in folder.others if name.lower().endswith(_TABLES)):
            groups.setdefault((home, path.suffix.lower()), []).append(path)
    candidates = []
    for (home, _), paths in groups.items():
        named = [path for path, role in _roles(paths).items() if role] or paths
        if len({stem(path.stem) for path in named}) > 1:
            candidates += [_Candidate(path, partial(read_tables, [path])) for path in named]
        else:
            candidates.append(_Candidate(home if len(groups) == 1 else paths[0], partial(read_tables, paths)))
    return candidates
