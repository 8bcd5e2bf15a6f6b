"""How closely an arm's scores follow GELU's from seed to seed, on the tiny presets.

python benchmarks/pairing.py text --text tinyshakespeare.txt [--test-bytes 65536]
python benchmarks/pairing.py vision [--options views=3]

The seeds that a verdict needs grow with the square of the differences' SD. For an older release, put its src
folder on PYTHONPATH.
"""

import argparse
from dataclasses import replace

import numpy as np

import actlab

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("task", choices=["text", "vision"])
parser.add_argument("--text", default="stdlib", help="the text to train on")
parser.add_argument("--test-bytes", type=int, help="score on this much held-out text")
parser.add_argument("--options", default="views=1", help="for every vision arm")
parser.add_argument("--seeds", type=int, default=10)
given = parser.parse_args()

if given.test_bytes:
    from actlab.tasks.text.recipe import PRESETS

    PRESETS["tiny"] = replace(PRESETS["tiny"], test_bytes=given.test_bytes)
if given.task == "text":
    arms, data = ["gelu", "concat_relu2", "silu:gated"], given.text
else:
    arms = [f"{arm}epochs=1,{given.options}" for arm in ("gelu:", "concat_relu:", "gelu:skip,")]
    data = "digits"
result = actlab.compare(arms, task=given.task, preset="tiny", data=data, seeds=given.seeds, progress=False)
base, *others = result.to_dict()["arms"]
for arm in others:
    scores = np.array([base["scores"], arm["scores"]], float)
    correlation, spread = np.corrcoef(scores)[0, 1], np.diff(scores, axis=0).std(ddof=1)
    print(f"{arm['name']}: correlation {correlation:.2f}, SD of the differences {spread:.3g}")
