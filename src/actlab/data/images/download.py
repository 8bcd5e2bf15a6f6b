"""Fetches a CIFAR set once, and keeps it decoded so that later runs start at once."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from actlab.data.images.known import CIFAR_SIZE
from actlab.data.images.locate import locate
from actlab.errors import UsageError

STALL_SECONDS = 30


@dataclass(frozen=True)
class File:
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
    return (
        Path(os.environ.get("ACTLAB_CACHE") or user_cache_path("actlab")).expanduser()
        / "data"
        / f"{name}.npz"
    )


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
                _store(_download(name, work), work / target.name)
                (work / target.name).replace(target)
                shutil.rmtree(work)
    except OSError as error:
        raise UsageError(
            f"Cannot store {name} in {str(target.parent)!r}: {error.strerror or error}. "
            "Set ACTLAB_CACHE to a folder that you can write to, with 400 MB free."
        ) from error
    return target


def _download(name: str, work: Path) -> Path:
    """The folder of the first source whose files all pass their checksums. Files that passed before stay."""
    import pooch
    import requests

    failures = []
    for number, files in enumerate(sources(name)):
        folder = work / f"source{number}"
        names = [file.url.rsplit("/", 1)[1] for file in files]
        for left in folder.glob("*"):
            if left.name not in names:  # Half a file, from a process that was killed.
                left.unlink()
        downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**15, timeout=STALL_SECONDS)
        try:
            for file, file_name in zip(files, names, strict=True):
                pooch.retrieve(file.url, file.checksum, file_name, folder, downloader=downloader)
            return folder if len(files) > 1 else folder / names[0]
        except requests.HTTPError as error:
            reason = str(error).split(" for url")[0]
        except requests.exceptions.SSLError:
            reason = "its certificate is not trusted"
        except requests.exceptions.ChunkedEncodingError:
            reason = "the download was cut off"
        except requests.RequestException as error:
            reason = f"nothing came for {STALL_SECONDS} s" if "timed out" in str(error) else "no connection"
        except ValueError:
            reason = "the file failed its checksum"
        failures.append(f"{file.url}: {reason}")
        print(f"Could not download {failures[-1]}.", file=sys.stderr)
    tried = "".join(f"\n  {failure}" for failure in failures)
    raise UsageError(
        f"Could not download {name}. Give a copy that you have with --data PATH, or use --quick, "
        f"which needs no network. Tried:{tried}"
    )


def _store(source: Path, path: Path) -> None:
    parts = locate(source).parts
    train, test = parts["train"], parts["test"]
    try:
        with path.open("wb") as file:
            np.savez(
                file,
                x_train=train.read(CIFAR_SIZE),
                y_train=train.labels,
                x_test=test.read(CIFAR_SIZE),
                y_test=test.labels,
            )
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise
