"""Runs the GPU tests and the main benchmarks within a time limit, and writes all their output to one file.

Usage: python benchmarks/gpu_report.py [--data DIR] [--minutes 10] [--out gpu-report.txt] [--device cpu]

Without --data, CIFAR-10 is downloaded first, off the clock. Install liger-kernel to have it timed too.
With --device cpu, each step runs at its smallest size, as a check of this script.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from actlab.data.images import load_images
from actlab.tasks.devices import describe_hardware, pick_device

ROOT = Path(__file__).parents[1]


def steps(device, data, scratch):
    """Each step's share of the time, and its arguments to Python. What one leaves goes to the later ones."""
    gpu = device != "cpu"

    def lab(name, arguments, small):
        size = arguments if gpu else small
        return ["-m", "actlab", *size, "--device", device, "--no-progress", "--out", f"{scratch}/{name}"]

    fast = ["compare", "gelu", "--preset", "fast", "--data", data, "--seeds", "50"]
    digits = ["--data", "digits", "--seeds", "1"]
    text = ["compare", "gelu", "relu2", "--task", "text", "--seeds", "1"]
    step = ["--preset", "fast" if gpu else "tiny", "--device", device, "--profile"]
    return [
        (2, lab("fast", fast, ["compare", "gelu", *digits])),
        (4, lab("published", ["reproduce", "--data", data], ["reproduce", *digits])),
        (1, ["benchmarks/train_step.py", *step]),
        (2, ["-m", "actlab", "bench", "--quick", "--device", device, *["relu2", "--shape=8x8"] * (not gpu)]),
        (3, lab("text", text, [*text, "--preset", "tiny"])),
        (4, ["-m", "pytest", "-q", "-m", "gpu", "-n", "4" if gpu else "0", "--tb=short", "-rfE"]),
    ]


def run(arguments, seconds, report):
    """Whether the step ended well. One that runs out of time is stopped, with its workers."""
    print(f"\n$ python {shlex.join(arguments)}", file=report, flush=True)
    start = time.monotonic()
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=report, stderr=report, start_new_session=True) as process:
        try:
            outcome = f"exit status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    for file in (report, sys.stdout):
        print(
            f"{outcome} after {time.monotonic() - start:.0f} s: {' '.join(arguments[:5])}",
            file=file,
            flush=True,
        )
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=lambda path: str(Path(path).resolve()), help="a folder with CIFAR-10")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--device", default="cuda:0")
    args = parser.parse_args()
    device, data = pick_device(args.device), args.data or "cifar10"
    if device != "cpu":
        load_images(data)
    deadline, passed = time.monotonic() + 60 * args.minutes, True
    with tempfile.TemporaryDirectory() as scratch, args.out.open("w", encoding="utf-8") as report:
        print(f"{describe_hardware(device)}, Python {sys.version.split()[0]}", file=report)
        planned = steps(device, data, scratch)
        for index, (share, arguments) in enumerate(planned):
            left = sum(later for later, _ in planned[index:])
            passed &= run(arguments, (deadline - time.monotonic()) * share / left, report)
    print(f"Wrote {args.out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
