"""Labelled images, from wherever users keep them."""

from actlab.tasks.vision.data.load import load_images
from actlab.tasks.vision.data.names import DATASETS
from actlab.tasks.vision.data.pixels import read_image
from actlab.tasks.vision.data.sets import Images, ImageSet
from actlab.tasks.vision.data.splits import split

__all__ = ["DATASETS", "ImageSet", "Images", "load_images", "read_image", "split"]
