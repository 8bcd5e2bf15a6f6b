"""All arms of a study summarised and compared, before any formatting."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from actlab.errors import unknown
from actlab.results.record import Record, Study
from actlab.results.statistics import sequential
from actlab.results.statistics.summary import ArmSummary, distinct, score_of
from actlab.results.statistics.verdicts import Contrast, compare_arms


@dataclass(frozen=True, repr=False)
class Analysis:
    study: Study
    records: list[Record]
    arms: list[ArmSummary]
    comparisons: list[Contrast]
    equal_time_arms: list[ArmSummary]
    """The baseline's ordinary runs, then each arm that was also given the baseline's time; or empty."""
    equal_time_comparisons: list[Contrast]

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


def analyse(records: Iterable[Record], study: Study) -> Analysis:
    """The analysis of `study`, given the records that are current for it."""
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
    rows = {name: ArmSummary(name, runs["test", name], step) for name in names}
    timed = [ArmSummary(name, runs["equal_time", name], step) for name in names if name != baseline]
    timed = [row for row in timed if row.records]
    family = len(pairs) + len(timed)
    return Analysis(
        study,
        kept,
        arms=list(rows.values()),
        comparisons=[compare_arms(rows[arm], rows[base], study, family) for arm, base in pairs],
        equal_time_arms=[rows[baseline], *timed] if timed else [],
        equal_time_comparisons=[compare_arms(row, rows[baseline], study, family) for row in timed],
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
    return sequential.smallest_step(score for score in scores if score is not None) or study.margin or 0.0
