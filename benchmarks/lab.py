"""What the lab costs beside training, measured through the command line.

python benchmarks/lab.py            start-up, the cost of a run, and a folder of 10,000 runs
python benchmarks/lab.py --data DIR two real runs of preset small, on CIFAR-10 from DIR
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

# It costs next to nothing, and leaves a record the size of a small run's: 80 points of curve.
TRAINER = """
import random

def train(make_activation, seed, trial):
    for step in range(80):
        trial.log(step, 2 - step / 80 + random.random() / 10)
    return 75 + random.random()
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
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        real_runs(Path(scratch), data) if data else bookkeeping(Path(scratch))
