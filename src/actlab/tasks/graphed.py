"""On an NVIDIA GPU: an engine's fast path captured as CUDA graphs, and checked against its plain path."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from actlab.tasks.devices import cudnn_search
from actlab.tasks.engine import Engine, Function, Step

Probe = dict[str, Tensor]

TOLERANCES = {"gradient": 0.35, "update": 0.1, "output": 0.05}
"""The relative error allowed. Gradients get most, since in half precision rounding decides some max-pools."""


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since freed memory is reused only on the stream that it came from."""
    return torch.cuda.Stream(device)


def capture(function: Function, *examples: Tensor, pool: Any = None) -> Function:
    """`function` as a CUDA graph, for inputs shaped like `examples`. Graphs in one `pool` share memory."""
    inputs = [example.clone() for example in examples]
    stream, graph = _stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # compiles, tunes and allocates, none of which may happen during a capture
            function(*inputs)
    with torch.cuda.graph(graph, pool, stream):
        output = function(*inputs)

    def replay(*values: Tensor) -> Tensor:
        for buffer, value in zip(inputs, values, strict=True):
            buffer.copy_(value)
        graph.replay()
        return output.clone()

    return replay


def prepare(engine: Engine, examples: Sequence[Step]) -> None:
    """Gives the engine a graph for each example's stage that has none. Leaves its weights changed.

    If the fast path fails, or differs from the plain one, a warning says so and the engine stays plain.
    """
    steps = [step for step in examples if step.stage not in engine.step_graphs]
    if engine.graphs_failed or not steps:
        return
    inputs = engine.test_inputs(steps[0].batch)
    with cudnn_search(False):  # a search would outlast these few calls
        start = _starting_state(engine, inputs)
        expected = [_probe_step(engine, engine.plain_step, start, step) for step in steps]
        if not all(value.isfinite().all() for value in expected[0].values()):
            return  # this run is lost at its first step, so compiling would be wasted
        expected.append(_probe_test(engine, engine.logits, start, inputs))
    try:
        name = _capture_all(engine, steps, inputs)
        found = [_probe_step(engine, engine.step, start, step) for step in steps]
        found.append(_probe_test(engine, engine.predict, start, inputs))
        for pair in zip(found, expected, strict=True):
            _compare(*pair)
        engine.execution_mode = name
    except Exception as error:
        engine.step_graphs, engine.test_graph = {}, None
        engine.graphs_failed, engine.execution_mode = True, "plain"
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        warnings.warn(f"The compiled step failed its check, so the plain path runs ({cause}).", stacklevel=1)


def _capture_all(engine: Engine, steps: Sequence[Step], inputs: Sequence[Tensor]) -> str:
    """Gives the fast path's name."""
    fast = engine.fast_path(steps[0])
    pool = torch.cuda.graph_pool_handle() if engine.device != "cpu" else None

    def each_call(visit: Callable[..., Any]) -> tuple[dict[Any, Any], Any]:
        # On other values than the graphs are checked on, so that an input that is not refreshed shows.
        results = {}
        for step in steps:
            engine.enter(step.stage)
            results[step.stage] = visit(fast.step, *(each.roll(1, 0) for each in step.batch), step.rates * 0)
        engine.network.eval()
        return results, engine.test_graph or visit(fast.predict, *(each.roll(1, 0) for each in inputs))

    fast.compile(lambda: each_call(lambda function, *tensors: function(*tensors)))
    graphs, engine.test_graph = each_call(lambda *call: capture(*call, pool=pool))
    engine.step_graphs |= graphs
    engine.test_batch = len(inputs[0])
    return fast.name


def _probe_step(engine: Engine, take: Callable[[Step], Tensor], start: Probe, step: Step) -> Probe:
    """What a path makes of one step from the weights `start`, by "kind of result: name".

    From zero momentum, the new momentum is the gradient. From a momentum far larger than any gradient,
    rounding in the gradient hardly matters, so the optimiser's update can be held to a tight bound.
    """
    network, optimiser = engine.network, engine.optimiser
    names = {parameter: name for name, parameter in network.named_parameters()}
    network.load_state_dict(start)
    optimiser.reset()
    found = {"output: loss": take(step)}
    found |= {f"output: {n}": value - start[n] for n, value in network.named_buffers() if "running" in n}
    # A lone value's gradient is a sum that all but cancels, so vectors are compared a group at a time.
    grouped: dict[str, list[Tensor]] = {}
    for parameter, group, velocity in zip(
        optimiser.parameters, optimiser.groups, optimiser.velocities, strict=True
    ):
        name = names[parameter] if parameter.dim() > 1 else f"group {group}"
        grouped.setdefault(f"gradient: {name}", []).append(velocity.flatten())
    found |= {name: torch.cat(parts) for name, parts in grouped.items()}

    network.load_state_dict(start)
    generator = torch.Generator(engine.device).manual_seed(0)
    for state in optimiser.state():
        state.uniform_(1e5, 1e6, generator=generator)
    take(step)
    for parameter, velocity in zip(optimiser.parameters, optimiser.velocities, strict=True):
        found[f"update: {names[parameter]}"] = parameter.detach() - start[names[parameter]]
        found[f"update: momentum of {names[parameter]}"] = velocity.clone()
    return found


@torch.no_grad()
def _starting_state(engine: Engine, inputs: Sequence[Tensor]) -> Probe:
    """The network's state, with batch norms roughly fitted to the inputs.

    Unfitted ones would let a square overflow, and exactly fitted ones would not move in a step.
    """
    network = engine.network
    state = {name: value.clone() for name, value in network.state_dict().items()}
    network.train()
    engine.logits(*inputs)
    for prefix, module in network.named_modules():
        if isinstance(module, nn.BatchNorm2d) and module.momentum:
            for name, factor in (("running_mean", 0.5), ("running_var", 2.0)):
                value = state[f"{prefix}.{name}"]
                value.lerp_(getattr(module, name), 1 / module.momentum).mul_(factor)
    return state


@torch.no_grad()
def _probe_test(engine: Engine, predict: Function, state: Probe, inputs: Sequence[Tensor]) -> Probe:
    engine.network.load_state_dict(state)
    engine.network.eval()
    return {"output: logits": predict(*inputs)}


def _compare(found: Probe, expected: Probe) -> None:
    """Raises unless the paths agree to within rounding."""
    for name, value in expected.items():
        error, size = (found[name] - value).norm(), value.norm()
        if not error <= TOLERANCES[name.partition(":")[0]] * size + 1e-6:
            raise ArithmeticError(f"{name} is off by {error / size:.0%}")
