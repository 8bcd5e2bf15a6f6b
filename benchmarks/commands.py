# ruff: noqa: E501
"""Every command and Python call: cold and warm, at a usual size and at ten times it, with peak memory.

Usage: python benchmarks/commands.py [WORD ...]     only the cases whose names end in a WORD

Cold is a new process with an empty kernel cache. A warm command is a second process that finds that cache and
no stored runs. A warm call is a repeat in the same process. Calls leave out importing torch. Needs Linux.
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

# Set-up runs in processes of its own: a child's peak memory starts from its parent's.
IMAGES = """
import numpy as np
random = np.random.default_rng(0)
labels = np.arange(n) % 10
images = random.integers(128, size=(n, 32, 32, 3)) + random.integers(128, size=(10, 32, 32, 3))[labels]
np.savez("images.npz", images=images.astype("uint8"), labels=labels)
"""
TEXT = """
import random
random.seed(0)
words = ["".join(random.choices("etaoinshrdlu", k=4)) for _ in range(500)]
open("book.txt", "w").write(" ".join(random.choices(words, k=n // 5)))
"""
TRAIN = "import torch\ndef train(make_activation, seed):\n    return make_activation()(torch.rand(()))"
FUNCTION = f"open('mine.py', 'w').write({TRAIN!r})"
RUNS = f"""
import pathlib, runpy
(folder := pathlib.Path("stored")).mkdir()
runpy.run_path({str(Path(__file__).resolve().with_name("report.py"))!r})["fill"](folder, n, 200)
"""
TABLE = """
import random
open("runs.csv", "w").write("act,seed,val_loss\\n" + "".join(f"a{i % 10},{i // 10},{random.random()}\\n" for i in range(n)))
"""
SCRIPT = """
open("train.py", "w").write('''import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
for _ in range(%d):
    (loss := model(torch.randn(64, 64)).square().mean()).backward()
print("loss", loss.item())''' % n)
"""
MODEL = f"""{IMAGES}
open("mine.py", "w").write('''from torch import nn
def net(num_classes):
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(1024, num_classes))''')
"""
PRETRAINED = f"""{TEXT}
import tokenizers, transformers
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({{word: i for i, word in enumerate(set(words))}}, unk_token=words[0]))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("gpt")
config = transformers.GPT2Config(vocab_size=500, n_positions=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
"""
OUT = "--device cpu --out {out}"
COMMANDS = [  # name, usual size, unit, set-up, arguments
    ("--help", 0, "", "", "--help"),
    ("list", 0, "", "", "list"),
    ("reproduce --quick", 1, "seeds", "", "reproduce --quick --seeds {n} --rows 1,2,5 " + OUT),
    ("compare", 1000, "images", IMAGES, "compare gelu smelu --data images.npz --preset tiny --seeds 1 " + OUT),
    ("compare --task text", 10**6, "bytes", TEXT, "compare gelu relu2 --task text --data book.txt --preset tiny --seeds 3 " + OUT),
    ("compare --train", 50, "seeds", FUNCTION, "compare gelu relu2 --train mine.py:train --seeds {n} " + OUT),
    ("compare --run", 200, "steps", SCRIPT, "compare original relu2 --run '{python} train.py' --metric loss --seeds 1 " + OUT),
    ("compare --model", 3000, "images", MODEL, "compare original relu2 --model mine.py:net --data images.npz --preset tiny --seeds 1 " + OUT),
    ("train", 1000, "images", IMAGES, "train gelu --data images.npz --preset tiny " + OUT),
    ("report", 100, "runs", RUNS, "report stored"),
    ("report --format", 100, "runs", RUNS, "report stored --format markdown"),
    ("judge", 100, "runs", TABLE, "judge runs.csv --arm act --seed seed --metric val_loss"),
    ("convert", 10**6, "bytes", PRETRAINED, "convert gpt --data book.txt --budget 1s " + OUT),
    ("bench", 500, "rows", "", "bench relu2 --device cpu --shape {n}x1000"),
]  # fmt: skip

MLP = """
layers = [each for _ in range({depth}) for each in (torch.nn.Linear(256, 256), torch.nn.GELU())]
model, x = torch.nn.Sequential(*layers, torch.nn.Linear(256, 256)), torch.randn(256, 256)
"""
WATCH = """
with actlab.watch(model) as watched:
    for _ in range(n):
        model(x).sum().backward()
watched.diagnosis()
"""
SAVED = """
import numpy, subprocess
subprocess.run([sys.executable, *"-m actlab train gelu --data digits --out net".split()], check=True)
images = numpy.zeros((n, 32, 32, 3), "uint8")
"""
BLOCKS = """
layers = [each for _ in range(n) for each in (torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512))]
model = torch.nn.Sequential(*layers).eval()
"""
ACCELERATE = """
result = actlab.accelerate(model)
with torch.no_grad():
    model(torch.randn(1, 512))
result.undo()
"""
CALLS = [  # name, usual size, unit, set-up, what is timed
    ("relu2", 10**6, "elements", "x = torch.randn(n, requires_grad=True)", "actlab.relu2(x).sum().backward()"),
    ("FeedForward", 512, "tokens", "x = torch.randn(n, 256)", "actlab.FeedForward(256, 1024, 'relu2')(x).sum().backward()"),
    ("swap", 12, "layers", MLP.format(depth="n") + "import copy", "actlab.swap(copy.deepcopy(model), 'concat_relu2')"),
    ("watch", 50, "steps", MLP.format(depth=3), WATCH),
    ("sparsity", 8, "batches", MLP.format(depth=3), "actlab.sparsity(model, [x] * n)"),
    ("judge", 10, "arms", "scores = {str(arm): torch.randn(10).tolist() for arm in range(n)}", "str(actlab.judge(scores))"),
    ("compare(train=)", 50, "seeds", TRAIN, "actlab.compare(['gelu', 'relu2'], train=train, seeds=n)"),
    ("accelerate", 2, "blocks", BLOCKS, ACCELERATE),
    ("load, predict", 500, "images", SAVED, "actlab.load('net').predict(images)"),
]  # fmt: skip
TIMER = """
import sys, time, torch
n = {n}
{setup}
def call():
    import actlab
    exec({timed!r}, globals() | locals())
for repeat in range(3):
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)
    time.sleep(repeat == 0)  # a kernel may be compiling in the background
"""


def run(folder: Path, *arguments: str, cache: str = "cache") -> tuple[float, float, str]:
    """Seconds, peak MiB and output of a Python process."""
    env = os.environ | {"ACTLAB_CACHE": str(folder / cache), "TORCHINDUCTOR_CACHE_DIR": str(folder / "torch")}
    with (folder / "stdout").open("w") as output, (folder / "stderr").open("w") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=env, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise RuntimeError((folder / "stderr").read_text())
    return seconds, usage.ru_maxrss / 1024, (folder / "stdout").read_text()


def command(folder: Path, n: int, setup: str, arguments: str) -> tuple[float, float, float]:
    run(folder, "-c", f"n = {n}\n{setup}", cache="set-up")
    lines = (arguments.format(n=n, out=out, python=sys.executable) for out in "ab")
    cold, warm = (run(folder, "-m", "actlab", *shlex.split(line)) for line in lines)
    return cold[0], warm[0], max(cold[1], warm[1])


def call(folder: Path, n: int, setup: str, timed: str) -> tuple[float, float, float]:
    _, memory, output = run(folder, "-c", TIMER.format(n=n, setup=setup, timed=timed))
    cold, _, warm = map(float, output.split()[-3:])
    return cold, warm, memory


def main() -> None:
    print("| Case | Size | Cold, s | Warm, s | MiB | Ten times: cold, s | Warm, s | MiB |")
    print("| --- | --- |" + " ---: |" * 6)
    for measure, prefix, cases in ((command, "actlab ", COMMANDS), (call, "", CALLS)):
        for name, size, unit, setup, timed in cases:
            if sys.argv[1:] and not (prefix + name).endswith(tuple(sys.argv[1:])):
                continue
            cells = [f"`{prefix}{name}`", f"{size:,} {unit}" if size else ""]
            for n in (size, 10 * size) if size else (0,):
                with TemporaryDirectory() as folder:
                    cold, warm, memory = measure(Path(folder), n, setup, timed)
                cells += [f"{cold:.3g}", f"{warm:.3g}", f"{memory:,.0f}"]
            print("|", " | ".join(cells + [""] * (8 - len(cells))), "|", flush=True)


if __name__ == "__main__":
    main()
