"""What the data flow says about a site: whether it is a hidden activation, and what else depends on it."""

import re
from collections.abc import Callable
from itertools import chain

from actlab.models.inspect.curves import HIDDEN
from actlab.models.inspect.graph import PER_UNIT, SPATIAL, Graph, Node, walk
from actlab.models.inspect.layers import is_norm
from actlab.models.inspect.sites import ActivationSite

PART = "it is part of a larger formula, such as another activation or a gate"
GATE = "it gates another tensor, outside a feed-forward block"
NOT_A_LAYER = "it acts on weights or attention scores, not on a layer's units"
OUTPUT = "it is an output activation, since no layer follows it"

_ARITHMETIC = {"add", "sub", "mul", "div", "minimum", "maximum", "min", "max", "where", "cat"}
_POINTWISE = re.compile(
    r"site|add|sub|mul|div|neg|pow|square|abs|exp|expm1|sign|sigmoid|tanh|clamp\w*|[gl][te]"
)
_VIEW = re.compile(
    rf"{PER_UNIT.pattern}|view(_as)?|reshape(_as)?|(un)?flatten|(un)?squeeze|transpose|permute|m?t|expand(_as)?"
    r"|getitem|chunk|split|narrow|unbind|data|detach"
)
_PRODUCTS = {"matmul", "bmm", "mm", "einsum", "linear", "addmm"}


def why_not_hidden(site: ActivationSite, calls: list[Node]) -> str | None:
    """Why a site that is shaped like a hidden activation is not used as one.

    An attribute is an activation by its author's word, unless it is part of a formula. A call such as
    `F.relu(x)` has many other uses.
    """
    calls = [call for call in calls if call.inputs]
    if any(map(_is_part_of_formula, calls)):
        return PART
    tests = {NOT_A_LAYER: _acts_on_weights_or_scores, GATE: _is_gate, OUTPUT: is_output}
    return next(
        (why for why, test in tests.items() if site.is_call and calls and all(map(test, calls))), None
    )


def _data(node: Node) -> list[Node]:
    return list(dict.fromkeys(each for each in node.inputs if not each.is_weight))


def _is_scaling(node: Node) -> bool:
    return node.op in ("mul", "div") and len(_data(node)) == 1 and node.inputs.count(_data(node)[0]) == 1


def _argument(node: Node) -> Node:
    """The tensor `z`, if a node is an elementwise function of it alone."""
    while _POINTWISE.fullmatch(node.op) and len(_data(node)) == 1:
        node = _data(node)[0]
    return node


def _is_part_of_formula(call: Node) -> bool:
    """As in `relu6(z + 3)`, `relu(z) ** 2`, `elu(z) + 1`, `z * relu(z)` or `relu(z) - relu(-z)`."""
    source = call.inputs[0]
    if source.op in ("add", "sub", "neg") and len(source.inputs) == 1:
        return True
    scaled = {call, *walk(call, lambda node: list(filter(_is_scaling, node.users)))}
    for user in (user for node in scaled for user in node.users if user not in scaled):
        if user.op in ("pow", "square", "add", "sub", "mul") and len(set(user.inputs)) == 1:
            return True
        others = [each for each in user.inputs if each not in scaled and user.op in _ARITHMETIC]
        if any(_argument(each) is _argument(call) for each in others):
            return True
    return False


def _has_weights(node: Node) -> bool:
    if node.is_layer:
        return (
            node.site is None and node.module is not None and next(node.module.parameters(), None) is not None
        )
    return node.op == "unknown" or (not node.is_weight and any(each.is_weight for each in node.inputs))


def _origin(node: Node) -> Node:
    """The layer or function behind a node, past reshapes, norms and elementwise steps."""
    while len(_data(node)) == 1 and (
        _VIEW.fullmatch(node.op) or _POINTWISE.fullmatch(node.op) or node.normalises
    ):
        node = _data(node)[0]
    return node


def _is_learned(node: Node) -> bool:
    """Whether layers computed it, and it is no set of softmax weights."""
    ancestors = chain([node], walk(node, lambda each: each.inputs))
    return _origin(node).op != "softmax" and any(map(_has_weights, ancestors))


def _acts_on_weights_or_scores(call: Node) -> bool:
    product = _origin(call)
    is_score = product.op in _PRODUCTS and len(_data(product)) == 2 and all(map(_is_learned, _data(product)))
    return call.inputs[0].is_weight or is_score


def _factors(call: Node) -> list[Node]:
    """The tensors that a site's result multiplies, if that is all that is done with it."""
    views = {call, *walk(call, lambda node: [user for user in node.users if _VIEW.fullmatch(user.op)])}
    users = [user for node in views for user in node.users if user not in views and user.op != "size"]
    if any(user.op != "mul" for user in users):
        return []
    return [each for user in users for each in _data(user) if each not in views]


def is_gated_unit(call: Node) -> bool:
    """Whether it is the `act` of `act(gate(x)) * up(x)`."""
    return bool(factors := _factors(call)) and all(_has_weights(_origin(each)) for each in factors)


def _is_gate(call: Node) -> bool:
    """Whether it only multiplies a learned tensor, and not as a gated unit does."""
    factors, in_norm = _factors(call), call.site is not None and is_norm(call.site.owner)
    return bool(factors) and (in_norm or (all(map(_is_learned, factors)) and not is_gated_unit(call)))


def is_output(call: Node) -> bool:
    """Whether no weights come after it. A call whose result is dropped works in place, on its input."""
    later = walk(call if call.users else call.inputs[0], lambda node: node.users)
    return not any(map(_has_weights, later))


def input_is_read_elsewhere(call: Node) -> bool:
    """Whether overwriting the site's input could be seen by anything that does not read the site's result."""
    node = call
    while node.inputs:
        user, node = node, node.inputs[0]
        if node.op in ("input", "unknown") or any(o is not user and o.op != "size" for o in node.users):
            return True
        if not _VIEW.fullmatch(node.op) and node.site is None:
            break
    return False


def stacked(graph: Graph, squares: set[ActivationSite]) -> list[tuple[ActivationSite, ActivationSite]]:
    """The pairs of sites at which one square feeds another, with no other activation between.

    A branch that is added to a residual stream and read by a later layer, as in a transformer, does not
    count: the stream carries the signal past it.
    """

    def nearest(node: Node, passes: Callable[[Node], bool]) -> list[Node]:
        """The first node on each path back from `node` that does not let the walk pass."""
        found = walk(node, lambda each: each.inputs if each is node or passes(each) else [])
        return [each for each in found if not passes(each)]

    def keeps_units(node: Node) -> bool:
        return (
            node.op == "add"
            or node.normalises
            or bool(_VIEW.fullmatch(node.op) or SPATIAL.fullmatch(node.op))
        )

    def inside_branch(node: Node) -> bool:
        is_sum = node.op == "add" and len(_data(node)) > 1
        return not (is_sum or node.op == "unknown" or (node.site and node.site.role == HIDDEN))

    pairs: dict[tuple[ActivationSite, ActivationSite], None] = {}
    for call in (node for node in graph.nodes if node.site in squares):
        for layer in nearest(call, keeps_units):
            for first in nearest(layer, inside_branch) if inside_branch(layer) else [layer]:
                if first.site and call.site and first.site in squares:
                    pairs[first.site, call.site] = None
    return list(pairs)
