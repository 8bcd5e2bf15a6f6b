"""What `--model` can name. Each kind builds an untrained module, and runs no code from a hub."""

import copy
import inspect
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any, ClassVar, Self
from unittest.mock import patch

import torch
from torch import nn

from actlab.common.user_code import as_script, load_object
from actlab.errors import UsageError, missing_path, unknown

ModelLike = str | Path | Callable[..., nn.Module]
Sizes = Mapping[str, int]
"""What the data asks of a model: `num_classes` and `image_size`, or `vocab_size` and `context`."""

_FORMS = "--model takes timm/NAME, a Hugging Face causal language model, or file.py:function."
_NOT_ARCHITECTURE = {
    *("auto_map", "attn_implementation", "experts_implementation"),  # These can name code on a hub.
    *("quantization_config", "dtype", "torch_dtype", "name_or_path", "transformers_version"),
}


def require_extra(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise UsageError(f"This model needs {name}. Install it: pip install 'actlab[{name}]'") from None


def kind_of(model: object) -> "type[Architecture]":
    """Told from the name alone, so nothing is imported or fetched."""
    if isinstance(model, nn.Module):
        raise UsageError("Each run needs fresh weights, so pass a function or a class that builds the model.")
    if callable(model):
        return OwnModel
    if not isinstance(model, str | Path) or not str(model).strip():
        raise UsageError(f"Cannot read the model {model!r}. {_FORMS}")
    if ".py:" in str(model) or str(model).endswith(".py"):
        return OwnModel
    return TimmModel if isinstance(model, str) and model.startswith("timm/") else HuggingFaceModel


class Architecture(ABC):
    name: str
    tasks: ClassVar[tuple[str, ...]]
    """The tasks whose data it can train on, with the default first."""
    channels_last: ClassVar[bool] = False
    """Whether it is known to accept that memory layout. A `view` in a user's `forward` may not."""

    @classmethod
    @abstractmethod
    def named(cls, model: Any) -> Self: ...

    @abstractmethod
    def build(self, sizes: Sizes) -> nn.Module:
        """A module whose weights are drawn from the global generators."""

    def setup(self) -> dict[str, Any]:
        """All about it that decides a result."""
        return {"model": self.name}

    def description(self) -> dict[str, Any]:
        """What a saved network keeps of it."""
        return {"kind": type(self).__name__, **vars(self)}


@dataclass
class TimmModel(Architecture):
    name: str
    tasks, channels_last = ("vision",), True

    @classmethod
    def named(cls, model: str) -> Self:
        return cls(model)

    def __post_init__(self) -> None:
        self._defaults()

    def _defaults(self) -> Any:
        """The model's entry in timm's own registry, which also rules out `hf-hub:` and `local-dir:` names."""
        timm, name = require_extra("timm"), self.name.removeprefix("timm/")
        if not timm.is_model(name):
            error = str(unknown("timm model", name, timm.list_models())).partition(" Choices:")[0]
            raise UsageError(f"{error} timm.list_models() has the names.")
        try:
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:
            raise UsageError(f"timm has no such tag: {name!r}. Leave out the part from the dot on.") from None

    @property
    def native_size(self) -> int:
        return int(self._defaults().input_size[-1])

    def build(self, sizes: Sizes) -> nn.Module:
        fixed = {"img_size": sizes["image_size"]} if self._defaults().fixed_input_size else {}
        name, timm = self.name.removeprefix("timm/"), require_extra("timm")
        return timm.create_model(name, pretrained=False, num_classes=sizes["num_classes"], **fixed)

    def setup(self) -> dict[str, Any]:
        return super().setup() | {"library": f"timm {require_extra('timm').__version__}"}


@dataclass
class HuggingFaceModel(Architecture):
    """A causal language model, held as its config, so that workers and saved networks need no download."""

    name: str
    config: dict[str, Any]
    tasks = ("text",)

    @classmethod
    def named(cls, model: str | Path) -> Self:
        transformers, path = require_extra("transformers"), Path(model).expanduser()
        if not path.exists() and (isinstance(model, Path) or model[0] in "./~" or path.is_absolute()):
            raise missing_path("model folder", path)
        if path.is_dir() and not (path / "config.json").is_file():
            raise UsageError(f"{str(model)!r} has no config.json. {_FORMS}")
        try:
            place = str(path if path.exists() else model)
            config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise UsageError(
                    f"{model} needs code of its own, which actlab does not run. If you trust that code, "
                    "build the model in a function, and name it: --task text --model file.py:function."
                ) from None
            raise UsageError(
                f"Cannot read the config of {model}: {shorten(str(error), 200)} {_FORMS}"
            ) from error
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UsageError(f"{model} is a {config.model_type} model. {_FORMS}")
        name = path.resolve().name if path.exists() else str(model)
        return cls(name, _architecture_only(json.loads(json.dumps(config.to_diff_dict()))))

    def _parsed(self) -> Any:
        values = _architecture_only(copy.deepcopy(self.config))
        return require_extra("transformers").CONFIG_MAPPING[values["model_type"]].from_dict(values)

    def setting(self, *names: str) -> Any:
        """The value of the first of these that the config has, as families name one thing differently."""
        config = self._parsed().get_text_config(decoder=True)
        return next((value for name in names if (value := getattr(config, name, None)) is not None), None)

    def build(self, sizes: Sizes) -> nn.Module:
        config = self._parsed()
        text = config.get_text_config(decoder=True)
        if text.vocab_size != sizes["vocab_size"]:
            text.vocab_size = sizes["vocab_size"]
            for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
                if getattr(text, name, None) is not None:
                    setattr(text, name, 0)
        if config.model_type == "rwkv" and find_spec("kernels"):  # It ignores USE_HUB_KERNELS.
            raise UsageError(
                "With the package `kernels`, RWKV runs code from the Hub. Uninstall that package."
            )
        text.use_cache = False
        if hasattr(text, "output_router_logits"):
            text.output_router_logits = True  # Without it, the output has no auxiliary loss.
        builder = require_extra("transformers").AutoModelForCausalLM
        with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
            return builder.from_config(config, trust_remote_code=False, dtype=torch.float32)

    def setup(self) -> dict[str, Any]:
        return super().setup() | {
            "model_fingerprint": sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16],
            "library": f"transformers {require_extra('transformers').__version__}",
        }


