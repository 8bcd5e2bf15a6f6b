"""Text that a language model writes itself, so that it keeps what the user's text does not cover.

The idea is the data-free distillation of LLM-QAT (arXiv 2305.17888).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_ROWS, _LENGTH, _MOST_TOKENS = 64, 96, 1 << 23
_NOISE = 0.04
"""The share of tokens that are drawn uniformly. They bring in rare tokens, and break up repetition."""
_RUNS = 0.008
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def is_language_model(model: Any) -> bool:
    """Whether it is a Hugging Face model that continues a text, with no encoder."""
    generates = isinstance(model, nn.Module) and hasattr(type(model), "generate") and model.can_generate()  # type: ignore[operator]
    return generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def context_length(model: Any) -> int:
    """The longest sequence to train on."""
    return min(getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1024, 1024)


@torch.no_grad()
def write(model: Any, go_on: Callable[[], bool]) -> Tensor:
    """Sampled passages, each from a random first token, joined into one sequence shaped (tokens,)."""
    vocabulary, length = model.get_input_embeddings().weight.shape[0], min(_LENGTH, context_length(model))
    passages: list[Tensor] = []
    while not passages or (go_on() and len(passages) * _ROWS * length < _MOST_TOKENS):
        noise = torch.randint(vocabulary, (_ROWS, length)).to(model.device)
        is_noise = torch.rand(_ROWS, length).to(model.device) < _NOISE
        tokens, cache = noise[:, :1], dict[str, Any]()
        while (place := tokens.shape[1]) < length and go_on():
            ids = tokens[:, -1:] if cache else tokens
            output = model(input_ids=ids, use_cache=True, return_dict=True, **cache)
            cache = cache_of(output)
            drawn = sample(output.logits[:, -1, :vocabulary])
            tokens = torch.cat([tokens, noise.where(is_noise, drawn)[:, place, None]], 1)
        passages.append(tokens.flatten().cpu())
    return torch.cat(passages)


def sample(logits: Tensor) -> Tensor:
    """One class for each row, shaped (rows, 1). `multinomial` would draw a random number for every class."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:])
    return drawn.clamp_max(logits.shape[-1] - 1)


def excerpt(written: Tensor, like: Tensor) -> dict[str, Tensor]:
    """A batch with the shape of the token ids `like`, whose rows start at random places in `written`.

    A few tokens are overwritten by runs of one of the first ids, which in most vocabularies are single bytes.
    Models seldom write such runs, and a square can blow up on an input that it has never met.
    """
    starts = torch.randint(len(written), (len(like), 1))
    ids = written[(starts + torch.arange(like.shape[1])) % len(written)]
    for start in (torch.rand(ids.numel()) < _RUNS).nonzero()[:, 0].tolist():
        length, token = int(torch.randint(1, 9, ())), torch.randint(min(256, int(written.max()) + 1), ())
        ids.view(-1)[start : start + length] = token
    ids = ids.to(like.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def cache_of(output: Any) -> dict[str, Any]:
    """The keyword that hands a model's cache back to it. Its name depends on the model and the release."""
    return next(({name: output[name]} for name in CACHE_NAMES if name in output), {})
