"""One run of the vision recipe: whitening, augmented batches, and a test over several views."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from actlab.tasks.engine import Step
from actlab.tasks.seeds import stream
from actlab.tasks.trainer import Diverged, Trainer
from actlab.tasks.vision.augment import sides, views
from actlab.tasks.vision.engine import Stage, VisionEngine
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
        passes = 1 + (len(views(self.recipe)) - 1) * self.recipe.views_share
        return len(self.data.test_labels) * passes / (3 * self.recipe.batch)

    def _ends(self) -> list[int]:
        """The step at which each of `Network.parts` stops training."""
        shares = max(self.recipe.freeze1, self.recipe.freeze2), self.recipe.freeze2, 0
        return [max(1, round((1 - share) * self.steps())) for share in shares]

    def stage_of_each_step(self) -> list[Stage]:
        recipe, ends = self.recipe, self._ends()
        small, middle, whole = sides(self.data.pixels.shape[1], recipe)
        early = round(recipe.shrink_until * ends[-1])
        whiten_steps = min(self._steps_in(recipe.whiten_epochs), ends[0])
        return [
            Stage(
                side=small if step < early // 2 else middle if step < early else whole,
                jitter=bool(recipe.jitter),
                whitening=step < whiten_steps,
                frozen=(step >= ends[0]) + (step >= ends[1]),
            )
            for step in range(ends[-1])
        ]

    def stages(self) -> list[Hashable]:
        return list(dict.fromkeys(self.stage_of_each_step()))

    def start(self) -> Iterator[Step]:
        network, data, recipe, device = self.engine.network, self.data, self.recipe, self.engine.device
        seed = self.trial.seed
        sample = data.pixels[: max(1, WHITENING_PIXELS // data.pixels.shape[1] ** 2)]
        if data.statistics:
            mean, std = torch.tensor(data.statistics)
        else:
            std, mean = torch.std_mean(sample.flatten(0, 2).T.contiguous() / 255, dim=1)
        network.reset(seed, sample, mean, std.clamp(min=1 / 255))
        rates = schedule(recipe, self._ends(), self._steps_in(recipe.whiten_epochs)).to(device)
        self._losses = torch.zeros(len(data.labels), device=device)
        drawn, generator = batches(self._losses, recipe, seed), stream(seed, "jitter", device)
        for stage, row in zip(self.stage_of_each_step(), rates, strict=True):
            self._indices, moves = next(drawn)
            inputs = [data.pixels.index_select(0, self._indices), moves]
            if recipe.jitter:
                light = torch.empty(2, recipe.batch, device=device)
                inputs.append(light.uniform_(-recipe.jitter, recipe.jitter, generator=generator))
            yield Step((*inputs, data.labels[self._indices]), row, stage)

    def train_on(self, step: Step) -> Tensor:
        metrics = self.engine.step(step)
        if self.recipe.focus:
            self._losses[self._indices] = metrics[2:]
        return metrics[:2]

    def score(self) -> float:
        for part, end in zip(self.engine.network.parts, self._ends(), strict=True):
            # Later layers have trained on a frozen norm's statistics as they are.
            for module in nn.ModuleList(part if end == self.steps() else []).modules():
                if isinstance(module, Norm):
                    module.forget_start(end)
        return accuracy(self.test_logits().cpu(), self.data.test_labels.cpu())

    def test_logits(self) -> Tensor:
        """The weighted sum over the views. After the first, only the least certain images get them."""
        pixels, ((first, weight), *others) = self.data.test_pixels, views(self.recipe)
        logits = weight * self._predict(pixels, first)
        chosen: Tensor | slice = slice(None)
        if self.recipe.views_share < 1:
            best, second = logits.topk(2).values.T
            chosen = (best - second).argsort()[: max(1, round(self.recipe.views_share * len(pixels)))]
        pixels = pixels[chosen]
        for move, weight in others:
            logits[chosen] += weight * self._predict(pixels, move)
        return logits

    def _predict(self, pixels: Tensor, move: tuple[int, int, int]) -> Tensor:
        engine = self.engine
        batch = min(self.recipe.batch, 500) if engine.device == "cpu" else self.recipe.batch
        moves = torch.tensor(move, device=engine.device).expand(batch, 3)
        return torch.cat([engine.predict(part, moves[: len(part)]) for part in pixels.split(batch)])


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
