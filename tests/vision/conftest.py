from dataclasses import replace

import pytest
import torch

from actlab.tasks.engine import Step
from actlab.tasks.vision.engine import Stage
from actlab.tasks.vision.optimiser import schedule
from actlab.tasks.vision.recipe import PRESETS
from actlab.tasks.vision.task import VisionTask


@pytest.fixture(scope="session")
def digits():
    return VisionTask("digits")


@pytest.fixture
def recipe():
    return replace(PRESETS["tiny"], batch=16)


@pytest.fixture
def start(recipe):
    """Resets an engine, and gives a step."""

    def start(engine, seed=0):
        generator = torch.Generator().manual_seed(seed)
        coarse = torch.rand(recipe.batch, 3, 8, 8, generator=generator)
        images = torch.nn.functional.interpolate(coarse, size=32, mode="bilinear")
        images += torch.rand(images.shape, generator=generator) / 4
        pixels = (images * 200).byte().permute(0, 2, 3, 1).contiguous()
        moves = torch.randint(2, (recipe.batch, 3), generator=generator)
        labels = torch.randint(10, (recipe.batch,), generator=generator)
        batch = tuple(part.to(engine.device) for part in (pixels, moves, labels))
        engine.network.reset(seed, batch[0], torch.tensor(0.5), torch.tensor(0.25))
        engine.network.train()
        engine.optimiser.reset()
        return Step(batch, schedule(recipe, [1] * 3, 1)[0].to(engine.device), Stage(32))

    return start
