"""A user's image classifier, on the vision task's data and with its flips and shifts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from actlab.activations import Activation
from actlab.data.images import DATASETS, limits, load_images
from actlab.errors import UsageError
from actlab.tasks.base import Options
from actlab.tasks.engine import Step
from actlab.tasks.model.architectures import ModelLike, Sizes, TimmModel
from actlab.tasks.model.engine import schedule
from actlab.tasks.model.network import logits_of, tried
from actlab.tasks.model.recipe import IMAGE_PRESETS, ImageRecipe, check_options
from actlab.tasks.model.task import ModelTask, ModelTrainer, architecture_of
from actlab.tasks.vision.augment import move, resize
from actlab.tasks.vision.recipe import Recipe as SamplerRecipe
from actlab.tasks.vision.sampler import batches
from actlab.tasks.vision.task import ImageTask
from actlab.tasks.vision.trainer import Data, accuracy

TIMM_SIZE = 64
"""Most timm models halve an image five times. From 32 pixels, their last stage would see a single one."""
NORM_BATCHES = 10


class ImageNetwork(nn.Module):
    """`model`, with the statistics of its training images. It gives logits shaped (count, classes)."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: nn.Module, side: int, layout: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__()
        self.model, self.side, self.layout = model, side, layout
        for parameter in (each for each in model.parameters() if each.dim() == 4):
            parameter.data = parameter.data.contiguous(memory_format=layout)
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("std", torch.ones(3))

    def normalise(self, pixels: Tensor) -> Tensor:
        """From uint8 (count, height, width, 3) to the model's input, (count, 3, side, side)."""
        images = (resize(pixels, self.side) / 255 - self.mean) / self.std
        return images.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def forward(self, images: Tensor) -> Any:
        output = self.model(images)
        return output if self.training else logits_of(output)


class ImageTrainer(ModelTrainer[ImageRecipe, Data]):
    @property
    def network(self) -> ImageNetwork:
        return self.engine.network  # type: ignore[return-value]

    def test_cost(self) -> float:
        return len(self.data.test_labels) / (3 * self.recipe.batch)

    def start(self) -> Iterator[Step]:
        data, recipe, network = self.data, self.recipe, self.network
        sample = data.pixels[: 1 + (1 << 20) // data.pixels.shape[1] ** 2]
        std, network.mean = torch.std_mean(sample.flatten(0, 2) / 255, dim=0)
        network.std = std.clamp(min=1 / 255)
        moves_of = SamplerRecipe(batch=recipe.batch, shift=recipe.shift, flip=recipe.flip)
        drawn = batches(torch.zeros_like(data.labels), moves_of, self.trial.seed)
        for rate, (indices, moves) in zip(schedule(recipe, self.steps()), drawn, strict=False):
            yield Step((network.normalise(move(data.pixels[indices], moves)), data.labels[indices]), rate)

    def score(self) -> float:
        self._refit_norms()
        parts = self.data.test_pixels.split(4 * self.recipe.batch)
        logits = torch.cat([self.engine.predict(self.network.normalise(part)) for part in parts])
        return accuracy(logits.cpu(), self.data.test_labels.cpu())

    def _refit_norms(self) -> None:
        """Measures batch norms' statistics with the final weights ("precise BN", arXiv 2105.07576).

        Running averages lag behind the weights, and after a short run still hold their starting values.
        """
        modules = self.network.train().modules()
        momenta = {m: m.momentum for m in modules if isinstance(m, _BatchNorm) and m.training}
        self.network.eval()
        for norm in momenta:
            norm.reset_running_stats()
            norm.train().momentum = None  # a plain mean over the batches
        size = self.recipe.batch
        whole = (part for part in self.data.pixels.split(size) if len(part) == size)
        for pixels in islice(whole, NORM_BATCHES if momenta else 0):
            self.engine.predict(self.network.normalise(pixels))
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum


class ImageModelTask(ImageTask, ModelTask):
    presets, trainer = IMAGE_PRESETS, ImageTrainer
    check_options = staticmethod(partial(check_options, ImageRecipe))

    def __init__(
        self,
        model: ModelLike,
        data: str | Path = "cifar10",
        preset: str | None = None,
        device: str = "cpu",
        image_size: int | None = None,
        flip: bool | None = None,
        bf16: bool | None = None,
    ) -> None:
        preset, self.architecture = self.preset_for(preset, device), architecture_of(model)
        self.side = self._default_size() if image_size is None else image_size
        # The built-in sets have no more than 32 pixels, so they are enlarged a batch at a time.
        small = data in DATASETS and self.side in limits.SIZES and self.side > limits.DEFAULT_SIZE
        self.use_images(load_images(data, limits.DEFAULT_SIZE if small else self.side))
        self.test_examples, recipe = self.counts[1], IMAGE_PRESETS[preset]
        self.notes = [f"The model sees images of {self.side} x {self.side} pixels."]
        if (batch := max(2, self.counts[0] // 3)) < recipe.batch:
            self.notes.append(
                f"Batches hold {batch:,} images, not {recipe.batch:,}, because the set is small."
            )
        recipe = replace(
            recipe,
            batch=min(batch, recipe.batch),
            shift=max(1, self.image_size // 16),
            flip=not (self.data.builtin and self.data.name == "digits") if flip is None else flip,
        )
        native = self.architecture.native_size if isinstance(self.architecture, TimmModel) else None
        hint = f" It was made for --image-size {native}." if native else " --image-size sets the side."
        super().__init__(preset, recipe, device, bf16, hint)

    def _default_size(self) -> int:
        if not isinstance(self.architecture, TimmModel):
            return limits.DEFAULT_SIZE
        with suppress(UsageError):
            tried(self.architecture, {"num_classes": 2, "image_size": TIMM_SIZE})
            return TIMM_SIZE
        return min(self.architecture.native_size, limits.SIZES[-1])

    def sizes(self, recipe: ImageRecipe) -> Sizes:
        return {"num_classes": len(self.data.classes), "image_size": self.side}

    def setup(self) -> dict[str, Any]:
        return super().setup() | {"image_size": self.side}

    def recipe_for(self, activation: Activation, options: Options) -> ImageRecipe:
        recipe = replace(self.recipe, **self.check_options(options))
        self.check_batch(recipe.batch)
        if recipe.shift >= self.image_size:
            raise UsageError(f"shift={recipe.shift} moves an image of {self.image_size} pixels out of sight.")
        steps = math.ceil(recipe.epochs * (self.counts[0] // recipe.batch))
        return replace(recipe, steps=steps or recipe.steps)

    def wrap(self, model: nn.Module, device: str) -> ImageNetwork:
        # On Apple GPUs, batch norm's gradient is wrong for channels-last maps (pytorch/pytorch#175189).
        last = self.architecture.channels_last and device != "mps"
        return ImageNetwork(model, self.side, torch.channels_last if last else torch.contiguous_format)

    def description(self) -> dict[str, Any]:
        return super().description() | {"sizes": self.sizes(self.recipe)}


class OwnImageModelTask(ImageModelTask):
    tracked = True
