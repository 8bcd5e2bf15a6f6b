"""The published experiment: seven arms of airbench94_muon, from the Qiita article "ReLU2を試してみた"."""

from dataclasses import replace
from typing import Any

from actlab.errors import UsageError
from actlab.lab.arms import parse_arms
from actlab.lab.comparison import Comparison
from actlab.lab.plan import Plan
from actlab.lab.settings import Settings
from actlab.lab.spec import key_without_seed
from actlab.lab.store import Store
from actlab.results import Record, Study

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
_FULL_SIZE = {"preset": "reference", "data": "cifar10", "train_images": 50_000, "test_images": 10_000}


class Reproduction(Comparison):
    command, adds_seeds = "reproduce", False

    def __init__(self, settings: Settings) -> None:
        if settings.task not in (None, "vision"):
            raise UsageError("The published experiment is on images. Use compare for another task.")
        if settings.quick:
            if settings.data not in (None, "digits") or settings.preset not in (None, "tiny"):
                raise UsageError(
                    "--quick means the digits with preset tiny. Leave it out to choose --data or --preset."
                )
            settings = replace(settings, data="digits", preset="tiny")
        chosen = set(ROWS if settings.rows is None else settings.rows)
        if not chosen or not chosen <= ROWS.keys():
            raise UsageError(
                f"Rows are numbered 1 to 7: {', '.join(f'{n} {arm}' for n, arm in ROWS.items())}."
            )
        super().__init__([ROWS[row] for row in sorted(chosen)], settings)

    def study(self, plan: Plan) -> Study:
        setup, notes = plan.setup, []
        if (
            not _FULL_SIZE.items() <= setup.items()
            or setup["image_size"] != 32
            or self.settings.flip is False
        ):
            notes.append(
                f"Scaled down: this is not the published experiment. It uses preset {setup['preset']} on "
                f"{setup['train_images']:,} training images of {setup['data']}, so compare the pattern of "
                "the rows, not their figures. The published ones are for preset reference on all of CIFAR-10."
            )
        return replace(
            super().study(plan),
            arms=tuple(PUBLISHED),
            title="Squared ReLU: the published experiment" + (", scaled down" if notes else ""),
            notes=tuple(notes),
            pairs=PAIRS,
            published=PUBLISHED,
        )

    def other_runs(self, plan: Plan, store: Store) -> list[Record]:
        """Rows that were not asked for are shown too, where the folder has them by now."""
        others = [arm for arm in parse_arms(PUBLISHED) if arm.name not in plan.runner.arms]
        keys = {key_without_seed(plan.spec(arm, Study())) for arm in others}
        return [r for r in Store(store.folder).all_reusable() if key_without_seed(r) in keys] if keys else []
