"""The state of one input of a run. Records hold these as `"kind:target": "digest"`.

A digest's first word stands for the content. Further words, if any, hold what only this copy has.
"""

import hashlib
import inspect
import os
import re
import time
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

UNKNOWN = "unknown"
"""The digest of an input whose state at the time of the run is not known. Nothing matches it."""
_hashed: dict[tuple[str, str], str] = {}


def short_hash(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def signature(path: str) -> str:
    """Changes whenever the file or folder does, and needs no reading."""
    try:
        found = Path(path).stat()
    except OSError:
        return "absent"
    return short_hash((found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino))


def file_digest(path: str, known: str = "") -> str:
    """The file is read only if its signature is neither that in `known` nor one seen before."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113
        return "absent"
    # A second write within one tick of the file system's clock would leave the signature as it is.
    changed = Path(path).stat().st_ctime_ns
    tick = 0.02 if changed % 10**9 else 2
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))
    key = path, signature(path)
    if known.endswith(key[1]):
        return known
    if key not in _hashed:
        from xxhash import xxh3_64  # Not at the top: a script's own environment imports this module.

        with Path(path).open("rb") as file:
            _hashed[key] = f"{hashlib.file_digest(file, xxh3_64).hexdigest()} {key[1]}"  # type: ignore[arg-type]
    return _hashed[key]


def tree_files(pattern: str) -> dict[str, os.stat_result]:
    """The files that `folder/*.suffix` matches, at any depth."""
    folder, suffix = Path(pattern).parent, Path(pattern).name[1:]
    files = (root / name for root, _, names in folder.walk(follow_symlinks=True) for name in names)
    return {str(f.relative_to(folder)): f.stat() for f in files if f.name.endswith(suffix) and f.exists()}


def _tree(pattern: str) -> str:
    """Three words: the names and sizes, which copy of the folder this is, and the times."""
    files = sorted(tree_files(pattern).items())
    sizes = [(name, found.st_size) for name, found in files]
    times = [(found.st_mtime_ns, found.st_ctime_ns) for _, found in files]
    return f"{short_hash(sizes)} {Path(pattern).parent.stat().st_ino if files else 0} {short_hash(times)}"


def _listing(folder: str) -> str:
    names = [entry.name for entry in Path(folder).glob("[!.]*")]
    return short_hash(sorted(set(names) - {"__pycache__", "runs"}))


@cache
def installed_packages(folders: str) -> dict[str, str]:
    """Importable name -> a hash of the checksums that the installer recorded for the files under it.

    `folders` are those of another environment, written as in PYTHONPATH, or empty for this one.
    """
    from importlib.metadata import distributions

    packages: dict[str, str] = {}
    for distribution in distributions(path=folders.split(os.pathsep)) if folders else distributions():
        lines = re.findall(
            r"^((\w+)(?:/|\.py|\.cp).*,sha256=.*)$", distribution.read_text("RECORD") or "", re.M
        )
        digest = short_hash(sorted(lines))
        packages |= {name: packages.get(name, "") + digest for name in {name for _, name in lines}}
    return packages


def _script(path: str) -> str:
    """For the running script, only the lines above the statement that it is in: the rest has not run."""
    frames = [each for each in inspect.stack(0) if each.frame.f_globals is each.frame.f_locals]
    line = next((each.lineno for each in frames if str(Path(each.filename).absolute()) == path), 0)
    return short_hash(Path(path).read_bytes().splitlines()[: line - 1]) if line else UNKNOWN


def digest(kind: str, target: str, known: str = "") -> str:
    match kind:
        case "file":
            return file_digest(target, known)
        case "files":
            return _tree(target)
        case "folder":
            return _listing(target)
        case "path":
            return "present" if os.path.exists(target) else "absent"  # noqa: PTH110
        case "script":
            return _script(target)
        case "variable":
            return short_hash(os.environ.get(target))
        case "packages":
            names, _, folders = target.partition(" in ")
            return short_hash([installed_packages(folders).get(name) for name in names.split(",")])
    return UNKNOWN


def content(digest: str) -> str:
    return digest.partition(" ")[0]


def conflict(inputs: Mapping[str, str], others: Mapping[str, str]) -> str | None:
    """An input that two runs saw in different states. Packages may differ, as they do between machines."""
    for name in inputs:
        if inputs[name] != others.get(name, inputs[name]) and not name.startswith("packages:"):
            ours, theirs = inputs[name].split(), others[name].split()
            if ours[0] != theirs[0] or (name.startswith("files:") and ours[1] == theirs[1]):
                return name
    return None


def describe(names: Iterable[str]) -> str:
    """Inputs in words, for a message."""
    words = {"packages": "an installed package", "metric": "the metric", "cwd": "the working folder"}
    found = sorted({words.get(name.partition(":")[0]) or name.partition(":")[2] for name in names})
    return ", ".join(found[:3]) + ", ..." * (len(found) > 3)
