"""Gets the records of a list of runs: from the store where it has them, else by running."""

import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from actlab.common.wording import plural
from actlab.errors import UsageError
from actlab.lab.function import SPLIT_UNREAD
from actlab.lab.jobs import Job
from actlab.lab.pool import Pool
from actlab.lab.progress import Progress
from actlab.lab.store import Store
from actlab.results import Record, Study

SEARCH_SEED = 1_000_003
"""The seed of tuning and timing runs. No reported run has it, so that a lucky draw cannot carry over."""


def blank(arm: str, setup: dict[str, Any], config: dict[str, Any], study: Study, command: str) -> Record:
    """An arm's record before it has a seed or a result."""
    return Record(
        arm, 0, "test", "error", None, None, setup=setup, config=config, study=study, command=command
    )


def this_command() -> str:
    program, *arguments = sys.orig_argv or ["python"]
    return shlex.join([Path(program).name, *arguments])


@dataclass
class Sweep:
    store: Store
    pool: Pool
    progress: Progress
    study: Study
    seeds: list[int]
    by_arm: bool
    """Run each arm's seeds together, to compile once. Otherwise arms take turns, so drift favours none."""
    reused: list[Record] = field(default_factory=list)

    def over_seeds(self, blanks: list[Record], what: str) -> list[Record]:
        return self.run([Job(replace(each, seed=seed)) for each in blanks for seed in self.seeds], what)

    def run(self, jobs: list[Job], what: str) -> list[Record]:
        """Records in the order of `jobs`, each of which the progress display already expects."""
        records = {id(job): record for job in jobs if (record := self.store.find(job.blank))}
        for record in records.values():
            self.progress.expect(record.arm, -1)
        missing = [job for job in jobs if id(job) not in records]
        if records:
            self.progress.say(f"Reused {plural(len(records), 'stored ' + what)}; {len(missing):,} to do.")
            self.reused += records.values()
            self.store.mark_used(self.reused, self.study)
        if not self.by_arm:
            missing.sort(key=lambda job: (job.blank.seed, job.blank.config.get("draw", 0)))
        for job, record in self.pool.run(missing, self.store.find):
            if record.status == "error" and SPLIT_UNREAD in (record.reason or ""):  # as would every other run
                raise UsageError(
                    f"{record.setup['function']}() {SPLIT_UNREAD}. "
                    'Score on held-out training data when trial.split is "validation".'
                )
            try:
                records[id(job)] = self.store.add(record)
            finally:  # with a full disk, the score is at least on the screen
                self.progress.finished(job, record)
        # A reused run may have known its data by another name.
        return [replace(records[id(job)], setup=job.blank.setup) for job in jobs]
