"""From a name or a path to an `ImageSet`."""

from pathlib import Path

import numpy as np

from actlab.tasks.vision.data.digits import read_digits
from actlab.tasks.vision.data.order import fingerprint, in_canonical_order
from actlab.tasks.vision.data.sets import Images, ImageSet


def _batches(files: list[Path]) -> Images:
    rows = np.concatenate([np.fromfile(file, np.uint8).reshape(-1, 3073) for file in files])
    return Images(rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0].astype(np.int64))


def load_images(source: str | Path, image_size: int | None = None) -> ImageSet:
    if source == "digits":
        name, classes, parts = "digits", tuple("0123456789"), read_digits(image_size or 32)
    else:
        folder = Path(source)
        name, classes = "cifar10", tuple((folder / "batches.meta.txt").read_text().split())
        parts = _batches(sorted(folder.glob("data_batch_?.bin"))), _batches([folder / "test_batch.bin"])
    train, test = map(in_canonical_order, parts)
    return ImageSet(name, classes, train[0], test[0], fingerprint(train, test), builtin=True)
