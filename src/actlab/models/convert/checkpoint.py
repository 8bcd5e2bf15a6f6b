"""Saving a conversion's progress as a safetensors file. Adam's moments are left out, and warm up again."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from actlab.common.files import atomic_write
from actlab.errors import UsageError
from actlab.models.convert.training import State, Trainer

_KEY = "actlab-convert-1"
_SAVE_EVERY = 60


class Checkpoint:
    def __init__(self, path: Path, identity: dict[str, object]) -> None:
        """A file is resumed only if each part of `identity` is the same. Its keys are named in the error."""
        self.path, self.identity = path, identity
        self.due = 0.0
        """When to save next, on the trainer's clock."""

    def load(self, trainer: Trainer) -> bool:
        """Whether there was a run to resume."""
        if not self.path.exists():
            return False
        try:
            with safe_open(self.path, "pt") as file:
                saved = json.loads((file.metadata() or {})[_KEY])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, OSError):
            raise UsageError(
                f"{str(self.path)!r} is not a conversion's checkpoint. Choose another path."
            ) from None
        if changed := [key for key, value in self.identity.items() if saved["identity"].get(key) != value]:
            raise UsageError(
                f"{str(self.path)!r} is from a conversion that differs in its {' and '.join(changed)}. "
                "Repeat that one, or delete the file to start again."
            )
        trainer.written, trainer.passes.class_mass = tensors.pop("written"), tensors.pop("class_mass")
        nn.ModuleList(trainer.students).load_state_dict(tensors)
        trainer.state, trainer.clock.earlier = State(**saved["state"]), saved["seconds"]
        self.due = trainer.clock.seconds + _SAVE_EVERY
        return True

    def save(self, trainer: Trainer) -> None:
        seconds = trainer.clock.seconds
        tensors = nn.ModuleList(trainer.students).state_dict()
        tensors |= {"written": trainer.written, "class_mass": trainer.passes.class_mass}
        saved = {"identity": self.identity, "state": asdict(trainer.state), "seconds": seconds}
        with atomic_write(self.path) as draft:
            save_file(
                {name: each.contiguous() for name, each in tensors.items()}, draft, {_KEY: json.dumps(saved)}
            )
        self.due = trainer.clock.seconds + max(_SAVE_EVERY, 30 * (trainer.clock.seconds - seconds))
