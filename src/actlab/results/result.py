"""The one result type, and how records become it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.errors import unknown
from actlab.results import stats
from actlab.results.files import csv_text, write_atomically
from actlab.results.record import Record, Study, strict
from actlab.results.rows import Row, distinct, score_of
from actlab.results.verdicts import Comparison, compare_rows

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True, repr=False)
class Result:
    """A table of arms and the verdicts on them. It prints, renders in a notebook, and exports."""

    study: Study
    records: list[Record]
    arms: list[Row]
    comparisons: list[Comparison]
    equal_time_arms: list[Row]
    """The baseline's ordinary runs, then each arm that was also given the baseline's time; or empty."""
    equal_time_comparisons: list[Comparison]

    @property
    def family(self) -> int:
        """How many comparisons the verdicts are corrected for."""
        return len(self.comparisons) + len(self.equal_time_comparisons)

    @property
    def setup(self) -> dict[str, Any]:
        return self.records[0].setup if self.records else {}

    @property
    def hardware(self) -> list[str]:
        return distinct(record.hardware for record in self.records)

    @property
    def commands(self) -> list[str]:
        """Each command that made a run, oldest first."""
        return distinct(record.command for record in sorted(self.records, key=lambda record: record.created))

    @property
    def search(self) -> dict[str, int]:
        """How many runs each arm's search had on the validation split; empty without tuning."""
        runs = Counter(record.arm for record in self.records if record.phase == "tune")
        return {row.name: runs[row.name] for row in self.arms} if runs else {}

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON values. docs/records.md lists the fields."""
        from actlab.results.words import coverage

        study = self.study
        equal_time = {
            "arms": [row.to_dict() for row in self.equal_time_arms],
            "comparisons": [vars(comparison) for comparison in self.equal_time_comparisons],
        }
        return strict(
            {
                "metric": study.metric,
                "arms": [row.to_dict() | {"published": study.published.get(row.name)} for row in self.arms],
                "comparisons": [vars(comparison) for comparison in self.comparisons],
                "equal_time": equal_time if self.equal_time_arms else None,
                "tuning_runs": self.search or None,
                "baseline": study.baseline or (self.arms[0].name if self.arms else None),
                "lower_is_better": study.lower_is_better,
                "margin": study.margin,
                "title": study.title or None,
                "notes": [*study.notes, *self.setup.get("notes", ())],
                "setup": self.setup,
                "interval_covers": coverage(self.setup),
                "hardware": self.hardware,
                "commands": self.commands,
            }
        )

    def to_csv(self, path: str | PathLike[str]) -> Path:
        """Write one row a run."""
        return write_atomically(Path(path), csv_text(self.records, self.study.metric))

    def to_html(self, path: str | PathLike[str]) -> Path:
        """Write the report: one page that needs no other file, no script and no network."""
        from actlab.results.page import page

        return write_atomically(Path(path), page(self))

    def _repr_html_(self) -> str:
        from actlab.results.page import fragment

        return fragment(self)

    def __rich__(self) -> "RenderableType":
        from actlab.results.terminal import renderable

        return renderable(self)

    def __repr__(self) -> str:
        from actlab.results.terminal import plain_text

        return plain_text(self)


def summarise(records: Iterable[Record], study: Study) -> Result:
    """The result of `study`, given the records that are current for it."""
    kept = _once_each(records)
    names = distinct([*study.arms, *(record.arm for record in kept)])
    position = {name: index for index, name in enumerate(names)}
    kept.sort(key=lambda record: (position[record.arm], record.seed))
    baseline = study.baseline or next(iter(names), "")
    pairs = [(name, baseline) for name in names] + list(study.pairs)
    pairs = [(arm, base) for arm, base in dict.fromkeys(pairs) if arm != base]
    for name in {name for pair in pairs for name in pair} - position.keys():
        raise unknown("arm to compare against", name, names)

    runs: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in kept:
        runs[record.phase, record.arm].append(record)
    step = _step(kept, study)
    rows = {name: Row(name, runs["test", name], step) for name in names}
    timed = [Row(name, runs["equal_time", name], step) for name in names if name != baseline]
    timed = [row for row in timed if row.records]
    family = len(pairs) + len(timed)
    return Result(
        study,
        kept,
        arms=list(rows.values()),
        comparisons=[compare_rows(rows[arm], rows[base], study, family) for arm, base in pairs],
        equal_time_arms=[rows[baseline], *timed] if timed else [],
        equal_time_comparisons=[compare_rows(row, rows[baseline], study, family) for row in timed],
    )


def _once_each(records: Iterable[Record]) -> list[Record]:
    """A second run of one seed, as merged folders hold, is no fresh evidence. The first sound one stays."""
    kept: dict[tuple[Any, ...], Record] = {}
    for record in sorted(records, key=lambda record: (record.status == "error", record.created)):
        draw = record.key if record.phase == "tune" else None
        kept.setdefault((record.arm, record.phase, record.seed, draw), record)
    return list(kept.values())


def _step(records: list[Record], study: Study) -> float:
    """The smallest amount by which two scores can differ: one test image, or else what the scores show."""
    if records and study.metric == "accuracy" and (images := records[0].setup.get("test_images")):
        return 100 / images
    scores = (score_of(record) for record in records if record.phase != "tune")
    return stats.smallest_step(score for score in scores if score is not None) or study.margin or 0.0
