"""Which images a run trains on, and which it is scored on."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from actlab.data.images.dataset import Images, ImageSet
from actlab.errors import UsageError, unknown

HELD_OUT_SHARE = 0.2
MOST_TEST_IMAGES = 10_000
MOST_VALIDATION_IMAGES = 5_000


def split(
    data: ImageSet, seed: int, which: Literal["validation", "test"], limit: int | None = None
) -> tuple[Images, Images]:
    """The images to train on and the images to score on. Their counts never depend on the seed.

    The validation images are the same for every seed, and no seed's test draws from them, so tuning is
    never scored on a test image. `limit` keeps a stratified subset of that many training images.
    """
    if which not in ("validation", "test"):
        raise unknown("split", which, ["validation", "test"])
    if limit is not None and limit < 1:
        raise UsageError(f"The number of training images must be at least 1, not {limit}.")
    labels = data.train.labels
    sizes = np.bincount(labels)
    none = np.zeros_like(sizes)
    test_sizes = _share(sizes, MOST_TEST_IMAGES) if data.test is None else none
    validation_sizes = _share(sizes - test_sizes, MOST_VALIDATION_IMAGES)

    # Taken from the end, since `limit` takes from the start.
    validation = (_rank_in_class(labels[::-1]) < validation_sizes[labels[::-1]])[::-1]
    # Unlike a Generator's methods, this raw stream is the same in every NumPy release.
    shuffled = np.argsort(np.random.PCG64(seed % 2**64).random_raw(len(labels)), kind="stable")
    shuffled = shuffled[~validation[shuffled]]
    test = np.zeros(len(labels), bool)
    test[shuffled] = _rank_in_class(labels[shuffled]) < test_sizes[labels[shuffled]]

    if which == "validation":
        held_out, scored = test | validation, data.train.take(validation)
        if data.test is not None and not data.builtin:  # Only then can the training images hold copies.
            held_out |= np.isin(data.train.hashes, scored.hashes)
    else:
        held_out, scored = test, data.train.take(test) if data.test is None else data.test
    if not len(scored):
        raise UsageError(
            f"{data.name} has too few images in each class to hold out a {which} part. Add more."
        )
    kept = np.flatnonzero(~held_out)
    if limit is not None:
        kept = kept[stratified_prefix(labels[kept], limit)]
    return data.train if len(kept) == len(labels) else data.train.take(kept), scored


def stratified_prefix(labels: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    """A mask of `count` images: the first of each class, in proportion, and one of each before a second."""
    rank = _rank_in_class(labels)
    turn = np.where(rank == 0, 0, (rank + 0.5) / np.bincount(labels)[labels])
    mask = np.zeros(len(labels), bool)
    mask[np.lexsort((labels, turn))[:count]] = True
    return mask


def _share(sizes: NDArray[np.intp], most: int) -> NDArray[np.intp]:
    """How many to hold out of classes of these sizes: at least one, but never a class's last image."""
    share = min(HELD_OUT_SHARE, most / sizes.sum())
    return np.where(sizes > 1, np.maximum(1, np.rint(share * sizes)), 0).astype(np.intp)


def _rank_in_class(labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each image, how many of its class come before it."""
    order = np.argsort(labels, kind="stable")
    grouped = labels[order]
    rank = np.empty(len(labels), np.intp)
    rank[order] = np.arange(len(labels)) - np.searchsorted(grouped, grouped)
    return rank
