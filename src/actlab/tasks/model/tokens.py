"""Text as a model's tokens, and a score on them that does not depend on the tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import batched
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actlab.errors import UsageError
from actlab.tasks.model.architectures import require_extra
from actlab.tasks.text.trainer import bits_per_byte

CHUNK = 1 << 16
"""Text is tokenized in pieces of this many characters, side by side."""
_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


@dataclass
class Tokenizer:
    definition: str | None = None
    """The content of a tokenizer.json. Without one, each byte is a token."""

    @classmethod
    def of(cls, model: str | Path) -> "Tokenizer":
        """That of a Hugging Face model. A folder without one gives bytes."""
        path = Path(model).expanduser()
        folder = path.parent if path.name == "config.json" else path
        if path.exists() and not any(file for pattern in _FILES for file in folder.glob(pattern)):
            return cls()
        auto, place = require_extra("transformers").AutoTokenizer, str(folder if path.exists() else model)
        try:
            backend = auto.from_pretrained(place, trust_remote_code=False).backend_tokenizer
        except Exception as error:
            raise UsageError(
                f"Cannot read the tokenizer of {model} ({shorten(str(error), 200)}). Give a folder with its "
                "config.json and a tokenizer.json, or with the config alone to train on bytes."
            ) from error
        backend.no_truncation()
        backend.no_padding()
        return cls(backend.to_str())

    def __getstate__(self) -> dict[str, Any]:
        return {"definition": self.definition}

    @cached_property
    def _backend(self) -> Any:
        return require_extra("tokenizers").Tokenizer.from_str(self.definition)

    @cached_property
    def size(self) -> int:
        return 1 + max(self._backend.get_vocab().values(), default=0) if self.definition else 256

    @property
    def fingerprint(self) -> str:
        return sha256(self.definition.encode()).hexdigest()[:16] if self.definition else "bytes"

    def encode(self, text: str) -> Tensor:
        """Shaped (count,), as int32, with no special token added."""
        if not self.definition:
            return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).astype(np.int32))
        pieces = (text[start : start + CHUNK] for start in range(0, len(text) or 1, CHUNK))
        encoded = (
            self._backend.encode_batch_fast(some, add_special_tokens=False) for some in batched(pieces, 64)
        )
        return torch.cat([torch.tensor(each.ids, dtype=torch.int32) for some in encoded for each in some])

    def decode(self, tokens: Tensor) -> bytes:
        if not self.definition:
            return bytes(tokens.tolist())
        return self._backend.decode(tokens.tolist(), skip_special_tokens=False).encode()

    def bytes_per_token(self, text: str, tokens: Tensor) -> float:
        """Over the tokens that are predicted, which are all but the first."""
        whole = len(text.encode())
        # A token that is part of a character decodes to a replacement mark, which is longer.
        return max(1, whole - len(self.decode(tokens[:1]))) / max(1, len(tokens) - 1)


def score_text(
    predict: Callable[[Tensor], Tensor], tokens: Tensor, bytes_per_token: float, context: int, batch: int
) -> float:
    """Bits per byte: the cost of every token but the first, divided by the bytes that they stand for."""
    return bits_per_byte(predict, tokens, context, batch) / bytes_per_token
