"""The tuned path on an NVIDIA GPU: the whole step compiled, and replayed as a CUDA graph."""

import textwrap
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from actlab.tasks.vision.engine import Engine
from actlab.tasks.vision.network import NORM_MOMENTUM

Function = Callable[..., Tensor]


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


class GraphedEngine(Engine):
    """Compiles once, checks the result against the plain path, and keeps to the plain path if they differ."""

    compiles = True
    _graphs: tuple[Function, Function, int] | None = None
    _tried = False

    def step(self, pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor) -> Tensor:
        return (self._graphs[0] if self._graphs else super().step)(pixels, moves, labels, rates)

    def predict(self, pixels: Tensor, moves: Tensor) -> Tensor:
        if self._graphs is None:
            return super().predict(pixels, moves)
        _, predict, batch = self._graphs
        if len(pixels) == batch:
            return predict(pixels, moves)
        filled = torch.arange(batch, device=pixels.device) % len(pixels)
        return predict(pixels[filled], moves[filled])[: len(pixels)]

    def prepare(self, pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor) -> None:
        if self._tried:
            return
        start = {name: value.clone() for name, value in self.network.state_dict().items()}
        expected = self._probe(start, pixels, moves, labels, rates)
        if not expected["loss"].isfinite().all():
            return  # this run ends at its first step, so a compile would be wasted
        self._tried = True
        try:
            # The graphs are captured on other values than they are checked on, so a stale input shows.
            self._graphs = self._build(pixels.flip(0), moves * 0, labels.roll(1), rates * 0)
            _compare(self._probe(start, pixels, moves, labels, rates), expected)
            self.path = "CUDA graph"
        except Exception as error:
            self._graphs = None
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
            warnings.warn(
                f"The compiled step failed its check, so the plain path runs ({cause}).", stacklevel=1
            )

    def _build(
        self, pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor
    ) -> tuple[Function, Function, int]:
        # Each arm is another variant of the same three functions, and by default PyTorch stops at eight.
        with torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
            self.network.train()
            step = partial(self.descend, _compile(self.loss), _compile(self.optimiser.update))
            step_graph = capture(step, pixels, moves, labels, rates)
            self.network.eval()
            return step_graph, capture(torch.no_grad()(_compile(self.logits)), pixels, moves), len(pixels)

    def _probe(
        self, start: dict[str, Tensor], pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor
    ) -> dict[str, Tensor]:
        """What the current path makes of a batch from the weights `start`: logits, loss, every change."""
        self.network.load_state_dict(start)
        self.optimiser.reset()
        self.network.train()
        found = {"loss": self.step(pixels, moves, labels, rates)}
        state = self.network.state_dict()
        found |= {name: (state[name] - start[name]).float() for name in start}
        self.network.load_state_dict(start)
        self.network.eval()
        # Unfitted norms let a square overflow, so the test pass uses this batch's own statistics.
        for name, statistic in state.items():
            if "running" in name:
                statistic += found[name] / NORM_MOMENTUM
        return found | {"logits": self.predict(pixels, moves)}


def _compare(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raises unless the paths agree to within half precision's rounding, which gradients magnify."""
    for name, value in expected.items():
        if "act" in name:
            continue  # an activation's parameters move by their gradient's sign, which rounding can turn
        tolerance = 0.05 if name in ("loss", "logits") or "running" in name else 0.5
        error = (found[name] - value).norm()
        if not error <= tolerance * value.norm() + 1e-4:
            raise ArithmeticError(f"{name} is off by {error / value.norm():.0%}")
