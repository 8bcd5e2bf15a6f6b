"""The vision task as the lab sees it: data, a preset fitted to that data, and a run for each trial."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actlab.activations import Activation, wait_for_kernels
from actlab.errors import UsageError, unknown
from actlab.tasks.base import Options, Outcome, Trial
from actlab.tasks.devices import has_triton, precision
from actlab.tasks.memory import reusing_memory
from actlab.tasks.vision import saved, trainer
from actlab.tasks.vision.data import load_images, split
from actlab.tasks.vision.engine import Engine
from actlab.tasks.vision.graphed import GraphedEngine
from actlab.tasks.vision.recipe import OPTIONS, PRESETS, Recipe, check_options, fit

REVISION = 1
"""Part of every record's key. Raise it when a change to this package makes runs score differently."""

CIFAR10_STATISTICS = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)

# These reach a step as tensors or not at all, so arms that differ only in them share a compiled engine.
_NOT_COMPILED = ("epochs", "whiten_epochs", "lr", "bias_lr", "head_lr", "activation_lr", "weight_decay")


def make_engine(activation: Activation, recipe: Recipe, classes: int, device: str) -> Engine:
    """The fastest path that the device supports, chosen by rule so that no score depends on a timing."""
    kind = GraphedEngine if has_triton(device) else Engine
    return kind(activation, recipe, classes, device, precision(device))


class VisionTask:
    metric = "accuracy"
    lower_is_better = False
    margin: float | None = 0.1

    def __init__(
        self,
        data: str | Path = "cifar10",
        preset: str | None = None,
        device: str = "cpu",
        image_size: int | None = None,
        flip: bool | None = None,
    ) -> None:
        if preset is not None and preset not in PRESETS:
            raise unknown("preset", preset, PRESETS)
        self.data = load_images(data, image_size)
        digits = self.data.builtin and self.data.name == "digits"
        self.device_type = torch.device(device).type
        self.dtype = precision(device)
        self.preset = preset or ("tiny" if digits else "reference" if self.device_type == "cuda" else "small")
        recipe = replace(PRESETS[self.preset], flip=not digits if flip is None else flip)
        self.limit = recipe.images if self.data.builtin else None
        train, test = split(self.data, 0, "test", self.limit)
        self.counts, self.image_size = (len(train), len(test)), train.pixels.shape[1]
        self.recipe, self.notes = fit(recipe, len(train), grey_safe=digits or not self.data.builtin)
        self._engine: tuple[object, Engine] | None = None
        self._loaded: tuple[object, trainer.Data] | None = None
        self._trained: tuple[Activation, Recipe] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_loaded": None, "_trained": None}

    def setup(self) -> dict[str, Any]:
        return {
            "task": "vision",
            "revision": REVISION,
            "preset": self.preset,
            "data": self.data.name,
            "data_fingerprint": self.data.fingerprint,
            "train_images": self.counts[0],
            "test_images": self.counts[1],
            "image_size": self.image_size,
            "classes": len(self.data.classes),
            "flip": self.recipe.flip,
            "test_split": "drawn for each seed" if self.data.test is None else "fixed",
            "precision": {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}[self.dtype],
            "device_type": self.device_type,
            "notes": [*self.data.notes, *self.notes],
        }

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        recipe = self._recipe(options)
        if recipe.batch > self.counts[0]:
            raise UsageError(
                f"batch={recipe.batch} is more than the {self.counts[0]} training images. Lower it."
            )
        if any(width % activation.expansion for width in recipe.widths):
            raise UsageError(f"{activation.name} halves the layer before it, so widths must be even.")
        return {
            "formula": activation.fingerprint,
            "recipe": {name: getattr(recipe, name) for name in OPTIONS},
        }

    def space(self, options: Options) -> dict[str, tuple[float, float]]:
        """The rates that the arm leaves open. Squares want smaller ones, so the ranges lean downwards."""
        recipe = asdict(self.recipe)
        factors = {"lr": (1 / 2, 2), "head_lr": (1 / 16, 2), "bias_lr": (1 / 4, 2)}
        return {
            name: (recipe[name] * a, recipe[name] * b)
            for name, (a, b) in factors.items()
            if name not in options
        }

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        data = self._on_device(trial)
        recipe = self._recipe(options)
        recipe = replace(recipe, batch=min(recipe.batch, len(data.labels)))  # validation leaves fewer images
        with ExitStack() as stack:
            stack.enter_context(wait_for_kernels())
            stack.enter_context(torch.enable_grad())
            if trial.device == "cpu":
                stack.enter_context(reusing_memory())
            elif trial.device != "mps":
                stack.enter_context(torch.cuda.device(trial.device))
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
            outcome = trainer.run(self._engine_for(activation, recipe, trial.device), recipe, data, trial)
            if outcome.score is None and trial.diagnose:
                uncompiled = Engine(activation, recipe, len(self.data.classes), trial.device, self.dtype)
                outcome = replace(outcome, diagnosis=trainer.diagnose(uncompiled, recipe, data, trial))
        self._trained = activation, recipe
        return outcome

    def save(self, folder: Path) -> None:
        """Writes the network that the last run trained."""
        if self._engine is None or self._trained is None:
            raise RuntimeError("Nothing has been trained yet.")
        saved.save(Path(folder), self._engine[1].network, *self._trained, self.data.classes, self.image_size)

    def _recipe(self, options: Options) -> Recipe:
        return replace(self.recipe, **check_options(options))

    def _engine_for(self, activation: Activation, recipe: Recipe, device: str) -> Engine:
        key = (
            activation.fingerprint,
            device,
            [getattr(recipe, name) for name in OPTIONS if name not in _NOT_COMPILED],
        )
        if self._engine is None or self._engine[0] != key:
            self._engine = None  # frees the last arm's memory first
            self._engine = key, make_engine(activation, recipe, len(self.data.classes), device)
        return self._engine[1]

    def _on_device(self, trial: Trial) -> trainer.Data:
        same_for_all_seeds = self.data.test is not None and trial.split == "test"
        key = trial.device, trial.split, None if same_for_all_seeds else trial.seed
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = None
            train, test = split(self.data, trial.seed, trial.split, self.limit)
            pixels, labels, test_pixels, test_labels = (
                torch.from_numpy(np.require(array, requirements=("C", "W"))).to(trial.device)
                for array in (train.pixels, train.labels, test.pixels, test.labels)
            )
            statistics = CIFAR10_STATISTICS if self.data.builtin and self.data.name == "cifar10" else None
            self._loaded = key, trainer.Data(pixels, labels, test_pixels, test_labels, statistics)
        return self._loaded[1]
