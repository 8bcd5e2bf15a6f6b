"""The tuned path on an NVIDIA GPU: the whole step compiled, and replayed as a CUDA graph."""

import textwrap
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from actlab.activations import ActivationModule
from actlab.tasks.engine import Arguments, Engine, Function, Graphs


def capture(function: Function, *examples: Tensor) -> Function:
    """`function` as a CUDA graph, for inputs shaped like `examples`."""
    inputs = [example.clone() for example in examples]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # compiles, tunes and allocates, none of which may happen during a capture
            function(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        output = function(*inputs)

    def replay(*values: Tensor) -> Tensor:
        for buffer, value in zip(inputs, values, strict=True):
            buffer.copy_(value)
        graph.replay()
        return output.clone()

    return replay


def _compile(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def prepare(engine: Engine, *examples: Arguments) -> None:
    """Gives a fresh engine its graphs, once, if they agree with the plain path. Changes its weights.

    `examples` has a step's arguments in each shape that they take. The test's shape comes last.
    """
    if engine.tried_graphs:
        return
    start = {name: value.clone() for name, value in engine.network.state_dict().items()}

    def probes() -> list[dict[str, Tensor]]:
        return [_probe(engine, start, each, test=each is examples[-1]) for each in examples]

    expected = probes()
    if not all(value.isfinite().all() for value in expected[0].values()):
        return  # this run is lost at its first step, so a compile would be wasted
    engine.tried_graphs = True
    try:
        # The graphs are captured on other values than they are checked on, so that a stale input shows.
        others = [(*(each.roll(1, 0) for each in batch), rates * 0) for *batch, rates in examples]
        engine.graphs = _build(engine, others)
        for found, wanted in zip(probes(), expected, strict=True):
            _compare(found, wanted)
        engine.path = "CUDA graph"
    except Exception as error:
        engine.graphs = None
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        warnings.warn(f"The compiled step failed its check, so the plain path runs ({cause}).", stacklevel=1)


def _build(engine: Engine, examples: list[Arguments]) -> Graphs:
    # Each arm is another variant of the same three functions, and by default PyTorch stops at eight.
    with torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
        engine.network.train()
        step = partial(engine.descend, _compile(engine.loss), _compile(engine.optimiser.update))
        steps = {arguments[0].shape: capture(step, *arguments) for arguments in examples}
        engine.network.eval()
        inputs = examples[-1][:-2]
        predict = capture(torch.no_grad()(_compile(engine.logits)), *inputs)
    return Graphs(steps, predict, len(inputs[0]))


def _probe(engine: Engine, start: dict[str, Tensor], arguments: Arguments, test: bool) -> dict[str, Tensor]:
    """What the current path makes of a batch from the weights `start`: the loss, each change, the logits."""
    network = engine.network
    network.load_state_dict(start)
    engine.optimiser.reset()
    network.train()
    found = {"loss": engine.step(*arguments)}
    modules = {name: network.get_submodule(name.rpartition(".")[0]) for name in start}
    state = network.state_dict()
    # An activation's own parameters move by the sign of a sum that all but cancels, which rounding can turn.
    compared = [name for name, module in modules.items() if not isinstance(module, ActivationModule)]
    found |= {name: (state[name] - start[name]).float() for name in compared}
    if not test:
        return found
    network.load_state_dict(start)
    network.eval()
    # Unfitted norms let a square overflow, so the test pass uses this batch's own statistics.
    for name, module in modules.items():
        if isinstance(module, nn.BatchNorm2d) and "running" in name and module.momentum:
            state[name] += found[name] / module.momentum
    return found | {"logits": engine.predict(*arguments[:-2])}


def _compare(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raises unless the paths agree to within half precision's rounding, which gradients magnify."""
    for name, value in expected.items():
        tolerance = 0.05 if name in ("loss", "logits") or "running" in name else 0.5
        error = (found[name] - value).norm()
        if not error <= tolerance * value.norm() + 1e-4:
            raise ArithmeticError(f"{name} is off by {error / value.norm():.0%}")
