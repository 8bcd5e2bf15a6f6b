"""One run of the vision recipe: whitening, augmented batches, and a test over several views."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from actlab.tasks.engine import Arguments
from actlab.tasks.trainer import Diverged, Trainer
from actlab.tasks.vision.augment import jitter, resize, sides, views
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.network import Norm
from actlab.tasks.vision.optimiser import schedule
from actlab.tasks.vision.recipe import Recipe
from actlab.tasks.vision.sampler import batches

WHITENING_PIXELS = 5000 * 32 * 32


@dataclass(frozen=True)
class Data:
    """Raw images on the device."""

    pixels: Tensor
    labels: Tensor
    test_pixels: Tensor
    test_labels: Tensor
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Each channel's mean and SD, where they are part of the recipe; else they are measured."""


class VisionTrainer(Trainer[VisionEngine, Recipe, Data]):
    def steps(self) -> int:
        return max(1, self._steps_in(self.recipe.epochs))

    def _steps_in(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.trial.budget * (len(self.data.labels) // self.recipe.batch), 6))

    def test_cost(self) -> float:
        return len(self.data.test_labels) * len(views(self.recipe)) / (3 * self.recipe.batch)

    def start(self) -> Iterator[Arguments]:
        small, middle, whole = sides(self.data.pixels.shape[1], self.recipe)
        early = round(self.recipe.shrink_until * self.steps())
        for step, (pixels, *rest) in enumerate(self._start_whole()):
            yield resize(pixels, small if step < early // 2 else middle if step < early else whole), *rest

    def examples(self) -> list[Arguments]:
        pixels, *rest = next(self._start_whole())
        return [(resize(pixels, side), *rest) for side in sorted(set(sides(pixels.shape[1], self.recipe)))]

    def _start_whole(self) -> Iterator[Arguments]:
        network, data, device = self.engine.network, self.data, self.engine.device
        generator = torch.Generator(device).manual_seed(self.trial.seed)
        sample = data.pixels[: max(1, WHITENING_PIXELS // data.pixels.shape[1] ** 2)]
        if data.statistics:
            mean, std = torch.tensor(data.statistics)
        else:
            std, mean = torch.std_mean(sample.flatten(0, 2).T.contiguous() / 255, dim=1)
        network.reset(generator, sample, mean, std.clamp(min=1 / 255))
        whiten_steps = self._steps_in(self.recipe.whiten_epochs)
        rates = schedule(self.recipe, self.steps(), whiten_steps).to(device)
        self._losses = torch.zeros(len(data.labels), device=device)
        drawn = batches(self._losses, self.recipe, generator)
        for step in range(len(rates)):
            # Saves the largest input gradient. A graph is captured at step 0, and relies on the zero rate.
            network.whiten.bias.requires_grad_(step == 0 or step < whiten_steps)
            indices, moves = next(drawn)
            self._indices = indices
            pixels = jitter(data.pixels.index_select(0, indices), self.recipe.jitter, generator)
            yield pixels, moves, data.labels[indices], rates[step]

    def heed(self, details: Tensor) -> None:
        if self.recipe.focus:
            self._losses[self._indices] = details

    def score(self) -> float:
        engine, recipe = self.engine, self.recipe
        for module in engine.network.modules():
            if isinstance(module, Norm):
                module.forget_start(self.steps())
        batch = min(recipe.batch, 500) if engine.device == "cpu" else recipe.batch
        parts = self.data.test_pixels.split(batch)
        logits = torch.zeros((), device=engine.device)
        for move, weight in views(recipe):
            moves = torch.tensor(move, device=engine.device).expand(batch, 3)
            logits = logits + weight * torch.cat([engine.predict(part, moves[: len(part)]) for part in parts])
        return accuracy(logits.cpu(), self.data.test_labels.cpu())


def accuracy(logits: Tensor, labels: Tensor) -> float:
    """In percent. Raises Diverged for a network that has no usable output."""
    finite = logits.isfinite().all(dim=1)
    if finite.float().mean() < 0.99:
        raise Diverged("non-finite output on the test images")
    guesses = logits.argmax(dim=1)
    other_guesses, other_labels = (len(x) - int(x.bincount().max()) for x in (guesses, labels))
    if other_guesses < 0.02 * other_labels:
        raise Diverged("constant prediction on the test images")
    return 100 * int(((guesses == labels) & finite).sum()) / len(labels)
