"""A comparison from start to end: check it, get its runs, summarise them."""

import operator
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from actlab.common.wording import duration, plural, slug
from actlab.errors import UsageError
from actlab.lab.arms import find_arm
from actlab.lab.equal_time import at_equal_time, undecided_at_equal_time
from actlab.lab.plan import Plan, TaskChoice, arms_for
from actlab.lab.progress import Progress
from actlab.lab.provenance.digests import conflict, describe
from actlab.lab.report import Finished, conclude
from actlab.lab.settings import Settings
from actlab.lab.spec import SEARCH_SEED, RunSpec
from actlab.lab.stopping import MAX_SEEDS, UntilDecided
from actlab.lab.store import Store, new_folder
from actlab.lab.sweep import Sweep, over_seeds
from actlab.lab.tuning import checked, tune
from actlab.lab.workers.cluster import ray_workers
from actlab.lab.workers.local import local_workers, on_all_cores
from actlab.lab.workers.pool import Pool, Team
from actlab.results import Record, Study, summarise, undecided
from actlab.tasks.builtin import BuiltinTask

MAX_RUNS = 100_000


class Comparison:
    command = "compare"
    adds_seeds = True
    """Whether, without a number of seeds, it goes on until it knows."""

    def __init__(self, arms: Sequence[str], settings: Settings) -> None:
        self.settings, self.arms = settings, arms_for(settings, [arms] if isinstance(arms, str) else arms)
        self.baseline = find_arm(settings.baseline, self.arms) if settings.baseline is not None else None
        if settings.equal_time and len(self.arms) < 2:
            raise UsageError("Equal time needs a baseline and at least one other arm.")
        ends = [{name: ends[end] for name, ends in checked(settings.space or {}).items()} for end in (0, 1)]
        self.choice = TaskChoice(settings, [*(arm.options for arm in self.arms), *ends])
        self.progress = Progress(quiet=not settings.progress)
        self.open_ended = self.adds_seeds and settings.seeds is None

    def run(self) -> Finished:
        settings, progress = self.settings, self.progress
        with ExitStack() as stack:
            team = (
                stack.enter_context(ray_workers(settings))
                if settings.ray is not None
                else local_workers(settings)
            )
            seeds = self._seeds(team.device)
            plan = stack.enter_context(self.choice.load(self.arms, team.device, team.has_bf16))
            if settings.tune:
                plan.runner.task.require("split")
            if settings.equal_time:
                plan.runner.task.require("budget")
            study = self.study(plan)
            specs = [plan.spec(arm, study) for arm in self.arms]
            tracker = plan.runner.tracker
            if folder := self._folder(plan.setup):
                plan.runner.task.keep_files_in(folder)
            store = Store(folder, tracker.changed if tracker else None)
            store.check_writable()
            team = self._spread(team, plan, specs, len(seeds))
            where = (
                team.device if len(team.workers) == 1 else f"{len(team.workers)} {team.device[:4]} workers"
            )
            self._announce(specs, seeds, where, store)
            for text in plan.runner.task.briefing() if settings.progress else ():
                progress.say(text)

            pool = Pool(team.workers, plan.runner, progress, by_arm=team.device.startswith("cuda"))
            sweep = Sweep(store, stack.enter_context(closing(pool)), progress)
            until = UntilDecided(sweep, seeds, settings.budget_seconds) if self.open_ended else None
            try:
                with progress.shown():
                    records = self._run_phases(sweep, specs, seeds, until)
            except KeyboardInterrupt:
                if store.folder:
                    how = f" with --out {store.folder}" if "source" in plan.setup and not settings.out else ""
                    progress.say(
                        f"Stopped. Finished runs are kept: run the same command{how} to do the rest."
                    )
                raise
            if until:
                resumes = bool(store.folder) and ("source" not in plan.setup or bool(settings.out))
                why = until.why_stopped(summarise(records, study), self._undecided(records, study), resumes)
                study = replace(study, notes=(*study.notes, why))
            records += self.other_runs(plan, store)
        shown = {record.arm for record in records}  # Rows that were left out on purpose are not listed.
        arms, pairs = [a for a in study.arms if a in shown], [p for p in study.pairs if shown >= set(p)]
        notes = (*study.notes, *_changed_meanwhile(records))
        return conclude(
            records, replace(study, arms=tuple(arms), pairs=tuple(pairs), notes=notes), store.folder
        )

    def study(self, plan: Plan) -> Study:
        return plan.study(self.baseline)

    def other_runs(self, plan: Plan, store: Store) -> list[Record]:
        """Stored runs that the result covers, besides those that were asked for."""
        return []

    def _spread(self, team: Team, plan: Plan, specs: list[RunSpec], seeds: int) -> Team:
        """By default, a built-in task trains several runs at once on this machine's processor."""
        settings, task = self.settings, plan.runner.task
        chosen = settings.ray is not None or settings.workers is not None
        built_in = isinstance(task, BuiltinTask) and plan.setup["task"] in ("vision", "text")
        # How much memory a run of the user's model takes is not known.
        if chosen or team.device != "cpu" or not built_in or "model" in plan.setup:
            return team
        return on_all_cores(team, specs, seeds, task)

    def _run_phases(
        self, sweep: Sweep, specs: list[RunSpec], seeds: list[int], until: UntilDecided | None
    ) -> list[Record]:
        settings, study = self.settings, specs[0].study
        for spec in specs:
            self.progress.expect(spec.arm, settings.tune + (1 + settings.equal_time) * len(seeds))
        searched, specs = tune(sweep, specs, settings.tune) if settings.tune else ([], specs)
        timed: list[Record] = []

        def going(tests: list[Record]) -> list[str]:
            return undecided(searched + tests + timed, study, equal_time=settings.equal_time and not timed)

        if until:
            tests = until.go_on(specs, until.start(specs), going, share=0.5 if settings.equal_time else 1)
        else:
            tests = sweep.run(over_seeds(specs, seeds))
        if settings.equal_time:
            timed = at_equal_time(sweep, specs, seeds, tests, until)
            tests = until.go_on(specs, tests, going) if until else tests  # With any time that is left.
        return searched + tests + timed

    def _undecided(self, records: list[Record], study: Study) -> list[str]:
        return undecided(records, study) + undecided_at_equal_time(records, study)

    def _seeds(self, device: str) -> list[int]:
        asked, first = self.settings.seeds, self.settings.first_seed
        if asked is None:
            asked = 10 if device.startswith("cuda") else 3
        try:
            given = asked if isinstance(asked, Iterable) else range(first, first + operator.index(asked))
            seeds = [operator.index(seed) for seed in islice(given, MAX_RUNS + 1)]
        except TypeError:
            raise UsageError(f"`seeds` is a count or a list of whole numbers, not {asked!r}.") from None
        if not seeds:
            raise UsageError("Ask for at least one seed.")
        if (len(seeds) + self.settings.tune) * len(self.arms) > MAX_RUNS:
            raise UsageError(
                f"That is more than {MAX_RUNS:,} runs, the most in one comparison. Ask for fewer."
            )
        if len(set(seeds)) < len(seeds) or SEARCH_SEED in seeds or not 0 <= min(seeds) <= max(seeds) < 2**32:
            raise UsageError(
                f"Seeds must differ, and lie from 0 to 2**32 - 1. {SEARCH_SEED} is kept for tuning."
            )
        return seeds

    def _folder(self, setup: dict[str, Any]) -> Path | None:
        if self.settings.folder or not self.settings.command_line:
            return self.settings.folder
        if "source" in setup:  # The user's own code may read what no one can track, such as a server.
            name = setup.get("function") or setup.get("model") or setup["task"]
            return new_folder(f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}")
        names = (self.command, setup.get("model"), setup.get("data", setup["task"]), setup.get("preset"))
        return Path("runs", "-".join(slug(name) for name in names if name))

    def _announce(self, specs: list[RunSpec], seeds: list[int], where: str, store: Store) -> None:
        setup, say = specs[0].setup, self.progress.say
        what = f"{setup['function']}()" if "function" in setup else setup.get("data", setup["task"])
        what = setup.get("run", what)
        what += f", preset {setup['preset']}" if "preset" in setup else ""
        stored = f" Runs are stored in {store.folder}." if store.folder else ""
        count = plural(len(seeds), "seed")
        if self.open_ended and len(specs) > 1:
            budget = duration(self.settings.budget_seconds)
            count = f"{len(seeds)} to {MAX_SEEDS} seeds, until decided or {budget} is spent"
        say(f"{plural(len(specs), 'arm')} x {count}: {what}, on {where}.{stored}")
        for note in specs[0].study.notes:
            say(note)
        current = {spec.arm: spec.record("finished") for spec in specs}
        other, changed = 0, []
        for key, (record, *_) in store.by_key.items():
            if record.phase == "test" and (now := current.get(record.arm)):
                if (record.keyed_setup, record.config) != (now.keyed_setup, now.config):
                    other += 1
                elif not store.reusable(key) and (name := store.changed(store.by_key[key][-1].inputs)):
                    changed.append(name)
        if other:
            say(f"Not reused: {plural(other, 'stored run')} with other code, settings or data.")
        if changed:
            say(f"Not reused: {plural(len(changed), 'stored run')}, because of {describe(changed)}.")


def _changed_meanwhile(records: list[Record]) -> list[str]:
    inputs: dict[str, str] = {}
    for record in records:
        if name := conflict(record.inputs, inputs):
            return [f"The runs saw different versions of {describe([name])}. If you edited it, run again."]
        inputs |= record.inputs
    return []
