"""A comparison without a number of seeds stops once it knows, at 30 seeds, or when its time is spent."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched

from actlab.common.wording import duration, plural
from actlab.lab.spec import SEARCH_SEED, RunSpec, key_without_seed
from actlab.lab.sweep import Sweep, over_seeds
from actlab.results import Record, Result

MAX_SEEDS = 30
SEEDS_PER_COMPILE = 5
"""The seeds in a round where changing arms means compiling again. Elsewhere a round has one."""

Undecided = Callable[[list[Record]], list[str]]
"""Given the runs so far, names the arms that need more seeds, and their baseline."""


@dataclass
class UntilDecided:
    """Adds seeds in rounds. Who runs in a round depends only on the scores of the rounds before it."""

    sweep: Sweep
    first_seeds: list[int]
    """Every arm runs these, however long they take."""
    budget: float
    """In seconds, from when this is made."""
    deadline: float = field(init=False)
    _announced: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.deadline = self.sweep.progress.deadline = time.monotonic() + self.budget

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def later_seeds(self) -> list[int]:
        seeds = range(self.first_seeds[-1] + 1, min(self.first_seeds[0] + MAX_SEEDS, 2**32))
        return [seed for seed in seeds if seed != SEARCH_SEED]

    def start(self, arms: list[RunSpec], noun: str = "run") -> list[Record]:
        """The first seeds, and every later one that is stored, as `report` would count those too."""
        seeds = {spec.key: spec for spec in [*over_seeds(arms, self.first_seeds), *self._stored(arms)]}
        likely = self._by_seed(arms, self.later_seeds) if len(arms) > 1 else []
        return self.sweep.run([*seeds.values()], noun, likely_next=partial(_before, self.deadline, likely))

    def go_on(
        self, arms: list[RunSpec], records: list[Record], undecided: Undecided, share: float = 1.0
    ) -> list[Record]:
        """`records` and the further rounds of the undecided arms, for up to `share` of the time left."""
        deadline, records = time.monotonic() + share * self.seconds_left, list(records)
        baseline = arms[0].study.baseline or arms[0].arm
        arms = sorted(arms, key=lambda arm: arm.arm != baseline)  # Should time run out, pairs are whole.
        size = SEEDS_PER_COMPILE if self.sweep.pool.by_arm else 1
        for seeds in batched(self.later_seeds, size):
            # A round that was cut off is judged as it was at its start, so that resuming changes nothing.
            is_last = max(record.seed for record in records) <= seeds[-1]
            names = undecided([run for run in records if not (is_last and run.seed in seeds)])
            going = [arm for arm in arms if arm.arm in names]
            if len(going) < 2:
                if is_last:
                    break
                continue
            have = {(record.arm, record.seed) for record in records}
            specs = [spec for spec in over_seeds(going, seeds) if (spec.arm, spec.seed) not in have]
            if specs and time.monotonic() < deadline:
                self._announce([arm.arm for arm in going if arm.arm != baseline])
            likely = self._by_seed(going, [seed for seed in self.later_seeds if seed > seeds[-1]])
            new = self.sweep.run(specs, likely_next=partial(_before, deadline, likely), deadline=deadline)
            records += new
            if len(new) < len(specs):
                break
        return records

    def why_stopped(self, result: Result, undecided: list[str], resumes: bool) -> str:
        """A sentence for the result. `resumes` says whether the same command would find these runs."""
        rows = [*result.arms, *result.equal_time_arms]
        seeds = plural(max(len(row.records) for row in rows), "seed")
        found = result.comparisons + result.equal_time_comparisons
        if not found:
            why = "one arm has no verdict to wait for. --seeds N runs more"
        elif all(each.verdict != "inconclusive" for each in found):
            why = "every arm has its verdict"
        elif not undecided:
            why = "more would decide nothing else"
        elif self.seconds_left:
            why = f"without --seeds, none are added past {MAX_SEEDS}. To go on, pass a larger --seeds"
        else:
            fix = (
                "Run the same command to go on"
                if resumes
                else "Raise --budget for more. A command with --out resumes"
            )
            why = f"the budget of {duration(self.budget)} is spent. {fix}"
        return f"Stopped after {seeds}: {why}."

    def _stored(self, arms: list[RunSpec]) -> list[RunSpec]:
        """Runs that raised an error are among them, to be tried again: leaving them out would flatter."""
        store, by_key = self.sweep.store, {key_without_seed(arm): arm for arm in arms}
        return [
            replace(arm, seed=records[0].seed)
            for key, records in store.by_key.items()
            if records[0].seed > self.first_seeds[-1] and (arm := by_key.get(key_without_seed(records[0])))
            if store.reusable(key) or all(record.status == "error" for record in records)
        ]

    @staticmethod
    def _by_seed(arms: list[RunSpec], seeds: Sequence[int]) -> list[RunSpec]:
        return sorted(over_seeds(arms, seeds), key=lambda spec: spec.seed)

    def _announce(self, names: list[str]) -> None:
        if names != self._announced:
            self.sweep.progress.say(f"Undecided, so adding seeds: {', '.join(names)}.")
            self._announced = names


def _before(deadline: float, specs: list[RunSpec]) -> list[RunSpec]:
    return specs if time.monotonic() < deadline else []
