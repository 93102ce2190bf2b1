"""Decides what becomes of each AutoGen import in a piece of code, and of each use of an imported module."""

import builtins
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst
from libcst.metadata import Assignment, FunctionScope, Scope

from ._findings import Edit, Remark
from ._homes import AUTOGEN, METHOD_NOTES, NAME_NOTES, exports, home_of, homes, is_module, no_counterpart
from ._source import Source, module_of
from ._statements import Item, Statement, item_of, rewrite
from ._uses import check_uses

_ATTRIBUTE = re.compile(r"\s*\.\s*(\w+)")


class _Binding(NamedTuple):
    """An import of an AutoGen module. A plain `import a.b` imports `a.b`, but its name means `a`."""

    statement: Statement
    alias: cst.ImportAlias
    name: str
    imports: str
    means: str


class _Use(NamedTuple):
    """`module.name`, reached through a binding. With no name, the module is used as a whole."""

    start: int
    end: int
    scope: Scope
    module: str
    name: str


def migrate_code(text: str) -> tuple[list[Edit], list[Remark]]:
    migrator = _Migrator(Source(text))
    migrator.run()
    return migrator.edits, [*migrator.remarks, *check_uses(migrator.source, guess=bool(migrator.edits))]


class _Migrator:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.edits: list[Edit] = []
        self.remarks: list[Remark] = []
        self._plans: dict[Statement, dict[cst.CSTNode, list[Item]]] = {}
        self._bindings: dict[tuple[Scope, str], list[_Binding]] = defaultdict(list)
        self._qualified: list[_Use] = []

    def run(self) -> None:
        for statement in self.source.all(cst.Import):
            self._import(statement)
        for from_statement in self.source.all(cst.ImportFrom):
            self._import_from(from_statement)
        for bindings in self._bindings.values():
            self._rebind(bindings)
        for each, plan in self._plans.items():
            module = module_of(each)
            if any(items != [_unchanged(module, name)] for name, items in plan.items()):
                self.edits += rewrite(self.source, each, plan)
                self._check_order(each)
        self._note_mentions()

    def _import(self, statement: cst.Import) -> None:
        self._plans[statement] = {alias: [item_of("", alias)] for alias in statement.names}
        for alias in statement.names:
            if AUTOGEN.fullmatch(path := alias.evaluated_name):
                root = path.partition(".")[0]
                name = alias.evaluated_alias
                self._bind(_Binding(statement, alias, name or root, path, path if name else root))

    def _import_from(self, statement: cst.ImportFrom) -> None:
        if statement.relative or not AUTOGEN.fullmatch(module := module_of(statement)):
            return
        plan = self._plans[statement] = {}
        if isinstance(statement.names, cst.ImportStar):
            plan[statement.names] = [Item(home, "*") for home in homes(module) or [module]]
            self._check_star(statement, module)
            return
        for alias in statement.names:
            name = alias.evaluated_name
            if is_module(path := f"{module}.{name}"):
                plan[alias] = [item_of(module, alias)]
                self._bind(_Binding(statement, alias, alias.evaluated_alias or name, path, path))
            else:
                plan[alias] = [item_of(self._find(module, name, self.source.start(alias)) or module, alias)]

    def _bind(self, binding: _Binding) -> None:
        self._bindings[self.source.scope(binding.statement), binding.name].append(binding)

    def _find(self, module: str, name: str, at: int) -> str | None:
        """The name's home. Remarks on a name that has none, or that behaves differently there."""
        home = home_of(module, name)
        if home is None:
            self.remarks.append(Remark(at, no_counterpart(f"{module}.{name}".rstrip(".")), blocking=True))
        elif name in NAME_NOTES:
            self.remarks.append(Remark(at, f"{name} {NAME_NOTES[name]}"))
        return home

    def _rebind(self, bindings: list[_Binding]) -> None:
        """Move the imports that give one name in one scope to a module, and the uses of that name.

        A name of the user's choosing goes to the home of its first use. Other uses are spelled out in
        full. While any use has no counterpart, the name stays AutoGen's.
        """
        first = bindings[0]
        if any(binding.means != first.means for binding in bindings):
            message = f"{first.name} stands for several of AutoGen's modules: give each its own name"
            self.remarks.append(Remark(self.source.start(first.alias), message, blocking=True))
            return
        chosen = first.name != first.means
        found: dict[_Use, str | None] = {}
        for use in sorted(self._uses(bindings), key=lambda use: use.start):
            if chosen and not use.name and use.module == first.means and homes(use.module):
                home = found[use] = homes(use.module)[0]
                self.remarks.append(Remark(use.start, f"{first.name} is now {home}, whose names differ"))
            else:
                found[use] = self._find(use.module, use.name, use.start)
        stuck = None in found.values()

        direct = sorted((use for use in found if use.module == first.means), key=lambda use: bool(use.name))
        new = found[direct[0]] if chosen and direct and not stuck else None
        needed = []
        for use, where in found.items():
            if where and use.name and not (where == new and use in direct):
                self.edits.append(Edit(use.start, use.end, f"{where}.{use.name}"))
                self._qualified.append(use)
                needed.append(Item("", where))

        for binding in bindings:
            items = self._plans[binding.statement][binding.alias]
            if not found and not homes(binding.imports):
                self._find(binding.imports, "", self.source.start(binding.alias))
            elif not found:  # imported to see whether it is there, or for another module to use
                items[:] = [_import_as(homes(binding.imports)[0], binding)]
            elif not stuck:
                items[:] = [_import_as(new, binding)] if new else []
            items += dict.fromkeys(needed)

    def _uses(self, bindings: list[_Binding]) -> Iterator[_Use]:
        text, name = self.source.text, bindings[0].name
        statements = {binding.statement for binding in bindings}
        word = re.compile(rf"(?<![\w.]){name}\b")
        seen = set()
        for scope in self.source.scopes:
            if not any(isinstance(each, Assignment) and each.node in statements for each in scope[name]):
                continue
            for access in scope.accesses:
                # The node is a name, a dotted name or an annotation in quotes.
                for match in word.finditer(text, *self.source.span(access.node)):
                    if match.start() in seen:
                        continue
                    seen.add(match.start())
                    module, end, last = bindings[0].means, match.end(), ""
                    while not last and (attribute := _ATTRIBUTE.match(text, end)):
                        end = attribute.end()
                        if is_module(path := f"{module}.{attribute[1]}"):
                            module = path
                        else:
                            last = attribute[1]
                    yield _Use(match.start(), end, scope, module, last)

    def _check_star(self, statement: cst.ImportFrom, module: str) -> None:
        at, scope = self.source.start(statement), self.source.scope(statement)
        if not homes(module):
            self._find(module, "", at)
            return
        for own in scope.assignments:
            earlier = (
                isinstance(own, Assignment)
                and own.node not in self._plans
                and self.source.start(own.node) < at
            )
            if earlier and home_of(module, own.name):
                self.remarks.append(Remark(at, f"this star import now replaces your {own.name}"))
        stars = [module_of(each) for each in self.source.all(cst.ImportFrom) if _is_star(each)]
        known = {name for star in stars for home in homes(star) for name in exports(home)}
        known.update(dir(builtins), ["__file__"])
        for access in (access for each in self.source.scopes for access in each.accesses):
            if isinstance(access.node, cst.Name) and not access.scope[name := access.node.value]:
                if home_of(module, name):
                    self._find(module, name, at)
                elif name not in known:
                    self.remarks.append(Remark(at, f"{name} has no counterpart, if it came from {module}"))

    def _check_order(self, statement: Statement) -> None:
        """`import greenroom.x` in a function makes `greenroom` a local name, above that line too."""
        scope, at = self.source.scope(statement), self.source.start(statement)
        plain = [
            self.source.start(each)
            for each, plan in self._plans.items()
            if self.source.scope(each) is scope
            and any(not item.module and _is_dotted(item.text) for items in plan.values() for item in items)
        ]
        early = any(use.scope is scope and use.start < at for use in self._qualified)
        if isinstance(scope, FunctionScope) and early and at == min(plain, default=None):
            message = "move this import to the top of its function, which now uses greenroom above it"
            self.remarks.append(Remark(at, message, blocking=True))

    def _note_mentions(self) -> None:
        for string in self.source.all(cst.SimpleString):
            start, end = self.source.span(string)
            names_module = "autogen_" in string.value and AUTOGEN.fullmatch(string.raw_value)
            if names_module and not any(start < edit.start < end for edit in self.edits):
                self.remarks.append(Remark(start, f"the string {string.value} still names AutoGen"))
        if self.edits:
            for call in self.source.all(cst.Call):
                if isinstance(call.func, cst.Attribute) and (name := call.func.attr.value) in METHOD_NOTES:
                    self.remarks.append(Remark(self.source.start(call), f"{name}() {METHOD_NOTES[name]}"))


def _unchanged(module: str, name: cst.CSTNode) -> Item:
    return item_of(module, name) if isinstance(name, cst.ImportAlias) else Item(module, "*")


def _is_star(statement: cst.ImportFrom) -> bool:
    return isinstance(statement.names, cst.ImportStar)


def _is_dotted(text: str) -> bool:
    return text.startswith("greenroom.") and " as " not in text


def _import_as(home: str, binding: _Binding) -> Item:
    """The import of `home` in the binding's own form, and under its name if the user chose one."""
    if binding.name == binding.means:
        return Item("", home)
    if isinstance(binding.statement, cst.Import):
        return Item("", f"{home} as {binding.name}")
    package, _, last = home.rpartition(".")
    return Item(package, last if last == binding.name else f"{last} as {binding.name}")
