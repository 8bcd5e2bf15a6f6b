"""Compile the Triton kernels of every activation for an H100 (sm_90). Needs no GPU.

Fails if a kernel does not compile, or does not move its tensors 16 bytes at a time.
With --quick: for each activation, only the kernel that does the most.
"""

import sys
from itertools import product

import torch

from actlab import activations
from actlab.activations.fused import graph_of
from actlab.kernels import gpu
from actlab.kernels.program import DTYPES, KernelSpec

# Gated, forward, backward. A block's backward kernel does the forward pass again.
MODES = [(gated, *way) for gated in (False, True) for way in [(True, False), (False, True), (True, True)]]


def main() -> None:
    quick = "--quick" in sys.argv
    names = [name for name in activations.names() if graph_of(activations.resolve(name)) is not None]
    cases = product(names, [torch.bfloat16] if quick else DTYPES, MODES[-1:] if quick else MODES)
    count = 0
    for name, dtype, mode in cases:
        each = activations.resolve(name)
        graph = graph_of(each)
        spec = KernelSpec(graph, dtype, each.expansion, len(each.learn), each.per_channel, *mode)
        tile_cols = 128 if each.expansion == 2 or each.per_channel else 2048
        ptx = gpu.compile_for(spec, gpu.Variant(tile_cols, 16 // dtype.itemsize), 90).asm["ptx"]
        if not all(f"{access}.global.v4" in ptx for access in ("ld", "st")):
            sys.exit(f"{name} in {dtype} {mode} does not use vector loads and stores.")
        count += 1
    print(f"{count} kernels compiled for sm_90")


if __name__ == "__main__":
    main()
