"""Labelled images, from wherever users keep them."""

from actlab.data.images.load import load_images
from actlab.data.images.names import DATASETS
from actlab.data.images.pixels import read_image
from actlab.data.images.sets import Images, ImageSet
from actlab.data.images.splits import split

__all__ = ["DATASETS", "ImageSet", "Images", "load_images", "read_image", "split"]
