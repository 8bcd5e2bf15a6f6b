"""What `import actlab` and a first call add to a process that has imported torch, cold and warm."""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

PROGRAM = """
import sys, time, torch
x = torch.randn(int(sys.argv[2]), 200, requires_grad=True)
start = time.perf_counter()
if sys.argv[1] == "actlab":
    import actlab
    y = actlab.relu2(x)
else:
    y = torch.relu(x) ** 2
y.sum().backward()
print(time.perf_counter() - start)
"""


def seconds(who: str, rows: int, cache: str) -> float:
    command = [sys.executable, "-c", PROGRAM, who, str(rows)]
    return float(subprocess.check_output(command, env=os.environ | {"ACTLAB_CACHE": cache}))


for rows in (24, 5000):
    samples = []
    for _ in range(3):
        with TemporaryDirectory() as cache:
            samples.append([seconds(who, rows, cache) for who in ("plain", "actlab", "actlab")])
    plain, cold, warm = (1000 * median(each) for each in zip(*samples, strict=True))
    print(f"{rows}x200: plain {plain:.0f} ms; actlab {cold:.0f} ms with an empty cache, {warm:.0f} ms after")
