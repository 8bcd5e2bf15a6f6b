"""The runs and minutes that ten real comparisons take to reach a verdict, beside an older release.

python benchmarks/time_to_verdict.py --before OLDER/src --text tinyshakespeare.txt

The older release has no rule for stopping, so it gets 3 seeds, then one more at a time up to 30. The
comparisons were fixed before any was run. Times leave out Python's start and the import of PyTorch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMPARISONS = [
    ("text", "gelu", "relu2"),
    ("text", "gelu", "silu"),
    ("text", "gelu", "silu:gated"),
    ("text", "gelu", "concat_relu2"),
    ("function", "gelu", "relu2"),
    ("function", "gelu", "sign_square"),
    ("function", "gelu", "silu"),
    ("vision", "gelu:epochs=1", "gelu:skip,epochs=1"),
    ("vision", "gelu:epochs=1", "concat_relu:epochs=1"),
    ("vision", "gelu:epochs=1", "relu2:alternate,epochs=1"),
]
TRAINER = """
import torch
from sklearn.datasets import load_digits
from torch import nn

x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

def train(make_activation, seed):
    model = nn.Sequential(nn.Linear(64, 128), make_activation(), nn.Linear(128, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
    for batch in torch.randint(1200, (300, 128)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
    return 100 * (model(x[1200:]).argmax(1) == y[1200:]).float().mean().item()
"""


def measure(side: str, number: int, text: str, folder: Path) -> dict:
    """One comparison, in this process, with whichever actlab it imports."""
    import torch

    import actlab

    task, *arms = COMPARISONS[number]
    options = {
        "text": {"task": "text", "preset": "tiny", "data": text},
        "vision": {"preset": "tiny", "data": "digits"},
        "function": {"train": f"{folder / 'trainer.py'}:train", "metric": "accuracy"},
    }[task] | {"device": "cpu", "progress": False, "out": folder / f"{side}-{number}"}
    compare = actlab.compare
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # It imports the rest of PyTorch.
    wall, cpu = time.perf_counter(), time.process_time()
    # The budget is out of reach, so that a busy machine cannot change the number of runs.
    for more in [{"seeds": n} for n in range(3, 31)] if side == "before" else [{"budget": "24h"}]:
        result = compare(arms, **options, **more)
        if (verdict := result.comparisons[0].verdict) != "inconclusive":
            break
    minutes = {"wall": (time.perf_counter() - wall) / 60, "cpu": (time.process_time() - cpu) / 60}
    return {"verdict": verdict, "runs": len(result.records), **minutes}


def in_process(side: str, number: int, source: Path | None, text: str, folder: Path) -> dict:
    command = [sys.executable, __file__, "--one", side, str(number), "--text", text, "--out", str(folder)]
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    return json.loads(subprocess.check_output(command, env=environment))


def cells(found: dict) -> str:
    return f"{found['verdict']} | {found['runs']} | {found['cpu']:.2f} | {found['wall']:.2f}"


def table(sources: dict[str, Path | None], text: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "trainer.py").write_text(TRAINER)
    heads = (f"Verdict {side} | Runs | CPU minutes | Minutes" for side in sources)
    print(f"| Task | Arms | {' | '.join(heads)} |\n|{' --- |' * (2 + 4 * len(sources))}")
    rows = []
    for number, (task, *arms) in enumerate(COMPARISONS):
        rows.append([in_process(side, number, source, text, folder) for side, source in sources.items()])
        print(f"| {task} | {' '.join(arms)} | {' | '.join(map(cells, rows[-1]))} |", flush=True)
    totals = [
        {"verdict": f"{sum(row['verdict'] != 'inconclusive' for row in side)} decided"}
        | {name: sum(row[name] for row in side) for name in ("runs", "cpu", "wall")}
        for side in zip(*rows, strict=True)
    ]
    print(f"| All | | {' | '.join(map(cells, totals))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--before", type=Path, help="the src folder of an older release")
    parser.add_argument("--text", default="stdlib", help="the text to train on")
    parser.add_argument("--out", type=Path, help="a new folder to keep the runs in")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(json.dumps(measure(given.one[0], int(given.one[1]), given.text, given.out)))
        return
    if given.before and not (given.before / "actlab").is_dir():
        parser.error(f"{given.before} has no actlab folder in it")
    with tempfile.TemporaryDirectory() as scratch:
        sources = ({"before": given.before} if given.before else {}) | {"now": None}
        table(sources, given.text, given.out or Path(scratch, "runs"))


if __name__ == "__main__":
    main()
