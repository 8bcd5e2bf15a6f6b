"""Gets runs: from the store where it has them, else from the workers."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from actlab.common.wording import plural
from actlab.lab.progress import Progress
from actlab.lab.spec import RunSpec, now
from actlab.lab.store import Store
from actlab.lab.validity import check_runs
from actlab.lab.workers.pool import Pool
from actlab.results import Record

AHEAD = ".ahead"
"""The subfolder for runs that spare workers did early. `report` does not read it."""


def over_seeds(arms: Iterable[RunSpec], seeds: Sequence[int]) -> list[RunSpec]:
    return [replace(arm, seed=seed) for arm in arms for seed in seeds]


@dataclass
class Sweep:
    store: Store
    pool: Pool
    progress: Progress
    started: str = field(default_factory=now)
    _reused: list[Record] = field(default_factory=list)
    _asked: set[str] = field(default_factory=set)
    _early: dict[str, Record] = field(default_factory=dict)
    """This command's part of `_ahead`, which also holds what may not be reused from a file."""

    def __post_init__(self) -> None:
        self._ahead = Store(self.store.folder and self.store.folder / AHEAD, self.store.changed)

    def run(
        self,
        specs: list[RunSpec],
        noun: str = "run",
        *,
        likely_next: Callable[[], list[RunSpec]] = list,
        deadline: float = math.inf,
    ) -> list[Record]:
        """The records of these runs, less those that had not started by `deadline` on the monotonic clock.

        Spare workers start on `likely_next()`. Such a run is set aside until it is asked for, so that no
        result depends on the number of workers or on which finished first.
        """
        self.pool.clear_queue()
        done = self._reuse_or_submit(specs, noun)
        wanted = {spec.key for spec in specs} - {record.key for record in done}
        while True:
            if len(done) <= 100:  # Such faults show in the first runs. The result checks all of them again.
                check_runs(done)
            if time.monotonic() >= deadline:
                self.pool.clear_queue()
            if not any(spec.key in wanted for spec in self.pool.pending):
                return done
            if self.pool.idle:
                self.pool.fill(self._not_begun(likely_next()))
            spec, record = self.pool.next_result(self.store.find)
            try:
                if spec.key in wanted:  # A reused run may have known its data by another name.
                    done.append(replace(self.store.add(record), setup=spec.setup))
                else:
                    self._early[spec.key] = self._ahead.add(record)
            finally:  # With a full disk, the score is at least on the screen.
                self.progress.finished(spec, record)

    def _not_begun(self, specs: list[RunSpec]) -> list[RunSpec]:
        begun = self._early.keys() | {spec.key for spec in self.pool.pending}
        return [
            spec
            for spec in specs
            if not (spec.key in begun or self.store.reusable(spec.key) or self._ahead.reusable(spec.key))
        ]

    def _find(self, spec: RunSpec) -> Record | None:
        if spec.key in self._early:
            self._asked.add(spec.key)  # It is this command's own, and no stored run.
        if early := self._early.pop(spec.key, None) or self._ahead.reusable(spec.key):
            record = self.store.add(early)
            self._ahead.discard(spec.key)
            return record
        return self.store.find(spec)

    def _reuse_or_submit(self, specs: list[RunSpec], noun: str) -> list[Record]:
        found = {spec: replace(record, setup=spec.setup) for spec in specs if (record := self._find(spec))}
        running = {spec.key for spec in self.pool.pending}
        missing = [spec for spec in specs if spec not in found]
        if fresh := [record for spec, record in found.items() if spec.key not in self._asked]:
            self.progress.say(f"Reused {plural(len(fresh), 'stored ' + noun)}; {len(missing):,} to do.")
            self.progress.skipped(record.arm for record in fresh)
            self._reused += fresh
            self.store.mark_used(self._reused, specs[0].study)
        self._asked.update(spec.key for spec in specs)
        if not self.pool.by_arm:
            missing.sort(key=lambda spec: (spec.seed, spec.config.get("draw", 0)))
        self.pool.submit([spec for spec in missing if spec.key not in running])
        return list(found.values())
