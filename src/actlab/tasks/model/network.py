"""One arm's network: built from the seed and then swapped, so that the arms of a seed start alike."""

import random
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actlab.activations import ORIGINAL, Activation, reset_activations
from actlab.errors import UsageError
from actlab.models.inspect.state import dry_run, keep_random_state
from actlab.models.swap import SwapResult, SwapWarning, swap
from actlab.models.swap.result import ResizeError
from actlab.tasks.model.architectures import Architecture, Sizes
from actlab.tasks.model.recipe import Recipe
from actlab.tasks.seeds import stream

_DEALT_WITH = re.compile(r"Rebuild the optimiser|pretrained|To reload")
"""Matches the warnings of `swap` that concern optimisers, trained weights and saving."""


@contextmanager
def seeded(seed: int, purpose: str, device: str = "cpu") -> Iterator[None]:
    """Seeds the global generators, which layers draw their weights and dropout from, then puts them back."""
    value, where = stream(seed, purpose).initial_seed(), torch.device(device)
    module = None if where.type == "cpu" else torch.get_device_module(where)
    state = module.get_rng_state(where) if module else None
    with keep_random_state(nn.Module()):
        random.seed(value)
        np.random.seed(value % 2**32)
        torch.default_generator.manual_seed(value)
        try:
            if module:
                module.set_rng_state(torch.Generator(where).manual_seed(value).get_state(), where)
            yield
        finally:
            if module:
                module.set_rng_state(state, where)


def example_batch(sizes: Sizes, count: int = 2) -> tuple[Tensor, Tensor]:
    """Random inputs and labels: images (count, 3, side, side) with (count,), or (count, context) tokens."""
    generator = stream(0, "example")
    if "context" in sizes:
        inputs, labels = torch.randint(sizes["vocab_size"], (2, count, sizes["context"]), generator=generator)
        return inputs, labels
    images = torch.randn(count, 3, sizes["image_size"], sizes["image_size"], generator=generator)
    return images, torch.arange(count) % sizes["num_classes"]


def logits_of(output: Any) -> Tensor:
    """From a tensor, an object or a dict with `logits`, or a tuple that starts with them."""
    if isinstance(output, Mapping):
        return output.get("logits")  # type: ignore[return-value]
    output = getattr(output, "logits", output)
    return output[0] if isinstance(output, tuple | list) else output


def build(architecture: Architecture, sizes: Sizes, seed: int) -> nn.Module:
    """The model as its author wrote it, on the CPU."""
    with seeded(seed, "weights"):
        model = architecture.build(sizes).cpu()
        if any(map(nn.parameter.is_lazy, model.parameters())):
            model.eval()(example_batch(sizes)[0])
    return model.train()


def tried(architecture: Architecture, sizes: Sizes, hint: str = "") -> nn.Module:
    """The model, once it has given logits of the right shape. `hint` ends the error if it fails to run."""
    inputs, labels = example_batch(sizes)
    try:
        model = build(architecture, sizes, 0)
        with dry_run(model, hooks=True):
            logits = logits_of(model(inputs))
    except UsageError:
        raise
    except Exception as error:
        cause = shorten(f"{type(error).__name__}: {error}", 300)
        raise UsageError(
            f"{architecture.name} fails on an input shaped {tuple(inputs.shape)} ({cause}).{hint}"
        ) from error
    width = "vocab_size" if "context" in sizes else "num_classes"
    wanted, found = (*labels.shape, sizes[width]), tuple(getattr(logits, "shape", ()))
    # A vocabulary is often padded to a round size.
    padded = width == "vocab_size" and len(found) == 3 and found[:2] == wanted[:2] and found > wanted
    if found != wanted and not padded:
        raise UsageError(
            f"For an input shaped {tuple(inputs.shape)}, {architecture.name} must give logits shaped "
            f"{wanted}, not {found or type(logits).__name__}. A function gets the last size as `{width}`."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"{architecture.name} has no parameter to train.")
    return model


def assemble(
    architecture: Architecture, sizes: Sizes, activation: Activation, recipe: Recipe, seed: int
) -> tuple[nn.Module, SwapResult]:
    """The arm's network on the CPU, and what was swapped. The swap's warnings are in that, and not issued."""
    model = build(architecture, sizes, seed)
    include, exclude = (text.split("+") if text else None for text in (recipe.include, recipe.exclude))
    if activation is ORIGINAL and (include or exclude or recipe.alternate):
        raise UsageError("'original' changes no site, so it takes no alternate, include or exclude.")
    with warnings.catch_warnings(action="ignore", category=SwapWarning), seeded(seed, "activations"):
        try:
            example = example_batch(sizes)[0]
            result = swap(
                model, activation, include=include, exclude=exclude, alternate=recipe.alternate,
                example_input=example,
            )  # fmt: skip
        except ResizeError as error:
            patterns = "+".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in error.sites))
            raise UsageError(f"{error} As an arm: '{activation.name}:exclude={patterns}'.") from error
        except UsageError as error:
            if activation.gated and "gated unit" in str(error):
                raise UsageError(
                    f"{activation.name!r} cannot go into {architecture.name}: a swap changes the "
                    f"activation, and not the layers around it. Use {activation.ungated.name!r}, or the text "
                    "task without --model."
                ) from None
            raise
    reset_activations(model, seed)
    result.warnings = [text for text in result.warnings if not _DEALT_WITH.search(text)]
    return model, result
