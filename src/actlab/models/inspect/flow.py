"""Which layer feeds which: traced from the model's code, or recorded while it runs on an example."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from actlab.activations.dispatch import ObservingMode
from actlab.errors import UsageError
from actlab.models.inspect.bytecode import mentions
from actlab.models.inspect.sites import Site
from actlab.models.inspect.state import drop_hooks, rehearsal, run

_BLIND_TO_WIDTH = {"dtype", "device", "ndim", "dim", "is_cuda", "is_nested"}


@dataclass(eq=False)
class Step:
    """One call: of a site, of a layer that holds no others, or of a function."""

    name: str
    scope: nn.Module | None
    """The layer called; for a function, the module that called it; for a weight read directly, its layer."""
    inputs: list["Step"]
    is_layer: bool = False
    site: Site | None = None
    shape: tuple[int, ...] | None = None
    """Of the result. Known only from an example."""
    users: list["Step"] = field(default_factory=list)

    def __post_init__(self) -> None:
        for step in self.inputs:
            step.users.append(self)


Observer = Callable[[Step, list[Tensor], Tensor], None]
"""Takes a step as it happens, with its inputs and its output."""


def calls_by_site(steps: list[Step]) -> dict[Site, list[Step]]:
    """Empty for a site that has no step."""
    calls = defaultdict(list)
    for step in steps:
        if step.site:
            calls[step.site].append(step)
    return calls


class _Mark(nn.Module):
    """Stands at one site, so that sites that share an instance can be told apart."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.site.activation(*args, **kwargs)


def _mark(sites: list[Site]) -> None:
    for site in sites:
        vars(site.owner).pop(site.attribute, None)
        site.owner._modules[site.attribute] = _Mark(site)


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, _Mark) or hasattr(module, "parametrizations"):
        return True
    is_stock = type(module).__module__.startswith("torch.nn.")
    has_state = bool(module._parameters or module._buffers)
    return not module._modules and (is_stock or (has_state and not mentions(module).functions))


def _layer_step(module: nn.Module, inputs: list[Step]) -> Step:
    site = module.site if isinstance(module, _Mark) else None
    return Step(site.name if site else type(module).__name__, module, inputs, True, site)


def trace(model: nn.Module, sites: list[Site]) -> list[Step]:
    """Follow the largest parts of the model that can be followed without data. Other parts leave no steps."""
    steps: list[Step] = []
    seen: set[nn.Module] = set()

    def visit(module: nn.Module) -> None:
        if module in seen or _is_layer(module) or not any(isinstance(m, _Mark) for m in module.modules()):
            return
        seen.add(module)
        with suppress(Exception):  # Branching on data, most often.
            return steps.extend(_trace_method(module, "forward"))
        marks = {name for name, child in module._modules.items() if isinstance(child, _Mark)}
        methods = [name for name, reads in mentions(module).methods.items() if reads & marks]
        with suppress(Exception):
            steps.extend([step for name in methods for step in _trace_method(module, name)])
        for child in module.children():
            visit(child)

    with rehearsal(model):
        drop_hooks(model)
        _mark(sites)
        visit(model)
    return steps


class _Tracer(fx.Tracer):
    """Gives one fixed answer to every question about a dtype or a device, and notes that it was asked."""

    def __init__(self, answer: bool) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.answer, self.asked = answer, False

    def to_bool(self, obj: fx.Proxy) -> bool:
        operands = [obj.node] if obj.node.target is getattr else obj.node.all_input_nodes
        if not all(
            node.target is getattr and node.args[1] in ("dtype", "device", "is_cuda") for node in operands
        ):
            return super().to_bool(obj)
        self.asked = True
        return self.answer

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_layer(m) or isinstance(m, nn.MultiheadAttention)


def _trace_method(module: nn.Module, name: str) -> list[Step]:
    steps = _trace_branch(module, name, tracer := _Tracer(False))
    return steps + (_trace_branch(module, name, _Tracer(True)) if tracer.asked else [])


def _trace_branch(module: nn.Module, name: str, tracer: _Tracer) -> list[Step]:
    method = getattr(module, name)
    parameters = inspect.signature(method).parameters.values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)

    class Root(nn.Module):
        def forward(self, inputs: Any) -> Any:
            return method(*(inputs[i] for i in range(max(count, 1))))

    root = Root()
    root.add_module("traced", module)
    steps: dict[fx.Node, Step] = {}
    for node in tracer.trace(root).nodes:
        inputs = [steps[source] for source in node.all_input_nodes if source in steps]
        function = getattr(node.target, "__name__", node.target)
        if node.op == "call_module":
            steps[node] = _layer_step(root.get_submodule(node.target), inputs)
        elif node.op == "output":
            steps[node] = Step("output", None, inputs)
        elif node.op == "get_attr":
            steps[node] = Step("input", root.get_submodule(node.target.rpartition(".")[0]), [])
        elif node.op == "placeholder" or any(n.op == "placeholder" for n in node.all_input_nodes):
            steps[node] = Step("input", None, [])
        elif (node.args[1] if function == "getattr" else function) not in _BLIND_TO_WIDTH:
            path = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            steps[node] = Step(function.strip("_"), root.get_submodule(path[-1]) if path else module, inputs)
    return list(steps.values())


def record(model: nn.Module, sites: list[Site], example: Any, observe: Observer | None = None) -> list[Step]:
    """Run the model once, in evaluation mode, and leave it as it was."""
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise UsageError("The model has lazy layers that have no shape yet. Call it once first.")
    recorder = _Recorder(observe)
    with rehearsal(model):
        _mark(sites)
        for module in model.modules():
            module.register_forward_pre_hook(recorder.enter)
            module.register_forward_hook(recorder.leave, with_kwargs=True)
        with recorder:
            output = run(model, example)
        recorder.steps.append(Step("output", None, recorder.sources(output)))
    return recorder.steps


class _Recorder(ObservingMode):
    def __init__(self, observe: Observer | None) -> None:
        super().__init__()
        self.observe = observe
        self.steps: list[Step] = []
        self.made_by = WeakIdKeyDictionary()
        self.stack: list[nn.Module] = []
        self.layers_open = 0

    def sources(self, values: Any) -> list[Step]:
        return [self.made_by.get(t) or Step("input", None, []) for t in _tensors(values)]

    def add(self, make: Callable[[list[Step]], Step], arguments: Any, result: Any) -> None:
        if outputs := _tensors(result):
            self.steps.append(step := make(self.sources(arguments)))
            step.shape = None if outputs[0].is_nested else tuple(outputs[0].shape)
            for output in outputs:
                self.made_by[output] = step
            if self.observe:
                self.layers_open += 1  # What the observer computes is no part of the model.
                self.observe(step, _tensors(arguments), outputs[0])
                self.layers_open -= 1

    def enter(self, module: nn.Module, args: Any) -> None:
        self.stack.append(module)
        self.layers_open += _is_layer(module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.stack.pop()
        self.layers_open -= _is_layer(module)
        if _is_layer(module) and not self.layers_open:
            self.add(partial(_layer_step, module), (args, kwargs), result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.stack and not self.layers_open:
            name = getattr(func, "__name__", "function").strip("_")
            self.add(
                partial(Step, name, self.stack[-1]), (args, kwargs), args[0] if name == "setitem" else result
            )
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
