"""Time `actlab report` on a folder of made-up runs, from a new process.

python benchmarks/report.py [--runs 10000] [--points 200]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from actlab.results import Record, Study

READ_ONLY = """
import json, pathlib, sys
for file in pathlib.Path(sys.argv[1]).glob("*.json"):
    json.loads(file.read_bytes())
"""


def fill(folder, runs, points):
    rng = np.random.default_rng(0)
    arms = [f"gelu:lr=0.{20 + index}" for index in range(10)]
    study = Study(arms, arms[0], "accuracy", margin=0.1)
    setup = {"task": "vision", "preset": "reference", "data": "cifar10", "test_split": "fixed"}
    setup |= {"train_images": 50_000, "test_images": 10_000, "precision": "fp16"}
    for index in range(runs):
        seed, arm = divmod(index, len(arms))
        losses = 1 + np.exp(-np.arange(points) / 20) + rng.normal(0, 0.02, points)
        record = Record(
            arms[arm],
            seed,
            "test",
            "finished",
            score=round(rng.normal(94 + arm / 50, 0.15), 2),
            seconds=rng.normal(2, 0.01),
            curve=list(enumerate(losses.tolist())),
            setup=setup,
            config={f"option_{number}": arm / 10 for number in range(25)},
            created=f"2027-01-01T00:00:00.{index:06d}+00:00",
            study=study,
        )
        (folder / f"{record.key}.json").write_text(record.to_json())


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=200, help="points in each run's curve")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        fill(folder := Path(name), options.runs, options.points)
        for label, arguments in [
            ("actlab report", ["-m", "actlab", "report", folder]),
            ("json.loads of each file, as a floor", ["-c", READ_ONLY, folder]),
        ]:
            print(f"{label}: {statistics.median(seconds(*arguments) for _ in range(options.repeats)):.2f} s")
        print(f"report.html: {(folder / 'report.html').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
