"""A model's data flow: which layer, site or function feeds which."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from actlab.models.inspect.bytecode import mentions
from actlab.models.inspect.layers import is_norm, is_weighted
from actlab.models.inspect.sites import ActivationSite, install

PER_UNIT = re.compile(
    r"identity|sequential|(alpha_?)?dropout(\dd)?|contiguous|clone|to|type_as|float|half|bfloat16"
)
SPATIAL = re.compile(r"(adaptive_?)?(max|avg)_?pool(?P<rank>\d)d|upsample\w*|interpolate")

_OPERATOR = re.compile(r"[ri]?(?:true)?(add|sub|mul|div|pow|matmul)")
_FIRST_ARGUMENT_ONLY = re.compile(r"to|getitem|\w+_as")
_FRESH_TENSOR = re.compile(r"new_\w+|\w+_like")


@dataclass(eq=False)
class Node:
    """One call: of a site, of a layer that holds no others, or of a function."""

    op: str
    """The function's name or the layer's class, in lower case. Also `input`, `weight`, `output`, `size`
    (a shape is read) and `unknown` (code that could not be followed)."""
    module: nn.Module | None = None
    """The layer called; for a function, the module that called it; for a weight, its owner."""
    inputs: list["Node"] = field(default_factory=list)
    is_layer: bool = False
    site: ActivationSite | None = None
    has_options: bool = False
    """Whether a site is given more than its input, as in `F.relu(x, inplace=True)`."""
    shape: tuple[int, ...] | None = None
    """Of the result. Known only from an example."""
    users: list["Node"] = field(default_factory=list)
    is_weight: bool = False
    """Whether it is computed from parameters and buffers alone."""

    @property
    def normalises(self) -> bool:
        return is_norm(self.module) and (self.is_layer or self.op.endswith("_norm"))


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    calls: dict[ActivationSite, list[Node]] = field(default_factory=lambda: defaultdict(list))
    """The nodes of each site, over all the branches that were followed."""
    counts: Counter[ActivationSite] = field(default_factory=Counter)
    """How often one forward pass calls each site."""
    followed: set[nn.Module] = field(default_factory=set)
    """The modules whose `forward` was followed to its end."""

    def extend(self, nodes: list[Node]) -> None:
        """Add the nodes of one forward pass, in the order in which they ran."""
        for node in nodes:
            for source in node.inputs:
                source.users.append(node)
            if node.site:
                self.calls[node.site].append(node)
        self.nodes += nodes
        self.counts |= Counter(node.site for node in nodes if node.site)


def function_node(name: str, caller: nn.Module, inputs: list[Node], args: tuple[Any, ...]) -> Node:
    """The node for a function, under one name for all its spellings: `x += y` and `x.add(y)` are `add`."""
    op = name.strip("_").lower()
    op = found[1] if (found := _OPERATOR.fullmatch(op)) else op
    if op == "add" and any(type(each) in (int, float) and each == 0 for each in args):
        op = "identity"  # As `sum` begins.
    if _FRESH_TENSOR.fullmatch(op):
        return Node("input")
    inputs = inputs[:1] if _FIRST_ARGUMENT_ONLY.fullmatch(op) else inputs
    return Node(op, caller, inputs, is_weight=bool(inputs) and all(each.is_weight for each in inputs))


def layer_node(layer: nn.Module, inputs: list[Node], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    if isinstance(layer, Marker):
        return Node("site", layer, inputs, True, layer.site, has_options=len(args) > 1 or bool(kwargs))
    return Node(type(layer).__name__.lower(), layer, inputs, True)


class Marker(nn.Module):
    """Stands at one site during a dry run, so that sites that share an instance can be told apart."""

    def __init__(self, site: ActivationSite) -> None:
        super().__init__()
        self.site = site

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.site.activation(*args, **kwargs)
        # After an in-place call, this tells those who read the result from those who read the input.
        return result.view_as(result) if args and result is args[0] else result


def mark(sites: list[ActivationSite]) -> None:
    install({site: Marker(site) for site in sites})


def is_layer(module: nn.Module) -> bool:
    """Whether a module is one node, whose inside is not followed."""
    if isinstance(module, Marker) or hasattr(module, "parametrizations"):
        return True
    is_stock = type(module).__module__.startswith("torch.nn.")
    has_state = bool(module._parameters or module._buffers)
    return not module._modules and (is_stock or (has_state and not mentions(module).functions))


def walk(start: Node, step: Callable[[Node], list[Node]]) -> Iterator[Node]:
    """Each node that repeated steps lead to from `start`, once."""
    todo, seen = list(step(start)), set()
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            yield node
            todo += step(node)


def layer_before(node: Node) -> nn.Module | None:
    """The weighted layer whose units a node receives, if only norms, pools, sums and the like lie between."""
    while node.inputs:
        node = node.inputs[0]
        if node.is_layer and is_weighted(node.module):
            return node.module
        if not (
            node.normalises or PER_UNIT.fullmatch(node.op) or SPATIAL.fullmatch(node.op) or node.op == "add"
        ):
            break
    return None
