"""One run whose weights are kept: `actlab train`."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from actlab.common.wording import slug
from actlab.errors import UsageError
from actlab.lab.arms import parse_arms
from actlab.lab.choice import TaskChoice
from actlab.lab.comparison import unused
from actlab.lab.current import Finished, conclude
from actlab.lab.jobs import Job, Runner
from actlab.lab.progress import Progress
from actlab.lab.store import Store, writing
from actlab.lab.sweep import blank
from actlab.results import Study
from actlab.tasks.devices import pick_device
from actlab.tasks.saved import WEIGHTS


@dataclass(frozen=True, kw_only=True)
class Training(TaskChoice):
    arm: str
    seed: int = 0
    device: str | None = None
    out: Path | None = None
    overwrite: bool = False
    command: str = ""
    kind: str = "train"

    def run(self) -> Finished:
        [arm] = parse_arms([self.arm])
        self.check([arm])
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"A seed lies from 0 to 2**32 - 1, not {self.seed}.")
        device = pick_device(self.device)
        out = self.out and self.out.expanduser()
        if out and not self.overwrite and (out / WEIGHTS).exists():
            raise UsageError(
                f"{str(out)!r} already holds trained weights. Choose another --out, or pass --overwrite."
            )
        task = self.build(device)
        config = task.configure(arm.activation, arm.options)
        study = Study(
            (arm.name,), metric=task.metric, lower_is_better=task.lower_is_better, margin=task.margin
        )
        job = Job(replace(blank(arm.name, task.setup(), config, study, self.command), seed=self.seed))
        folder = out or unused(f"{self.kind}-{slug(arm.name)}")
        store = Store(folder)
        store.check_writable()

        progress = Progress()
        progress.expect(arm.name, 1)
        progress.started(job)
        with progress.shown():
            record = Runner(task, {arm.name: arm}).run(job, device, partial(progress.advanced, job))
            progress.finished(job, record)
        if store.add(record) is not record:
            store.mark_used([record], study)
        if record.status != "finished":
            progress.say("No weights are saved, as the run did not finish.")
            return conclude([record], study, store)
        if not self.overwrite and (folder / WEIGHTS).exists():
            folder = unused(f"{self.kind}-{slug(arm.name)}")
            progress.say(f"Another run has saved its weights there meanwhile. These go to {folder}.")
        with writing(folder):
            task.save(folder)  # type: ignore[attr-defined]
        finished = conclude([record], study, store)
        return replace(finished, files={"Model": f"actlab.load({str(folder)!r})", **finished.files})
