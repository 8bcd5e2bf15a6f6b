"""The speed of a training step, on actlab's path and on plain PyTorch.

Usage: python benchmarks/train_step.py [--task vision] [--preset NAME] [--steps 9] [--device cpu] [--profile]
       [--no-bf16] [ARM ...]

The baseline is the plain network with the first arm's activation: fp32 on a CPU, half precision on a GPU, and
channels-last for images. It is timed as PyTorch comes, then "tuned": with the settings of actlab's runs,
which keep freed memory for reuse on a CPU and let cuDNN search on a GPU. Every step includes the optimiser.

The paths take turns, a step each. The last column is the median ratio of their times within a turn.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from statistics import median

import torch

from actlab.lab.arms import parse_arms
from actlab.tasks import graphed
from actlab.tasks.base import Trial
from actlab.tasks.devices import describe_hardware, has_triton, pick_device, synchronize
from actlab.tasks.text import trainer as text
from actlab.tasks.text.task import TextTask
from actlab.tasks.trainer import tuned_for
from actlab.tasks.vision import recipe as recipes
from actlab.tasks.vision import trainer as vision
from actlab.tasks.vision.task import precision


def vision_trainer(activation, options, preset, device, plain):
    recipe = replace(recipes.PRESETS[preset or "reference"], **recipes.check_options(options))
    pixels = torch.randint(256, (recipe.batch, 32, 32, 3), device=device, dtype=torch.uint8)
    labels = torch.arange(recipe.batch, device=device) % 10
    dtype = torch.float32 if plain and device == "cpu" else precision(device)
    engine = vision.VisionEngine(activation, recipe, 10, device, dtype, plain)
    return vision.VisionTrainer(engine, recipe, vision.Data(pixels, labels, pixels, labels), Trial(0, device))


def text_trainer(activation, options, preset, device, plain):
    task, trial = TextTask(preset=preset, device=device), Trial(0, device)
    recipe = task.recipe_for(activation, options)
    dtype = torch.float32 if plain and device == "cpu" else task.dtype
    engine = text.TextEngine(activation, recipe, device, dtype, plain)
    return text.TextTrainer(engine, recipe, task.on_device(trial), trial)


TASKS = {"vision": (vision_trainer, "images"), "text": (text_trainer, "windows")}


def last_whole_step(trainer):
    """Resets the network. For images: a step at full size in which every layer trains."""
    step = next(trainer.start())
    return step._replace(stage=step.stage and step.stage._replace(side=32, whitening=True))


def stepper(trainer, graphs=False):
    """A function that times one step, in seconds an example. Weights are fresh, so no arm has diverged."""
    engine = trainer.engine

    def step(around=None):
        example = last_whole_step(trainer)
        synchronize(engine.device)
        start = time.perf_counter()
        with around or nullcontext():
            engine.step(example)
            synchronize(engine.device)
        return (time.perf_counter() - start) / trainer.recipe.batch

    if graphs:
        graphed.prepare(engine, [last_whole_step(trainer)])
    step()
    return step


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("arms", nargs="*", default=["gelu"], help="such as gelu or relu2:skip,alternate")
    parser.add_argument("--task", default="vision", choices=TASKS)
    parser.add_argument("--preset")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--device")
    parser.add_argument("--profile", action="store_true", help="also profile a step of the last arm")
    parser.add_argument("--no-bf16", action="store_true", help="take the path of a processor without bf16")
    args = parser.parse_args()
    if args.no_bf16:
        torch.cpu._is_avx512_bf16_supported = lambda: False
    device, arms, (make, unit) = pick_device(args.device), parse_arms(args.arms), TASKS[args.task]
    torch.manual_seed(0)
    unfused = replace(arms[0].activation, fuse_from=sys.maxsize)
    plain = stepper(make(unfused, arms[0].options, args.preset, device, True))
    as_it_comes = median(plain() for _ in range(3))
    steps = {"plain PyTorch, tuned": plain}
    with tuned_for(device):
        for arm in arms:
            trainer = make(arm.activation, arm.options, args.preset, device, False)
            step = stepper(trainer, has_triton(device))
            steps[f"{arm.name} ({trainer.engine.execution_mode})"] = step
        rounds = [[step() for step in steps.values()] for _ in range(args.steps)]
        if args.profile:
            step(profile := torch.profiler.profile())
            cost = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
            print(profile.key_averages().table(cost, row_limit=30))
    print(describe_hardware(device))
    print(f"{'':45} {unit + '/s':>10} {'x plain':>8}  time against {arms[0].name}")
    print(f"{'plain PyTorch':45} {1 / as_it_comes:10,.0f} {1:8.2f}")
    for place, name in enumerate(steps):
        seconds, against = median(r[place] for r in rounds), median(r[place] / r[1] for r in rounds)
        print(f"{name:45} {1 / seconds:10,.0f} {as_it_comes / seconds:8.2f}  {against - 1:+.1%}")


if __name__ == "__main__":
    main()
