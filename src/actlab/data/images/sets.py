"""A labelled image set in memory."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class ImageSet:
    """Images in a shuffled order that depends on content alone, so every form of a set trains alike."""

    name: str
    """`digits`, `cifar10` or `cifar100` when the content is that set, in any form; else the path's name."""
    classes: tuple[str, ...]
    train: Images
    test: Images | None
    """None when the source has no test part: one is then drawn for each seed."""
    fingerprint: str
    """A hash of the pixels and labels."""
    builtin: bool
    """Whether the content is one of the three named sets."""
    notes: tuple[str, ...] = ()
    """What was skipped or decided for the user, as sentences to show with the result."""
