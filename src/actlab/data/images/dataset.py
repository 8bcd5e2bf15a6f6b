"""A decoded image set, in an order that depends on its content alone."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Images:
    pixels: NDArray[np.uint8]
    """(count, size, size, 3). Grey images have three equal channels."""
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, which: NDArray[np.intp] | NDArray[np.bool_]) -> "Images":
        """A copy of the images at these positions, or under this mask."""
        return Images(np.ascontiguousarray(self.pixels[which]), self.labels[which])

    @cached_property
    def hashes(self) -> NDArray[np.bytes_]:
        """The SHA-256 of each image's pixels."""
        return np.array([sha256(image).digest() for image in self.pixels], "S32")

    def sort(self) -> "Images":
        """Sorts by hash, which shuffles. Works in place, so that a large set is never held twice."""
        order = np.lexsort((self.labels, self.hashes))
        for array in (self.labels, self.hashes):
            array[:] = array[order]
        pixels, source = self.pixels, order.tolist()
        for start in range(len(source)):  # Follows each cycle of the permutation.
            if source[start] != start:
                first, row = pixels[start].copy(), start
                while (following := source[row]) != start:
                    pixels[row], source[row], row = pixels[following], row, following
                pixels[row], source[row] = first, row
        return self


@dataclass(frozen=True)
class ImageSet:
    name: str
    """`digits`, `cifar10` or `cifar100` when the content is that set, in any form; else the path's name."""
    classes: tuple[str, ...]
    train: Images
    test: Images | None
    """None when the source has no test split: one is then drawn for each seed."""
    fingerprint: str
    builtin: bool
    """Whether the content is one of the three named sets."""
    notes: tuple[str, ...] = ()
    """What was skipped or decided for the user, as sentences to show with the result."""


def fingerprint(*splits: Images) -> str:
    """A hash of the pixels, the labels and each split's length. Stored runs are keyed by it."""
    whole = sha256()
    for images in splits:
        whole.update(len(images).to_bytes(8, "little"))
        whole.update(images.hashes.tobytes() + images.labels.astype("<i8").tobytes())
    return whole.hexdigest()[:16]
