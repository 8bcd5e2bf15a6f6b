"""Converting a Hugging Face language model on text, from a folder or the hub into a new folder."""

import json
import pydoc_data.topics
import random
import shutil
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, pairwise, takewhile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from actlab.common.wording import last_line
from actlab.errors import UsageError, missing_path
from actlab.models.convert.api import check_options, convert, reload_warnings
from actlab.models.convert.result import Conversion
from actlab.models.convert.training import Progress
from actlab.models.convert.writing import context_length

CHECKPOINT, REPORT, _LOCK, _DRAFT = "conversion.checkpoint", "conversion.json", ".lock", ".saving"
HELD_OUT_BYTES = 64 << 10
_WINDOW_BYTES = (1024, 1024, 1024, 1024, 1024, 1024, 1024, 3072)
"""Short windows make varied batches. The long ones cover late positions."""
_INDENTS = ("", "", " ", "  ", "   ", "    ", " " * 8, "\t")
_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


class Windows(Sequence[dict[str, torch.Tensor]]):
    """UTF-8 text as batches of one sequence each, tokenised on demand.

    With `indent`, one window in five has its lines indented at random. Prose has no runs of spaces, and
    without them a converted model breaks on code and tables.
    """

    def __init__(self, text: Any, tokenizer: Any, length: int, indent: bool = False) -> None:
        self.indent = indent
        self.text, self.tokenizer, self.length = memoryview(text), tokenizer, length
        sizes = (min(size, 3 * length) for size in cycle(_WINDOW_BYTES))
        self.spans = list(pairwise(takewhile(lambda end: end <= len(text), accumulate(sizes, initial=0))))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        text = bytes(self.text[slice(*self.spans[index])]).decode(errors="ignore")
        if self.indent and index % 5 == 2:
            choose = random.Random(index).choice
            text = "".join(choose(_INDENTS) + line for line in text.splitlines(keepends=True))
        return {"input_ids": torch.tensor([self.tokenizer(text, verbose=False)["input_ids"][: self.length]])}


def convert_pretrained(
    source: str,
    activation: str,
    text: Any,
    held_out: Any,
    out: Path,
    *,
    budget: str | float,
    zeros: float,
    device: str,
    seed: int = 0,
    progress: Callable[[Progress], None] | None = None,
) -> Conversion:
    """`text` and `held_out` are buffers of UTF-8. `out` holds a checkpoint until it holds the model."""
    new, _ = check_options(activation, budget, zeros)
    _check_out(out, Path(source).expanduser())
    model, tokenizer, dtype = _load(source, device)
    batches = Windows(text, tokenizer, length := context_length(model), indent=True)
    held, other = (Windows(each, tokenizer, length) for each in (held_out, _manual()))
    if reload_warnings(model, new, {"input_ids": held[0]["input_ids"].to(device)}):
        raise UsageError(
            f"Transformers could not load {source} with {new.name} in its blocks, since its config "
            "has no way to say so. Call actlab.convert from Python, and save the state dict."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / _LOCK, blocking=False):
            _check_out(out, Path(source).expanduser())
            result = convert(
                model,
                new,
                batches,
                budget=budget,
                zeros=zeros,
                held_out={"held-out text": held, "Python's manual": other},
                checkpoint=out / CHECKPOINT,
                progress=progress,
                seed=seed,
            )
            if dtype != model.dtype:
                result.notes.append(f"Measured in {model.dtype}, and saved in {dtype}, as the source was.")
                model.to(dtype)
            _save(model, tokenizer, result, out)
        (out / _LOCK).unlink(missing_ok=True)
    except Timeout:
        raise UsageError(f"Another conversion is writing to {str(out)!r}. Choose another --out.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {str(out)!r}: {error.strerror or error}.") from error
    return result


def _manual() -> bytes:
    """Text of another kind: passages from all through the language reference that Python ships with."""
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values())).encode()
    size = _WINDOW_BYTES[0]
    starts = range(0, len(text) - size, max(len(text) * size // HELD_OUT_BYTES, size))
    return b"".join(text[start : start + size] for start in starts)


def _check_out(out: Path, source: Path) -> None:
    if source.exists() and out.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"--out {str(out)!r} is in the model's own folder. Choose a new folder.")
    taken = out.is_file() or any(each.name != _LOCK and not each.match(".*.tmp") for each in out.glob("*"))
    if taken and not (out / CHECKPOINT).exists():
        raise UsageError(f"--out {str(out)!r} is in use, and is never overwritten. Choose a new folder.")


def _load(source: str, device: str) -> tuple[Any, Any, torch.dtype]:
    """The model, its tokenizer and the dtype of its files. No code is run from them, and no pickle read."""
    try:
        import transformers
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UsageError("This needs Transformers: pip install 'actlab[transformers]'.") from None
    folder = Path(source).expanduser()
    if not folder.exists() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise missing_path("model folder", folder)
    try:
        if not folder.exists():
            folder = Path(snapshot_download(source, allow_patterns=_FILES, ignore_patterns=["*/*"]))
        _check_files(folder, source)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            trust_remote_code=False,
            use_safetensors=True,
            dtype="auto",
            output_loading_info=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except UsageError:
        raise
    except Exception as error:  # Each library has errors of its own for a missing or damaged file.
        cause = str(error).strip().partition("\n")[0] or last_line(repr(error))
        raise UsageError(f"Cannot load {source!r} as a causal language model: {cause:.300}") from error
    model, loading = loaded
    if loading["missing_keys"]:
        raise UsageError(f"{source!r} is no causal language model: it lacks {min(loading['missing_keys'])}.")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UsageError(f"{source!r} has no tokenizer. Save one into its folder.")
    dtype = model.dtype  # Few CPUs are quick at 16 bits.
    return model.to(device, torch.float32 if device == "cpu" else dtype), tokenizer, dtype


def _check_files(folder: Path, source: str) -> None:
    if (folder / "adapter_config.json").exists():
        raise UsageError(f"{source!r} is an adapter. Merge it into its base model first.")
    if not (folder / "config.json").is_file():
        raise UsageError(f"{source!r} has no config.json. Give a model's folder, or its name on the hub.")
    config = json.loads((folder / "config.json").read_bytes())
    files = [config.get("transformers_weights", "model.safetensors").removesuffix(".index.json")]
    for index in folder.glob("*.safetensors.index.json"):
        files += json.loads(index.read_bytes())["weight_map"].values()
    if not any(folder.glob("*.safetensors")) or not all(name.endswith(".safetensors") for name in files):
        raise UsageError(f"{source!r} has no safetensors weights, and pickles are never loaded.")
    if config.get("quantization_config"):
        raise UsageError(f"{source!r} is quantised. Convert the full model, and quantise the result.")
    if _names_a_kernel(config):
        raise UsageError(
            f"The config of {source!r} asks for a kernel from the hub, and such code is never run."
        )


def _names_a_kernel(value: Any, in_field: bool = False) -> bool:
    """Whether a field such as `attn_implementation` holds anything but what PyTorch itself provides."""
    if isinstance(value, dict):
        return any(_names_a_kernel(each, in_field or "_implementation" in key) for key, each in value.items())
    return in_field and value not in (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def _save(model: Any, tokenizer: Any, result: Conversion, out: Path) -> None:
    """The config comes last, so that a folder that loads is whole. Until then the checkpoint stays."""
    draft = out / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    model.save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    (draft / REPORT).write_text(json.dumps(result.to_dict(), indent=2), encoding="utf-8")
    for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(out / file.name)
    draft.rmdir()
    (out / CHECKPOINT).unlink()
