"""Which images each step trains on, and how they are moved."""

from collections.abc import Iterator
from itertools import chain, repeat

import torch
from torch import Tensor

from actlab.errors import UsageError
from actlab.tasks.seeds import stream
from actlab.tasks.vision.recipe import WHOLE_PASSES, Recipe

HARD, EASY = 0.25, 0.7
"""The shares of the ranking, hardest first, where images begin to be left out, and are left out most."""


def batches(losses: Tensor, recipe: Recipe, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless (indices, moves). Each image is mirrored at random once, then turned over at each use.

    `losses` has an entry for each image. For `focus`, the caller keeps each one's latest loss there.
    """
    images, device = len(losses), losses.device
    generator, shifting = stream(seed, "order", device), stream(seed, "shifts", device)
    if recipe.batch > images:
        raise UsageError(
            f"batch={recipe.batch} is more than the {images:,} images left to train on. Lower it."
        )
    mirrored = torch.randint(2, (images, 1), generator=generator, device=device)
    whole = torch.arange(images, device=device)
    later = _focused(losses, recipe, stream(seed, "focus", device)) if recipe.focus else repeat(whole)
    for chosen in chain(repeat(whole, WHOLE_PASSES), later):
        order = chosen[torch.randperm(len(chosen), generator=generator, device=device)]
        shifts = torch.randint(
            -recipe.shift, recipe.shift + 1, (len(order), 2), generator=shifting, device=device
        )
        moves = torch.cat([shifts, mirrored[order] * recipe.flip], dim=1)
        mirrored[order] ^= 1
        for start in range(0, len(order) - recipe.batch + 1, recipe.batch):
            yield order[start : start + recipe.batch], moves[start : start + recipe.batch]


def _focused(losses: Tensor, recipe: Recipe, generator: torch.Generator) -> Iterator[Tensor]:
    """The images of each pass. Each earns credit by its rank, and those with the most spend one.

    So none is left out for long, and the count is known without waiting for the device.
    """
    shares = 1 - recipe.focus * ((torch.linspace(0, 1, len(losses)) - HARD) / (EASY - HARD)).clamp(0, 1)
    taken = max(1, int(shares.sum()) // recipe.batch) * recipe.batch
    shares = (shares * (taken / shares.sum())).to(losses.device)
    credit = torch.rand(len(losses), generator=generator, device=losses.device)
    while True:
        credit[losses.argsort(descending=True, stable=True)] += shares
        chosen = credit.argsort(descending=True, stable=True)[:taken]
        credit[chosen] -= 1
        yield chosen
