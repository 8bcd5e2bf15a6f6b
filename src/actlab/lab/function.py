"""A user's own training function as a task."""

import inspect
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actlab.activations import Activation, compile_seconds, wait_for_kernels
from actlab.common.user_code import run_file
from actlab.errors import UsageError, missing_path, unknown
from actlab.lab.source import fingerprint
from actlab.tasks.base import Options, Outcome, Trial

_SHAPE = "def train(make_activation, seed, **options)"
SPLIT_UNREAD = "never read trial.split, so tuning would be scored on the test data"


class _WatchedTrial(Trial):
    """Knows whether its split was looked at, or may have been in a copy."""

    read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("split", "__dict__", "__reduce_ex__"):
            self.read = True
        return super().__getattribute__(name)


@cache
def _warm_up() -> None:
    """A process's first optimiser imports much of PyTorch. That second is no part of the first arm's time."""
    weight = torch.zeros(1, requires_grad=True)
    torch.optim.SGD([weight]).step()


def load_function(spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UsageError(
            f"Name a training function as file.py:function, such as train.py:main, not {spec!r}."
        )
    path = Path(file).expanduser()
    if not path.is_file():
        raise missing_path("file", path)
    ours, sys.argv = sys.argv, [file]  # a script that parses its arguments as it loads gets its defaults
    try:
        members = vars(run_file(path.resolve()))
    finally:
        sys.argv = ours
    if name not in members:
        own = [key for key, value in members.items() if inspect.isfunction(value)]
        raise unknown(f"function in {file}:", name, own)
    return members[name]


class FunctionTask:
    metric = "score"
    lower_is_better = False
    margin: float | None = None

    def __init__(self, function: Callable[..., Any], device_type: str) -> None:
        self.function, self.device_type = function, device_type
        inner = getattr(function, "func", function)  # of a functools.partial
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.module: str = getattr(inner, "__module__", "")
        file = getattr(sys.modules.get(self.module), "__file__", None)
        self.folder = Path(file).resolve().parent if file else Path.cwd()
        with self._beside():
            self.source = fingerprint(function)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @contextmanager
    def _beside(self) -> Iterator[None]:
        """Lets the function import the files beside it, as it could when it ran as a script."""
        folder = str(self.folder)
        missing = folder not in sys.path
        if missing:
            sys.path.append(folder)
        try:
            yield
        finally:
            if missing and folder in sys.path:
                sys.path.remove(folder)

    def setup(self) -> dict[str, Any]:
        return {
            "task": "function",
            "function": self.name,
            "source": self.source,
            "device_type": self.device_type,
        }

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        parameters = self.parameters
        given = {"seed", "trial", *list(parameters)[: 1 if "seed" in parameters else 2]}
        named = [
            name
            for name, parameter in parameters.items()
            if name not in given
            and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        for option in options:
            if option in ("seed", "trial") or (option not in named and not takes_any):
                raise unknown(f"option of {self.name}()", option, named)
        arguments, keywords = self._arguments(activation, options, Trial(0, "cpu"))
        try:
            inspect.signature(self.function).bind(*arguments, **keywords)
        except TypeError as error:
            raise UsageError(
                f"Cannot call {self.name}(): {error}. It should start `{_SHAPE}`, and each option "
                "needs a default or a value in every arm."
            ) from None
        return {"formula": activation.fingerprint, "options": dict(options)}

    def space(self, options: Options) -> dict[str, tuple[float, float]]:
        return {}

    def _arguments(
        self, activation: Activation, options: Options, trial: Trial
    ) -> tuple[list[Any], dict[str, Any]]:
        parameters = self.parameters
        keywords: dict[str, Any] = {**options, "trial": trial} if "trial" in parameters else {**options}
        if "seed" in parameters and parameters["seed"].kind != inspect.Parameter.POSITIONAL_ONLY:
            return [activation], keywords | {"seed": trial.seed}
        return [activation, trial.seed], keywords

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        _warm_up()
        if trial.split == "validation":
            trial = _WatchedTrial(**vars(trial))
        # A function that forgets one of these would depend on the runs before it, and so on any interruption.
        random.seed(trial.seed)
        np.random.seed(trial.seed)
        torch.manual_seed(trial.seed)
        if self.device_type == "cuda":
            torch.cuda.set_device(torch.device(trial.device).index or 0)
        arguments, keywords = self._arguments(activation, options, trial)
        with wait_for_kernels(), self._beside():
            compiled, start = compile_seconds(), time.perf_counter()
            score = self._score(self.function(*arguments, **keywords))
            seconds, compiling = time.perf_counter() - start, compile_seconds() - compiled
        if not math.isfinite(score):
            return Outcome(None, seconds - compiling, compiling, reason=f"the score was {score}")
        if isinstance(trial, _WatchedTrial) and not trial.read:
            raise UsageError(f"{self.name}() {SPLIT_UNREAD}.")
        return Outcome(score, seconds - compiling, compiling)

    def _score(self, value: Any) -> float:
        if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, torch.Tensor | np.ndarray) or not hasattr(value, "__float__"):
            raise TypeError(f"{self.name}() must return one number, the score, but returned {value!r:.80}")
        return float(value)
