"""The one order of a set of images, whatever order they were stored in."""

from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from actlab.data.images.sets import Images


def in_canonical_order(images: Images) -> tuple[Images, NDArray[np.bytes_]]:
    """The images sorted by the hash of their pixels, which shuffles them, and those hashes.

    The given pixels are used up: they are sorted in place, so that a large set is never held twice.
    """
    pixels = np.ascontiguousarray(images.pixels)
    hashes = np.array([sha256(image).digest() for image in pixels], "S32")
    order = np.lexsort((images.labels, hashes))
    source = order.tolist()
    for start in range(len(source)):
        if source[start] != start:
            first, row = pixels[start].copy(), start
            while (following := source[row]) != start:
                pixels[row], source[row], row = pixels[following], row, following
            pixels[row], source[row] = first, row
    return Images(pixels, images.labels[order]), hashes[order]


def fingerprint(*parts: tuple[Images, NDArray[np.bytes_]]) -> str:
    """A hash of ordered parts: their pixels, their labels and where each part ends."""
    whole = sha256()
    for images, hashes in parts:
        whole.update(len(images).to_bytes(8, "little"))
        whole.update(hashes.tobytes())
        whole.update(images.labels.astype("<i8").tobytes())
    return whole.hexdigest()[:16]
