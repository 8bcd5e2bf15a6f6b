"""Writes CIFAR-10 as the published speedruns read it, so that they can be timed on the same images, offline.

Usage: python benchmarks/export_for_peers.py DIR OUT
"""

import argparse
from pathlib import Path

import torch

from actlab.data.images import load_images, split

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path, help="the folder for train.pt and test.pt")
    args = parser.parse_args()
    data = load_images(args.data)
    args.out.mkdir(parents=True, exist_ok=True)
    for name, images in zip(("train", "test"), split(data, 0, "test"), strict=True):
        tensors = {"images": torch.tensor(images.pixels), "labels": torch.tensor(images.labels)}
        torch.save(tensors | {"classes": list(data.classes)}, args.out / f"{name}.pt")
