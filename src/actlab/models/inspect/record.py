"""Recording a model's data flow while it runs on an example."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from actlab.activations.dispatch import ObservingMode
from actlab.errors import UsageError
from actlab.models.inspect.graph import Graph, Node, function_node, is_layer, layer_node, mark
from actlab.models.inspect.sites import ActivationSite
from actlab.models.inspect.state import dry_run, run

Observer = Callable[[Node, list[Tensor], Tensor], None]
"""Takes a node as it runs, with its inputs and its output."""


def record(
    model: nn.Module, sites: list[ActivationSite], example: Any, observe: Observer | None = None
) -> Graph:
    """Run the model once, in evaluation mode, and leave it as it was. The last node is the output."""
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise UsageError("The model has lazy layers that have no shape yet. Call it once first.")
    recorder = _Recorder(observe)
    with dry_run(model, hooks=True):
        mark(sites)
        for module in model.modules():
            module.register_forward_pre_hook(recorder.enter)
            module.register_forward_hook(recorder.leave, with_kwargs=True)
            for weight in _tensors([module._parameters, module._buffers]):
                recorder.made_by[weight] = Node("weight", module, is_weight=True)
        with recorder:
            output = run(model, example)
    graph = Graph()
    graph.extend([*recorder.nodes, Node("output", None, recorder.sources(output))])
    return graph


class _Recorder(ObservingMode):
    def __init__(self, observe: Observer | None) -> None:
        super().__init__()
        self.observe = observe
        self.nodes: list[Node] = []
        self.made_by = WeakIdKeyDictionary()
        self.stack: list[nn.Module] = []
        self.layers_open = 0

    def sources(self, values: Any) -> list[Node]:
        return [self.made_by.setdefault(tensor, Node("input")) for tensor in _tensors(values)]

    def add(self, node: Node, arguments: Any, outputs: list[Tensor]) -> None:
        self.nodes.append(node)
        for output in outputs:
            part = (
                node if len(outputs) == 1 else Node("getitem", node.module, [node], is_weight=node.is_weight)
            )
            self.nodes += [part] * (part is not node)
            part.shape = None if output.is_nested else tuple(output.shape)
            self.made_by[output] = part
        if self.observe:
            self.observe(node, _tensors(arguments), outputs[0])

    def enter(self, module: nn.Module, args: Any) -> None:
        self.stack.append(module)
        self.layers_open += is_layer(module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.stack.pop()
        if is_layer(module):
            if self.layers_open == 1 and (outputs := _tensors(result)):
                self.add(
                    layer_node(module, self.sources((args, kwargs)), args, kwargs), (args, kwargs), outputs
                )
            self.layers_open -= 1  # Only now: what the observer computes is no part of the model.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "function")
        if (
            self.stack
            and not self.layers_open
            and (outputs := _tensors(args[0] if name == "__setitem__" else result))
        ):
            node = function_node(name, self.stack[-1], self.sources((args, kwargs)), args)
            self.add(node, (args, kwargs), outputs)
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
