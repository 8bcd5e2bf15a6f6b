"""How the text network is shaped and trained: one typed recipe, and the presets that are values of it."""

from dataclasses import dataclass, replace
from typing import Any

from actlab.errors import UsageError
from actlab.tasks.base import Options
from actlab.tasks.options import checked, option, options_of
from actlab.tasks.vision.recipe import Recipe as VisionRecipe

HEAD_WIDTH = 32
MOST_PASSES = 4
"""Beyond this many passes over a text, the comparison would be one of overfitting."""


@dataclass(frozen=True)
class Recipe:
    description: str = ""
    gated: bool = option(False)
    alternate: bool = option(False)
    equal_params: bool = option(False)
    width: int = option(128, HEAD_WIDTH, 4096)
    expansion: float = option(4.0, 0.25, 32)
    layers: int = option(3, 1, 64)
    context: int = option(64, 8, 512)
    batch: int = option(32, 2, 4096)
    steps: int = option(300, 1, 10**6, compiled=False)
    lr: float = option(0.03, 1e-8, 1e3, compiled=False)
    momentum: float = option(0.9)
    adam_lr: float = option(0.01, 1e-8, 1e3, compiled=False)
    test_bytes: int = 1 << 16
    """The most held-out text to score on."""

    def hidden(self, concat: int) -> int:
        """The width that a block's last layer reads. `concat` is 2 for a concat activation, else 1."""
        matrices = 1 / concat + self.gated + 1
        hidden = self.width * self.expansion * (2 / matrices if self.equal_params else 1)
        return 8 * round(hidden / 8)


PRESETS = {
    "tiny": Recipe(
        "one narrow layer: a second a run",
        width=64, layers=1, context=32, steps=60, test_bytes=1 << 14,
    ),
    "small": Recipe("3 layers of width 96: the default without a GPU", width=96, steps=380),
    "medium": Recipe(
        "6 layers of width 384: the default on an NVIDIA GPU",
        width=384, layers=6, context=256, batch=64, steps=1500, lr=0.02, adam_lr=0.005, test_bytes=1 << 20,
    ),
}  # fmt: skip


def check_options(options: Options) -> dict[str, Any]:
    if "skip" in options:
        raise UsageError("A transformer already has skip connections. Leave 'skip' out for the text task.")
    if misplaced := sorted(options.keys() & options_of(VisionRecipe).keys() - options_of(Recipe).keys()):
        raise UsageError(
            f"Option {misplaced[0]!r} is for images. The text task has {', '.join(options_of(Recipe))}."
        )
    values = checked(Recipe, options)
    if values.get("width", 0) % HEAD_WIDTH:
        raise UsageError(
            f"Option 'width' must be a multiple of {HEAD_WIDTH}, the width of an attention head."
        )
    return values


def fit(recipe: Recipe, size: int) -> tuple[Recipe, list[str]]:
    """A preset made to suit `size` bytes of training text, and a sentence for each change."""
    allowed = MOST_PASSES * size // recipe.context
    if allowed >= recipe.steps * recipe.batch:
        return recipe, []
    batch = max(8, allowed // recipe.steps)
    steps = min(recipe.steps, allowed // batch)
    note = (
        f"The preset takes {steps:,} steps of {batch} sequences, not {recipe.steps:,} of {recipe.batch}, "
        f"so as to pass over this small text at most {MOST_PASSES} times."
    )
    return replace(recipe, batch=batch, steps=steps), [note]
