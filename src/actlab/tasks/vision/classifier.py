"""A trained vision network, ready for use."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from actlab.activations import Activation
from actlab.data.images.pixels import read_image, to_pixels
from actlab.errors import UsageError, missing_path
from actlab.tasks.vision.network import Network
from actlab.tasks.vision.recipe import Recipe

Picture = str | Path | Image.Image | np.ndarray


class Classifier(nn.Module):
    """A trained network with its preprocessing and its class names. Calling it calls the network."""

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        super().__init__()
        self.network, self.classes, self.image_size = network, list(classes), image_size

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def preprocess(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Files, Pillow images or uint8 arrays (height, width[, channels]) as a batch for the network."""
        pixels = np.stack([self._pixels(image) for image in _listed(images)])
        return self.network.normalise(torch.from_numpy(pixels).to(self.network.mean.device))

    @torch.no_grad()
    def predict(self, images: Picture | Iterable[Picture]) -> list[str]:
        """The class of each image, from one view of it."""
        listed = _listed(images)
        parts = (self.preprocess(listed[start : start + 256]) for start in range(0, len(listed), 256))
        return [self.classes[index] for part in parts for index in self(part).argmax(dim=1).tolist()]

    def _pixels(self, image: Picture) -> np.ndarray:
        if isinstance(image, str | Path):
            if not Path(image).is_file():
                raise missing_path("image file", Path(image))
            return read_image(image, self.image_size)
        if isinstance(image, Image.Image):
            return to_pixels(ImageOps.exif_transpose(image), self.image_size)
        array = np.asarray(image)
        if array.dtype != np.uint8 or not _is_one_image(array):
            raise UsageError(
                f"An image array must be uint8 and shaped (height, width[, channels]), "
                f"not {array.dtype} {array.shape}."
            )
        return to_pixels(
            Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array), self.image_size
        )


def _is_one_image(array: np.ndarray) -> bool:
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


def _listed(images: Picture | Iterable[Picture]) -> list[Picture]:
    if isinstance(images, Tensor):
        images = images.numpy(force=True)
    if isinstance(images, str | Path | Image.Image) or (
        isinstance(images, np.ndarray) and _is_one_image(images)
    ):
        return [images]
    return list(images)


def build(activation: Activation, description: dict[str, Any]) -> Classifier:
    classes = description["classes"]
    network = Network(activation, Recipe(**description["recipe"]), len(classes))
    return Classifier(network, classes, description["image_size"])
