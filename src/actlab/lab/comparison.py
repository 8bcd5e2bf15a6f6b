"""A comparison from start to end: check it, get its runs, summarise them."""

import operator
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from actlab.common.wording import plural, slug
from actlab.errors import UsageError
from actlab.lab.arms import Arm, find_arm, parse_arms
from actlab.lab.choice import TaskChoice
from actlab.lab.current import Finished, check_margin, conclude
from actlab.lab.equal_time import at_equal_time
from actlab.lab.function import FunctionTask
from actlab.lab.jobs import Runner
from actlab.lab.local import local_workers
from actlab.lab.pool import Pool, Worker
from actlab.lab.progress import Progress
from actlab.lab.store import Store
from actlab.lab.sweep import SEARCH_SEED, Sweep, blank, this_command
from actlab.lab.tuning import Space, arm_space, checked, draws, tune
from actlab.results import Record, Result, Study
from actlab.tasks.base import Task
from actlab.tasks.devices import pick_device

MAX_RUNS = 100_000


@dataclass(frozen=True, kw_only=True)
class Comparison(TaskChoice):
    """The arguments of `compare`, and what the command line adds to them."""

    arms: Sequence[str]
    seeds: int | Iterable[int] | None = None
    baseline: str | None = None
    margin: float | None = None
    lower_is_better: bool | None = None
    metric: str | None = None
    tune: int = 0
    space: Space | None = None
    equal_time: bool = False
    tag: str | None = None
    out: str | Path | None = None
    device: str | None = None
    workers: int | None = None
    ray: str | None = None
    progress: bool = True

    first_seed: int = 0
    command: str = field(default_factory=this_command)
    kind: str | None = None
    """A command's name. Without `out`, its runs go to a folder under runs/ that is named after it."""

    def run(self) -> Finished:
        arms = parse_arms([self.arms] if isinstance(self.arms, str) else self.arms)
        baseline = find_arm(self.baseline, arms) if self.baseline is not None else None
        self.check(arms)
        progress = Progress(quiet=not self.progress)
        with ExitStack() as stack:
            device, workers = self._workers(stack)
            seeds = self._seeds(device, len(arms))
            task = self.build(device)
            setup = task.setup() | {name: value for name in ("tag", "tune") if (value := getattr(self, name))}
            study = self.study(task, arms, baseline)
            blanks = [blank(arm.name, setup, self._config(task, arm), study, self.command) for arm in arms]
            store = Store(self.folder(setup))
            store.check_writable()
            progress.say(_opening(len(arms), len(seeds), setup, device, len(workers), store.folder))
            for note in study.notes:
                progress.say(note)
            if stale := _stale(store, blanks):
                progress.say(f"Not reused: {plural(stale, 'stored run')} with other code, settings or data.")

            runner = Runner(task, {arm.name: arm for arm in arms})
            pool = stack.enter_context(closing(Pool(workers, runner, progress)))
            sweep = Sweep(store, pool, progress, study, seeds, by_arm=device.startswith("cuda"))
            baseline = baseline or arms[0].name
            for arm in arms:
                rounds = 2 if self.equal_time and arm.name != baseline else 1
                progress.expect(arm.name, self.tune + rounds * len(seeds))
            try:
                with progress.shown():
                    records = self._phases(sweep, blanks, baseline)
            except KeyboardInterrupt:
                if store.folder:
                    how = "" if self.out or self.train is None else f" with --out {store.folder}"
                    progress.say(
                        f"Stopped. Finished runs are kept: run the same command{how} to do the rest."
                    )
                raise
        records = self.shown(records, sweep, task, setup)
        return conclude(records, _only(study, {record.arm for record in records}), store)

    def shown(self, records: list[Record], sweep: Sweep, task: Task, setup: dict[str, Any]) -> list[Record]:
        """The runs that the result covers."""
        return records

    def _phases(self, sweep: Sweep, blanks: list[Record], baseline: str) -> list[Record]:
        searched, blanks = tune(sweep, blanks, self.tune) if self.tune else ([], blanks)
        tests = sweep.over_seeds(blanks, "run")
        return searched + tests + (at_equal_time(sweep, blanks, tests, baseline) if self.equal_time else [])

    def check(self, arms: list[Arm]) -> None:
        check_margin(self.margin)
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"The number of workers must be at least 1, not {self.workers}.")
        if not isinstance(self.tune, int) or isinstance(self.tune, bool) or self.tune < 0:
            raise UsageError(
                f"`tune` is the number of settings to try for each arm, such as 8, not {self.tune}."
            )
        if self.space and not self.tune:
            raise UsageError("A search space does nothing without tuning. Add --tune 8, or tune=8.")
        if self.equal_time and len(arms) < 2:
            raise UsageError("Equal time needs a baseline and at least one other arm.")
        if self.train is None and (self.metric or self.lower_is_better):
            raise UsageError(
                "A metric's name and lower-is-better are for your own training function. "
                "A built-in task knows its own, so leave them out."
            )
        if self.out is not None and Path(self.out).expanduser().is_file():
            raise UsageError(f"{str(self.out)!r} is a file. Results go to a folder.")
        ends = [{name: bounds[end] for name, bounds in checked(self.space or {}).items()} for end in (0, 1)]
        super().check([*arms, *(replace(arms[0], options={**options}) for options in ends)])

    def _workers(self, stack: ExitStack) -> tuple[str, Sequence[Worker]]:
        if self.ray is None:
            return pick_device(self.device), local_workers(self.device, self.workers)
        from actlab.lab.cluster import cluster_workers

        return stack.enter_context(cluster_workers(self.ray, self.device, self.workers))

    def _seeds(self, device: str, arms: int) -> list[int]:
        asked = self.seeds if self.seeds is not None else 10 if device.startswith("cuda") else 3
        try:
            if not isinstance(asked, Iterable):
                asked = range(self.first_seed, self.first_seed + operator.index(asked))
            seeds = [operator.index(seed) for seed, _ in zip(asked, range(MAX_RUNS + 1), strict=False)]
        except TypeError:
            raise UsageError(f"`seeds` is a count or a list of whole numbers, not {self.seeds!r}.") from None
        if not seeds:
            raise UsageError("Ask for at least one seed.")
        if (len(seeds) + self.tune) * arms > MAX_RUNS:
            raise UsageError(
                f"That is more than {MAX_RUNS:,} runs, the most in one comparison. Ask for fewer."
            )
        if len(set(seeds)) < len(seeds) or not all(
            0 <= seed < 2**32 and seed != SEARCH_SEED for seed in seeds
        ):
            raise UsageError(
                f"Seeds must differ, and lie from 0 to 2**32 - 1. {SEARCH_SEED} is kept for tuning."
            )
        return seeds

    def study(self, task: Task, arms: list[Arm], baseline: str | None) -> Study:
        needs_trial = self.tune or self.equal_time
        if needs_trial and isinstance(task, FunctionTask) and "trial" not in task.parameters:
            use = "score on trial.split" if self.tune else "train for trial.budget times its usual length"
            raise UsageError(
                f"{'Tuning' if self.tune else 'Equal time'} needs {task.name}() to take a parameter "
                f"named `trial`, and to {use}."
            )
        return Study(
            arms=tuple(arm.name for arm in arms),
            baseline=baseline,
            metric=self.metric or task.metric,
            lower_is_better=self.lower_is_better or task.lower_is_better,
            margin=task.margin if self.margin is None else self.margin,
        )

    def _config(self, task: Task, arm: Arm) -> dict[str, Any]:
        if not self.tune:
            return task.configure(arm.activation, arm.options)
        space = arm_space(task, arm, self.space)
        centre, *_ = (
            task.configure(arm.activation, arm.options | tuned) for tuned in draws(space, self.tune)
        )
        return centre | {"space": space}

    def folder(self, setup: dict[str, Any]) -> Path | None:
        if self.out is not None:
            return Path(self.out).expanduser()
        if self.kind is None:
            return None
        if self.train is None:
            return Path("runs", "-".join(map(slug, (self.kind, setup["data"], setup["preset"]))))
        # A function may read files that no hash here covers, so only a folder that the user names is reused.
        return unused(f"{slug(setup['function'])}-{time.strftime('%Y%m%d-%H%M%S')}")


