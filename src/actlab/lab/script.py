"""The statements at the top level of a script that make a global, for when its value cannot be hashed."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from pathlib import Path

_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Script:
    def __init__(self, file: str) -> None:
        self.body: list[ast.stmt] = []
        linecache.checkcache(file)
        with suppress(SyntaxError):
            self.body = ast.parse("".join(linecache.getlines(file)) if Path(file).is_file() else "").body
        self._statements = list(_flattened(self.body, ()))
        self._modules = {
            name for node, _ in self._statements if isinstance(node, ast.Import) for name in _bound(node)
        }
        self._makers: dict[str, list[int]] = {}
        for index, (node, _) in enumerate(self._statements):
            # A call on a module, such as `actlab.compare(...)`, does not make that module.
            for name in {*_bound(node), *(_changed(node) - self._modules)}:
                self._makers.setdefault(name, []).append(index)

    def assignments(self, name: str) -> list[ast.AST]:
        """The plain, unconditional assignments to this name."""
        nodes = (self._statements[index][0] for index in self._makers.get(name, ()))
        return [
            node
            for node in nodes
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and node in self.body
            and name in _names(node.targets if isinstance(node, ast.Assign) else [node.target])
        ]

    def behind(self, name: str) -> list[ast.AST]:
        """The statements that bind or change this name, their conditions, and the same for all they read."""
        found: set[int] = set()
        waiting = [name]
        while waiting:
            for index in self._makers.get(waiting.pop(), ()):
                if index not in found:
                    node, around = self._statements[index]
                    found.add(index)
                    waiting += _names([node, *around])
        statements = (self._statements[index] for index in sorted(found))
        return [each for node, around in statements for each in (*around, node)]


def _flattened(
    body: Iterable[ast.AST], around: tuple[ast.AST, ...]
) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Each statement, with the heads of the `if`, `for` and `with` blocks that it stands in."""
    for node in body:
        blocks = [] if isinstance(node, _DEFINITIONS) else [name for name in _BLOCKS if hasattr(node, name)]
        head = copy(node) if blocks else node
        for block in blocks:
            setattr(head, block, [])
        yield head, around
        for block in blocks:
            yield from _flattened(getattr(node, block), (*around, head))


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _bound(node: ast.AST) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For):
        return _names(node.targets if isinstance(node, ast.Assign) else [node.target])
    if isinstance(node, ast.With):
        return _names(item.optional_vars for item in node.items if item.optional_vars)
    return set()


def _changed(node: ast.AST) -> set[str]:
    """What a statement such as `parser.add_argument(...)` calls a method of."""
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return set()
    target = node.value.func
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    return {target.id} if isinstance(target, ast.Name) and target is not node.value.func else set()
