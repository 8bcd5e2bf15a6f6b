"""One run: what is asked for, and how any worker turns that into a record."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from actlab.lab.arms import Arm
from actlab.lab.store import now
from actlab.results import Record
from actlab.tasks.base import Task, Trial
from actlab.tasks.devices import describe_hardware


@dataclass(frozen=True)
class Job:
    blank: Record
    """The run's record, with all that is known before it starts. Its key is the finished record's."""

    def failed(self, reason: str) -> Record:
        return replace(self.blank, status="error", reason=reason, created=now())


@dataclass(frozen=True)
class Runner:
    """What a worker is sent once, and keeps between jobs along with whatever the task has compiled."""

    task: Task
    arms: dict[str, Arm]
    diagnosed: set[str] = field(default_factory=set)
    """Arms of which a diverged run has been replayed. One is enough."""

    def run(self, job: Job, device: str, progress: Callable[[float], None] = lambda done: None) -> Record:
        blank, arm = job.blank, self.arms[job.blank.arm]
        trial = Trial(
            seed=blank.seed,
            device=device,
            split="validation" if blank.phase == "tune" else "test",
            budget=blank.budget,
            progress=progress,
            diagnose=blank.phase == "test" and arm.name not in self.diagnosed,
        )
        try:
            outcome = self.task.run(arm.activation, arm.options | blank.tuned, trial)
        except (Exception, SystemExit):
            record = job.failed(traceback.format_exc())
        else:
            if trial.diagnose and outcome.score is None:
                self.diagnosed.add(arm.name)
            record = replace(
                blank,
                status="diverged" if outcome.score is None else "finished",
                score=outcome.score,
                seconds=outcome.seconds,
                compile_seconds=outcome.compile_seconds,
                reason=outcome.reason,
                path=outcome.path,
                diagnosis=outcome.diagnosis,
                measures=outcome.measures,
                created=now(),
            )
        record = replace(record, curve=trial.curve, hardware=describe_hardware(device))
        # As it will be read back, so that a resumed sweep and an unbroken one hold the same values.
        return Record.from_json(record.to_json())
