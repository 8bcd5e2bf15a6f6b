import math

import pytest

from actlab.results import Record

VISION = {
    "task": "vision",
    "preset": "small",
    "data": "cifar10",
    "train_images": 10_000,
    "test_images": 400,
    "test_split": "fixed",
    "precision": "fp32",
    "notes": ["Two files were not images."],
}


@pytest.fixture
def runs():
    """Makes an arm's records from its scores. NaN is a diverged run, and text an error's traceback."""

    def make(arm, scores, phase="test", **fields):
        records = []
        for seed, score in enumerate(scores):
            if isinstance(score, str):
                outcome = {"status": "error", "score": None, "seconds": None, "reason": score}
            elif math.isnan(score):
                outcome = {"status": "diverged", "score": None, "seconds": 99.0, "reason": "NaN at step 3"}
            else:
                outcome = {"status": "finished", "score": score, "seconds": 2.0}
            records.append(Record(arm, seed, phase, **{"setup": VISION, **outcome, **fields}))
        return records

    return make
