"""Python code as libcst reads it, with each node's place as offsets into the text.

Changes are spliced into the text by those offsets, so all that is not rewritten stays byte for byte.
"""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import Assignment, MetadataWrapper, PositionProvider, Scope, ScopeProvider

MAX_CODE = 1_000_000
NEWLINE = re.compile(r"\r\n?|\n")

Node = TypeVar("Node", bound=cst.CSTNode)


def check_syntax(text: str) -> None:
    """Raises `SyntaxError`, `RecursionError` or `MemoryError`, or `ValueError` past the limit of size."""
    if len(text) > MAX_CODE:
        raise ValueError(f"it has more code than the limit of {MAX_CODE:,} characters")
    with warnings.catch_warnings(action="ignore"):
        ast.parse(text)


def module_of(statement: cst.Import | cst.ImportFrom) -> str:
    module = statement.module if isinstance(statement, cst.ImportFrom) else None
    return (module and get_full_name_for_node(module)) or ""


class Source:
    def __init__(self, text: str) -> None:
        self.text = text
        check_syntax(text)  # libcst's parser has no limit of nesting, and would overflow the stack
        try:
            module = cst.parse_module(text)
        except cst.ParserSyntaxError as error:
            raise ValueError(f"line {error.raw_line}: libcst cannot read this syntax") from error
        wrapper = MetadataWrapper(module, unsafe_skip_copy=True)
        self._positions = wrapper.resolve(PositionProvider)
        self._scopes = wrapper.resolve(ScopeProvider)
        self._lines = [0, *(newline.end() for newline in NEWLINE.finditer(text))]
        self._nodes: dict[type, list[cst.CSTNode]] = defaultdict(list)
        for node in self._positions:
            self._nodes[type(node)].append(node)
        self.scopes = list(dict.fromkeys(scope for scope in self._scopes.values() if scope))
        self.newline = module.default_newline
        self.indent = module.default_indent

    def all(self, kind: type[Node]) -> Iterator[Node]:
        return (node for node in self._nodes[kind] if isinstance(node, kind))

    def scope(self, node: cst.CSTNode) -> Scope:
        scope = self._scopes[node]
        assert scope
        return scope

    def values(self, node: cst.CSTNode) -> list[cst.BaseExpression]:
        """What plain assignments give to this name."""
        found = self.scope(node)[node.value] if isinstance(node, cst.Name) else ()
        values = (self._assigned.get(each.node) for each in found if isinstance(each, Assignment))
        return [value for value in values if value]

    @cached_property
    def _assigned(self) -> dict[cst.CSTNode, cst.BaseExpression | None]:
        plain = [(to.target, each.value) for each in self.all(cst.Assign) for to in each.targets]
        annotated = [(each.target, each.value) for each in self.all(cst.AnnAssign)]
        return dict([*plain, *annotated])

    def start(self, node: cst.CSTNode) -> int:
        return self.span(node)[0]

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        place = self._positions[node]
        start, end = (self._lines[each.line - 1] + each.column for each in (place.start, place.end))
        return start, end

    def line(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def before(self, node: cst.CSTNode) -> str:
        """What precedes the node on its first line."""
        return self.text[self._lines[self.line(node) - 1] : self.start(node)]

    def after(self, node: cst.CSTNode) -> str:
        """What follows the node on its last line."""
        end = self.span(node)[1]
        newline = NEWLINE.search(self.text, end)
        return self.text[end : newline.start() if newline else None]
