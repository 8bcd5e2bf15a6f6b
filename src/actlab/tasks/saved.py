"""A trained network on disk: a plain state dict, and beside it a description in JSON."""

import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from actlab.activations import Activation, ActivationLike, restore
from actlab.common.files import atomic_write
from actlab.errors import UsageError, missing_path

WEIGHTS = "weights.pt"
DESCRIPTION = "weights.meta"  # not *.json, which in a results folder means a run
FORMAT = 1
_BUILDERS = {"vision": "actlab.tasks.vision.classifier", "text": "actlab.tasks.text.model"}


def save(folder: Path, network: nn.Module, activation: Activation, description: dict[str, Any]) -> None:
    formula = None if activation.builtin else activation.fingerprint
    description = {"format": FORMAT, "activation": activation.name, "formula": formula, **description}
    state = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    # Neither file is replaced until both are written.
    with atomic_write(folder / WEIGHTS) as weights, atomic_write(folder / DESCRIPTION) as meta:
        with weights.open("wb") as file:
            torch.save(state, file)
        meta.write_text(json.dumps(description, indent=1), encoding="utf-8")


def load(
    folder: str | Path,
    activation: ActivationLike | None = None,
    model: str | Callable[..., nn.Module] | None = None,
) -> Any:
    """What `actlab train` saved in `folder`, on the CPU and in eval mode: a classifier or a language model.

    Loading runs no code that the folder names. If the activation or the model was given as
    `file.py:function`, pass that again as `activation` or `model`.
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
    formula = restore(description["activation"], description["formula"], activation)
    if description["task"] == "model":
        loaded = import_module("actlab.tasks.model.trained").build(formula, description, model)
    elif model is not None:
        raise UsageError(f"{str(folder)!r} holds one of actlab's own networks. Leave model= out.")
    else:
        loaded = import_module(_BUILDERS[description["task"]]).build(formula, description)
    loaded.network.load_state_dict(torch.load(folder / WEIGHTS, map_location="cpu", weights_only=True))
    return loaded.eval()
