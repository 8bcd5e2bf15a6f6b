"""Recognises the named sets by their content, whatever form they came in."""

import numpy as np

from actlab.data.images.sets import ImageSet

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


def recognise(data: ImageSet) -> str | None:
    """The name of the set, if it is one of the three at 32 x 32 pixels."""
    return FINGERPRINTS.get(data.fingerprint) or ("cifar100" if _is_cifar100(data) else None)


def _is_cifar100(data: ImageSet) -> bool:
    """By its means, its even classes and their names, of which a few may be spelt another way."""
    if data.test is None or (len(data.train), len(data.test), len(data.classes)) != (*CIFAR_COUNTS, 100):
        return False
    pairs = enumerate(zip(data.classes, CLASSES["cifar100"], strict=True))
    if sum(name == real or (name.isdecimal() and int(name) == number) for number, (name, real) in pairs) < 90:
        return False
    for part, published in zip((data.train, data.test), CIFAR100_MEANS, strict=True):
        means = part.pixels.sum(axis=0, dtype=np.uint32).mean(axis=(0, 1)) / len(part) / 255
        if np.ptp(np.bincount(part.labels, minlength=100)) or np.abs(means - published).max() > 1e-8:
            return False
    return True
