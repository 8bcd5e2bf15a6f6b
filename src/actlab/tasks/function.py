"""A user's own training function as a task."""

import inspect
import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import chdir, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actlab.activations import Activation, compile_seconds, wait_for_kernels
from actlab.common.user_code import as_script, in_spawned_processes, load_object, run_file
from actlab.errors import FatalRunError, UsageError, unknown
from actlab.tasks.base import Options, Outcome, Task, Trial
from actlab.tasks.usage import ActivationProbe, ReadTrackingTrial

_PURPOSES = {
    "split": ("Tuning", 'score on held-out training data when trial.split is "validation"'),
    "budget": ("Equal time", "train for trial.budget times its usual length"),
}
_working_folders: dict[int, tuple[object, Path]] = {}
"""By a function's id, where its file's top level moved to. Only its runs go there, and not their records.

The function is held too, so that no other can get its id.
"""


class FunctionTask(Task):
    """Your own training function, named with --train."""

    has_original = True  # For a function that calls `swap`. Making a module of it is an error.

    def __init__(self, train: Callable[..., Any] | str, device: str, metric: str = "") -> None:
        self.script = None
        if isinstance(train, str):
            _seed_everything(0)  # Random data that the file makes as it loads is then the same each time.
            self.script = Path(train.rpartition(":")[0]).expanduser().resolve()
            with chdir(start := Path.cwd()):
                train = load_object(train, "a training function")
                if Path.cwd() != start:
                    _working_folders[id(train)] = train, Path.cwd()
        _, self.cwd = _working_folders.get(id(train), (train, Path()))
        if not callable(train):
            raise UsageError(f"The training function must be a function, not a {type(train).__name__}.")
        self.function, self.device_type, self.metric = train, device.partition(":")[0], metric or "score"
        inner = getattr(train, "func", train)  # of a functools.partial
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.file = self.script or Path(getattr(inspect.getmodule(inner), "__file__", "train.py")).absolute()

    @property
    def code(self) -> object:
        return self.function

    def setup(self) -> dict[str, Any]:
        return {"function": self.name, "device_type": self.device_type}

    def require(self, attribute: str) -> None:
        if "trial" not in inspect.signature(self.function).parameters:
            feature, duty = _PURPOSES[attribute]
            raise UsageError(
                f"{feature} needs {self.name}() to take a parameter named `trial`, and to {duty}."
            )

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        self._bind(activation, options, Trial(0, "cpu"))
        return super().configure(activation, options)

    def _bind(self, make_activation: object, options: Options, trial: Trial) -> inspect.BoundArguments:
        """Match by name. If none is named `make_activation`, the first other parameter gets that."""
        signature = inspect.signature(self.function)
        kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
        starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        named = [name for name in kinds if kinds[name] not in starred and name not in ("seed", "trial")]
        values = {name: value for name, value in (("seed", trial.seed), ("trial", trial)) if name in kinds}
        free = [name for name in named if name not in getattr(self.function, "keywords", ())]  # of a partial
        if first := "make_activation" if "make_activation" in named else next(iter(free), None):
            values[first] = make_activation  # type: ignore[assignment]
            named.remove(first)
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds.values()
        for option in options:
            if option in ("seed", "trial", *values) or (option not in named and not takes_any):
                raise unknown(f"option of {self.name}()", option, named)
        keywords: dict[str, Any] = {**values, **options}
        positional = [
            keywords.pop(name)
            for name in kinds
            if kinds[name] == inspect.Parameter.POSITIONAL_ONLY and name in keywords
        ]
        if not first:
            # A wrapper that hides the signature. By position, the seed could land in another parameter.
            positional, keywords["seed"] = [make_activation], trial.seed
        try:
            return signature.bind(*positional, **keywords)
        except TypeError as error:
            raise UsageError(
                f"Cannot call {self.name}(): {error}. It should start `def train(make_activation, seed)`. "
                "Parameters are matched by name, and any other needs a default or a value in every arm."
            ) from None

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        _warm_up()
        needed = ["split"] * (trial.split == "validation") + ["budget"] * (trial.budget != 1)
        trial = ReadTrackingTrial(**vars(trial)) if needed else trial
        _seed_everything(trial.seed)
        if self.device_type == "cuda":
            torch.cuda.set_device(torch.device(trial.device).index or 0)
        probe = ActivationProbe(activation)
        call = self._bind(probe.factory, options, trial)
        # A DataLoader's workers can unpickle the file's classes only if they have run the file.
        loaded = in_spawned_processes(run_file, self.script) if self.script and self.script.exists() else None
        with (
            wait_for_kernels(),
            chdir(self.cwd),
            as_script(self.file),
            loaded or nullcontext(),
            probe.watching(),
        ):
            compiled, start = compile_seconds(), time.perf_counter()
            returned = self.function(*call.args, **call.kwargs)
            inputs = {"metric:": self.metric} if isinstance(returned, Mapping) else {}
            score = self._score(returned)
            seconds, compiling = time.perf_counter() - start, compile_seconds() - compiled
        if not math.isfinite(score):
            return Outcome(
                None, seconds - compiling, compiling, reason=f"the score was {score}", inputs=inputs
            )
        for attribute in needed:
            if not trial.was_read(attribute):  # type: ignore[attr-defined]
                feature, duty = _PURPOSES[attribute]
                raise FatalRunError(
                    f"{self.name}() never read trial.{attribute}. {feature} needs it to {duty}."
                )
        return Outcome(score, seconds - compiling, compiling, observed=probe.observed(), inputs=inputs)

    def _score(self, value: Any) -> float:
        if isinstance(value, Mapping):
            if self.metric not in value:
                raise FatalRunError(
                    f"{self.name}() returned a dict without {self.metric!r}. "
                    f"Pick one of its keys with --metric: {', '.join(map(str, value))}."
                )
            value = value[self.metric]
        if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, torch.Tensor | np.ndarray) or not hasattr(value, "__float__"):
            raise FatalRunError(
                f"{self.name}() must return one number, or a dict of them, but returned {value!r:.80}."
            )
        return float(value)


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed formats a traceback for each kind of accelerator, even where there is none.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)


@cache
def _warm_up() -> None:
    """A process's first optimiser imports much of PyTorch. That second is no part of the first arm's time."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
