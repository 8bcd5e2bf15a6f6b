"""Keeping a Hugging Face config true to its model, since `from_pretrained` builds the activations from it.

No field name is assumed. A config is edited, a model is built from it on the meta device, and the edit
stands only if that model has the swapped one's activation at every site.
"""

import copy
import gc
import json
import sys
from collections.abc import Iterator
from itertools import combinations, islice
from typing import Any

import torch
from torch import nn

from actlab.models.inspect.curves import HIDDEN, curve, role, same_curve
from actlab.models.inspect.sites import Site, survey

_MOST_EDITS_TRIED = 16

Field = tuple[str, ...]


def models_around(model: nn.Module, owners: set[nn.Module]) -> list[nn.Module]:
    """The outermost Hugging Face models that hold any of `owners`, even if `model` is a part of one."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None:
        return []
    alive = {
        id(o): o
        for o in (*model.modules(), *gc.get_objects())
        if issubclass(type(o), library.PreTrainedModel)
    }
    parts = {found: set(found.modules()) for found in alive.values() if "_modules" in vars(found)}
    holders = [found for found in parts if parts[found] & owners]
    return [found for found in holders if not any(found is not o and found in parts[o] for o in holders)]


def follow(model: Any, activation: nn.Module) -> list[str] | None:
    """Make the config describe the model and name the fields changed, or change nothing and return None."""
    from transformers.activations import ACT2FN

    if list(activation.parameters()):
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
        with torch.random.fork_rng([]), torch.device("meta"):
            rebuilt = type(model)(type(model.config).from_dict(saved))
    except Exception:  # The config refuses the name, or the class takes more than a config.
        return False
    ours, theirs = ({site.name: site for site in survey(m).sites} for m in (model, rebuilt))
    return ours.keys() == theirs.keys() and all(_alike(ours[name], theirs[name]) for name in ours)


def _alike(ours: Site, theirs: Site) -> bool:
    # A module that also keeps the activation's name may hand that to a kernel, and bypass the site.
    names = {
        key: value for key, value in vars(theirs.owner).items() if isinstance(value, str) and "act" in key
    }
    if any(getattr(ours.owner, key, None) != value for key, value in names.items()):
        return False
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
