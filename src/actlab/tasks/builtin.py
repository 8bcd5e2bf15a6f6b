"""What the built-in tasks share: presets, and keeping the engine and the data from run to run."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from actlab.activations import Activation
from actlab.errors import unknown
from actlab.tasks import saved
from actlab.tasks.base import Options, Outcome, Task, Trial
from actlab.tasks.engine import Engine
from actlab.tasks.options import options_of
from actlab.tasks.trainer import Trainer, tuned_for

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


class BuiltinTask(Task):
    tracked = False
    name: ClassVar[str]
    revision: ClassVar[int]
    """Part of every record's key. Raise it when a change to the task's code makes runs score differently."""
    presets: ClassVar[Mapping[str, Any]]
    data_sets: ClassVar[Mapping[str, str]]
    trainer: ClassVar[type[Trainer]]
    tuned: ClassVar[Mapping[str, tuple[float, float]]]
    """The options that tuning draws, with the least and the greatest multiple of the preset's value."""
    always_stored: ClassVar[str]
    """The options that are in every record. Never add to them: a new one is left out while it is neutral."""
    presets_title: ClassVar[str] = "presets"

    def __init__(self, preset: str, recipe: Any, device: str, dtype: torch.dtype) -> None:
        self.preset, self.recipe, self.dtype = preset, recipe, dtype
        self.device_type = torch.device(device).type
        self._kept: dict[str, tuple[Hashable, Any]] = {}
        self._last: tuple[Activation, Trainer] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}, "_last": None}

    @classmethod
    def listing(cls) -> dict[str, dict[str, str]]:
        presets = {name: recipe.description for name, recipe in cls.presets.items()}
        return {cls.presets_title: presets, "data_sets": dict(cls.data_sets)}

    @classmethod
    def check(cls, settings: Mapping[str, Any], options: list[Options]) -> None:
        if (preset := settings.get("preset")) is not None and preset not in cls.presets:
            raise unknown("preset", preset, cls.presets)
        for each in options:
            cls.check_options(each)

    @staticmethod
    @abstractmethod
    def check_options(options: Options) -> dict[str, Any]:
        """An arm's options as recipe fields. Needs no data."""

    @abstractmethod
    def recipe_for(self, activation: Activation, options: Options) -> Any:
        """The preset with an arm's options. Raises UsageError if they do not suit the data or each other."""

    @abstractmethod
    def make_engine(self, activation: Activation, recipe: Any, device: str) -> Engine: ...

    @abstractmethod
    def on_device(self, trial: Trial) -> Any:
        """The data that the trial trains and scores on."""

    def engine_for(self, activation: Activation, recipe: Any, trial: Trial, reuse: bool = True) -> Engine:
        """With `reuse`, the last run's engine if it fits, along with what it has compiled."""
        make = partial(self.make_engine, activation, recipe, trial.device)
        shape = [
            getattr(recipe, name) for name, entry in options_of(recipe).items() if entry.metadata["compiled"]
        ]
        return self._keep("engine", (activation.fingerprint, trial.device, *shape), make) if reuse else make()

    def data_key(self, trial: Trial) -> Hashable:
        """Trials with equal keys get the same data."""
        return trial.device, trial.split

    def description(self) -> dict[str, Any]:
        """What a saved network needs besides its recipe and its weights."""
        return {}

    def setup(self) -> dict[str, Any]:
        return {
            "task": self.name,
            "revision": self.revision,
            "preset": self.preset,
            "precision": _PRECISIONS[self.dtype],
            "device_type": self.device_type,
        }

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        recipe = self.recipe_for(activation, options)
        stored = {
            name: getattr(recipe, name)
            for name, entry in options_of(recipe).items()
            if name in self.always_stored.split() or getattr(recipe, name) != entry.metadata["neutral"]
        }
        return {"formula": activation.fingerprint, "recipe": stored}

    def space(self, options: Options) -> dict[str, tuple[float, float]]:
        usual = _values(self.recipe)
        ranges = {name: (usual[name] * low, usual[name] * high) for name, (low, high) in self.tuned.items()}
        return {name: bounds for name, bounds in ranges.items() if name not in options}

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        self._last = None
        recipe = self.recipe_for(activation, options)
        with tuned_for(trial.device):
            data = self._keep("data", self.data_key(trial), lambda: self.on_device(trial))
            trainer = self.trainer(self.engine_for(activation, recipe, trial), recipe, data, trial)
            outcome = trainer.run()
            if outcome.score is None and trial.diagnose:
                # A replay, so that healthy runs pay nothing; on a new engine, as a graph cannot be watched.
                del trainer  # frees an engine that is not kept
                again = Trial(trial.seed, trial.device, trial.split, trial.budget)
                trainer = self.trainer(self.engine_for(activation, recipe, again, False), recipe, data, again)
                outcome = replace(outcome, diagnosis=trainer.diagnose())
        self._last = activation, trainer
        return outcome

    def save(self, folder: Path) -> None:
        """Writes the network that the last run trained."""
        if self._last is None:
            raise RuntimeError("Nothing has been trained yet.")
        activation, trainer = self._last
        description = {"task": self.name, "recipe": _values(trainer.recipe), **self.description()}
        saved.save(Path(folder), trainer.engine.network, activation, description)

    def _keep(self, what: str, key: Hashable, make: Callable[[], Any]) -> Any:
        if what not in self._kept or self._kept[what][0] != key:
            self._kept.pop(what, None)  # frees the old one's memory first
            self._kept[what] = key, make()
        return self._kept[what][1]


def _values(recipe: Any) -> dict[str, Any]:
    return {name: getattr(recipe, name) for name in options_of(recipe)}
