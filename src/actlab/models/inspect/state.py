"""Trying something on a user's model without leaving a trace in it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from actlab.errors import UsageError


def check_model(model: object, tool: str) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{tool} takes a torch.nn.Module first, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError(f"{tool} cannot see inside TorchScript. Pass the model from before torch.jit.")


def checkpoint(model: nn.Module) -> Callable[[], None]:
    """A function that puts back every attribute, submodule, parameter and hook. No tensor is copied."""
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [v for held in containers for v in held.values() if type(v) in (dict, OrderedDict, list)]
    saved = [(container, container.copy()) for container in containers]

    def restore() -> None:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    return restore


@contextmanager
def rehearsal(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, no gradients, spare buffers. The model and the random state come back as they were."""
    restore = checkpoint(model)
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            for module in model.modules():
                module.training = False
                for name, buffer in module._buffers.items():
                    if buffer is not None and not nn.parameter.is_lazy(buffer):
                        module._buffers[name] = buffer.clone()
            yield
    finally:
        restore()


def drop_hooks(model: nn.Module) -> None:
    """Within a `rehearsal`: keep made-up inputs away from the user's hooks."""
    for module in model.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()


def run(model: nn.Module, inputs: Any) -> Any:
    """Call the model: a tuple holds its arguments, a mapping its keywords, anything else is the one input."""
    with torch.compiler.set_stance("force_eager") if is_compiled(model) else torch.no_grad():
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())