def _architecture_only(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _architecture_only(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if str(key).lstrip("_").removesuffix("_internal") not in _NOT_ARCHITECTURE
    }


@dataclass
class OwnModel(Architecture):
    """A function or a class. It is given those of the `Sizes` that it has parameters for."""

    name: str
    function: Callable[..., nn.Module]
    file: Path | None = None
    tasks = ("vision", "text")

    @classmethod
    def named(cls, model: ModelLike) -> Self:
        if callable(model):
            inner = getattr(model, "func", model)  # of a functools.partial
            return cls(getattr(inner, "__name__", type(inner).__name__), model)
        function = load_object(str(model), "a function that builds the model")
        if kind_of(function) is not cls:
            raise UsageError(f"{model} must be a function or a class that builds the model.")
        file, _, name = str(model).rpartition(":")
        return cls(name, function, Path(file).expanduser().resolve())

    def build(self, sizes: Sizes) -> nn.Module:
        signature = inspect.signature(self.function)
        given = {name: value for name, value in sizes.items() if name in signature.parameters}
        try:
            signature.bind(**given)
        except TypeError as error:
            raise UsageError(
                f"Cannot call {self.name}(): {error}. It is given {' and '.join(sizes)}, if it names them. "
                "Any other parameter needs a default."
            ) from None
        with as_script(self.file) if self.file else nullcontext():
            model = self.function(**given)
        if not isinstance(model, nn.Module):
            raise UsageError(f"{self.name}() must return a torch.nn.Module, not a {type(model).__name__}.")
        return model

    def description(self) -> dict[str, Any]:
        return {"kind": "OwnModel", "name": self.name}


def restore_architecture(description: Mapping[str, Any], given: ModelLike | None) -> Architecture:
    """That of a saved network. The user's own code runs only if they name it again."""
    kind, name = description["kind"], description["name"]
    if kind != "OwnModel":
        if given is not None:
            raise UsageError(
                f"This network is a {name}, which is rebuilt without your code. Leave model= out."
            )
        return TimmModel(name) if kind == "TimmModel" else HuggingFaceModel(name, description["config"])
    if given is None or kind_of(given) is not OwnModel:
        raise UsageError(
            f"Your {name}() built this network. Pass it: actlab.load(folder, model='file.py:{name}')."
        )
    return OwnModel.named(given)
