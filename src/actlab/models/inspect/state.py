"""Running a user's model without leaving a trace in it."""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from actlab.errors import UsageError

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


def check_model(model: object, tool: str) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{tool} takes a torch.nn.Module first, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError(f"{tool} cannot see inside TorchScript. Pass the model from before torch.jit.")


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that restores every class, attribute, submodule, parameter and hook. No tensor is copied."""
    classes = [(module, type(module)) for module in model.modules()]
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [v for held in containers for v in held.values() if type(v) in _CONTAINERS]
    saved = [(container, container.copy()) for container in containers]

    def restore() -> None:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(contents)
        for module, kind in classes:
            object.__setattr__(module, "__class__", kind)

    return restore


@contextmanager
def keep_random_state(model: nn.Module) -> Iterator[None]:
    """Put back the generators of Python, NumPy and PyTorch, on the CPU and on the model's GPUs."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({p.device.index for p in model.parameters() if p.is_cuda}):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def dry_run(model: nn.Module, *, hooks: bool = False) -> Iterator[None]:
    """Evaluation mode, no gradients and copies of the buffers. The model and the generators are restored.

    The user's hooks are off, unless `hooks`, so that they see no made-up input.
    """
    restore = snapshot(model)
    try:
        with keep_random_state(model), torch.no_grad():
            for module in model.modules():
                module.training = False
                for name, buffer in module._buffers.items():
                    if buffer is not None and not nn.parameter.is_lazy(buffer):
                        module._buffers[name] = buffer.clone()
                if not hooks:
                    module._forward_hooks.clear()
                    module._forward_pre_hooks.clear()
            yield
    finally:
        restore()


def run(model: nn.Module, inputs: Any) -> Any:
    """Call the model: a tuple holds its arguments, a mapping its keywords, anything else is the one input."""
    with torch.compiler.set_stance("force_eager") if is_compiled(model) else torch.no_grad():
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, `DataParallel` or `DistributedDataParallel`."""
    parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model._modules.get("module" if parallel else "_orig_mod")
    return model if inner is None else unwrapped(inner)
