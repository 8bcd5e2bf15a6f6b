"""`actlab.convert`: the model is only read until training is over, and then changed in one step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from actlab.activations import Activation, resolve
from actlab.activations.registry import ActivationLike
from actlab.common.durations import parse_budget
from actlab.common.memory import reusing_memory
from actlab.common.wording import last_line
from actlab.errors import UsageError
from actlab.models.convert import measure
from actlab.models.convert.blocks import Block, check_memory, find_blocks
from actlab.models.convert.checkpoint import Checkpoint
from actlab.models.convert.data import Data, digest
from actlab.models.convert.passes import Passes, temporarily
from actlab.models.convert.result import Conversion
from actlab.models.convert.student import Student
from actlab.models.convert.training import Clock, Progress, Trainer
from actlab.models.inspect.sites import some
from actlab.models.inspect.state import check_model, is_compiled, keep_random_state, snapshot, unwrapped
from actlab.models.inspect.untrained import clear_untrained
from actlab.models.swap import SwapWarning, swap


def convert(
    model: nn.Module,
    activation: ActivationLike,
    batches: Any,
    *,
    budget: str | float = "20m",
    zeros: float = 0.8,
    held_out: Any = None,
    checkpoint: str | Path | None = None,
    progress: Callable[[Progress], None] | None = None,
    seed: int = 0,
) -> Conversion:
    """Move a trained model's feed-forward blocks to `activation`, in place, with `zeros` of its outputs zero.

    The blocks learn from the model's own outputs on `batches`, for the time `budget`. Labels are ignored.
    Quality is measured on `held_out` (batches, or a dict of named sets) or else on a few of `batches`,
    which are not trained on. A run that finds its `checkpoint` file resumes from it. After an error or an
    interrupt, the model is as it was.
    """
    check_model(model, "convert")
    new, seconds = check_options(activation, budget, zeros)
    if unwrapped(model) is not model or is_compiled(model):
        raise UsageError("convert takes the model from before torch.compile, DataParallel or DDP.")
    clock, show, restore = Clock(seconds), progress or (lambda _: None), snapshot(model)
    try:
        with keep_random_state(model), _frozen(model):
            torch.manual_seed(seed)
            data = Data(model, batches, held_out)
            blocks, left = find_blocks(model, data.example)
            with temporarily(model):  # A swap that cannot work fails now, and not after the training.
                _swap(model, new, blocks)
            check_memory(blocks)
            module = new(-1)
            students = [Student(block, module.forward) for block in blocks]
            trainer = Trainer(Passes(model, blocks, data.example), students, data, zeros, clock, show)
            identity = {
                "model": digest(list(model.parameters())),
                "activation": new.name,
                "zeros": zeros,
                "held-out data": digest(list(data.held_out.values())),
            }
            saved = Checkpoint(Path(checkpoint).expanduser(), identity) if checkpoint else None
            with trainer.passes.in_bf16(), reusing_memory():
                _train(trainer, saved, seed)

        for student in students:
            student.write_back()
        cautions = _swap(model, new, blocks)
        converted = snapshot(model)
        versions = _evaluating(model, restore), _evaluating(model, converted)
        with keep_random_state(model), _plain_attention():

            def go_on() -> bool:
                show(Progress("testing", clock.seconds, seconds))
                return clock.share < 1

            quality = measure.quality(model, blocks, versions, data.held_out, go_on)
            names, state = [block.site.name for block in blocks], trainer.state
            result = Conversion(
                new.name,
                names,
                left,
                quality,
                None,
                clock.seconds,
                state.fit_steps,
                state.distil_steps,
                cautions,
            )
            try:
                result.speed = measure.speed(model, versions, data.example)
            except Exception as error:  # Such as no memory for a copy. The training is worth more than this.
                result.notes.append(f"The speed was not measured: {last_line(error)}")
        converted()
        if quality[0].zeros_after < zeros - 0.01:
            result.notes.append(
                f"The zeros fell short of {zeros:.0%}. A larger budget gives them time to rise."
            )
    except BaseException:
        restore()
        raise
    for text in cautions:
        warnings.warn(text, SwapWarning, stacklevel=2)
    return result


def check_options(activation: ActivationLike, budget: str | float, zeros: float) -> tuple[Activation, float]:
    """The activation, and the budget in seconds."""
    if isinstance(zeros, bool) or not isinstance(zeros, int | float) or not 0 < zeros < 1:
        raise UsageError(f"zeros is a share between 0 and 1, such as 0.8, not {zeros!r}.")
    new = resolve(activation)
    if not new.gated and new.expansion == 1 and not (module := new(-1)).state_dict():
        curve = module(torch.tensor([-8, -1, -0.01, 0.5, 1]))
        if not curve[:3].any() and curve[3:].all():
            return new, parse_budget(budget)
    raise UsageError(
        f"convert needs an activation with no parameters that is zero for negative inputs, such as relu2 or "
        f"relu. For {new.name}, use actlab.swap and train again."
    )


def _train(trainer: Trainer, checkpoint: Checkpoint | None, seed: int) -> None:
    if not (checkpoint and checkpoint.load(trainer)):
        trainer.start()
        if checkpoint:
            checkpoint.save(trainer)
    torch.manual_seed(seed + 1 + trainer.state.fit_steps + trainer.state.distil_steps)
    try:
        for _ in trainer.steps():
            if checkpoint and trainer.clock.seconds > checkpoint.due:
                checkpoint.save(trainer)
    except KeyboardInterrupt:
        if checkpoint:
            checkpoint.save(trainer)
        raise
    if checkpoint:
        checkpoint.save(trainer)


def _swap(model: nn.Module, new: Activation, blocks: list[Block]) -> list[str]:
    """Swap the blocks' activations. Returns the warnings that say how to reload the model."""
    names = [block.site.name for block in blocks]
    with warnings.catch_warnings(action="ignore", category=SwapWarning):
        result = swap(model, new, include=names)
    clear_untrained(model)
    if differ := {each.name for each in result.swapped}.symmetric_difference(names):
        raise UsageError(f"Cannot swap the blocks alone, at {some(sorted(differ))}. The model is unchanged.")
    return [text for text in result.warnings if "To reload" in text or "cannot reach" in text]


def reload_warnings(model: nn.Module, activation: Activation, example: Any) -> list[str]:
    """What a conversion would warn of: each way of saving the model that would lose the new activation."""
    with temporarily(model):
        return _swap(model, activation, find_blocks(model, example)[0])


def _evaluating(model: nn.Module, restore: Callable[[], None]) -> Callable[[], None]:
    def switch() -> None:
        restore()
        model.eval()

    return switch


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with gradients for no parameter of the model."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    try:
        with temporarily(model), _plain_attention(), torch.inference_mode(False), torch.enable_grad():
            model.eval().requires_grad_(False)
            yield
    finally:
        for each in trainable:
            each.requires_grad_(True)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """Turn off the fused path of `nn.TransformerEncoder`, which does not call its layers."""
    was = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was)
