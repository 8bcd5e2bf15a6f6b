"""Times actlab's activations and blocks beside the plain expression, torch.compile and Liger."""

import gc
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from time import perf_counter

import torch
from torch import Tensor, nn

from actlab import activations
from actlab.activations import Activation, FeedForward
from actlab.common.wording import first_line
from actlab.errors import UsageError, unknown
from actlab.tasks.devices import describe_hardware, has_bf16, pick_device
from actlab.tools.bench.peers import liger, plain_block, plain_form
from actlab.tools.bench.result import Benchmark, Timing

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEADLINE = ("relu2", "concat_relu2", "sign_square")
SHAPES = {
    "cpu": [(24, 200), (500, 1000), (4096, 4096)],
    "cuda": [(64, 1024), (3000, 3000), (16384, 4096)],
}
BLOCKS: dict[str, list[tuple[int, ...]]] = {"cpu": [(1024, 768)], "cuda": [(16384, 768), (8192, 4096)]}
"""Tokens and width. The hidden width is four times that."""

Timed = Callable[[], object]


def bench(
    names: Sequence[str] | str | None = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    quick: bool = False,
    progress: Callable[[str], object] | None = None,
    *,
    shapes: Sequence[Sequence[int]] | None = None,
) -> Benchmark:
    """Time forward plus backward for `names` (default: all), on `shapes` (default: small to large).

    `quick` takes the three main squares, and the smallest and largest shape. Blocks are timed unless
    `shapes` is given. `progress` is told each case as it starts.
    """
    names = [names] if isinstance(names, str) else names
    chosen = [activations.resolve(name) for name in names or (HEADLINE if quick else activations.names())]
    where = _device(device)
    precision = _precision(dtype, where)
    if any(not shape or min(shape) < 1 for shape in shapes or ()):
        raise UsageError(f"Every size in a shape must be at least 1, as in (4096, 1024), not {shapes}.")
    sizes = shapes or SHAPES[where.type][:: 2 if quick else 1]
    cases = [(each, tuple(shape), "activation") for each in chosen for shape in sizes]
    for shape in [] if shapes else BLOCKS[where.type][: 1 if quick else None]:
        cases += [(each, shape, "block") for each in chosen if names or each.name in HEADLINE[:2]]
        cases += [(activations.resolve("silu"), shape, "gated block")] * (not names and not quick)

    # glibc keeps freed blocks up to the largest that it has seen, at most 32 MB. Any training run has shown
    # it one; without this, the page faults in a case would depend on the cases before it.
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    rows: list[Timing] = []
    notes: dict[str, None] = {}
    with (
        activations.wait_for_kernels(),
        torch.random.fork_rng([where] if where.type == "cuda" else []),
        torch.cuda.device(where if where.type == "cuda" else -1),
        torch.enable_grad(),
        # Or torch.compile would give up after eight cases, and its column would time the plain expression.
        torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16),
    ):
        for index, (activation, shape, kind) in enumerate(cases, 1):
            if progress:
                progress(f"{index}/{len(cases)} {activation.name} {kind}, {'x'.join(map(str, shape))}")
            x = torch.randn(shape, device=where, dtype=DTYPES[precision], requires_grad=True)
            # Blocks are mostly matrix products, so their differences are small and need longer to show.
            seconds = 0.25 if quick else 0.6 if kind == "activation" else 10
            rows.append(_case(activation, kind, x, seconds, notes))
    return Benchmark(
        describe_hardware(str(where)).rpartition(", torch")[0],
        torch.__version__,
        precision,
        rows,
        list(notes),
    )


def _case(activation: Activation, kind: str, x: Tensor, seconds: float, notes: dict[str, None]) -> Timing:
    ours: nn.Module
    if kind == "activation":
        ours = activation(channels=x.shape[-1]).to(x.device)
        among: Callable[[nn.Module], nn.Module] = lambda module: module  # noqa: E731
        plain = plain_form(ours)
    else:
        ours = FeedForward(x.shape[-1], activation=activation, gated=kind != "block").to(x.device, x.dtype)
        among = partial(plain_block, ours)
        plain = among(plain_form(ours.activation))
    g = torch.randn_like(plain(x))
    leaves = [x, *ours.parameters()]
    contenders: dict[str, Callable[[Tensor], Tensor]] = {"actlab": ours, "plain": plain}
    contenders["compile"] = torch.compile(plain, dynamic=False)
    if x.is_cuda and not importlib.util.find_spec("liger_kernel"):
        notes["Liger is not installed."] = None
    elif x.is_cuda and (theirs := liger(activation.name, gated=kind == "gated block")):
        contenders["liger"] = among(theirs)

    steps: dict[str, Timed] = {}
    for label, module in contenders.items():
        step = partial(_forward_and_backward, module, leaves, g)
        try:
            step()
            steps[label] = step
        except Exception as error:
            if label in ("actlab", "plain"):
                raise
            notes[f"{label} could not run: {first_line(error)}"] = None
    if x.is_cuda and kind == "activation":
        steps["copy"] = partial(torch.empty_like(g).copy_, g)
    times = _race(steps, seconds, torch.cuda.synchronize if x.is_cuda else lambda: None)
    # A copy moves g twice. The least that an activation can move is x three times and y twice.
    floor = times.pop("copy") * (3 * x.numel() + 2 * g.numel()) / (2 * g.numel()) if "copy" in times else None
    kept = {label: _kept(contenders[label], leaves) for label in times}
    return Timing(activation.name, kind, tuple(x.shape), times, kept, floor)


def _forward_and_backward(module: Callable[[Tensor], Tensor], leaves: list[Tensor], g: Tensor) -> None:
    torch.autograd.grad(module(leaves[0]), leaves, g)


def _race(steps: dict[str, Timed], seconds: float, finish: Callable[[], None]) -> dict[str, float]:
    """Median microseconds. The contenders take short turns, so that a change in load falls on all alike."""

    def clock(step: Timed, count: int) -> float:
        finish()
        start = perf_counter()
        for _ in range(count):
            step()
        finish()
        return (perf_counter() - start) / count

    rough = {label: min(clock(step, 1) for _ in range(2)) for label, step in steps.items()}
    turn = 0.01
    rounds = max(7, round(seconds / sum(max(each, turn) for each in rough.values())))
    samples: dict[str, list[float]] = {label: [] for label in steps}
    labels = list(steps)
    gc.collect()
    for index in range(rounds):
        for label in labels[index % len(labels) :] + labels[: index % len(labels)]:
            samples[label].append(clock(steps[label], max(1, round(turn / rough[label]))))
    return {label: median(each) * 1e6 for label, each in samples.items()}


def _kept(module: Callable[[Tensor], Tensor], leaves: list[Tensor]) -> int:
    """Bytes saved for the backward pass, besides the input and the parameters."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(leaves[0])
    given = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    return sum(tensor.untyped_storage().nbytes() for at, tensor in saved.items() if at not in given)


def _device(name: str | None) -> torch.device:
    device = torch.device(pick_device(name or ("cuda" if torch.cuda.is_available() else "cpu")))
    if device.type not in SHAPES:
        raise UsageError(f"actlab has no kernels to time on {name}. Use device cpu.")
    return device


def _precision(dtype: str | torch.dtype | None, device: torch.device) -> str:
    if dtype is None:
        return "fp32" if device.type == "cpu" else "bf16" if has_bf16(str(device)) else "fp16"
    for name, each in DTYPES.items():
        if str(dtype) in (name, str(each), str(each).removeprefix("torch.")):
            return name
    raise unknown("dtype", str(dtype), DTYPES)
