"""What becomes of a swap when a library saves the model as weights and a description to rebuild it from.

A Hugging Face config is edited to follow the swap. No field name is assumed: a model is built from the edited
config on the meta device, and the edit stands only if that model has the swapped one's activations.
"""

import copy
import inspect
import json
import sys
import weakref
from collections.abc import Iterator
from itertools import combinations, islice
from types import FunctionType
from typing import Any

import torch
from torch import nn

from actlab.models.inspect.bytecode import mentions
from actlab.models.inspect.curves import HIDDEN, curve, role, same_curve
from actlab.models.inspect.sites import ActivationSite, survey
from actlab.models.swap.result import SwapResult

_MOST_EDITS_TRIED = 16
_RELOAD = "To reload, build the model, repeat the swap, then call load_state_dict."

Field = tuple[str, ...]


def report(model: nn.Module, owners: set[nn.Module], activation: nn.Module, result: SwapResult) -> None:
    """Edit each config that can follow the swap, and warn of each way of loading that would lose it."""
    holders = [each for each in model.modules() if not owners.isdisjoint(each.modules())]
    library = sys.modules.get("transformers.modeling_utils")
    described: set[nn.Module] = set()
    warnings = []
    for each in holders:
        if each in described:
            continue
        if library and isinstance(each, library.PreTrainedModel):
            described.update(each.modules())
            warnings += _follow_config(each, activation, result)
        elif type(each).__module__.startswith("transformers.models."):
            warnings.append(
                "This is a part of a Hugging Face model, whose config it cannot reach, so from_pretrained "
                "will not restore the swap. Pass the whole model, and choose the part with include=."
            )
        elif "pretrained_cfg" in vars(each):
            warnings.append(
                f"timm.create_model builds the old activation again, even from a checkpoint. {_RELOAD}"
            )
        elif not hasattr(each, "peft_config") and hasattr(type(each), "from_pretrained"):
            warnings.append(f"{type(each).__name__}.from_pretrained will not restore the swap. {_RELOAD}")
    if any(hasattr(each, "peft_config") for each in holders):
        warnings.append(
            "A saved PEFT adapter names its original base model, which has the old activation. To reload, "
            "load that base, repeat the swap, then call PeftModel.from_pretrained on it."
        )
    result.warnings += dict.fromkeys(warnings)


def experts_back_end(module: nn.Module) -> FunctionType | None:
    """The function that Transformers runs in place of the `forward` of a layer of experts, if any."""
    name = getattr(vars(module).get("config"), "_experts_implementation", None)
    forward = type(module).forward
    if not name or not hasattr(forward, "__wrapped__"):
        return None
    cells = inspect.getclosurevars(forward).nonlocals
    return cells.get("experts_interface", {}).get(name)


def _follow_config(model: Any, activation: nn.Module, result: SwapResult) -> list[str]:
    name, old_config = type(model).__name__, weakref.ref(model.config)
    fields = _edit_config(model, activation)
    if fields is None:
        return [
            f"The config of {name} cannot describe this swap, so from_pretrained will not restore it. "
            + _RELOAD
        ]
    if not fields:
        return []
    result.notes.append(f"The config follows the swap: {', '.join(fields)}.")
    if old_config() is None:
        return []
    text = (
        f"Something else still holds the old config. If {name} is part of a larger model, from_pretrained "
        "will not restore the swap there: pass the whole model, and choose the part with include=."
    )
    if (
        model.base_model is model and model.get_output_embeddings() is None
    ):  # It has no head, so it is likely to be a part.
        return [text]
    result.notes.append(text)
    return []


def _edit_config(model: Any, activation: nn.Module) -> list[str] | None:
    """Make the config describe the model and name the fields changed, or change nothing and return None."""
    from transformers.activations import ACT2FN

    if activation.state_dict():
        return None
    wanted = curve(activation)
    known = [name for name in ACT2FN if name != "xielu"]  # It is learnable, and logs a warning when built.
    name = next((name for name in known if same_curve(wanted, curve(ACT2FN[name]))), None)
    if name is None:
        return None
    saved = json.loads(model.config.to_json_string(use_diff=False))
    fields = list(_fields(saved, {name for name in known if role(ACT2FN[name]) == HIDDEN} | {"xielu"}))
    subsets = (subset for size in range(len(fields), -1, -1) for subset in combinations(fields, size))
    for subset in islice(subsets, _MOST_EDITS_TRIED):
        edits = {path: _renamed(_read(saved, path), name) for path in subset}
        if _rebuilds(model, saved, edits):
            _adopt(model, edits)
            return [".".join(path) for path in edits]
    return None


def _fields(config: dict[str, Any], names: set[str]) -> Iterator[Field]:
    """The fields that name an activation, alone or after a prefix, as in "gated-gelu"."""
    for key, value in config.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            yield from ((key, *path) for path in _fields(value, names))
        elif isinstance(value, str) and value.rpartition("-")[2] in names and not key.startswith("_"):
            yield (key,)


def _renamed(value: str, name: str) -> str:
    return "".join([*value.rpartition("-")[:2], name])


def _read(config: Any, path: Field) -> Any:
    for key in path:
        config = config[key] if isinstance(config, dict) else getattr(config, key)
    return config


def _write(config: Any, edits: dict[Field, str]) -> None:
    for (*path, key), value in edits.items():
        holder = _read(config, tuple(path))
        holder.__setitem__(key, value) if isinstance(holder, dict) else setattr(holder, key, value)


def _rebuilds(model: Any, saved: dict[str, Any], edits: dict[Field, str]) -> bool:
    saved = copy.deepcopy(saved)
    _write(saved, edits)
    try:
        with torch.device("meta"):
            rebuilt = type(model)(type(model.config).from_dict(saved))
    except Exception:  # The config refuses the name, or the class takes more than a config.
        return False
    # A field may also name an activation that is no site: a module keeps the name, or reads the config.
    modules, keys = dict(model.named_modules()), {path[-1] for path in edits}
    for path, module in rebuilt.named_modules():
        names = {key: v for key, v in vars(module).items() if isinstance(v, str) and v in edits.values()}
        if any(getattr(modules.get(path), key, value) != value for key, value in names.items()):
            return False
        if "config" in vars(module) and keys & mentions(module).names - set(dir(module)):
            return False
    ours, theirs = ({site.name: site for site in survey(m).sites} for m in (model, rebuilt))
    return ours.keys() == theirs.keys() and all(_alike(ours[name], theirs[name]) for name in ours)


def _alike(ours: ActivationSite, theirs: ActivationSite) -> bool:
    a, b = ours.activation, theirs.activation
    return same_curve(curve(a), curve(b)) or (type(a) is type(b) and (curve(a) is None or bool(_state(a))))


def _state(activation: Any) -> dict[str, Any]:
    return activation.state_dict() if isinstance(activation, nn.Module) else {}


def _adopt(model: Any, edits: dict[Field, str]) -> None:
    """Edit a copy, because a baseline built from the same config object has to keep its own activation."""
    copies: dict[int, Any] = {}
    _write(copy.deepcopy(model.config, copies), edits)
    for module in model.modules():
        for name, value in vars(module).items():
            if hasattr(value, "to_diff_dict") and id(value) in copies:
                vars(module)[name] = copies[id(value)]
