"""Relative errors of the Triton step against the plain one in fp32. As a script, for TRITON_INTERPRET=1."""

import json
import sys
from dataclasses import replace

import torch

from actlab.activations import resolve
from actlab.tasks import graphed
from actlab.tasks.base import Trial
from actlab.tasks.vision.engine import Stage, VisionEngine
from actlab.tasks.vision.gpu import convolution
from actlab.tasks.vision.gpu import step as kernels
from actlab.tasks.vision.recipe import PRESETS
from actlab.tasks.vision.trainer import Data, VisionTrainer


def errors(name, options, whole, stage, device="cpu"):
    recipe = replace(PRESETS["tiny"], **{"batch": 6, "width1": 8, "width2": 64, "width3": 12} | options)
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (recipe.batch, whole, whole, 3), dtype=torch.uint8, generator=generator)
    pixels, labels = pixels.to(device), torch.arange(recipe.batch, device=device) % 3
    engine = VisionEngine(resolve(name), recipe, 3, device, torch.float32, plain=True)
    trainer = VisionTrainer(engine, recipe, Data(pixels, labels, pixels, labels), Trial(0, device))
    step = next(trainer.start())._replace(stage=Stage(*stage))
    fast = kernels.fast_path(engine, engine.network, engine.optimiser, engine.side)

    def fast_step(step):
        engine.enter(step.stage)
        return fast.step(*step.batch, step.rates)

    inputs = engine.test_inputs(step.batch)
    start = graphed._starting_state(engine, inputs)
    if device != "cpu":
        fast.compile(lambda: fast_step(step))
    found, expected = (
        graphed._probe_step(engine, take, start, step) | graphed._probe_test(engine, predict, start, inputs)
        for take, predict in ((fast_step, fast.predict), (engine.plain_step, engine.logits))
    )
    return {
        key: float((found[key] - value).norm() / (value.norm() + 1e-6)) for key, value in expected.items()
    }


if __name__ == "__main__":
    convolution.convolution_tile = lambda *shape: convolution.Tile(32, 32, 256, 4, 1)  # fewer, larger steps
    print(json.dumps([errors(*case) for case in json.loads(sys.argv[1])]))
