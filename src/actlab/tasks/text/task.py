"""The text task as the lab sees it: a corpus, and a preset fitted to it."""

from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from actlab.activations import Activation
from actlab.data.text import DATASETS, load_text
from actlab.tasks.base import Options, Trial
from actlab.tasks.builtin import BuiltinTask
from actlab.tasks.devices import has_bf16
from actlab.tasks.text.engine import TextEngine
from actlab.tasks.text.recipe import PRESETS, Recipe, check_options, fit
from actlab.tasks.text.trainer import Data, TextTrainer


class TextTask(BuiltinTask):
    """A small transformer that predicts the next byte of a text."""

    name, revision, presets_title = "text", 2, "text_presets"
    presets, data_sets, trainer = PRESETS, DATASETS, TextTrainer
    tuned = MappingProxyType({"lr": (1 / 3, 3), "adam_lr": (1 / 3, 3)})
    metric, lower_is_better, margin = "bits per byte", True, 0.005
    always_stored = """
        gated alternate equal_params width expansion layers context batch steps lr momentum adam_lr
    """
    check_options = staticmethod(check_options)

    def __init__(
        self,
        data: str | Path = "stdlib",
        preset: str | None = None,
        device: str = "cpu",
        bf16: bool | None = None,
    ) -> None:
        self.check({"preset": preset}, [])
        self.corpus = load_text(data)
        preset = preset or ("medium" if device.startswith("cuda") else "small")
        self.sizes = [len(part) for part in self.corpus.split("test", PRESETS[preset].test_bytes)]
        recipe, self.notes = fit(PRESETS[preset], self.sizes[0])
        bf16 = has_bf16(device) if bf16 is None else bf16
        super().__init__(preset, recipe, device, torch.bfloat16 if bf16 else torch.float32)

    def setup(self) -> dict[str, Any]:
        return super().setup() | {
            "data": self.corpus.name,
            "data_fingerprint": self.corpus.fingerprint,
            "train_bytes": self.sizes[0],
            "test_bytes": self.sizes[1],
            "test_split": "fixed",
            "notes": [*self.corpus.notes, *self.notes],
        }

    def recipe_for(self, activation: Activation, options: Options) -> Recipe:
        return replace(
            self.recipe, **{"gated": activation.gated or self.recipe.gated} | check_options(options)
        )

    def make_engine(self, activation: Activation, recipe: Recipe, device: str) -> TextEngine:
        return TextEngine(activation, recipe, device, self.dtype)

    def on_device(self, trial: Trial) -> Data:
        parts = self.corpus.split(trial.split, self.recipe.test_bytes)
        return Data(*(torch.from_numpy(part).to(trial.device) for part in parts))
