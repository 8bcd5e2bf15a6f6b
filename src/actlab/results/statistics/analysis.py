"""All arms of a study summarised and compared, before any formatting."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from actlab.errors import unknown
from actlab.results.record import Phase, Record, Study
from actlab.results.statistics import failures
from actlab.results.statistics.summary import ArmSummary, distinct, score_of
from actlab.results.statistics.verdicts import Contrast, Samples, contrasts


@dataclass(frozen=True, repr=False)
class Analysis:
    """The arms of a study, and the verdicts on them."""

    study: Study
    records: list[Record]
    """As they were stored. In `arms`, a run that collapsed to near chance is marked as diverged."""
    arms: list[ArmSummary]
    comparisons: list[Contrast]
    equal_time_arms: list[ArmSummary]
    """The baseline, then each arm that was also given the baseline's time; or empty."""
    equal_time_comparisons: list[Contrast]
    samples: list[Samples]
    """The runs behind each of `comparisons`, and then of `equal_time_comparisons`."""

    @property
    def family(self) -> int:
        """How many comparisons the verdicts are corrected for."""
        return len(self.samples)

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


def analyse(
    records: Iterable[Record], study: Study, paired: bool = True, equal_time: bool = False
) -> Analysis:
    """Summarise and compare the arms of `study`, given the records that are current for it.

    `paired=False` says that the seeds only number the runs. With `equal_time`, every arm gets an
    equal-time comparison, whether or not it has such runs yet.
    """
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
    for record in failures.with_collapses_as_failures(kept, study.metric):
        runs[record.phase, record.arm].append(record)
    step = _step(kept, study)
    rows = {name: ArmSummary(name, runs["test", name], step) for name in names}
    timed = [ArmSummary(name, runs["equal_time", name], step) for name in names if name != baseline]
    timed = [row for row in timed if row.records or equal_time]
    if timed:
        # The baseline's own equal-time runs were made side by side with the arms', so their times compare.
        timed.insert(0, ArmSummary(baseline, runs["equal_time", baseline] or runs["test", baseline], step))
    samples = [Samples(rows[arm], rows[base], paired) for arm, base in pairs]
    samples += [Samples(row, timed[0], paired, equal_time=True) for row in timed[1:]]
    found = contrasts(samples, study)
    return Analysis(
        study, kept, list(rows.values()), found[: len(pairs)], timed, found[len(pairs) :], samples
    )


def undecided(
    records: Iterable[Record], study: Study, phase: Phase = "test", *, equal_time: bool = False
) -> list[str]:
    """The arms that need another seed in this phase, in the study's order, and the baseline if any does.

    Pass `equal_time=True` in both phases of a study that compares at equal time, so that those comparisons
    count in the correction from the start. An empty list means that more seeds would decide nothing.
    """
    analysis = analyse(records, study, equal_time=equal_time or phase == "equal_time")
    enough = failures.runs_to_confirm(max(analysis.family, 1))
    found = analysis.comparisons + analysis.equal_time_comparisons
    names: set[str] = set()
    for samples, contrast in zip(analysis.samples, found, strict=True):
        arm, base = samples.arm, samples.base
        if arm.finished and base.finished:
            goes_on = contrast.verdict == "inconclusive"
        elif min(len(arm.records), len(base.records)) < enough:
            goes_on = True
        else:  # One side never finishes. Only a count of the other's divergences can still decide.
            counting = any(each.finished for each in (arm, base)) and min(arm.runs, base.runs) > 0
            goes_on = counting and contrast.verdict == "inconclusive"
        if goes_on and samples.equal_time == (phase == "equal_time"):
            names |= {arm.name, base.name}
    return [row.name for row in analysis.arms if row.name in names]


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
    values = np.unique([score for score in scores if score is not None])
    with np.errstate(over="ignore"):
        gaps = np.diff(values)
    gaps = gaps[gaps > 1e-12 * np.abs(values[1:])]  # Smaller ones are rounding error.
    return float(gaps.min()) if gaps.size else study.margin or 0.0
