"""Labelled images: a path becomes a `Source` of files, a format reads a `RawDataset`, and that is decoded."""

from actlab.data.images.builtin import DATASETS
from actlab.data.images.dataset import Images, ImageSet
from actlab.data.images.load import load_images
from actlab.data.images.pixels import read_image
from actlab.data.images.splits import split

__all__ = ["DATASETS", "ImageSet", "Images", "load_images", "read_image", "split"]
