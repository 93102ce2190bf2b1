"""Writes one import statement again as the one or more that replace it, in its own layout."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import libcst as cst

from ._findings import Edit
from ._source import NEWLINE, Source

Statement = cst.Import | cst.ImportFrom

_PRAGMA = re.compile(r"\s*#\s*(noqa|type:|pyright:|pylint:)")


class Item(NamedTuple):
    """`from module import text`, or with no module `import text`."""

    module: str
    text: str


def item_of(module: str, alias: cst.ImportAlias) -> Item:
    suffix = f" as {alias.evaluated_alias}" if alias.asname else ""
    return Item(module, alias.evaluated_name + suffix)


def rewrite(source: Source, statement: Statement, plan: Mapping[cst.CSTNode, Sequence[Item]]) -> list[Edit]:
    """The edits that import, in place of each name of the statement, the items that `plan` has for it."""
    start, end = source.span(statement)
    if isinstance(statement, cst.ImportFrom) and statement.module:
        old = [[item_of("", name).text] if isinstance(name, cst.ImportAlias) else ["*"] for name in plan]
        modules = {item.module for items in plan.values() for item in items}
        if len(modules) == 1 and old == [[item.text for item in items] for items in plan.values()]:
            return [Edit(*source.span(statement.module), modules.pop())]

    comments = _comments(source, statement, list(plan))
    groups: dict[str | Item, dict[Item, list[str]]] = defaultdict(dict)
    for name, items in plan.items():
        for item in items:
            kept = comments.pop(name, []) if item.module else []  # only `from` has room for comments
            groups[item.module or item].setdefault(item, []).extend(kept)

    before, after = source.before(statement), source.after(statement)
    margin = before[: len(before) - len(before.lstrip())]
    tall = bool(NEWLINE.search(source.text, start, end))
    newline = source.newline + margin
    pieces = [_render(group, tall, source.indent).replace("\n", newline) for group in groups.values()]
    above = "".join(comment.strip() + newline for rest in comments.values() for comment in rest)
    pragma = after if _PRAGMA.match(after) else ""
    joint = "; " if before.strip() else pragma + newline  # what follows `if x:` must stay on its line
    line = start - len(before.lstrip())
    return [Edit(line, line, above), Edit(start, end, joint.join(pieces))]


def _comments(source: Source, statement: Statement, names: list[cst.CSTNode]) -> dict[cst.CSTNode, list[str]]:
    """Each comment in the statement goes with the name before it on its line, or else the next name."""
    start, end = source.span(statement)
    found = defaultdict(list)
    for comment in source.all(cst.Comment):
        if start < (at := source.start(comment)) < end:
            if beside := [name for name in names if source.line(name) == source.line(comment)]:
                found[beside[-1]].append(f"  {comment.value}")
            else:
                found[next((name for name in names if source.start(name) > at), names[-1])].append(
                    comment.value
                )
    return found


def _render(group: dict[Item, list[str]], tall: bool, indent: str) -> str:
    module, text = next(iter(group))
    if not module:
        return f"import {text}"
    if not tall or text == "*":
        return f"from {module} import {', '.join(item.text for item in group)}"
    lines = []
    for item, comments in group.items():
        lines += [comment for comment in comments if comment.startswith("#")]
        lines.append(f"{item.text}," + "".join(comment for comment in comments if comment.startswith(" ")))
    return f"from {module} import (\n" + "".join(f"{indent}{line}\n" for line in lines) + ")"
