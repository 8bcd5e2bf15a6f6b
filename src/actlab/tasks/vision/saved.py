"""A trained network on disk: a plain state dict, and beside it a description in JSON."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from actlab.activations import Activation, names, resolve
from actlab.errors import UsageError, missing_path
from actlab.tasks.vision.data.pixels import read_image, to_pixels
from actlab.tasks.vision.network import Network
from actlab.tasks.vision.recipe import Recipe

WEIGHTS = "weights.pt"
DESCRIPTION = "weights.meta"  # not *.json, which in a results folder means a run
FORMAT = 1
_SHAPE = ("skip", "alternate", "width1", "width2", "width3", "norm_eps")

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


def save(
    folder: Path,
    network: Network,
    activation: Activation,
    recipe: Recipe,
    classes: Sequence[str],
    image_size: int,
) -> None:
    description = {
        "format": FORMAT,
        "activation": activation.name,
        "formula": None if activation.builtin else activation.fingerprint,
        "network": {name: getattr(recipe, name) for name in _SHAPE},
        "classes": list(classes),
        "image_size": image_size,
    }
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{WEIGHTS}.partial"
    with partial.open("wb") as file:
        torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, file)
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1), encoding="utf-8")
    partial.replace(folder / WEIGHTS)


def load(folder: str | Path, activation: str | None = None) -> Classifier:
    """What `actlab train` saved in `folder`, on the CPU and in eval mode.

    Loading runs no code that the folder names. For a network trained with `file.py:function`, pass that as
    `activation`.
    """
    folder = Path(folder).expanduser()
    if not folder.exists():
        raise missing_path("folder", folder)
    if folder.name == WEIGHTS:
        folder = folder.parent
    if not ((folder / WEIGHTS).is_file() and (folder / DESCRIPTION).is_file()):
        raise UsageError(f"{str(folder)!r} needs {WEIGHTS} and {DESCRIPTION}, which `actlab train` saves.")
    description = json.loads((folder / DESCRIPTION).read_bytes())
    if description["format"] > FORMAT:
        raise UsageError(f"{str(folder)!r} was saved by a later actlab. Upgrade actlab to load it.")
    name = description["activation"]
    if activation is None and name not in names():
        raise UsageError(
            f"This network uses the activation {name!r}. Define it, or pass activation='file.py:function'."
        )
    formula = resolve(activation or name)
    if activation is None and description["formula"] not in (None, formula.fingerprint):
        raise UsageError(
            f"{name!r} has changed since this network was trained. Pass activation={name!r} to use it anyway."
        )
    network = Network(formula, Recipe(**description["network"]), len(description["classes"]))
    network.load_state_dict(torch.load(folder / WEIGHTS, map_location="cpu", weights_only=True))
    return Classifier(network, description["classes"], description["image_size"]).eval()