def _only(study: Study, arms: set[str]) -> Study:
    """The study without the rows that were left out on purpose."""
    pairs = tuple(pair for pair in study.pairs if arms >= set(pair))
    return replace(study, arms=tuple(arm for arm in study.arms if arm in arms), pairs=pairs)


def unused(name: str) -> Path:
    """A new folder under runs/."""
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _opening(
    arms: int, seeds: int, setup: dict[str, Any], device: str, workers: int, folder: Path | None
) -> str:
    what = f"{setup['function']}()" if "function" in setup else f"{setup['data']}, preset {setup['preset']}"
    where = device if workers == 1 else f"{workers} {device.partition(':')[0]} workers"
    stored = f" Runs are stored in {folder}." if folder else ""
    return f"{plural(arms, 'arm')} x {plural(seeds, 'seed')}: {what}, on {where}.{stored}"


def _stale(store: Store, blanks: list[Record]) -> int:
    current = {each.arm: (each.deciding, each.config) for each in blanks}
    tests = (record for record in store.records.values() if record.phase == "test" and record.arm in current)
    return sum((record.deciding, record.config) != current[record.arm] for record in tests)


def compare(
    arms: Sequence[str],
    *,
    train: Callable[..., Any] | str | None = None,
    task: str | None = None,
    data: str | Path | None = None,
    preset: str | None = None,
    image_size: int | None = None,
    flip: bool | None = None,
    seeds: int | Iterable[int] | None = None,
    baseline: str | None = None,
    margin: float | None = None,
    lower_is_better: bool | None = None,
    metric: str | None = None,
    tune: int = 0,
    space: Space | None = None,
    equal_time: bool = False,
    tag: str | None = None,
    out: str | Path | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Result:
    """Train each arm over several seeds, and say which are better or worse than the baseline.

    Args:
        arms: Each is `ACTIVATION[:option,...]`, such as "gelu" or "relu2:skip,alternate".
        train: Your own `train(make_activation, seed, **options) -> score`, in place of the built-in task.
        task, data, preset, image_size, flip: The built-in task, "vision" (the default) or "text".
        seeds: A count, or the seeds themselves. By default ten on a GPU and three elsewhere.
        baseline: The arm that the others are judged against. By default the first.
        margin: The largest difference in score that counts as equivalent.
        lower_is_better, metric: The direction and the name of your own function's score.
        tune: How many settings each arm may try on the validation split, drawn from `space`.
        space: Option -> (low, high). The built-in task has a default.
        equal_time: Also run each arm for as long as the baseline takes.
        tag: Runs are reused only under the same tag. Change it when something changes outside your code.
        out: The folder for runs and report.html. Runs already there are reused. With None, nothing is stored.
        device, workers, ray: Where to run. By default one run on each local GPU, or one on the CPU.
        progress: Whether to write progress to stderr.
    """
    return Comparison(**locals()).run().result
