"""One run of the text recipe, scored in bits per byte."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.activations import FeedForward
from actlab.models.sparsity import Sparsity, sparsity
from actlab.tasks.engine import Step
from actlab.tasks.seeds import stream
from actlab.tasks.text.engine import TextEngine, schedule
from actlab.tasks.text.recipe import Recipe
from actlab.tasks.trainer import Diverged, Trainer

CETT = 0.2


@dataclass(frozen=True)
class Data:
    """Bytes on the device."""

    train: Tensor
    test: Tensor


def bits_per_byte(predict: Callable[[Tensor], Tensor], text: Tensor, context: int, batch: int) -> float:
    """The mean cost of every byte but the first, read in windows of `context` that do not overlap."""
    padding = -(len(text) - 1) % context
    inputs = F.pad(text[:-1].long(), (0, padding)).view(-1, context)
    targets = F.pad(text[1:].long(), (0, padding), value=-1).view(-1, context)
    nats = [
        F.cross_entropy(predict(part).flatten(0, 1), wanted.flatten(), ignore_index=-1, reduction="sum")
        for part, wanted in zip(inputs.split(batch), targets.split(batch), strict=True)
    ]
    return sum(torch.stack(nats).tolist()) / (len(text) - 1) / math.log(2)


def unread(network: nn.Module, found: Sparsity) -> float:
    """The share of all linear layers' weights that one token need not read: those that only meet a zero."""
    saved = 0.0
    for site in found.layers:
        path, _, name = site.name.rpartition(".")
        if name == "activation" and isinstance(block := network.get_submodule(path), FeedForward):
            saved += site.zeros * block.down.weight.numel() * (1 if block.gate is None else 2)
    return saved / sum(each.weight.numel() for each in network.modules() if isinstance(each, nn.Linear))


class TextTrainer(Trainer[TextEngine, Recipe, Data]):
    def steps(self) -> int:
        return max(1, round(self.recipe.steps * self.trial.budget))

    def test_cost(self) -> float:
        return len(self.data.test) / (3 * self.recipe.batch * self.recipe.context)

    def start(self) -> Iterator[Step]:
        device, recipe = self.engine.device, self.recipe
        self.engine.network.reset(self.trial.seed)
        generator = stream(self.trial.seed, "batches", device)
        windows = self.data.train.unfold(0, recipe.context + 1, 1)
        for rates in schedule(recipe, self.steps()).to(device):
            text = windows[
                torch.randint(len(windows), (recipe.batch,), generator=generator, device=device)
            ].long()
            yield Step((text[:, :-1], text[:, 1:]), rates)

    def score(self) -> float:
        bits = bits_per_byte(self.engine.predict, self.data.test, self.recipe.context, self.recipe.batch)
        if not math.isfinite(bits):
            raise Diverged("non-finite output on the test text")
        if bits > 8:
            raise Diverged(f"{bits:.3g} bits per byte, which is worse than guessing")
        return bits

    def measures(self) -> dict[str, float]:
        windows = self.data.test.unfold(0, self.recipe.context, self.recipe.context)
        sample = windows[:: max(1, windows.numel() // 4096)].long()
        found = sparsity(self.engine.network, sample, cett=CETT)
        skippable = {} if found.skippable is None else {"skippable": found.skippable}
        return {"zeros": found.zeros, **skippable, "unread": unread(self.engine.network, found)}
