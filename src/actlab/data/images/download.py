"""Fetches a CIFAR set once, and keeps it decoded so that later runs start at once."""

import hashlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from platformdirs import user_cache_path

from actlab.common.files import atomic_write
from actlab.data.images.builtin import CIFAR_SIZE
from actlab.data.images.formats import read_path
from actlab.data.messages import progress
from actlab.errors import UsageError

STALL_SECONDS = 30
PAUSES = (1, 3)
"""Seconds before each further attempt at a file."""


class File(NamedTuple):
    url: str
    checksum: str


def sources(name: str) -> list[list[File]]:
    """The files of each source, in the order to try them. Toronto's server is often very slow."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    folder, train, test, archive, archive_sum = {
        "cifar10": (
            "cifar10/resolve/0b2714987fa478483af9968de7c934580d0bb9a2/plain_text",
            "sha256:8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
            "sha256:841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
            "cifar-10-binary.tar.gz",
            "md5:c32a1d4ab5d03f1284b67883e8d87530",
        ),
        "cifar100": (
            "cifar100/resolve/aadb3af77e9048adbea6b47c21a81e47dd092ae5/cifar100",
            "sha256:694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
            "sha256:98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
            "cifar-100-binary.tar.gz",
            "md5:03b5dce01913d631647c71ecec9e9cb8",
        ),
    }[name]
    return [
        [
            File(f"{hub}/datasets/uoft-cs/{folder}/train-00000-of-00001.parquet", train),
            File(f"{hub}/datasets/uoft-cs/{folder}/test-00000-of-00001.parquet", test),
        ],
        [File(f"https://www.cs.toronto.edu/~kriz/{archive}", archive_sum)],
    ]


def cached_path(name: str) -> Path:
    cache = Path(os.environ.get("ACTLAB_CACHE") or user_cache_path("actlab")).expanduser()
    return cache / "data" / f"{name}.npz"


def fetch(name: str) -> Path:
    """The set as an `.npz` file in the cache, downloaded first if it is not there."""
    target = cached_path(name)
    if target.exists():
        return target
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():  # Another process may have fetched it while this one waited.
                work = target.with_suffix(".download")
                splits = read_path(_download(name, work)).splits
                arrays = {f"x_{key}": split.decode(CIFAR_SIZE) for key, split in splits.items()}
                arrays |= {f"y_{key}": split.labels for key, split in splits.items()}
                with atomic_write(target) as draft, draft.open("wb") as file:
                    np.savez(file, **arrays)  # type: ignore[arg-type]
                shutil.rmtree(work)
    except OSError as error:
        raise UsageError(
            f"Cannot store {name} in {str(target.parent)!r}: {error.strerror or error}. "
            "Set ACTLAB_CACHE to a folder that you can write to, with 400 MB free."
        ) from error
    return target


def _download(name: str, work: Path) -> Path:
    """The folder of the first source whose files all pass their checksums. Files that passed before stay."""
    failures = ""
    for number, files in enumerate(sources(name)):
        folder = work / f"source{number}"
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            if reason := _retrieve(file, folder / file.url.rpartition("/")[2]):
                failures += f"\n  {file.url}: {reason}"
                print(f"Could not download {file.url}: {reason}.", file=sys.stderr)
                break
        else:
            return folder
    raise UsageError(
        f"Could not download {name}. Give a copy that you have with --data PATH, or use --quick, "
        f"which needs no network. Tried:{failures}"
    )


def _retrieve(file: File, path: Path) -> str | None:
    """Downloads to `path`, or says why it could not. A download that breaks off goes on where it stopped."""
    import requests  # Slow to import.

    if path.exists():
        return None
    print(f"Downloading {file.url}", file=sys.stderr)
    part, pauses = path.with_suffix(".part"), iter(PAUSES)
    part.write_bytes(b"")
    while True:
        have = part.stat().st_size
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        try:
            with requests.get(file.url, headers=headers, stream=True, timeout=STALL_SECONDS) as reply:
                reply.raise_for_status()
                kept = have if reply.status_code == 206 else 0  # A server may ignore the range.
                total = kept + int(reply.headers.get("Content-Length", -kept))
                with part.open("ab" if kept else "wb") as out, progress(path.name, total, kept) as advance:
                    for chunk in reply.iter_content(2**15):
                        advance(out.write(chunk))
            break
        except requests.HTTPError:
            reason, again = (
                f"{reply.status_code} {reply.reason}",
                reply.status_code in (429, *range(500, 600)),
            )
        except requests.exceptions.SSLError as error:
            again = "CERTIFICATE" not in str(error)
            reason = "the download was cut off" if again else "its certificate is not trusted"
        except requests.exceptions.ChunkedEncodingError:
            reason, again = "the download was cut off", True
        except requests.RequestException as error:
            reason = f"nothing came for {STALL_SECONDS} s" if "timed out" in str(error) else "no connection"
            again = True
        if not again or (pause := next(pauses, None)) is None:
            part.unlink()
            return reason
        print(f"Trying again: {reason}.", file=sys.stderr)
        time.sleep(pause)
    algorithm, _, expected = file.checksum.partition(":")
    if hashlib.new(algorithm, part.read_bytes(), usedforsecurity=False).hexdigest() != expected:
        part.unlink()
        return "the file failed its checksum"
    part.replace(path)
    return None
