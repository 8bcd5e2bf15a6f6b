"""What `--model` does alike for images and for text."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import psutil
import torch
from torch import nn

from actlab.activations import ORIGINAL, Activation
from actlab.common.wording import duration, plural
from actlab.errors import FatalRunError, UsageError
from actlab.models.swap import SwapResult, SwapWarning
from actlab.tasks.base import Options, Outcome, Trial
from actlab.tasks.builtin import BuiltinTask
from actlab.tasks.devices import has_bf16
from actlab.tasks.engine import Step
from actlab.tasks.model.architectures import Architecture, ModelLike, OwnModel, Sizes, kind_of
from actlab.tasks.model.engine import ModelEngine
from actlab.tasks.model.network import assemble, build, example_batch, seeded, tried
from actlab.tasks.model.recipe import Recipe
from actlab.tasks.trainer import Trainer, tuned_for

BYTES_PER_PARAMETER = 16
"""Its value, its gradient and Adam's two averages, in fp32."""


def architecture_of(model: ModelLike) -> Architecture:
    with seeded(0, "import"):  # A user's file may draw from the global generators, or seed them.
        return kind_of(model).named(model)


class ModelTrainer[R: Recipe, D](Trainer[ModelEngine, R, D]):
    def steps(self) -> int:
        return max(1, round(self.recipe.steps * self.trial.budget))

    def train(self) -> None:
        with seeded(self.trial.seed, "dropout", self.engine.device):
            super().train()


class ModelTask(BuiltinTask):
    """A subclass sets `architecture` and loads its data, and then calls this constructor."""

    revision, has_original, always_stored = 1, True, "batch steps lr"
    tuned = MappingProxyType({"lr": (1 / 4, 4)})
    architecture: Architecture
    test_examples: int
    """How many images, or windows of text, a run is scored on."""

    def __init__(self, preset: str, recipe: Recipe, device: str, bf16: bool | None, hint: str = "") -> None:
        # On a CPU, whether autocast helps or costs depends on the model's layers.
        mixed = device.startswith("cuda") and (has_bf16(device) if bf16 is None else bf16)
        super().__init__(preset, recipe, device, torch.bfloat16 if mixed else torch.float32)
        self._swaps: dict[Hashable, str] = {}
        self._arms: list[Recipe] = []
        self._check_memory(device)
        model = tried(self.architecture, self.sizes(recipe), hint)
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        self.check_model(model)

    @classmethod
    def preset_for(cls, preset: str | None, device: str) -> str:
        cls.check({"preset": preset}, [])
        return preset or ("medium" if device.startswith("cuda") else "small")

    @property
    def code(self) -> object:
        return self.architecture.function if isinstance(self.architecture, OwnModel) else self

    @abstractmethod
    def sizes(self, recipe: Any) -> Sizes: ...

    def wrap(self, model: nn.Module, device: str) -> nn.Module:
        """The module that is trained and saved."""
        return model

    def check_model(self, model: nn.Module) -> None:
        """Raises UsageError for an untrained model that would give a misleading score."""
        if not isinstance(self.architecture, OwnModel):
            return
        ours, others = (
            list(m.parameters()) for m in (model, build(self.architecture, self.sizes(self.recipe), 1))
        )
        if not set(ours).isdisjoint(others):
            problem = "returns the same layers at each call, so runs would train on from each other"
        elif len(ours) == len(others) and all(map(torch.equal, ours, others)):
            problem = "gives the same weights for every seed, so the runs would vary too little"
        else:
            return
        raise UsageError(
            f"{self.architecture.name}() {problem}. "
            "Make the layers inside it, without seeding or loading weights."
        )

    def _check_memory(self, device: str) -> None:
        """Counts a library's model without allocating it."""
        if isinstance(self.architecture, OwnModel):
            return
        needed = total = 0
        with suppress(Exception), torch.device("meta"), seeded(0, "weights"):  # `tried` reports a failure.
            parameters = self.architecture.build(self.sizes(self.recipe)).parameters()
            needed = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in parameters)
            if self.device_type == "cuda":
                total = torch.cuda.get_device_properties(device).total_memory
            else:
                total = psutil.virtual_memory().total
        if needed > total > 0:
            raise UsageError(
                f"Training {self.architecture.name} takes over {needed / 2**30:,.0f} GiB, and {device} has "
                f"{total / 2**30:,.0f}. Choose a smaller model, or a config.json with fewer layers."
            )

    def setup(self) -> dict[str, Any]:
        return super().setup() | self.architecture.setup()

    def description(self) -> dict[str, Any]:
        return {"task": "model", "model": self.architecture.description()}

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        """Also tries the arm's swap, so that its errors come before any run and its warnings come once."""
        recipe = self.recipe_for(activation, options)
        self._arms.append(recipe)
        key = activation.fingerprint, recipe.alternate, recipe.include, recipe.exclude
        if key not in self._swaps and (activation is not ORIGINAL or any(key[1:])):
            _, result = assemble(self.architecture, self.sizes(recipe), activation, recipe, 0)
            self._swaps[key] = str(SwapResult(result.activation, result.swapped, result.skipped))
            for text in result.warnings:
                warnings.warn(
                    f"{activation.name} in {self.architecture.name}: {text}", SwapWarning, stacklevel=1
                )
        return super().configure(activation, options)

    def briefing(self) -> list[str]:
        """The sites of each swap and, on a CPU, about how long the first arm's runs take."""
        recipe = self._arms[0] if self._arms else self.recipe
        text = f"{self.architecture.name} has {self.parameter_count:,} parameters, and trains afresh."
        if self.device_type == "cpu":
            seconds = self._step_seconds(recipe) * (recipe.steps + self.test_examples / (3 * recipe.batch))
            text += (
                f" A run of {plural(recipe.steps, 'step')} takes about {duration(seconds)} on "
                f"{plural(torch.get_num_threads(), 'core')} here."
            )
            if seconds > 300:
                shorter = "" if self.preset == "tiny" else " --preset tiny gives a first look."
                text += f" A GPU or a smaller model takes less.{shorter}"
        return [*self._swaps.values(), text]

    def _step_seconds(self, recipe: Recipe) -> float:
        """The time of a second step, since the first also allocates."""
        step = Step(example_batch(self.sizes(recipe), recipe.batch), torch.tensor(0.0))
        with tuned_for("cpu"), seeded(0, "dropout"):
            unswapped = replace(recipe, alternate=False, include="", exclude="")
            engine = self.make_engine(ORIGINAL, unswapped, "cpu")
            engine.step(step)
            started = time.perf_counter()
            engine.step(step)
            return time.perf_counter() - started

    def make_engine(self, activation: Activation, recipe: Any, device: str, seed: int = 0) -> ModelEngine:
        model, _ = assemble(self.architecture, self.sizes(recipe), activation, recipe, seed)
        return ModelEngine(self.wrap(model, device), recipe, device, self.dtype)

    def engine_for(
        self, activation: Activation, recipe: Any, trial: Trial, reuse: bool = True
    ) -> ModelEngine:
        """Always a new one, as only its constructor knows how to initialise a model."""
        return self.make_engine(activation, recipe, trial.device, trial.seed)

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        try:
            with seeded(trial.seed, "test", trial.device):
                return super().run(activation, options, trial)
        except torch.OutOfMemoryError:
            batch = self.recipe_for(activation, options).batch
            raise FatalRunError(
                f"{self.architecture.name} ran out of memory on {trial.device} with batches of {batch}. "
                f"Give every arm a smaller one, as in {activation.name}:batch={max(2, batch // 4)}."
            ) from None
