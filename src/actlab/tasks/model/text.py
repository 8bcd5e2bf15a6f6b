"""A user's causal language model, on the text task's data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actlab.activations import Activation
from actlab.data.text import DATASETS, Bytes, load_text
from actlab.errors import FatalRunError, UsageError
from actlab.models.inspect.state import dry_run
from actlab.tasks.base import Options, Split, Trial
from actlab.tasks.engine import Step
from actlab.tasks.model.architectures import HuggingFaceModel, ModelLike, Sizes
from actlab.tasks.model.engine import schedule
from actlab.tasks.model.network import example_batch, logits_of
from actlab.tasks.model.recipe import TEXT_PRESETS, TextRecipe, check_options
from actlab.tasks.model.task import ModelTask, ModelTrainer, architecture_of
from actlab.tasks.model.tokens import CHUNK, Tokenizer, score_text
from actlab.tasks.seeds import stream
from actlab.tasks.text.recipe import fit
from actlab.tasks.trainer import Diverged

LR_TIMES_WIDTH, MOST_LR = 0.4, 3e-3
"""Wider models want smaller rates. This gives 5e-4 at a width of 768, and 2e-4 at 2,048."""
CAUSAL_ROWS = 3


@dataclass(frozen=True)
class Data:
    """Tokens on the device."""

    train: Tensor
    test: Tensor
    bytes_per_token: float
    """In the test text."""
    vocab_size: int


def check_causal(model: nn.Module, tokens: Tensor) -> None:
    """Refuses a model whose logits in the middle of `tokens`, (count, length), depend on what follows."""
    half = tokens.shape[1] // 2
    other = torch.cat([tokens[:, :half], (tokens[:, half:] == 0).long()], dim=1)
    with dry_run(model, hooks=True):
        first, second = (logits_of(model(each))[:, half - 1].float() for each in (tokens, other))
    # Experts round differently when they get other tokens, and that can change the route in a rare row.
    if (first - second).abs().mean(-1).median() > 3e-5 * first.abs().mean():
        raise FatalRunError(
            "The model sees later tokens, so it could copy the ones that it has to predict. "
            "Give it a causal mask; in an encoder's config.json, set is_decoder to true."
        )


class TextTrainer(ModelTrainer[TextRecipe, Data]):
    def test_cost(self) -> float:
        return len(self.data.test) / (3 * self.recipe.batch * self.recipe.context)

    def start(self) -> Iterator[Step]:
        recipe, device = self.recipe, self.engine.device
        generator = stream(self.trial.seed, "batches", device)
        windows = self.data.train.unfold(0, recipe.context + 1, 1)
        for rate in schedule(recipe, self.steps()):
            tokens = windows[torch.randint(len(windows), (recipe.batch,), generator=generator, device=device)]
            yield Step(tuple(part.long().contiguous() for part in (tokens[:, :-1], tokens[:, 1:])), rate)

    def score(self) -> float:
        data, recipe = self.data, self.recipe
        bits = score_text(self.engine.predict, data.test, data.bytes_per_token, recipe.context, recipe.batch)
        if not math.isfinite(bits):
            raise Diverged("non-finite output on the test text")
        if bits * data.bytes_per_token > math.log2(data.vocab_size):
            raise Diverged(f"{bits:.3g} bits per byte, which is worse than guessing")
        # Again, since layers that start at zero hide a missing mask in an untrained model.
        check_causal(self.engine.network, data.train.unfold(0, recipe.context, 1)[:CAUSAL_ROWS].long())
        return bits


class TextModelTask(ModelTask):
    name, presets, data_sets, trainer = "text", TEXT_PRESETS, DATASETS, TextTrainer
    metric, lower_is_better, margin = "bits per byte", True, 0.005
    check_options = staticmethod(partial(check_options, TextRecipe))

    def __init__(
        self,
        model: ModelLike,
        data: str | Path = "stdlib",
        preset: str | None = None,
        device: str = "cpu",
        bf16: bool | None = None,
    ) -> None:
        preset, self.architecture = self.preset_for(preset, device), architecture_of(model)
        self.recipe, self.notes = TEXT_PRESETS[preset], list[str]()
        self.tokenizer, self.vocab_size, self.most_context = Tokenizer(), 256, math.inf
        if isinstance(self.architecture, HuggingFaceModel):
            self._follow_config(self.architecture, Tokenizer.of(str(model)))
        self.corpus = load_text(data)
        train, test = self._split("test")
        self.byte_counts = len(train), len(test)
        sample = _decoded(train[:CHUNK])
        tokens = self.tokenizer.encode(sample)
        if self.tokenizer.decode(tokens).strip() != sample.encode().strip():
            self.notes.append(
                "The tokenizer loses part of the text, so scores do not compare with other models'."
            )
        train_tokens, test_tokens = (
            len(part) * len(tokens) // min(CHUNK, len(train)) for part in (train, test)
        )
        self.test_examples, self.most_tokens = test_tokens // self.recipe.context, train_tokens // 2
        self.recipe_for(None, {})
        recipe, shortened = fit(self.recipe, train_tokens)
        self.notes += shortened
        super().__init__(preset, recipe, device, bf16)  # type: ignore[arg-type]

    def _follow_config(self, model: HuggingFaceModel, tokenizer: Tokenizer) -> None:
        self.tokenizer, listed = tokenizer, model.setting("vocab_size")
        self.vocab_size = max(listed, tokenizer.size) if tokenizer.definition else 256
        if not tokenizer.definition:
            self.notes.append(f"{model.name} has no tokenizer, so it reads bytes, with a vocabulary of 256.")
        elif self.vocab_size != listed:
            self.notes.append(
                f"The vocabulary is the tokenizer's {self.vocab_size:,}, not the config's {listed:,}."
            )
        if (positions := model.setting("max_position_embeddings", "max_seq_len") or 0) > 0:
            self.most_context = positions
        weight = model.setting("router_aux_loss_coef", "aux_loss_coef")
        self.recipe = replace(
            self.recipe,
            context=min(self.recipe.context, self.most_context),
            lr=min(MOST_LR, float(f"{LR_TIMES_WIDTH / (model.setting('hidden_size') or 400):.1g}")),
            aux_loss=self.recipe.aux_loss if weight is None else float(weight),
        )

    def _split(self, which: Split) -> tuple[Bytes, Bytes]:
        """Of a long text, pieces from all through it are trained on."""
        train, held = self.corpus.split(which, self.recipe.test_bytes)
        if len(train) > self.recipe.train_bytes:
            starts = np.linspace(0, len(train) - CHUNK, self.recipe.train_bytes // CHUNK).astype(int)
            train = np.concatenate([train[start : start + CHUNK] for start in starts])
        return train, held

    def sizes(self, recipe: TextRecipe) -> Sizes:
        return {"vocab_size": self.vocab_size, "context": recipe.context}

    def check_model(self, model: nn.Module) -> None:
        super().check_model(model)
        check_causal(model, example_batch(self.sizes(self.recipe), CAUSAL_ROWS)[0])

    def setup(self) -> dict[str, Any]:
        return super().setup() | {
            "tokenizer": self.tokenizer.fingerprint,
            "data": self.corpus.name,
            "data_fingerprint": self.corpus.fingerprint,
            "train_bytes": self.byte_counts[0],
            "test_bytes": self.byte_counts[1],
            "test_split": "fixed",
            "notes": [*self.corpus.notes, *self.notes],
        }

    def recipe_for(self, activation: Activation | None, options: Options) -> TextRecipe:
        recipe = replace(self.recipe, **self.check_options(options))
        if recipe.context > self.most_context:
            raise UsageError(
                f"{self.architecture.name} reads at most {self.most_context:,} tokens. Lower context."
            )
        if recipe.context > self.most_tokens:
            raise UsageError(
                f"The text gives about {2 * self.most_tokens:,} tokens, too few for a context of "
                f"{recipe.context:,}. Give more text, and check that the tokenizer suits it."
            )
        return recipe

    def on_device(self, trial: Trial) -> Data:
        train, held = map(_decoded, self._split(trial.split))
        tokens, scored = (self.tokenizer.encode(text).to(trial.device) for text in (train, held))
        return Data(tokens, scored, self.tokenizer.bytes_per_token(held, scored), self.vocab_size)

    def description(self) -> dict[str, Any]:
        return super().description() | {"tokenizer": self.tokenizer.definition, "vocab_size": self.vocab_size}


class OwnTextModelTask(TextModelTask):
    tracked = True


def _decoded(text: Bytes) -> str:
    """Without the halves of characters at which the text was cut."""
    return text.tobytes().decode(errors="ignore")
