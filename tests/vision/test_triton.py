"""The Triton step against the plain network: exactly in fp32, then as runs use it."""

import json
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from actlab.activations import resolve
from actlab.tasks import graphed
from actlab.tasks.base import Trial
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.task import VisionTask

pytest.importorskip("triton")
SCRIPT = Path(__file__).with_name("triton_errors.py")
MODE = "Triton, CUDA graph"


def test_the_interpreted_kernels_match_the_plain_step():
    """ReLU's zeros tie in the pools, where the weights' gradient depends on which of them wins."""
    options = {"width2": 8, "skip": True, "deep": True, "sites": 356, "kernel1": 2, "jitter": 0.2}
    case = json.dumps([["concat_relu", options, 11, [9, True, True, 0]]])
    done = subprocess.run(
        [sys.executable, SCRIPT, case],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        check=True,
    )
    (errors,) = json.loads(done.stdout)
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}


def across_channels(x):
    return x * x.mean(1, keepdim=True).sigmoid()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "whole", "stage"),
    [
        ("gelu", {"batch": 70, "focus": 0.5}, 32, (32, False, True, 0)),
        (
            "gelu",
            {"kernel1": 2, "kernel2": 2, "deep": True, "jitter": 0.2, "batch": 33},
            32,
            (16, False, True, 0),
        ),
        ("relu", {}, 16, (16, False, False, 0)),
        ("star_relu", {"alternate": True}, 13, (13, False, False, 0)),
        ("asqu", {"alternate": True, "width1": 6, "width3": 130}, 16, (16, False, False, 1)),
        ("concat_relu2", {"skip": True, "alternate": True}, 20, (20, False, False, 0)),
        (f"{__file__}:across_channels", {}, 16, (16, False, True, 0)),
    ],
)
def test_the_kernels_match_the_plain_step_in_fp32(name, options, whole, stage, monkeypatch):
    from actlab.tasks.vision.gpu import convolution

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tile = convolution.Tile(32, 64, 32, 4, 2)  # the usual tiles, in fp32, would not fit in shared memory
    monkeypatch.setattr(convolution, "convolution_tile", lambda *shape: tile)
    monkeypatch.setattr(convolution, "gradient_tile", lambda *shape: (tile, 100))
    errors = runpy.run_path(str(SCRIPT))["errors"](name, options, whole, stage, "cuda")
    assert {name: error for name, error in errors.items() if not error < 0.01} == {}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gelu", {}),
        ("gelu", {"shrink": 0.25, "focus": 0.6, "epochs": 4, "jitter": 0.1, "freeze1": 0.3, "freeze2": 0.1}),
        ("concat_relu2", {"skip": True, "alternate": True}),
        (f"{__file__}:across_channels", {}),
    ],
)
def test_the_graphs_learn_and_are_captured_once(name, options):
    task = VisionTask("digits", device="cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The compiled step")
        first, second = (task.run(resolve(name), options, Trial(seed, "cuda")) for seed in range(2))
    assert first.execution_mode == second.execution_mode == MODE
    assert second.compile_seconds == 0 < first.compile_seconds
    assert min(first.score, second.score) > 93


@pytest.mark.gpu
def test_a_replayed_step_does_not_wait_for_the_gpu(recipe, start):
    engine = VisionEngine(resolve("gelu"), recipe, 10, "cuda", torch.float16)
    graphed.prepare(engine, [start(engine)])
    step = start(engine)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = engine.step(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.execution_mode == MODE
    assert metrics.isfinite().all()
