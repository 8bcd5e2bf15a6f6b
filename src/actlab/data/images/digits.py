"""scikit-learn's copy of the UCI handwritten digits."""

from importlib.metadata import distribution

import numpy as np
from PIL import Image

from actlab.data.images.order import in_canonical_order
from actlab.data.images.sets import Images
from actlab.data.images.splits import stratified_prefix

TRAINING_IMAGES = 1400


def read_digits(size: int) -> tuple[Images, Images]:
    # Importing scikit-learn takes about a second; its data file is all that is needed.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",", dtype=np.int64)
    grey = np.rint(rows[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8)
    # Ordered before scaling, so that the test part is the same at every size.
    small, _ = in_canonical_order(Images(grey, rows[:, 64]))
    scaled = np.stack(
        [np.asarray(Image.fromarray(g).resize((size, size), Image.Resampling.BILINEAR)) for g in small.pixels]
    )
    images = Images(np.repeat(scaled[..., None], 3, axis=-1), small.labels)
    train = stratified_prefix(images.labels, TRAINING_IMAGES)
    return images.take(train), images.take(~train)
