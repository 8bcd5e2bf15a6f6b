"""Following a model's data flow without data, by running its code on symbols.

`torch.fx` does the same, but gives up at the first branch on a shape or a value. Here the model is run twice:
in evaluation mode with such conditions false, and in training mode with them true. An answer that leads to an
exception is reversed. What still fails becomes an `unknown` node, and its submodules are traced on their own.
"""

import dis
import inspect
import io
import logging
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from functools import partial, partialmethod
from types import CodeType, FrameType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from actlab.models.inspect.bytecode import mentions, names_in
from actlab.models.inspect.graph import Graph, Marker, Node, function_node, is_layer, layer_node, mark
from actlab.models.inspect.sites import ActivationSite
from actlab.models.inspect.state import dry_run, unwrapped

_SIZES = {"shape", "size", "numel"}
_PROPERTIES = {"dtype", "device", "ndim", "dim", "ndimension", "requires_grad", "item", "tolist", "stride"}
_TENSOR_PROPERTIES = {"T", "mT", "data", "values", "indices"}
_SIDE_EFFECTS = {"backward", "step", "open", "save", "savefig", "save_image", "write", "dump", "show"}
_MOST_ITERATIONS = 256


def trace(model: nn.Module, sites: list[ActivationSite]) -> Graph:
    """The model is left as it was, and whatever its code prints or logs meanwhile is dropped."""
    graph = Graph()
    logging_level = logging.root.manager.disable
    logging.disable()
    try:
        for answer in (False, True):
            with dry_run(model), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
                mark(sites)
                _Tracer(graph, answer).run(model, sites)
    finally:
        logging.disable(logging_level)
    return graph


