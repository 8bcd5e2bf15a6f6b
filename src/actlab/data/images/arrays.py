"""Arrays in an `.npz` file, read a slice at a time and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from actlab.data.images import limits
from actlab.errors import UsageError

_SLICE_BYTES = 2**24


@dataclass(frozen=True)
class Stored:
    """One array of an `.npz` file, known by its header alone."""

    path: Path
    key: str
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.key!r} in {str(self.path)!r}"

    def check(self) -> None:
        if self.dtype.hasobject:
            raise UsageError(
                f"{self} holds pickled objects, which are never loaded. Save it as numbers or strings: "
                "np.stack for images of one size, .astype(str) for names."
            )
        limits.check_count(self.shape[0] if self.shape else 0)

    def whole(self) -> NDArray[Any]:
        self.check()
        if math.prod(self.shape) * self.dtype.itemsize > limits.MOST_BYTES:
            raise UsageError(f"{self} is over the limit of {limits.MOST_BYTES / 2**30:g} GiB. Use a subset.")
        with _opened(self.path) as archive, archive.open(f"{self.key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    def slices(self) -> Iterator[NDArray[Any]]:
        """The array in runs of rows, so that a file larger than memory can still be scaled down."""
        self.check()
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        step = max(1, _SLICE_BYTES // row_bytes)
        starts = range(0, self.shape[0], step)
        if self.fortran:
            whole = self.whole()
            yield from (whole[start : start + step] for start in starts)
            return
        with _opened(self.path) as archive, archive.open(f"{self.key}.npy") as file:
            _header(file)
            for start in starts:
                rows = min(step, self.shape[0] - start)
                yield np.frombuffer(file.read(rows * row_bytes), self.dtype).reshape(rows, *self.shape[1:])


def stored_arrays(path: Path) -> list[Stored]:
    arrays = []
    with _opened(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as file:
                    arrays.append(Stored(path, name.removesuffix(".npy"), *_header(file)))
    return arrays


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first_version = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if first_version else npy.read_array_header_2_0(file)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UsageError(f"Cannot read {str(path)!r} as .npz ({error}). Save or copy it again.") from error
