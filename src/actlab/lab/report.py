"""From runs to a result and its page, and which of a folder's stored runs belong together."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from actlab.common.wording import plural
from actlab.errors import UsageError, missing_path, unknown
from actlab.lab.provenance.digests import conflict, describe
from actlab.lab.settings import Settings
from actlab.lab.spec import key_without_seed
from actlab.lab.store import Store, writing
from actlab.lab.validity import check_runs
from actlab.results import Record, Result, Study, summarise


@dataclass(frozen=True)
class Finished:
    result: Result
    files: dict[str, str]
    """What was written, by the label that the command prints it under."""


def conclude(records: list[Record], study: Study, folder: Path | None) -> Finished:
    """Summarise these runs, and write the folder's page."""
    check_runs(records)
    present = dict.fromkeys(record.arm for record in records if record.phase == "test")
    # Arms with no run yet stay, so that a stopped sweep is corrected for all that was asked.
    arms = (*study.arms, *sorted(present.keys() - study.arms))
    asked = study.baseline or arms[0]
    baseline = next(arm for arm in (asked, *arms) if arm in present)
    notes = [f"{asked} has no runs yet, so {baseline} is the baseline."] * (baseline != asked)
    study = replace(study, arms=arms, baseline=baseline, notes=(*study.notes, *notes))
    result = summarise(sorted(records, key=lambda record: record.config.get("draw", 0)), study)
    files = {"Runs": str(folder)} if folder else {}
    if folder:
        try:
            with writing(folder):
                files["Report"] = str(result.to_html(folder / "report.html"))
        except UsageError as error:  # A full or read-only disk must not cost the table too.
            print(f"report.html is not up to date. {error}", file=sys.stderr)
    return Finished(result, files)


def report_folder(folder: Path, settings: Settings) -> Finished:
    """The result of the runs in a folder that share the setup of the latest command."""
    if not (folder := folder.expanduser()).exists():
        raise missing_path("results folder", folder)
    if not folder.is_dir():
        raise UsageError(f"{str(folder)!r} is a file. Name the folder that holds the runs.")
    store = Store(folder)
    history, copies = store.history()
    tests = [record for record in history if record.phase == "test"]
    if not tests:
        what = (
            "only tuning runs so far. Run the command again" if history else "no runs. Name an --out folder"
        )
        raise UsageError(f"{str(folder)!r} holds {what}.")

    setup, study = tests[0].keyed_setup, tests[0].study
    latest = {record.arm: record for record in reversed(tests) if record.keyed_setup == setup}
    if (
        len(study.arms) == 1
    ):  # Arms that were run one by one, as on several machines, keep the first as baseline.
        studies = [record.study for record in tests if record.keyed_setup == setup]
        first = next((each for each in studies if len(each.arms) > 1), studies[-1])
        study = replace(study, arms=first.arms, baseline=first.baseline)
    if settings.baseline is not None and settings.baseline not in latest:
        raise unknown("baseline", settings.baseline, latest)
    changes = {name: getattr(settings, name) for name in ("baseline", "margin", "lower_is_better")}
    study = replace(study, **{name: value for name, value in changes.items() if value is not None})
    baseline = next(arm for arm in (study.baseline, *study.arms, *sorted(latest)) if arm in latest)

    kept: dict[object, Record] = {}
    left_out, inputs, timed = Counter[str](), dict[str, str](), dict[object, object]()
    equal_to = key_without_seed(latest[baseline])
    for record in (record for record in history if not record.config.get("probe")):
        why = _mismatch(record, setup, latest.get(record.arm))
        if not why and (name := conflict(record.inputs, inputs)):
            why = f"made before a change to {describe([name])}"
        if not why and record.phase == "equal_time":
            group = record.config.get("beside"), record.config.get("lengths")
            if record.config.get("equal_to") != equal_to:
                why = "timed against another baseline"
            elif (timed.setdefault(None, group), timed.setdefault(record.arm, record.budget)) != (
                group,
                record.budget,
            ):
                why = "timed to another length"
        slot = record.arm, record.phase, record.seed, record.config.get("draw")
        if not why and kept.setdefault(slot, record) is record:
            inputs |= record.inputs
        else:
            left_out[why or "that a later command made again"] += 1
    notes = [f"Left out: {plural(count, 'run')} {why}." for why, count in left_out.items()]
    if copies:
        notes.append(f"Left out: {plural(copies, 'file')} repeating a run. The earliest counts.")
    if bad := store.unreadable:
        notes.append(f"Left out: {plural(len(bad), 'file')} holding no readable run ({bad[0].name}).")
    return conclude(list(kept.values()), replace(study, notes=(*study.notes, *notes)), folder)


def _mismatch(record: Record, setup: dict[str, Any], latest: Record | None) -> str | None:
    """Why a run does not belong beside the latest ones, if it does not."""
    own = record.keyed_setup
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
    config = {
        name: value
        for name, value in record.config.items()
        if name not in ("draw", "equal_to", "beside", "lengths")
    }
    if config != latest.config or (record.phase != "tune" and record.tuned != latest.tuned):
        return f"of {record.arm} with an earlier formula or recipe"
    return None