class _Symbol:
    """Stands for a tensor or, if it has no node, for a size or another plain value."""

    def __init__(self, tracer: "_Tracer", node: Node | None, name: str = "", base: Any = None) -> None:
        self._tracer, self._node, self._name, self._base = tracer, node, name, base

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Symbol":
        return _symbols((args, kwargs))[0]._tracer.apply(func.__name__, args, kwargs)

    def __getattr__(self, name: str) -> "_Symbol":
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _SIZES and self._node:
            self._tracer.nodes.append(Node("size", None, [self._node]))
        if name in _SIZES | _PROPERTIES or name.startswith("is_"):
            return _Symbol(self._tracer, None)
        # A method, until it is called, or a field such as `last_hidden_state`.
        return _Symbol(self._tracer, self._node, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> "_Symbol":
        return self._tracer.apply(self._name, (self._base, *args), kwargs)

    def _operator(self, name: str, *args: Any) -> "_Symbol":
        return self._tracer.apply(name, (self, *args), None)

    def __bool__(self) -> bool:
        return self._tracer.decide(sys._getframe(1))

    def __iter__(self) -> Iterator["_Symbol"]:
        """As many items as the caller unpacks; otherwise one."""
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        count = {"UNPACK_SEQUENCE": count, "UNPACK_EX": count + 2}.get(dis.opname[opcode], 1)
        return iter([self._operator("__getitem__", index) for index in range(count)])

    def __index__(self) -> int:
        return 1

    __len__ = __index__

    def __format__(self, _: str) -> str:
        return "?"


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(_Symbol, _form, partialmethod(_Symbol._operator, _form))
for _name in ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(_Symbol, f"__{_name}__", partialmethod(_Symbol._operator, f"__{_name}__"))


def _symbols(values: Any) -> list[_Symbol]:
    leaves = tree_leaves(values)
    leaves += [bound for leaf in leaves if isinstance(leaf, slice) for bound in (leaf.start, leaf.stop)]
    return [leaf for leaf in leaves if isinstance(leaf, _Symbol)]


class _Tracer:
    def __init__(self, graph: Graph, answer: bool) -> None:
        self.graph, self.answer = graph, answer
        self.nodes: list[Node] = []
        self.entered: set[nn.Module] = set()
        self.stack: list[tuple[nn.Module, Counter[tuple[CodeType, int]]]] = []
        """Each module that is running, with the places where its code has tested a symbol."""
        self.reversed: set[tuple[CodeType, int]] = set()

    def run(self, model: nn.Module, sites: list[ActivationSite]) -> None:
        modules = list(model.modules())
        for module in modules:
            self._prepare(module)
        for module in modules:
            if module not in self.entered and any(map(self._unreached, module.modules())):
                self._start(module, "forward", "output" if module is model else "unknown")
            for method, reads in mentions(module).methods.items():
                if any(self._unreached(module._modules.get(name)) for name in reads):
                    self._start(module, method, "unknown", optional=True)
        for site in sites:  # Such as in `training_step`, which the training loop calls.
            unreached = site.method and self._unreached(site.owner._modules[site.attribute])
            if site.method and unreached and _SIDE_EFFECTS.isdisjoint(names_in(site.method.__code__)):
                self._start(site.owner, site.method.__name__, "output", optional=True)

    def _prepare(self, module: nn.Module) -> None:
        held = vars(module)
        # Decorators are left out: they compile, capture outputs or choose a fused back end.
        forward = held.get("forward") or MethodType(inspect.unwrap(type(module).forward), module)
        if unwrapped(module) is not module:
            forward = unwrapped(module)
        held.update(training=self.answer, _compiled_call_impl=None, _traced_forward=forward)
        held["forward"] = partial(self.call, module, forward)
        for name, value in held.items():
            if type(value) is Tensor:
                held[name] = _Symbol(self, Node("input"))
        for tensors in (module._parameters, module._buffers):
            for name in [name for name, tensor in tensors.items() if tensor is not None]:
                tensors[name] = _Symbol(self, Node("weight", module, is_weight=True))  # type: ignore[assignment]

    def _unreached(self, module: nn.Module | None) -> bool:
        return isinstance(module, Marker) and module not in self.entered

    def _start(self, module: nn.Module, name: str, end: str, optional: bool = False) -> None:
        """Trace one method on new symbols. With `optional`, arguments that default to None get one too."""
        if isinstance(module, Marker):
            return
        self.nodes = []
        with suppress(Exception):
            inner = unwrapped(module)
            method = vars(inner)["_traced_forward"] if name == "forward" else getattr(inner, name)
            given = [
                p
                for i, p in enumerate(inspect.signature(method).parameters.values())
                if p.kind != p.VAR_KEYWORD
                and (
                    i == 0
                    or (p.default is p.empty and p.kind != p.VAR_POSITIONAL)
                    or (optional and p.default is None)
                )
            ]
            symbols = {p.name: _Symbol(self, Node("input")) for p in given}
            args = [symbols.pop(p.name) for p in given[:1]]
            result = self.call(inner, method, *args, **symbols)
            self.nodes.append(Node(end, None, self.sources(result)))
        self.graph.extend(self.nodes)

    def sources(self, values: Any) -> list[Node]:
        found = []
        for leaf in tree_leaves(values):
            if isinstance(leaf, _Symbol):
                if leaf._name in _TENSOR_PROPERTIES:
                    leaf = leaf()
                found += [leaf._node] if leaf._node else []
            elif isinstance(leaf, Tensor):
                found.append(Node("input"))
        return found

    def add(self, node: Node) -> _Symbol:
        self.nodes.append(node)
        return _Symbol(self, node)

    def apply(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> _Symbol:
        inputs = self.sources((args, kwargs))
        if not inputs:  # Arithmetic on sizes, or a new tensor such as torch.arange(length).
            return _Symbol(self, Node("input") if name and not name.startswith("__") else None)
        result = self.add(function_node(name, self.stack[-1][0], inputs, args))
        in_place = name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
        if (in_place or (name.endswith("_") and not name.endswith("__"))) and isinstance(args[0], _Symbol):
            args[0]._node, args[0]._name = result._node, ""
        return result

    def decide(self, frame: FrameType) -> bool:
        place, asked = (frame.f_code, frame.f_lasti), self.stack[-1][1]
        asked[place] = asked.pop(place, 0) + 1
        if asked[place] > _MOST_ITERATIONS:
            raise RuntimeError("This loop ends on a value.")
        return self.answer != (place in self.reversed)

    def call(self, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.entered.add(module)
        if is_layer(module) or isinstance(module, nn.MultiheadAttention):
            return self.add(layer_node(module, self.sources((args, kwargs)), args, kwargs))
        start, before = len(self.nodes), [(each, each._node) for each in _symbols((args, kwargs))]
        while True:
            asked: Counter[tuple[CodeType, int]] = Counter()
            self.stack.append((module, asked))
            try:
                result = method(*args, **kwargs)
            except Exception as error:
                if asked and (last := list(asked)[-1]) not in self.reversed:
                    self.reversed.add(last)
                    self.entered -= {node.module for node in self.nodes[start:] if node.site}
                    del self.nodes[start:]
                    for each, node in before:
                        each._node = node
                    continue
                # The rest of the method could read whatever its variables hold.
                frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
                variables = [v for frame in frames for v in frame.f_locals.values() if isinstance(v, _Symbol)]
                return self.add(Node("unknown", module, self.sources((args, kwargs, variables))))
            finally:
                self.stack.pop()
            if method is vars(module).get("_traced_forward"):
                self.graph.followed.add(module)
            return result
