"""What the lab costs beside training, measured through the command line.

python benchmarks/lab.py            start-up, the cost of a run, and a folder of 10,000 runs
python benchmarks/lab.py --reuse    deciding on 100 stored runs of a function that reads a 2 GB file
python benchmarks/lab.py --data DIR two real runs of preset small, on CIFAR-10 from DIR
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

# It costs next to nothing, and leaves a record the size of a small run's: 80 points of curve.
TRAINER = """
import random, torch

def train(make_activation, seed, trial):
    for step in range(80):
        trial.log(step, 2 - step / 80 + random.random() / 10)
    return 75 + make_activation()(torch.rand(()))
"""
READER = """
import numpy as np, pathlib, torch

def train(make_activation, seed):
    data = np.memmap(pathlib.Path(__file__).with_name("data.bin"), np.uint8, "r")
    return make_activation()(torch.tensor(data[seed << 20 :][:1000] / 255)).mean()
"""
DECIDE = """
import time, actlab.lab.comparison
start = time.perf_counter()
actlab.compare(["gelu", "relu2"], train="reader.py:train", seeds=50, out="out")
print(time.perf_counter() - start)
"""


def actlab(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "actlab", *map(str, arguments)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, output


def typical(*arguments: object, repeats: int = 3) -> float:
    return median(actlab(*arguments)[0] for _ in range(repeats))


def bookkeeping(folder: Path) -> None:
    print(f"actlab --help                 {typical('--help', repeats=9):6.2f} s")
    (folder / "trainer.py").write_text(TRAINER)
    arms = ["gelu", "relu", "relu2", "silu", "sign_square"]
    compare = ["compare", *arms, "--train", f"{folder / 'trainer.py'}:train", "--device", "cpu"]
    few = actlab(*compare, "--seeds", 2, "--out", folder / "few")[0]
    many = actlab(*compare, "--seeds", 2000, "--out", folder / "many")[0]
    print(f"a command with 10 empty runs  {few:6.2f} s")
    print(f"each further run              {(many - few) / 9990 * 1000:6.2f} ms")
    reused = actlab(*compare, "--seeds", 2000, "--out", folder / "many")[0]
    print(f"10,000 runs, all reused       {reused:6.2f} s")
    print(f"report on 10,000 runs         {typical('report', folder / 'many'):6.2f} s")


def reuse(folder: Path) -> None:
    """The whole call is timed, in a new process that has imported torch and actlab."""
    (folder / "reader.py").write_text(READER)
    with (folder / "data.bin").open("wb") as file:
        for _ in range(32):
            file.write(os.urandom(1 << 26))
    actlab(
        "compare",
        "gelu",
        "relu2",
        "--train",
        f"{folder}/reader.py:train",
        "--seeds",
        50,
        "--out",
        folder / "out",
    )
    for label in ("the file is untouched", "it was touched, so is read"):
        done = subprocess.run(
            [sys.executable, "-c", DECIDE], cwd=folder, check=True, capture_output=True, text=True
        )
        assert "Reused 100 stored runs; 0 to do" in done.stderr, done.stderr
        print(f"100 runs reused, 2 GB file: {label:27} {float(done.stdout):6.2f} s")
        (folder / "data.bin").touch()


def real_runs(folder: Path, data: str) -> None:
    """From the end of one run to the end of the next, what is not on that run's own clock is overhead."""
    wall, output = actlab(
        "compare",
        "gelu",
        "--data",
        data,
        "--preset",
        "small",
        "--seeds",
        2,
        "--out",
        folder / "small",
        "--json",
    )
    records = [json.loads(file.read_text()) for file in (folder / "small").glob("*.json")]
    first, second = sorted(records, key=lambda record: record["created"])
    between = datetime.fromisoformat(second["created"]) - datetime.fromisoformat(first["created"])
    overhead = between.total_seconds() - second["seconds"] - second["compile_seconds"]
    once = wall - sum(record["seconds"] + record["compile_seconds"] + overhead for record in records)
    print(f"a small run                   {second['seconds']:6.2f} s, on {json.loads(output)['hardware'][0]}")
    print(f"the lab's time around it      {overhead * 1000:6.1f} ms ({overhead / second['seconds']:.2%})")
    print(f"once a command                {once:6.2f} s (imports, data, the page)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data")
    parser.add_argument("--reuse", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.data:
            real_runs(Path(scratch), args.data)
        else:
            (reuse if args.reuse else bookkeeping)(Path(scratch))
