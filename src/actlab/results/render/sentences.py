"""The sentences around a result's tables, as plain text. Each output format only lays them out."""

import math
import re
from collections.abc import Iterator
from typing import Any

from actlab.common.wording import plural
from actlab.results.render.answer import outlook
from actlab.results.render.numbers import in_seconds
from actlab.results.render.tables import interval_is_hidden, labelled_rows
from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.failures import rate_bound
from actlab.results.statistics.summary import ArmSummary, distinct
from actlab.results.statistics.verdicts import TOO_CLOSE

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with each control character but tab and newline spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def notes(result: Analysis) -> list[str]:
    return [*result.setup.get("notes", ()), *result.study.notes]


def title(result: Analysis) -> str:
    return result.study.title or "Comparison of activations"


def context(setup: dict[str, Any]) -> str:
    """One line on what was trained: the data, the preset and how much of it."""
    forms = {
        "function": "{}",
        "model": "{}",
        "run": "{}",
        "tag": "tag {}",
        "data": "{}",
        "preset": "preset {}",
        "train_images": "{:,} training images",
        "test_images": "{:,} test images",
        "train_bytes": "{:,} training bytes",
        "test_bytes": "{:,} test bytes",
        "precision": "{}",
    }
    return ", ".join(form.format(setup[name]) for name, form in forms.items() if setup.get(name))


def coverage(setup: dict[str, Any]) -> str:
    """Which kinds of chance the intervals take in."""
    if setup.get("test_split") == "fixed":
        return "the variation between seeds on one fixed test set, not the choice of that set"
    if setup.get("test_split"):
        return "the variation between seeds, each with its own train and test split of the same data"
    return "the variation between seeds, and nothing that all seeds share"


def findings(result: Analysis) -> Iterator[tuple[str, str]]:
    """(arm, sentence) for all that a reader should know about a row beyond its numbers."""
    outlooks = dict(outlook(result))
    for label, row in labelled_rows(result):
        if label in outlooks:
            yield label, outlooks[label]
        if text := row.diagnosis.get("text"):
            yield label, text
        elif run := next((run for run in row.divergences if run.reason), None):
            yield (
                label,
                f"{row.diverged} of {plural(row.runs, 'run')} diverged. Seed {run.seed}: {run.reason}",
            )
        for line, times in row.error_lines.most_common(3):
            yield label, f"{plural(times, 'run')} raised {line}"
        if len(row.values) > 2 and len(set(row.values)) == 1 and "preset" not in result.setup:
            yield label, "Every run scored the same. If that is not chance, check that the seed is used."
        if len(row.hardware) > 1:
            yield label, f"Its runs and their time mix hardware: {'; '.join(row.hardware)}."
    failed = [run for run in result.records if run.phase == "tune" and run.status == "error"]
    for name in distinct(run.arm for run in failed):
        own = ArmSummary(name, [run for run in failed if run.arm == name], 0)
        for line, times in own.error_lines.most_common(3):
            yield name, f"{plural(times, 'search run')} raised {line}"


def _scope(result: Analysis) -> Iterator[str]:
    """What a verdict is about, and how many failures its seeds could have missed."""
    if not result.family:
        return
    settings = "each arm's tuned settings" if result.search else "these settings"
    yield (
        f"A verdict is about the mean {result.study.metric} with this model, data and training length, "
        f"and {settings}."
    )
    if clean := [row.runs for row in result.arms if row.runs and not row.diverged]:
        runs, bound = plural(min(clean), "run"), math.ceil(100 * rate_bound(0, min(clean)))
        yield f"An arm with no failure in {runs} may still fail in up to {bound}% of runs."


def footnotes(result: Analysis) -> Iterator[str]:
    """How to read the tables."""
    study = result.study
    if len({tuple(row.hardware) for row in result.arms if row.hardware}) > 1:
        yield "The arms ran on different hardware, so their times do not compare."
    if len(set(result.search.values())) > 1:
        yield "The arms' searches are not of equal size yet, so the tuning is not a fair one."
    direction = "Lower" if study.lower_is_better else "Higher"
    yield (
        f"{direction} is better. Means cover finished runs; ± is a 95% interval for {coverage(result.setup)}."
    )
    if result.family:
        corrected = f"{result.family} comparisons and for " if result.family > 1 else ""
        margin = f" Equivalent means surely within {study.margin:g}." if study.margin else ""
        yield f"A difference's interval is corrected for {corrected}seeds added later.{margin}"
    comparisons = result.comparisons + result.equal_time_comparisons
    tested = [one for one in comparisons if one.seeds > 1]
    if any(one.paired for one in tested):
        yield "A difference is over the seeds that both arms finished, paired by seed."
    if unpaired := distinct(one.arm for one in tested if not one.paired):
        which = f"The runs of {', '.join(unpaired)}" if any(one.paired for one in tested) else "Runs"
        yield f"{which} are not paired: that needs the same seeds in both arms."
    yield from _scope(result)
    if result.family and max(len(row.values) for row in result.arms) in (1, 2):
        yield "Fewer than three seeds can decide almost nothing."
    if any(map(interval_is_hidden, comparisons)):
        yield "A difference without ± rests on too few finished runs for a useful interval."
    if any(one.reason == TOO_CLOSE for one in comparisons):
        wider = "wider " if study.margin else ""
        yield f"Arms too close to tell apart can be shown equivalent with a {wider}margin."
    if any(one.seeds_needed for one in comparisons):
        yield "Seeds needed are for each arm, for 80% power if the difference and spreads seen so far hold."
    if any(row.measures for row in result.arms):
        yield (
            "Zeros is the share of activations that are exactly zero. Skippable is the share of hidden units "
            "that can be left out for a 20% error in their block's output (CETT 0.2)."
        )
    if any("unread" in row.measures for row in result.arms):
        yield "Unread is the share of the network's weights that those zeros spare each token from reading."
    if any(row.seconds is not None for row in result.arms):
        compiling = sum(record.compile_seconds or 0.0 for record in result.records)
        apart = f" Compiling took another {in_seconds(compiling)} s in all." if compiling >= 0.05 else ""
        where = f", on {'; '.join(result.hardware)}" if result.hardware else ""
        yield f"Seconds are the median finished run{where}.{apart}"
