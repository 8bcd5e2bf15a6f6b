"""The published experiment: seven arms of airbench94_muon, from the Qiita article "ReLU2を試してみた"."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from actlab.errors import UsageError
from actlab.lab.arms import Arm, parse_arms
from actlab.lab.comparison import Comparison
from actlab.lab.store import Store, identity
from actlab.lab.sweep import Sweep, blank
from actlab.results import Record, Result, Study
from actlab.tasks.base import Task

# Accuracy in percent, the mean of ten runs; and seconds a run, on hardware that the article does not name.
PUBLISHED: dict[str, dict[str, Any]] = {
    "gelu": {"score": 94.09, "seconds": "8.5-8.8"},
    "relu2": {"score": 10.0, "seconds": "8.0-8.1"},
    "gelu:skip": {"score": 92.93, "seconds": "9.7-9.9"},
    "relu2:skip": {"score": 10.0, "seconds": "9.1-9.2"},
    "relu2:skip,alternate": {"score": 92.64, "seconds": "9.5-9.7"},
    "concat_relu2:skip,alternate": {"score": 91.72, "seconds": "7.5-7.7"},
    "sign_square:skip,alternate": {"score": 92.46, "seconds": "9.7-10.3"},
}
ROWS = dict(enumerate(PUBLISHED, 1))
PAIRS = tuple((ROWS[row], ROWS[against]) for row, against in ((5, 3), (6, 5), (7, 5)))
_FULL_SIZE = {
    "preset": "reference",
    "data": "cifar10",
    "train_images": 50_000,
    "test_images": 10_000,
    "image_size": 32,
}


@dataclass(frozen=True, kw_only=True)
class Reproduction(Comparison):
    def study(self, task: Task, arms: list[Arm], baseline: str | None) -> Study:
        setup, notes = task.setup(), []
        if any(setup[name] != value for name, value in _FULL_SIZE.items()) or self.flip is False:
            notes.append(
                f"Scaled down: this is not the published experiment. It uses preset {setup['preset']} on "
                f"{setup['train_images']:,} training images of {setup['data']}, so compare the pattern of "
                "the rows, not their figures. The published ones are for preset reference on all of CIFAR-10."
            )
        return replace(
            super().study(task, arms, baseline),
            arms=tuple(PUBLISHED),
            title="Squared ReLU: the published experiment" + (", scaled down" if notes else ""),
            notes=tuple(notes),
            pairs=PAIRS,
            published=PUBLISHED,
        )

    def shown(self, records: list[Record], sweep: Sweep, task: Task, setup: dict[str, Any]) -> list[Record]:
        """Rows that were not asked for are shown too, where the folder has them."""
        others = {
            identity(blank(arm.name, setup, task.configure(arm.activation, arm.options), sweep.study, ""))
            for arm in parse_arms(PUBLISHED)
            if arm.name not in self.arms
        }
        records_now = (
            Store(sweep.store.folder).records.values() if others else ()
        )  # others may have added some
        stored = [record for record in records_now if identity(record) in others]
        return records + sorted(stored, key=lambda record: record.seed)


def reproduction(quick: bool = False, rows: Iterable[int] | None = None, **options: Any) -> Reproduction:
    if changed := [name for name in ("train", "tune") if options.get(name)]:
        raise UsageError(f"The published experiment has no `{changed[0]}`. Use compare for that.")
    if options.get("task") == "text":
        raise UsageError("The published experiment is on images. Use compare for the text task.")
    if quick:
        if options.get("data") not in (None, "digits") or options.get("preset") not in (None, "tiny"):
            raise UsageError(
                "--quick means the digits with preset tiny. Leave it out to choose --data or --preset."
            )
        options |= {"data": "digits", "preset": "tiny"}
    chosen = set(ROWS if rows is None else rows)
    if not chosen or not chosen <= ROWS.keys():
        raise UsageError(
            f"Rows are numbered 1 to 7: {', '.join(f'{row} {arm}' for row, arm in ROWS.items())}."
        )
    return Reproduction(arms=[ROWS[row] for row in sorted(chosen)], **options)


def reproduce(
    *,
    quick: bool = False,
    rows: Iterable[int] | None = None,
    data: str | Path | None = None,
    preset: str | None = None,
    seeds: int | Iterable[int] | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> Result:
    """The seven published rows, beside the published figures.

    `quick` is the digits with preset `tiny`. `rows` runs only some, numbered from 1.
    The other arguments are those of `compare`.
    """
    return reproduction(quick, rows, data=data, preset=preset, seeds=seeds, out=out, **options).run().result
