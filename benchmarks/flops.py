"""The arithmetic of training on CIFAR-10, by PyTorch's counter on the plain network. Nothing is computed.

Usage: python benchmarks/flops.py [--preset fast] [ARM ...]

It counts the forward and backward passes and Muon, at every step. It leaves out the test.
"""

import argparse
from collections import Counter
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from actlab.lab.arms import parse_arms
from actlab.tasks.base import Trial
from actlab.tasks.engine import Step
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.recipe import PRESETS, check_options
from actlab.tasks.vision.trainer import Data, VisionTrainer


def training_flops(activation, recipe):
    pixels, labels = torch.zeros(50_000, 32, 32, 3, dtype=torch.uint8), torch.zeros(50_000, dtype=torch.long)
    real, meta = (
        VisionEngine(activation, recipe, 10, device, torch.float32, True) for device in ("cpu", "meta")
    )
    trainer = VisionTrainer(real, recipe, Data(pixels, labels, pixels, labels), Trial(0, "cpu"))
    total = 0
    counts = Counter(trainer.stage_of_each_step())
    for batch, rates, stage in trainer.examples():
        with FlopCounterMode(display=False) as counter:
            meta.step(Step(tuple(each.to("meta") for each in batch), rates.to("meta"), stage))
        total += counts[stage] * counter.get_total_flops()
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arms", nargs="*", default=["gelu"])
    parser.add_argument("--preset", default="reference", choices=PRESETS)
    args = parser.parse_args()
    for arm in parse_arms(args.arms):
        recipe = replace(PRESETS[args.preset], **check_options(arm.options))
        print(f"{training_flops(arm.activation, recipe) / 1e12:6.1f} TFLOP  {arm.name}")
