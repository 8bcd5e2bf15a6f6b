"""What stacked squares do to a batch before any training: how much of each site's output one image holds.

Usage: python benchmarks/stacked_squares.py --data DIR [ARM ...]

It prints the share of a site's sum of squares that comes from the largest of 250 images: the mean over five
seeds, and the range at the last site. An even share is 0.4%.
"""

import argparse

import torch

from actlab.activations import ActivationModule
from actlab.lab.arms import parse_arms
from actlab.tasks.base import Trial
from actlab.tasks.vision.task import VisionTask


@torch.no_grad()
def shares(task, arm, seed):
    recipe, trial, found = task.recipe_for(arm.activation, arm.options), Trial(seed, "cpu"), []
    engine = task.make_engine(arm.activation, recipe, "cpu")

    def read(module, inputs, output):
        sums = output.double().square().sum((1, 2, 3))
        found.append(100 * float(sums.max() / sums.sum()))

    for module in engine.network.modules():
        if isinstance(module, ActivationModule):
            module.register_forward_hook(read)
    step = next(task.trainer(engine, recipe, task.on_device(trial), trial).start())
    engine.logits(*step.batch[:-1])  # The last is the labels.
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arms", nargs="*", default=["gelu", "relu2"])
    parser.add_argument("--data", default="cifar10")
    args = parser.parse_args()
    task = VisionTask(args.data, "small")
    for arm in parse_arms(args.arms):
        table = torch.tensor([shares(task, arm, seed) for seed in range(5)])
        means = " ".join(f"{share:5.1f}" for share in table.mean(0))
        print(f"{arm.name:34}{means} ({table[:, -1].min():.1f} to {table[:, -1].max():.1f})")
