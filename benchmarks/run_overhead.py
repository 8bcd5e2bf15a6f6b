"""How much longer a run takes under `--run` than the script alone.

    python benchmarks/run_overhead.py "python train.py" "val loss" 1337

The last argument is the script's own seed. Times cover the whole comparison of one run, with the copying of
the folder, the tracking of inputs and the clearing up, but not actlab's import.
"""

import shlex
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

import actlab
from actlab.tasks.command.scores import printed_values

REPEATS = 3


def main(command: str, metric: str, seed: str) -> None:
    actlab.compare(["original"], run=[sys.executable, "-c", "print('score 1')"], seeds=1, progress=False)
    times, scores = defaultdict(list), {}
    for arm in ("alone", "original", "relu2") * REPEATS:
        start = time.perf_counter()
        if arm == "alone":
            output = subprocess.check_output(shlex.split(command), stderr=subprocess.STDOUT, text=True)
            scores[arm] = printed_values(output.splitlines(), metric)[-1]
        else:
            result = actlab.compare([arm], run=command, metric=metric, seeds=[int(seed)], progress=False)
            scores[arm] = result.to_dict()["arms"][0]["mean"]
        times[arm].append(time.perf_counter() - start)
    for arm, seconds in times.items():
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{arm:<9} {metric} {scores[arm]}, median {median(seconds):.2f} s ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
