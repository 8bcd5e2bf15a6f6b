"""Sees whether the user's code used what it was given: the activation, the seed and the trial."""

import inspect
import sys
import traceback
from contextlib import AbstractContextManager, suppress
from types import CodeType
from typing import Any

import torch

from actlab.activations import ORIGINAL, Activation, ActivationModule, FeedForward, resolve
from actlab.activations.modules import UserModule
from actlab.common.user_code import monitoring
from actlab.tasks.base import Trial


class ReadTrackingTrial(Trial):
    """A trial that knows which of its attributes were read, or may have been in a copy."""

    def __getattribute__(self, name: str) -> Any:
        super().__getattribute__("__dict__").setdefault("_read", set()).add(name)
        value = super().__getattribute__(name)
        return {key: item for key, item in value.items() if key != "_read"} if name == "__dict__" else value

    def was_read(self, name: str) -> bool:
        return not self._read.isdisjoint((name, "__dict__", "__reduce_ex__"))


class _Factory:
    """The `make_activation` that a user's function gets: an Activation that notes other uses than a call."""

    def __init__(self, activation: Activation) -> None:
        self._activation, self.expansion, self.inspected = activation, activation.expansion, False
        self.__name__ = activation.name  # As the class that it stands in for has.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._activation(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._activation, name)
        self.inspected |= not name.startswith("_")
        return value

    def __repr__(self) -> str:
        return repr(self._activation)

    def __reduce__(self) -> Any:
        self.inspected = True  # It may run in another process.
        return resolve, (self._activation,)


class ActivationProbe:
    """Notes the first time that a module of one activation runs, and costs nothing after that."""

    def __init__(self, activation: Activation) -> None:
        self.factory, self._name = _Factory(activation), activation.ungated.name
        self._first_call: dict[str, Any] = {}
        self._compiled = False

    def watching(self) -> AbstractContextManager[None]:
        from torch._dynamo.eval_frame import _TorchDynamoContext

        # A compiled graph does not call `forward`, so note whether `torch.compile`'s wrapper is entered.
        wrappers = filter(inspect.iscode, _TorchDynamoContext.__call__.__code__.co_consts)
        codes = [*(kind.forward.__code__ for kind in (ActivationModule, UserModule, FeedForward)), *wrappers]
        return monitoring(sys.monitoring.events.PY_START, torch.compiler.disable(self._on_start), codes)

    def _on_start(self, code: CodeType, offset: int) -> object:
        self._compiled |= code.co_name != "forward"
        if self._first_call or code.co_name != "forward":
            return sys.monitoring.DISABLE
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(f.f_code.co_name == "swap" and f.f_globals["__name__"].startswith("actlab.") for f in frames):
            return None  # `swap` is trying the model out, which is not training.
        module, x, *_ = next(frame for frame in frames if frame.f_code is code).f_locals.values()
        names = (getattr(getattr(each, "activation", None), "name", None) for each in module.modules())
        if self._name in names:
            self._first_call = {"activation": "ran", "torch_seed": torch.initial_seed()}
            with suppress(Exception):  # A tracer's stand-in for a tensor has no values.
                self._first_call["first_input"] = float(x.detach().abs().sum(dtype=torch.float32))
        return None

    def observed(self) -> dict[str, Any]:
        """The record's `observed` field."""
        state = "compiled" if self._compiled else "used by name" if self.factory.inspected else "never ran"
        state = "original" if self.factory._activation is ORIGINAL else state
        return self._first_call or {"activation": state, "torch_seed": torch.initial_seed()}
