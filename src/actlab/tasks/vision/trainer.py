"""One run of the vision recipe, from fresh weights to a score."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from actlab.activations import compile_seconds
from actlab.tasks.base import Outcome, Trial
from actlab.tasks.devices import synchronize
from actlab.tasks.vision.augment import batches, views
from actlab.tasks.vision.engine import Engine
from actlab.tasks.vision.optimiser import schedule
from actlab.tasks.vision.recipe import Recipe
from actlab.tools.watch import watch

WHITENING_PIXELS = 5000 * 32 * 32
DEAD_STEPS = 5
"""A run has collapsed once every image gets the same logits for this many steps in a row."""


class Diverged(Exception):
    """The message says how."""


@dataclass(frozen=True)
class Data:
    """Raw images on the device."""

    pixels: Tensor
    labels: Tensor
    test_pixels: Tensor
    test_labels: Tensor
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Each channel's mean and SD, where they are part of the recipe; else they are measured."""


def run(engine: Engine, recipe: Recipe, data: Data, trial: Trial) -> Outcome:
    """Trains and scores. The clock covers the reset, whitening, augmentation, training and the test."""
    started = time.perf_counter()
    if engine.compiles:
        indices, moves = next(batches(len(data.labels), recipe, _reset(engine, data, trial.seed)))
        rates = schedule(recipe, 1, 1)[0].to(engine.device)
        engine.prepare(data.pixels[indices], moves, data.labels[indices], rates)
    synchronize(engine.device)
    prepared, waited = time.perf_counter(), compile_seconds()
    try:
        train(engine, recipe, data, trial)
        score, reason = _accuracy(engine, recipe, data), None
    except Diverged as failure:
        score, reason = None, str(failure)
    waited = compile_seconds() - waited
    compiling = waited + (prepared - started if engine.compiles else 0.0)
    return Outcome(score, time.perf_counter() - prepared - waited, compiling, engine.path, reason)


def diagnose(engine: Engine, recipe: Recipe, data: Data, trial: Trial) -> dict[str, Any] | None:
    """Replays a diverged run under watch, so that healthy runs pay nothing. None if no cause shows."""
    with watch(engine.network) as watched, suppress(Diverged):
        train(engine, recipe, data, Trial(trial.seed, trial.device, trial.split, trial.budget))
    return watched.to_dict() if watched.diagnosis() else None


def _reset(engine: Engine, data: Data, seed: int) -> torch.Generator:
    generator = torch.Generator(engine.device).manual_seed(seed)
    sample = data.pixels[: max(1, WHITENING_PIXELS // data.pixels.shape[1] ** 2)]
    if data.statistics:
        mean, std = torch.tensor(data.statistics)
    else:
        std, mean = torch.std_mean(sample.flatten(0, 2).T.contiguous() / 255, dim=1)
    engine.network.reset(generator, sample, mean, std.clamp(min=1 / 255))
    engine.network.whiten.bias.requires_grad_(True)
    engine.network.train()
    engine.optimiser.reset()
    return generator


def train(engine: Engine, recipe: Recipe, data: Data, trial: Trial) -> None:
    """Trains from fresh weights, logging the loss. Raises Diverged as soon as the run is lost."""
    generator = _reset(engine, data, trial.seed)
    per_epoch = len(data.labels) // recipe.batch * trial.budget
    steps, whiten_steps = (
        math.ceil(round(epochs * per_epoch, 6)) for epochs in (recipe.epochs, recipe.whiten_epochs)
    )
    steps = max(steps, 1)
    rates = schedule(recipe, steps, whiten_steps).to(engine.device)
    # A test view costs about a third of a training pass.
    work = steps + len(data.test_labels) * len(views(recipe)) / (3 * recipe.batch)
    look_every = 1 if engine.device == "cpu" else 20  # looking makes the host wait for the device
    unread: list[Tensor] = []
    dead = 0
    for step, (indices, moves) in enumerate(islice(batches(len(data.labels), recipe, generator), steps), 1):
        engine.network.whiten.bias.requires_grad_(step <= whiten_steps)
        unread.append(
            engine.step(data.pixels.index_select(0, indices), moves, data.labels[indices], rates[step - 1])
        )
        if step % look_every and step not in (1, steps):
            continue
        for at, (loss, spread) in enumerate(torch.stack(unread).tolist(), step - len(unread) + 1):
            if not math.isfinite(loss):
                raise Diverged(f"non-finite loss at step {at}")
            trial.log(at, loss)
            dead = dead + 1 if spread < 1e-6 else 0
            if dead == DEAD_STEPS:
                raise Diverged(f"constant prediction from step {at - dead + 1}")
        unread.clear()
        trial.progress(step / work)


def _accuracy(engine: Engine, recipe: Recipe, data: Data) -> float:
    engine.network.eval()
    batch = min(recipe.batch, 250) if engine.device == "cpu" else recipe.batch
    parts = data.test_pixels.split(batch)
    logits = torch.zeros((), device=engine.device)
    for move, weight in views(recipe):
        moves = torch.tensor(move, device=engine.device).expand(batch, 3)
        logits = logits + weight * torch.cat([engine.predict(part, moves[: len(part)]) for part in parts])
    return score(logits.cpu(), data.test_labels.cpu())


def score(logits: Tensor, labels: Tensor) -> float:
    """Accuracy in percent. Raises Diverged for a network that has no usable output."""
    finite = logits.isfinite().all(dim=1)
    if finite.float().mean() < 0.99:
        raise Diverged("non-finite output on the test images")
    guesses = logits.argmax(dim=1)
    other_guesses, other_labels = (len(x) - int(x.bincount().max()) for x in (guesses, labels))
    if other_guesses < 0.02 * other_labels:
        raise Diverged("constant prediction on the test images")
    return 100 * int(((guesses == labels) & finite).sum()) / len(labels)
