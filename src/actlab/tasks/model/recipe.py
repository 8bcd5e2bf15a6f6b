"""How a user's model is trained: AdamW with a warm-up, cosine decay and gradient clipping."""

from dataclasses import dataclass
from typing import Any

from actlab.errors import UsageError
from actlab.tasks.base import Options
from actlab.tasks.options import checked, option


@dataclass(frozen=True)
class Recipe:
    description: str = ""
    alternate: bool = option(False)
    include: str = option("", neutral="")
    """Patterns of site names, as `swap` takes them, joined with `+`."""
    exclude: str = option("", neutral="")
    batch: int = option(32, 2, 65536)
    steps: int = option(400, 1, 10**7)
    lr: float = option(1e-3, 1e-8, 1e3)
    warmup: float = option(0.1)
    """The share of the steps over which the rate rises."""
    beta1: float = option(0.9, 0, 0.9999)
    beta2: float = option(0.95, 0, 0.9999)
    weight_decay: float = option(0.05, 0, 10)
    clip: float = option(1.0, 0, 1e6)
    """The greatest norm of the gradient. 0 turns clipping off."""
    smoothing: float = option(0.0)
    aux_loss: float = option(0.01, 0, 100)
    """The weight of the `aux_loss` that a model's output may hold, which balances the load on its experts."""


@dataclass(frozen=True)
class ImageRecipe(Recipe):
    smoothing: float = option(0.1)
    epochs: float = option(0.0, 1e-3, 1e4)
    """An arm may give its length this way, in place of `steps`."""
    shift: int = option(4, 0, 64)
    flip: bool = option(True)


@dataclass(frozen=True)
class TextRecipe(Recipe):
    weight_decay: float = option(0.1, 0, 10)
    context: int = option(64, 8, 1 << 16)
    train_bytes: int = 1 << 23
    """The most text to train on, so that no time goes to tokenizing what no batch would draw."""
    test_bytes: int = 1 << 15


IMAGE_PRESETS = {
    "tiny": ImageRecipe("40 steps of 16 images: a first look", batch=16, steps=40),
    "small": ImageRecipe("400 steps of 32 images: the default without a GPU"),
    "medium": ImageRecipe("4,000 steps of 256 images: the default on an NVIDIA GPU", batch=256, steps=4000),
}
TEXT_PRESETS = {
    "tiny": TextRecipe(
        "30 steps of 8 x 32 tokens: a first look",
        batch=8, context=32, steps=30, train_bytes=1 << 20, test_bytes=1 << 13,
    ),
    "small": TextRecipe("200 steps of 8 x 64 tokens: the default without a GPU", batch=8, steps=200),
    "medium": TextRecipe(
        "1,500 steps of 16 x 256 tokens: the default on an NVIDIA GPU",
        batch=16, context=256, steps=1500, train_bytes=1 << 27, test_bytes=1 << 20,
    ),
}  # fmt: skip


def check_options(recipe: type[Recipe], options: Options) -> dict[str, Any]:
    patterns = {name: options[name] for name in ("include", "exclude") if name in options}
    for name in (name for name, value in patterns.items() if isinstance(value, bool)):
        raise UsageError(f"Option {name!r} takes site names joined with +, as in {name}=layer1+*.act2.")
    values = checked(recipe, {name: value for name, value in options.items() if name not in patterns})
    if {"epochs", "steps"} <= values.keys():
        raise UsageError("Options 'epochs' and 'steps' both set the length. Give one of the two.")
    return values | {name: str(value) for name, value in patterns.items()}
