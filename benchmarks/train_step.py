"""Images a second in a training step of the vision network, on actlab's path and on plain PyTorch.

Usage: python benchmarks/train_step.py [--preset reference] [--steps 9] [--device cpu] [--profile]
       [ARM ...]

The baseline is the plain channels-last network with the first arm's activation: fp32 on a CPU, fp16 on a GPU.
It is timed as PyTorch comes, then "tuned": with the settings of actlab's runs, which keep freed memory for
reuse on a CPU and let cuDNN search on a GPU. Every step includes augmentation and the optimiser.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace

import torch

from actlab.lab.arms import parse_arms
from actlab.tasks import graphed
from actlab.tasks.devices import describe_hardware, has_triton, pick_device, synchronize
from actlab.tasks.trainer import tuned_for
from actlab.tasks.vision.augment import batches
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.optimiser import schedule
from actlab.tasks.vision.recipe import PRESETS, check_options
from actlab.tasks.vision.task import precision


def stepper(engine, recipe, graphs=False):
    """A function that times one step, in seconds an image. Weights are fresh, so no arm has diverged."""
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
        return (time.perf_counter() - start) / recipe.batch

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
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--device")
    parser.add_argument("--profile", action="store_true", help="also profile a step of the last arm")
    args = parser.parse_args()
    device = pick_device(args.device)
    recipe, dtype = PRESETS[args.preset], precision(device)
    arms = {
        arm.name: (arm.activation, replace(recipe, **check_options(arm.options)))
        for arm in parse_arms(args.arms)
    }
    activation, shaped = next(iter(arms.values()))
    unfused = replace(activation, fuse_from=sys.maxsize)
    plain = VisionEngine(unfused, shaped, 10, device, torch.float32 if device == "cpu" else dtype, plain=True)
    steps = {"plain PyTorch, tuned": stepper(plain, shaped)}
    times = {"plain PyTorch": statistics.median(steps["plain PyTorch, tuned"]() for _ in range(3))}
    with tuned_for(device):
        for name, (activation, shaped) in arms.items():
            engine = VisionEngine(activation, shaped, 10, device, dtype)
            step = stepper(engine, shaped, has_triton(device))
            steps[f"{name} ({engine.path})"] = step
        rounds = [[step() for step in steps.values()] for _ in range(args.steps)]
        if args.profile:
            with torch.profiler.profile() as profile:
                step()
            cost = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
            print(profile.key_averages().table(cost, row_limit=30))
    times |= zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True)
    print(describe_hardware(device))
    for name, seconds in times.items():
        speed, ratio = 1 / seconds, times["plain PyTorch"] / seconds
        print(f"{name:45} {speed:10,.0f} images/s {ratio:6.2f}x")


if __name__ == "__main__":
    main()
