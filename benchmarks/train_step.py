"""Images a second in a training step of the vision network, on actlab's path and on plain PyTorch.

Usage: python benchmarks/train_step.py [--preset reference] [--steps 3] [--device cpu] [ARM ...]

The baseline is the plain channels-last network with the first arm's activation: fp32 on a CPU, fp16 on a GPU.
Both sides include augmentation and the optimiser, and both keep freed memory for reuse.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch

from actlab.activations import resolve
from actlab.tasks import graphed
from actlab.tasks.devices import describe_hardware, has_triton, pick_device, synchronize
from actlab.tasks.trainer import tuned_for
from actlab.tasks.vision.augment import batches
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.optimiser import schedule
from actlab.tasks.vision.recipe import PRESETS
from actlab.tasks.vision.task import precision


def stepper(engine, recipe, graphs=False):
    """A function that times one step from fresh weights, so that no arm has diverged."""
    generator = torch.Generator(engine.device).manual_seed(0)
    pixels = torch.randint(256, (recipe.batch, 32, 32, 3), generator=generator, device=engine.device).byte()
    indices, moves = next(batches(recipe.batch, recipe, generator))
    batch = pixels, moves, indices % 10, schedule(recipe, 1, 1)[0].to(engine.device)

    def reset():
        engine.network.reset(generator, pixels, torch.tensor(0.5), torch.tensor(0.25))
        engine.network.train()

    def step():
        reset()
        synchronize(engine.device)
        start = time.perf_counter()
        engine.step(*batch)
        synchronize(engine.device)
        return time.perf_counter() - start

    reset()
    if graphs:
        graphed.prepare(engine, batch)
    step()
    return step


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("arms", nargs="*", default=["gelu"], help="such as gelu or relu2:skip,alternate")
    parser.add_argument("--preset", default="reference", choices=PRESETS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device")
    args = parser.parse_args()
    device = pick_device(args.device)
    recipe, dtype = PRESETS[args.preset], precision(device)
    steps = {}
    with tuned_for(device):
        for arm in args.arms:
            name, _, options = arm.partition(":")
            shaped = replace(recipe, **dict.fromkeys(filter(None, options.split(",")), True))
            if not steps:
                plain = VisionEngine(
                    resolve(name), shaped, 10, device, torch.float32 if device == "cpu" else dtype, plain=True
                )
                steps[f"{arm} (baseline)"] = stepper(plain, shaped)
            engine = VisionEngine(resolve(name), shaped, 10, device, dtype)
            step = stepper(engine, shaped, has_triton(device))
            steps[f"{arm} ({engine.path})"] = step
        rounds = [[step() for step in steps.values()] for _ in range(args.steps)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(describe_hardware(device))
    for name, seconds in zip(steps, times, strict=True):
        print(f"{name:45} {recipe.batch / seconds:10,.0f} images/s {times[0] / seconds:6.2f}x")


if __name__ == "__main__":
    main()
