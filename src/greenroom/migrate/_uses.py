"""Finds code that would fail after its imports have moved: refused arguments and private attributes.

It knows a class by either library's import, so what it finds is listed until it is changed.
"""

from collections.abc import Iterator
from importlib import import_module

import libcst as cst
import libcst.matchers as m
from libcst.metadata import Assignment, ClassScope

from greenroom.agents import AssistantAgent
from greenroom.agents.models import ChatCompletionClient, ModelInfo
from greenroom.state import ConfigError
from greenroom.state._internal import Constructor
from greenroom.teams import BaseGroupChat

from ._findings import Remark
from ._homes import ALL_HOMES, home_of
from ._source import Source, module_of

_CHANGE_TOOLS = "To change the tools, pass a workbench whose list_tools() changes"
# Each attribute, the class that has it in AutoGen, and the public way.
_PRIVATE: dict[str, tuple[type, str]] = {
    "_termination_condition": (
        BaseGroupChat,
        "use the team's get_termination_condition(). To change it, build a team with termination_condition=",
    ),
    "_tools": (AssistantAgent, f"use the assistant's get_tools(). {_CHANGE_TOOLS}"),
    "_workbench": (AssistantAgent, f"use the assistant's get_workbenches(). {_CHANGE_TOOLS}"),
}
_ARGUMENT_ADVICE = {
    **dict.fromkeys(ModelInfo.__annotations__, "put it in model_info"),
    "api_base": "the server's address is base_url",
    "stream": "give the agent model_client_stream=True",
    "tools": "give them to the agent",
}
_BY_NAME = m.Call(m.Name("getattr") | m.Name("hasattr") | m.Name("setattr"))


def check_uses(source: Source, guess: bool) -> Iterator[Remark]:
    """With `guess`, it also notes a private attribute of an object whose class it cannot tell."""
    classes = _Classes(source)
    for call in source.all(cst.Call):
        client = classes.imported(call.func)
        if client and issubclass(client, ChatCompletionClient):
            yield from _refused_arguments(source, call, client)
    for holder, name, node in _private_attributes(source):
        owner, advice = _PRIVATE[name]
        if any(issubclass(each, owner) for each in classes.of(holder)):
            yield Remark(source.start(node), f"{name} is private to AutoGen: {advice}", blocking=True)
        elif guess and not _is_own(source, holder, name):
            yield Remark(source.start(node), f"if this {name} is AutoGen's, {advice}")


def _refused_arguments(
    source: Source, call: cst.Call, client: type[ChatCompletionClient]
) -> Iterator[Remark]:
    constructor = Constructor(client)

    def takes(name: str) -> bool:
        try:
            constructor.hint(name)
        except ConfigError:
            return False
        return True

    usual = (
        "remove it, or put it in extra_body if the server reads it" if takes("extra_body") else "remove it"
    )
    for name, node in _keywords(source, call):
        if not takes(name):
            message = f"{client.__name__} refuses {name}: {_ARGUMENT_ADVICE.get(name, usual)}"
            yield Remark(source.start(node), message, blocking=True)


def _keywords(source: Source, call: cst.Call) -> Iterator[tuple[str, cst.CSTNode]]:
    """Those of the call, and the keys of any dict after `**` that is written out in this file."""
    for argument in call.args:
        if argument.keyword:
            yield argument.keyword.value, argument.keyword
        elif argument.star == "**":
            for value in source.values(argument.value) or [argument.value]:
                yield from _keys(value)


def _keys(value: cst.BaseExpression) -> Iterator[tuple[str, cst.CSTNode]]:
    if isinstance(value, cst.Dict):
        for element in value.elements:
            if isinstance(element, cst.DictElement) and isinstance(element.key, cst.SimpleString):
                yield element.key.raw_value, element.key
    elif isinstance(value, cst.Call) and m.matches(value.func, m.Name("dict")):
        yield from ((each.keyword.value, each.keyword) for each in value.args if each.keyword)


def _private_attributes(source: Source) -> Iterator[tuple[cst.BaseExpression, str, cst.CSTNode]]:
    """The object, the attribute's name, and where that is written."""
    for attribute in source.all(cst.Attribute):
        if attribute.attr.value in _PRIVATE:
            yield attribute.value, attribute.attr.value, attribute.attr
    for call in source.all(cst.Call):
        name = call.args[1].value if len(call.args) > 1 else None
        if isinstance(name, cst.SimpleString) and name.raw_value in _PRIVATE and m.matches(call, _BY_NAME):
            yield call.args[0].value, name.raw_value, name


def _is_own(source: Source, holder: cst.BaseExpression, name: str) -> bool:
    """Whether this is `self`, in a class that sets or defines the attribute."""
    scope = _class_of_self(source, holder)
    if scope is None:
        return False
    target = m.Attribute(m.Name("self"), m.Name(name))
    return bool(
        scope.assignments[name] or m.findall(scope.node, m.AssignTarget(target) | m.AnnAssign(target))
    )


def _class_of_self(source: Source, node: cst.BaseExpression) -> ClassScope | None:
    if not m.matches(node, m.Name("self")):
        return None
    scope = source.scope(node)
    while scope is not scope.globals and not isinstance(scope, ClassScope):
        scope = scope.parent
    return scope if isinstance(scope, ClassScope) else None


class _Classes:
    """Which of greenroom's classes an expression stands for, as far as one file tells."""

    def __init__(self, source: Source) -> None:
        self._source = source
        imports = source.all(cst.ImportFrom)
        self._stars = [module_of(each) for each in imports if isinstance(each.names, cst.ImportStar)]

    def imported(self, node: cst.BaseExpression) -> type | None:
        names = [each.name for each in self._source.scope(node).get_qualified_names_for(node)]
        if not names and isinstance(node, cst.Name):
            names = [f"{module}.{node.value}" for module in self._stars]
        return next(filter(None, map(_class_named, names)), None)

    def of(self, instance: cst.BaseExpression) -> Iterator[type]:
        """By the class around `self`, or by how a name is assigned or annotated."""
        if scope := _class_of_self(self._source, instance):
            yield from self._bases(scope.node, set())
            return
        for value in self._source.values(instance) or [instance]:
            if isinstance(value, cst.Call):
                yield from self._named_by(value.func, set())
        for definition in self._definitions(instance):
            if isinstance(definition, cst.Param) and definition.annotation:
                yield from self._named_by(definition.annotation.annotation, set())

    def _named_by(self, node: cst.BaseExpression, seen: set[cst.CSTNode]) -> Iterator[type]:
        if found := self.imported(node):
            yield found
        for definition in self._definitions(node):
            yield from self._bases(definition, seen)

    def _bases(self, definition: cst.CSTNode, seen: set[cst.CSTNode]) -> Iterator[type]:
        if isinstance(definition, cst.ClassDef) and definition not in seen:
            seen.add(definition)
            for base in definition.bases:
                yield from self._named_by(base.value, seen)

    def _definitions(self, node: cst.BaseExpression) -> list[cst.CSTNode]:
        found = self._source.scope(node)[node.value] if isinstance(node, cst.Name) else ()
        return [each.node for each in found if isinstance(each, Assignment)]


def _class_named(path: str) -> type | None:
    module, _, name = path.rpartition(".")
    home = module if module in ALL_HOMES else home_of(module, name)
    found = getattr(import_module(home), name, None) if home else None
    return found if isinstance(found, type) else None
