"""Gets the runs that a rule asks for: from the store where it has them, else from the workers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from actlab.common.wording import plural
from actlab.lab.progress import Progress
from actlab.lab.spec import RunSpec, now
from actlab.lab.store import Store
from actlab.lab.validity import check_runs
from actlab.lab.workers.pool import Pool
from actlab.results import Record


class Rule(Protocol):
    def next_runs(self, done: Sequence[Record], pending: Collection[RunSpec], idle: int) -> list[RunSpec]:
        """The runs to add, given those that are done, those not yet done, and how many workers have none.

        It is asked at the start and after every run. The sweep ends when it adds none and none is pending.
        """


@dataclass
class FixedRuns:
    """The rule that asks for a list of runs, once."""

    specs: list[RunSpec]

    def next_runs(self, done: Sequence[Record], pending: Collection[RunSpec], idle: int) -> list[RunSpec]:
        specs, self.specs = self.specs, []
        return specs


def over_seeds(arms: list[RunSpec], seeds: Sequence[int]) -> list[RunSpec]:
    return [replace(arm, seed=seed) for arm in arms for seed in seeds]


@dataclass
class Sweep:
    store: Store
    pool: Pool
    progress: Progress
    by_arm: bool
    """Run each arm's seeds together, to compile once. Otherwise arms take turns, so drift favours none."""
    started: str = field(default_factory=now)
    _reused: list[Record] = field(default_factory=list)
    _asked: set[str] = field(default_factory=set)

    def run(self, rule: Rule, noun: str = "run") -> list[Record]:
        """The records of all that the rule asks for, as they came in."""
        done: list[Record] = []
        while True:
            if specs := rule.next_runs(done, self.pool.pending, self.pool.idle):
                done += self._reuse_or_submit(specs, noun)
            elif self.pool.pending:
                spec, record = self.pool.next_result(self.store.find)
                try:  # A reused run may have known its data by another name.
                    done.append(replace(self.store.add(record), setup=spec.setup))
                finally:  # With a full disk, the score is at least on the screen.
                    self.progress.finished(spec, record)
            else:
                return done
            if len(done) <= 100:  # Such faults show in the first runs. The result checks all of them again.
                check_runs(done)

    def _reuse_or_submit(self, specs: list[RunSpec], noun: str) -> list[Record]:
        found = {
            spec: replace(record, setup=spec.setup) for spec in specs if (record := self.store.find(spec))
        }
        missing = [spec for spec in specs if spec not in found]
        if fresh := [record for spec, record in found.items() if spec.key not in self._asked]:
            self.progress.say(f"Reused {plural(len(fresh), 'stored ' + noun)}; {len(missing):,} to do.")
            self.progress.skipped(record.arm for record in fresh)
            self._reused += fresh
            self.store.mark_used(self._reused, specs[0].study)
        self._asked.update(spec.key for spec in specs)
        if not self.by_arm:
            missing.sort(key=lambda spec: (spec.seed, spec.config.get("draw", 0)))
        self.pool.submit(missing)
        return list(found.values())
