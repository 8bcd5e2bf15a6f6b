"""How much `actlab.watch` slows a training step.

Watched and unwatched stretches alternate on the same model. A stretch is a multiple of ten steps, so that it
includes its share of the counting of dead units.
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import torch
from torch import nn

import actlab
from actlab.activations import wait_for_kernels


def mlp(width, batch):
    layers = [m for _ in range(3) for m in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(batch, width)


def convnet():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))
    return model.to(memory_format=torch.channels_last), torch.randn(32, 3, 32, 32)


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(64 * 128, 10)), torch.randn(
        8, 64, 128
    )


def feed_forward():
    layers = [m for _ in range(4) for m in (nn.LayerNorm(256), actlab.FeedForward(256, activation="relu2"))]
    return nn.Sequential(*layers, nn.Linear(256, 10)), torch.randn(256, 256)


MODELS = {
    "transformer": transformer,
    "convnet": convnet,
    "feed-forward": feed_forward,
    "mlp-512": lambda: mlp(512, 128),
    "mlp-64": lambda: mlp(64, 64),
}


def measure(model, x, seconds, every):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    watcher = actlab.watch(model, every=every)

    def stretch(watched, steps):
        start = time.perf_counter()
        with watcher if watched else nullcontext():
            for _ in range(steps):
                labels = torch.randint(10, (len(x),), device=x.device)
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), labels).backward()
                optimiser.step()
        if x.device.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / steps

    with wait_for_kernels():
        stretch(False, 3), stretch(True, 20)
    steps = 10 * max(1, round(0.01 / stretch(False, 3)))
    pairs, deadline = [], time.perf_counter() + seconds
    while len(pairs) < 5 or time.perf_counter() < deadline:
        pairs.append((stretch(False, steps), stretch(True, steps)))
    return statistics.median(a for a, _ in pairs), statistics.quantiles([b / a - 1 for a, b in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=8, help="for each model")
    parser.add_argument("--every", type=int, default=1)
    options = parser.parse_args()
    print(f"{'model':<14}{'step, ms':>9}{'overhead':>10}  quartiles")
    for name in options.names:
        torch.manual_seed(0)
        model, x = MODELS[name]()
        step, (low, middle, high) = measure(
            model.to(options.device), x.to(options.device), options.seconds, options.every
        )
        print(f"{name:<14}{step * 1e3:>9.2f}{middle:>10.1%}  {low:.1%} to {high:.1%}")


if __name__ == "__main__":
    main()
