"""A trained network on disk: a plain state dict, and beside it a description in JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from actlab.activations import Activation, names, resolve
from actlab.errors import UsageError, missing_path
from actlab.tasks.vision.network import Network
from actlab.tasks.vision.recipe import Recipe

WEIGHTS = "weights.pt"
DESCRIPTION = "weights.meta"  # not *.json, which in a results folder means a run
FORMAT = 1
_SHAPE = ("skip", "alternate", "width1", "width2", "width3", "norm_eps")


def save(
    folder: Path, network: Network, activation: Activation, recipe: Recipe, classes: Sequence[str], image_size: int
) -> None:
    description = {
        "format": FORMAT,
        "activation": activation.name,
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
