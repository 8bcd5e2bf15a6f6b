"""From stored runs to a result: which of a folder's runs are current, and what was left out."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from actlab.common.wording import plural
from actlab.errors import UsageError, missing_path, unknown
from actlab.lab.store import Store, identity, writing
from actlab.results import Record, Result, Study, summarise


@dataclass(frozen=True)
class Finished:
    result: Result
    folder: Path | None
    errors: int
    files: dict[str, str]
    """What was written, by the label that the command prints it under."""


def conclude(records: list[Record], study: Study, store: Store) -> Finished:
    """Summarise these runs, and write the folder's page."""
    present = dict.fromkeys(record.arm for record in records if record.phase == "test")
    # Arms with no run yet stay, so that a stopped sweep is corrected for all that was asked.
    arms = (*study.arms, *sorted(present.keys() - study.arms))
    asked = study.baseline or arms[0]
    baseline = next(arm for arm in (asked, *arms) if arm in present)
    notes = [f"{asked} has no runs yet, so {baseline} is the baseline."] * (baseline != asked)
    notes += _shortfalls(records, baseline)
    study = replace(study, arms=arms, baseline=baseline, notes=(*study.notes, *notes))
    result = summarise(records, study)
    files = {}
    if store.folder:
        try:
            with writing(store.folder):
                files["Report"] = str(result.to_html(store.folder / "report.html"))
        except UsageError as error:  # a full or read-only disk must not cost the table too
            print(f"report.html is not up to date. {error}", file=sys.stderr)
    return Finished(result, store.folder, sum(record.status == "error" for record in records), files)


def report(
    folder: Path,
    baseline: str | None = None,
    margin: float | None = None,
    lower_is_better: bool | None = None,
) -> Finished:
    """The result of the runs in a folder that share the setup of the latest command."""
    if not folder.exists():
        raise missing_path("results folder", folder)
    if not folder.is_dir():
        raise UsageError(f"{str(folder)!r} is a file. Name the folder that holds the runs.")
    store = Store(folder)
    history = store.history()
    tests = [record for record in history if record.phase == "test"]
    if not tests:
        what = (
            "only tuning runs so far. Run the command again to finish"
            if history
            else "no runs. Name an --out folder"
        )
        raise UsageError(f"{str(folder)!r} holds {what}.")

    setup, study = tests[0].deciding, tests[0].study
    latest = {record.arm: record for record in reversed(tests) if record.deciding == setup}
    # Arms that were run one by one, as on several machines, keep the first as baseline.
    if len(study.arms) == 1:
        studies = [record.study for record in tests if record.deciding == setup]
        first = next((each for each in studies if len(each.arms) > 1), studies[-1])
        study = replace(study, arms=first.arms, baseline=first.baseline)
    if baseline is not None and baseline not in latest:
        raise unknown("baseline", baseline, latest)
    check_margin(margin)
    changes: dict[str, Any] = {"baseline": baseline, "margin": margin, "lower_is_better": lower_is_better}
    study = replace(study, **{name: value for name, value in changes.items() if value is not None})
    baseline = next(arm for arm in (study.baseline, *study.arms, *sorted(latest)) if arm in latest)

    kept, left_out = [], Counter[str]()
    equal_to, budgets = identity(latest[baseline]), dict[str, float]()
    for record in history:
        if record.config.get("probe"):
            continue
        why = _objection(record, setup, latest.get(record.arm))
        if not why and record.phase == "equal_time":
            if record.config.get("equal_to") != equal_to:
                why = "timed against another baseline"
            elif budgets.setdefault(record.arm, record.budget) != record.budget:
                why = "timed to another length"
        if why:
            left_out[why] += 1
        else:
            kept.append(record)
    notes = [f"Left out: {plural(count, 'run')} {why}." for why, count in left_out.items()]
    if store.copies:
        notes.append(f"Left out: {plural(store.copies, 'file')} repeating a run. The earliest counts.")
    if store.unreadable:
        example = store.unreadable[0].name
        notes.append(
            f"Left out: {plural(len(store.unreadable), 'file')} holding no readable run ({example})."
        )
    kept.sort(key=lambda record: (record.seed, record.config.get("draw", 0)))
    return conclude(kept, replace(study, notes=(*study.notes, *notes)), store)


def _shortfalls(records: list[Record], baseline: str) -> list[str]:
    """A note for each arm whose runs did not come near the baseline's time."""
    tests = [record for record in records if record.phase == "test"]
    equal = [record for record in records if record.phase == "equal_time"]
    target = usual_seconds(tests, baseline)
    ratios = {
        arm: usual_seconds(equal, arm) / target for arm in dict.fromkeys(r.arm for r in equal) if target
    }
    return [
        f"At equal time, {arm} took {ratio:.2f} times as long as {baseline}. The machine's load changed, "
        "or the length of training decides little of its time."
        for arm, ratio in ratios.items()
        if ratio and abs(ratio - 1) > 0.1
    ]


def usual_seconds(records: list[Record], arm: str) -> float:
    return median(
        [r.seconds for r in records if r.arm == arm and r.status == "finished" and r.seconds] or [0]
    )


def check_margin(margin: float | None) -> None:
    if margin is not None and not 0 <= margin < float("inf"):
        raise UsageError(f"The margin is a difference in score, zero or more, not {margin}.")


def _objection(record: Record, setup: dict[str, Any], latest: Record | None) -> str | None:
    """Why a run does not belong beside the latest ones, if it does not."""
    own = record.deciding
    if record.phase == "tune":
        if record.config.get("draw", 0) >= setup.get("tune", 0):
            return "from another search"
        own = own | {"tune": setup["tune"]}
    if own != setup:
        names = sorted(name for name in own.keys() | setup.keys() if own.get(name) != setup.get(name))
        names = [name.removesuffix("_fingerprint") for name in names]
        main = [name for name in ("task", "data", "preset", "tag", "device_type", "tune") if name in names]
        return f"made with a different {' and '.join(name.replace('_', ' ') for name in (main or names)[:3])}"
    if latest is None:
        return "of an arm that has no test run yet"
    config = {name: value for name, value in record.config.items() if name not in ("draw", "equal_to")}
    if config != latest.config or (record.phase != "tune" and record.tuned != latest.tuned):
        return f"of {record.arm} with an earlier formula or recipe"
    return None
