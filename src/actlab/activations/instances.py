"""Making, copying and pickling instances of a user's own activation module."""

import copy
import pickle
from typing import Any

from torch import nn

from actlab.activations.constants import REQUIRED, channel_arguments
from actlab.activations.definition import Definition
from actlab.common.user_code import modules_beside, pickle_by_value
from actlab.errors import UsageError


def instantiate(definition: Definition, channels: int | None) -> nn.Module:
    """A new instance, told the number of channels if its class takes one. It never works in place."""
    assert definition.make_module
    wanted = channel_arguments(definition.make_module)
    if channels is None and any(default is REQUIRED for default in wanted.values()):
        raise UsageError(
            f"{definition.name} needs its number of channels. Pass it, as in make_activation(channels=512); "
            "swap finds it from example_input=."
        )
    module: object = definition.make_module(**({} if channels is None else dict.fromkeys(wanted, channels)))
    if not isinstance(module, nn.Module):
        raise UsageError(f"{definition.name} must take a tensor, or else return an nn.Module.")
    for part in module.modules():
        if vars(part).get("inplace") is True:
            vars(part)["inplace"] = False
    return module


class Copier:
    """Stands in for a class, where the user gave an instance. Later changes to that do not reach it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = copy.deepcopy(module).cpu().train()

    def __call__(self) -> nn.Module:
        module = copy.deepcopy(self.module)
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
        return module


class ModuleByValue:
    """Pickles as `module` with its class's code, since a class from `file.py:Class` cannot be imported.

    Its tensors go through the outer pickler, so that `torch.load(map_location=...)` reaches them.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        kind, state = type(self.module), self.module.__getstate__()
        parts = {
            name: None if part is None else ModuleByValue(part) for name, part in state["_modules"].items()
        }
        return _new, (pickle_by_value(kind, modules_beside(kind)),), {**state, "_modules": parts}

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self.module, memo)


def _new(packed_class: bytes) -> nn.Module:
    return object.__new__(pickle.loads(packed_class))
