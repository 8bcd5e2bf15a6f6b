"""The vision task as the lab sees it: images, and a preset fitted to them."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from actlab.activations import Activation
from actlab.data.images import DATASETS, ImageSet, load_images, split
from actlab.errors import UsageError
from actlab.tasks.base import Options, Trial
from actlab.tasks.builtin import BuiltinTask
from actlab.tasks.devices import has_bf16
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.recipe import PRESETS, WHOLE_PASSES, Recipe, check_options, fit
from actlab.tasks.vision.trainer import Data, VisionTrainer

CIFAR10_STATISTICS = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def precision(device: str, bf16: bool | None = None) -> torch.dtype:
    """The type that activations and products have. Weights, norms and the loss are always fp32."""
    if device.startswith("cuda"):
        return torch.float16
    return torch.bfloat16 if (has_bf16(device) if bf16 is None else bf16) else torch.float32


class ImageTask(BuiltinTask):
    """What the tasks that classify images share: the data, its splits and the score."""

    name, data_sets = "vision", DATASETS
    metric, lower_is_better, margin = "accuracy", False, 0.1
    notes: list[str]

    def use_images(self, data: ImageSet, limit: int | None = None) -> None:
        """`limit` is the most training images to use of a built-in set."""
        self.data, self.limit = data, limit if data.builtin else None
        train, test = split(data, 0, "test", self.limit)
        self.counts, self.image_size = (len(train), len(test)), train.pixels.shape[1]

    def check_batch(self, batch: int) -> None:
        if batch > self.counts[0]:
            raise UsageError(f"batch={batch} is more than the {self.counts[0]:,} training images. Lower it.")

    def setup(self) -> dict[str, Any]:
        return super().setup() | {
            "data": self.data.name,
            "data_fingerprint": self.data.fingerprint,
            "train_images": self.counts[0],
            "test_images": self.counts[1],
            "image_size": self.image_size,
            "classes": len(self.data.classes),
            "flip": self.recipe.flip,
            "test_split": "drawn for each seed" if self.data.test is None else "fixed",
            "notes": [*self.data.notes, *self.notes],
        }

    def data_key(self, trial: Trial) -> Hashable:
        same_for_all_seeds = self.data.test is not None and trial.split == "test"
        return super().data_key(trial), None if same_for_all_seeds else trial.seed

    def on_device(self, trial: Trial) -> Data:
        train, test = split(self.data, trial.seed, trial.split, self.limit)
        pixels, labels, test_pixels, test_labels = (
            torch.from_numpy(np.require(array, requirements=("C", "W"))).to(trial.device)
            for array in (train.pixels, train.labels, test.pixels, test.labels)
        )
        cifar10 = self.data.builtin and self.data.name == "cifar10"
        return Data(pixels, labels, test_pixels, test_labels, CIFAR10_STATISTICS if cifar10 else None)

    def description(self) -> dict[str, Any]:
        return super().description() | {"classes": self.data.classes, "image_size": self.image_size}


class VisionTask(ImageTask):
    """A small convolutional network that classifies images: the default."""

    revision, presets, trainer = 3, PRESETS, VisionTrainer
    # Squares make larger features, which want smaller rates, so the ranges lean downwards.
    tuned = MappingProxyType({"lr": (1 / 2, 2), "head_lr": (1 / 16, 2), "bias_lr": (1 / 4, 2)})
    always_stored = """
        skip alternate sites width1 width2 width3 norm_eps norm_momentum bias_start head_scale batch epochs
        whiten_epochs lr momentum bias_lr head_lr activation_lr sgd_momentum weight_decay smoothing shift
        jitter shrink shrink_until focus flip views
    """
    check_options = staticmethod(check_options)

    def __init__(
        self,
        data: str | Path = "cifar10",
        preset: str | None = None,
        device: str = "cpu",
        image_size: int | None = None,
        flip: bool | None = None,
        bf16: bool | None = None,
    ) -> None:
        self.check({"preset": preset}, [])
        images = load_images(data, image_size)
        digits = images.builtin and images.name == "digits"
        preset = preset or ("tiny" if digits else "reference" if device.startswith("cuda") else "small")
        recipe = replace(PRESETS[preset], flip=not digits if flip is None else flip)
        self.use_images(images, recipe.images)
        recipe, self.notes = fit(recipe, self.counts[0], safe_eps=digits or not self.data.builtin)
        super().__init__(preset, recipe, device, precision(device, bf16))

    def recipe_for(self, activation: Activation, options: Options) -> Recipe:
        recipe = replace(self.recipe, **check_options(options))
        self.check_batch(recipe.batch)
        if "shrink_until" in options and not recipe.shrink:
            raise UsageError(
                "shrink_until does nothing while shrink is 0. Add an option such as shrink=0.25."
            )
        if options.get("focus") and recipe.epochs <= WHOLE_PASSES:
            raise UsageError(
                f"focus begins after {WHOLE_PASSES} epochs, and this arm has {recipe.epochs:g}. Raise epochs."
            )
        activation.require_ungated()
        if any(width % activation.expansion for width in recipe.widths):
            raise UsageError(f"{activation.name} halves the layer before it, so widths must be even.")
        return recipe

    def make_engine(self, activation: Activation, recipe: Recipe, device: str) -> VisionEngine:
        return VisionEngine(activation, recipe, len(self.data.classes), device, self.dtype)
