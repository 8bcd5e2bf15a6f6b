"""One run whose weights are kept: `actlab train`."""

from dataclasses import replace
from functools import partial

from actlab.common.wording import slug
from actlab.errors import UsageError
from actlab.lab.arms import parse_arms
from actlab.lab.plan import TaskChoice
from actlab.lab.progress import Progress
from actlab.lab.report import Finished, conclude
from actlab.lab.settings import Settings
from actlab.lab.store import Store, new_folder, writing
from actlab.tasks.base import Task
from actlab.tasks.devices import has_bf16, pick_device
from actlab.tasks.saved import WEIGHTS


def train_and_save(text: str, settings: Settings) -> Finished:
    [arm] = parse_arms([text])
    choice = TaskChoice(settings, [arm.options])
    if choice.task.save is Task.save:
        raise UsageError(f"The {choice.name} task cannot save a network. Use compare.")
    if not 0 <= settings.seed < 2**32:
        raise UsageError(f"A seed lies from 0 to 2**32 - 1, not {settings.seed}.")
    device, name = pick_device(settings.device), f"train-{slug(arm.name)}"
    folder = settings.folder or new_folder(name)
    if not settings.overwrite and (folder / WEIGHTS).exists():
        raise UsageError(
            f"{str(folder)!r} already holds trained weights. Choose another --out, or pass --overwrite."
        )

    progress = Progress(quiet=not settings.progress)
    with choice.load([arm], device, partial(has_bf16, device)) as plan:
        spec = replace(plan.spec(arm, plan.study()), seed=settings.seed)
        Store(folder).check_writable()
        for text in plan.runner.task.briefing() if settings.progress else ():
            progress.say(text)
        progress.started(spec)
        with progress.shown():
            record = plan.runner.run(spec, device, partial(progress.advanced, spec)).record
            progress.finished(spec, record)
        finished = record.status == "finished"
        # The weights in a folder and its report always come from the same run.
        if (folder / WEIGHTS).exists() and not (finished and settings.overwrite):
            kept, folder = folder, new_folder(name)
            progress.say(
                f"The weights and the report in {kept} are left as they are. This run goes to {folder}."
            )
        if finished:
            with writing(folder):
                plan.runner.task.save(folder)
                (folder / "report.html").unlink(missing_ok=True)
            record = replace(record, inputs=record.inputs | {"weights:the saved weights": record.created})
        else:
            progress.say("No weights are saved, as the run did not finish.")
    Store(folder).add(record, even_if_stored=True)
    done = conclude([record], spec.study, folder)
    return replace(done, files=done.files | {"Model": f"actlab.load({str(folder)!r})"}) if finished else done
