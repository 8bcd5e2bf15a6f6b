"""A planned run."""

from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from actlab.results import Record, Study
from actlab.results.record import Phase

SEARCH_SEED = 1_000_003
"""The seed of tuning runs. No reported run has it, so that a lucky draw cannot carry over."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True, eq=False)
class RunSpec:
    """All that is known of a run before it starts. The fields are those of its record."""

    arm: str
    setup: dict[str, Any]
    config: dict[str, Any]
    study: Study = field(default_factory=Study)
    command: str = ""
    seed: int = 0
    phase: Phase = "test"
    budget: float = 1.0
    tuned: dict[str, float] = field(default_factory=dict)

    def _record(self, **found: Any) -> Record:
        planned = {each.name: getattr(self, each.name) for each in fields(self)}
        values: dict[str, Any] = {"score": None, "seconds": None, **planned, **found}
        return Record(**values)

    @cached_property
    def key(self) -> str:
        """The key that its record will have."""
        return self._record(status="finished").key

    def record(self, status: str, **found: Any) -> Record:
        """Its record as it will be read back, so that resumed and unbroken sweeps hold the same values."""
        return Record.from_json(self._record(status=status, created=now(), **found).to_json())


def key_without_seed(run: RunSpec | Record) -> str:
    """What the runs of one arm share."""
    return replace(run, seed=0).key
