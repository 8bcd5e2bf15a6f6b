"""How the vision network is shaped and trained: one typed recipe, and the presets that are values of it."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from actlab.errors import UsageError
from actlab.tasks.base import Options
from actlab.tasks.options import checked, option

WHOLE_PASSES = 3
"""Passes over every image before `focus` begins, so that each has a loss worth ranking."""


@dataclass(frozen=True)
class Recipe:
    """The defaults are the published recipe, Keller Jordan's airbench94_muon."""

    description: str = ""
    skip: bool = option(False)
    alternate: bool = option(False)
    sites: int = option(0, 0, 87654321)
    width1: int = option(64, 2, 2048)
    width2: int = option(256, 2, 2048)
    width3: int = option(256, 2, 2048)
    kernel1: int = option(3, 2, 3, neutral=3)
    kernel2: int = option(3, 2, 3, neutral=3)
    kernel3: int = option(3, 2, 3, neutral=3)
    deep: bool = option(False)
    norm_eps: float = option(1e-12, 1e-20, 1)
    norm_momentum: float = option(0.4, 1e-3)
    bias_start: float = option(0.0, -10, 10)
    head_scale: float = option(1.0, 1e-4, 100)
    batch: int = option(2000, 2, 65536)
    epochs: float = option(8.0, 1e-3, 1e4, compiled=False)
    whiten_epochs: float = option(3.0, 0, 1e4, compiled=False)
    lr: float = option(0.24, 1e-8, 1e3, compiled=False)
    momentum: float = option(0.6)
    bias_lr: float = option(0.053, 1e-8, 1e3, compiled=False)
    head_lr: float = option(0.67, 1e-8, 1e3, compiled=False)
    activation_lr: float = option(0.01, 0, 1e3, compiled=False)
    sgd_momentum: float = option(0.85)
    weight_decay: float = option(2e-6, compiled=False)
    smoothing: float = option(0.2)
    shift: int = option(2, 0, 8, compiled=False)
    jitter: float = option(0.0, compiled=False)
    shrink: float = option(0.0, 0, 0.5, compiled=False)
    shrink_until: float = option(0.6, compiled=False)
    focus: float = option(0.0, 0, 0.9)
    freeze1: float = option(0.0, 0, 0.9, compiled=False)
    freeze2: float = option(0.0, 0, 0.9, compiled=False)
    flip: bool = option(True)
    views: int = option(6, 1, 6, compiled=False)
    views_share: float = option(1.0, compiled=False, neutral=1.0)
    images: int | None = None
    """How many training images of a built-in set to use. A user's own are all used."""
    least_steps: int = 200
    """A small set gets more epochs, so that it trains for this many steps."""

    def __post_init__(self) -> None:
        if "8" in str(self.sites) and not self.deep:
            raise UsageError(
                "Without option 'deep' the network has sites from 1 to 7. Add deep, or drop the 8."
            )

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.width1, self.width2, self.width3

    def has_site(self, number: int) -> bool:
        """Whether the arm's activation goes at that site, counted from 1 after the whitening layer."""
        return str(number) in str(self.sites or (246 if self.alternate else 12345678))


PRESETS = {
    "tiny": Recipe(
        "a very narrow net for the embedded digits: seconds a run",
        width1=16, width2=32, width3=32, norm_eps=1e-4, batch=100, epochs=3.0, whiten_epochs=1.0, views=1,
        images=1400, least_steps=42,
    ),
    "small": Recipe(
        "a narrow net, on 10,000 images of a CIFAR set or all of your own: the default without a GPU",
        width1=32, width2=64, width3=64, norm_eps=1e-4, batch=250, epochs=2.5, whiten_epochs=1.0, views=2,
        images=10_000, least_steps=100,
    ),
    "reference": Recipe("the published recipe, 94% on CIFAR-10: the default on an NVIDIA GPU"),
    "fast": Recipe(
        "our quickest recipe to 94% on CIFAR-10: smaller batches, smaller images early and harder ones late",
        norm_momentum=0.15, head_scale=1.4, batch=600, epochs=8.2, whiten_epochs=0.2, lr=0.135, bias_lr=0.025,
        jitter=0.2, shrink=0.25, shrink_until=0.6, focus=0.7, freeze1=0.15, views_share=0.25,
    ),
}  # fmt: skip


def check_options(options: Options) -> dict[str, Any]:
    if "sites" in options and not re.fullmatch(r"(?!.*(.).*\1)[1-8]+", str(options["sites"])):
        raise UsageError(
            f"Option 'sites' takes different digits from 1 to 8, like 246, not {options['sites']!r}."
        )
    values = checked(Recipe, options)
    if values.get("sites") and values.get("alternate"):
        raise UsageError("Option 'alternate' means sites=246. Give one of the two.")
    if values.get("views") in (4, 5):
        raise UsageError("Option 'views' is 1, 2 (with the mirror image), 3 (with two shifts) or 6 (both).")
    return values


def fit(recipe: Recipe, images: int, safe_eps: bool) -> tuple[Recipe, list[str]]:
    """A preset made to suit a set of `images` training images, and a sentence for each change."""
    notes = []
    if images < 3 * recipe.batch:
        batch = max(2, images // 3)
        notes.append(
            f"The preset's batches hold {batch:,} images, not {recipe.batch:,}, because the set is small."
        )
        recipe = replace(recipe, batch=batch)
    if recipe.epochs * (images // recipe.batch) < recipe.least_steps:
        epochs = float(math.ceil(recipe.least_steps / (images // recipe.batch)))
        notes.append(f"The preset takes {epochs:g} epochs, not {recipe.epochs:g}, because the set is small.")
        recipe = replace(recipe, epochs=epochs, whiten_epochs=recipe.whiten_epochs * epochs / recipe.epochs)
    if safe_eps and recipe.norm_eps < 1e-4:
        notes.append(
            f"The norms' eps is 1e-4, not {recipe.norm_eps:g}: too small for a nearly constant channel."
        )
        recipe = replace(recipe, norm_eps=1e-4)
    return recipe, notes
