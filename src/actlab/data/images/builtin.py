"""The sets that go by name, and how to recognise them by content."""

from importlib.metadata import distribution

import numpy as np

from actlab.data.images.dataset import Images, fingerprint
from actlab.data.images.pixels import resized
from actlab.data.images.splits import stratified_prefix

DATASETS = {
    "digits": "scikit-learn's handwritten digits: 1,400 for training and 397 for the test, no download",
    "cifar10": "CIFAR-10: 50,000 training and 10,000 test photos in 10 classes, downloaded once",
    "cifar100": "CIFAR-100: 50,000 training and 10,000 test photos in 100 classes, downloaded once",
}
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
    can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion
    lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree
    pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea
    seal shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table
    tank telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman
    worm
"""
CLASSES = {
    "digits": tuple("0123456789"),
    "cifar10": tuple(_CIFAR10.split()),
    "cifar100": tuple(_CIFAR100.split()),
}
CIFAR_COUNTS = (50_000, 10_000)
CIFAR_SIZE = 32

FINGERPRINTS = {"a0b10f655c6956b6": "cifar10", "70b26f9f9a41664d": "digits"}
# The widely published channel means of CIFAR-100's training and test images.
CIFAR100_MEANS = (
    (0.5070751592371323, 0.48654887331495095, 0.4409178433670343),
    (0.5088964127604166, 0.48739301317401956, 0.44194221124387256),
)


def read_digits(size: int) -> list[Images]:
    """The training and test images of the UCI handwritten digits."""
    # Importing scikit-learn takes about a second; its data file is all that is needed.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",", dtype=np.int64)
    grey = np.rint(rows[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    small = Images(grey, rows[:, 64]).sort()  # Before scaling, so that the test is the same at every size.
    images, train = Images(resized(small.pixels, size), small.labels), stratified_prefix(small.labels, 1400)
    return [images.take(train).sort(), images.take(~train).sort()]


def recognise(classes: tuple[str, ...], splits: list[Images]) -> str | None:
    """The name of the set, if it is one of the three at 32 x 32 pixels.

    CIFAR-100 is known by its means, its even classes and their names, a few of which may be spelt otherwise.
    """
    if name := FINGERPRINTS.get(fingerprint(*splits)):
        return name
    if (*map(len, splits), len(classes)) != (*CIFAR_COUNTS, 100):
        return None
    pairs = enumerate(zip(classes, CLASSES["cifar100"], strict=True))
    if sum(name == real or (name.isdecimal() and int(name) == number) for number, (name, real) in pairs) < 90:
        return None
    for images, published in zip(splits, CIFAR100_MEANS, strict=True):
        means = images.pixels.sum(axis=0, dtype=np.uint32).mean(axis=(0, 1)) / len(images) / 255
        if np.ptp(np.bincount(images.labels, minlength=100)) or np.abs(means - published).max() > 1e-8:
            return None
    return "cifar100"
