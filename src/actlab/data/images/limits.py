"""How much fits. A set is held whole in memory, so these are checked before any image is decoded."""

from actlab.errors import UsageError

MOST_IMAGES = 2_000_000
MOST_BYTES = 8 * 2**30
MOST_PACKED_BYTES = 2 * 2**30
"""Of a whole tar file, or one file in a zip: these are held in memory."""
SIZES = range(9, 513)
"""Whitening and three pools bring the smallest down to one pixel."""
DEFAULT_SIZE = 32


def check_count(count: int) -> None:
    if count > MOST_IMAGES:
        raise UsageError(f"The data has more than {MOST_IMAGES:,} images, which is the limit. Use a subset.")


def check_memory(count: int, size: int) -> None:
    check_count(count)
    needed = count * size * size * 3
    if needed > MOST_BYTES:
        fits = int((MOST_BYTES / count / 3) ** 0.5)
        raise UsageError(
            f"{count:,} images of {size} x {size} pixels need {needed / 2**30:.1f} GiB, and the limit is "
            f"{MOST_BYTES / 2**30:g} GiB. Use --image-size {fits} or less, or fewer images."
        )
