"""One run: its specification, and how a worker turns that into a record."""

import multiprocessing
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from actlab.common.user_code import modules_beside, pickle_by_value
from actlab.errors import FatalRunError, UsageError
from actlab.lab.arms import Arm
from actlab.lab.provenance.tracker import Tracker
from actlab.lab.spec import RunSpec
from actlab.results import Record
from actlab.tasks.base import Task, Trial
from actlab.tasks.devices import describe_hardware


@dataclass(frozen=True)
class Reply:
    record: Record
    fatal: str | None = None
    """The message of a mistake that every other run would repeat."""
    device_failed: bool = False
    """Whether the process can no longer use its GPU, as after a device-side assert."""


@dataclass(frozen=True)
class Runner:
    """What a worker is sent once, and keeps between runs along with whatever the task has compiled."""

    task: Task
    arms: dict[str, Arm]
    tracker: Tracker | None = None
    diagnosed: set[str] = field(default_factory=set)
    """Arms of which a diverged run has been replayed. One is enough."""

    def run(self, spec: RunSpec, device: str, progress: Callable[[float], None] = lambda done: None) -> Reply:
        arm, hardware = self.arms[spec.arm], describe_hardware(device)
        diagnose = spec.phase == "test" and arm.name not in self.diagnosed
        split = "validation" if spec.phase == "tune" else "test"
        trial = Trial(spec.seed, device, split, spec.budget, diagnose, progress=progress)  # type: ignore[arg-type]
        try:
            with self.tracker.watching(arm.options.values()) if self.tracker else nullcontext():
                outcome = self.task.run(arm.activation, arm.options | spec.tuned, trial)
        except (Exception, SystemExit) as error:
            record = spec.record("error", reason=traceback.format_exc(), curve=trial.curve, hardware=hardware)
            return Reply(
                record, str(error) if isinstance(error, FatalRunError) else None, _has_failed(device)
            )
        if diagnose and outcome.score is None:
            self.diagnosed.add(arm.name)
        found = vars(outcome) | {"inputs": outcome.inputs | (self.tracker.snapshot() if self.tracker else {})}
        found["path"] = found.pop("execution_mode")
        status = "diverged" if outcome.score is None else "finished"
        return Reply(
            spec.record(status, **found, curve=trial.curve, hardware=hardware), None, _has_failed(device)
        )

    def pack(self, with_neighbours: bool) -> bytes:
        """This runner for another process. Another machine needs the modules beside the user's code too."""
        code = getattr(self.task.code, "func", self.task.code)
        modules = [
            each for each in modules_beside(code) if with_neighbours or each.__name__ == code.__module__
        ]
        try:
            return pickle_by_value(self, modules)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"Cannot send your function to a worker: {error}. Create that object inside the function, "
                "or run on one local device with --device."
            ) from error

    @staticmethod
    def unpack(packed: bytes) -> "Runner":
        if sys.platform == "linux":  # Code that came by value reaches a DataLoader's workers only by forking.
            multiprocessing.set_start_method("fork", force=True)
        return pickle.loads(packed)  # type: ignore[no-any-return]


def _has_failed(device: str) -> bool:
    """CUDA's errors are sticky: after one, every later call in the process fails."""
    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False
