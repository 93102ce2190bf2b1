"""Every name, parameter, command and route that the docs and examples of release 0.1.0 show still exists."""

import dis
import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel
from typing_extensions import is_typeddict

from greenroom.cli import main
from greenroom.service import create_app


@cache
def sections():
    """The lines of `names.txt`, by heading."""
    found = {}
    for line in Path(__file__).with_name("names.txt").read_text().splitlines():
        if line.startswith("["):
            lines = found[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            lines.append(line)
    return found


@cache
def attributes(cls):
    """Those of the class, and those that only its instances have."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(inspect.get_annotations(base))
        for function in filter(inspect.isfunction, vars(base).values()):
            code = dis.get_instructions(inspect.unwrap(function))
            names.update(each.argval for each in code if each.opname == "STORE_ATTR")
    return names


def parameters(function):
    """The names that it takes by position, those that it takes by keyword, and those that it needs."""
    if is_typeddict(function):
        return [], [*function.__annotations__], [*function.__required_keys__]
    if inspect.isclass(function) and issubclass(function, BaseModel):  # it has no signature until it is built
        fields = function.model_fields
        return [], [*fields], [name for name, field in fields.items() if field.is_required()]
    positional, keywords, needed = [], [], []
    for name, each in inspect.signature(function).parameters.items():
        if name == "self":
            continue
        if each.kind == each.VAR_KEYWORD:  # only `Unpack[Options]` says which it takes
            annotation = each.annotation
            if isinstance(annotation, str) and annotation.startswith("Unpack["):
                owner = function.__init__ if inspect.isclass(function) else function
                annotation = eval(annotation, inspect.unwrap(owner).__globals__)
            keywords += [key for options in get_args(annotation) for key in inspect.get_annotations(options)]
        elif each.kind == each.VAR_POSITIONAL:
            positional.append("*args")
        else:
            positional += [name] * (each.kind != each.KEYWORD_ONLY)
            keywords += [name] * (each.kind != each.POSITIONAL_ONLY)
            needed += [name] * (each.default is each.empty)
    return positional, keywords, needed


def fault(module, line):
    """Why `Name.member(first, second, *, keyword)` no longer holds, or None."""
    name, member, listed = re.fullmatch(r"(\w+)(?:\.(\w+))?(?:\((.*)\))?", line).groups()
    if name not in module.__all__ or not hasattr(module, name):
        return "the name is gone"
    found = getattr(module, name)
    if member and member not in attributes(found):
        return "the member is gone"
    if listed is None:
        return None
    positional, keywords, needed = parameters(getattr(found, member) if member else found)
    first, _, rest = listed.partition("*,")
    first, rest = re.findall(r"[*\w]+", first), re.findall(r"\w+", rest)
    if positional[: len(first)] != first:
        return f"its positional parameters are {positional}"
    if gone := [each for each in rest if each not in keywords]:
        return f"it does not take {gone}"
    if new := [each for each in needed if each not in first + rest]:
        return f"it now needs {new}"
    return None


def missing_options(line, capsys):
    command, *options = line.split()
    with pytest.raises(SystemExit) as ended:
        main([command, "--help"])
    shown = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)
    return [command] if ended.value.code else [each for each in options if each not in shown]


@cache
def schema():
    return create_app({}, store=":memory:").openapi()


def missing_fields(line):
    method, path, *fields = line.split()
    route = schema()["paths"].get(path, {}).get(method.lower())
    if route is None:
        return [path]
    taken = [each["name"].lower() for each in route.get("parameters", ())]
    for model in re.findall(
        r"#/components/schemas/([\w-]+)", str([route.get("requestBody"), route["responses"]])
    ):
        taken += schema()["components"]["schemas"][model].get("properties", ())
    return [each for each in fields if each.lower() not in taken]


@pytest.mark.parametrize("name", [each for each in sections() if each.startswith("greenroom.")])
def test_a_module_keeps_its_names(name):
    module = import_module(name)
    assert {line: why for line in sections()[name] if (why := fault(module, line))} == {}


@pytest.mark.parametrize("line", sections()["commands"])
def test_a_command_keeps_its_options(line, capsys):
    assert missing_options(line, capsys) == []


def test_the_service_keeps_its_routes():
    assert {line: gone for line in sections()["routes"] if (gone := missing_fields(line))} == {}


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("Chat", "the name is gone"),
        ("Conversation.forget", "the member is gone"),
        ("Conversation(store, team, id)", "its positional parameters are"),
        ("Conversation(team, store, id, *, colour)", "it does not take ['colour']"),
        ("Swarm(participants, *, max_turns, colour)", "it does not take ['colour']"),
        ("Conversation.answer()", "it now needs"),
    ],
)
def test_a_broken_name_is_found(line, why):
    assert fault(import_module("greenroom.teams"), line).startswith(why)


def test_a_missing_command_option_route_or_field_is_found(capsys):
    assert missing_options("dance", capsys) == ["dance"]
    assert missing_options("fork --turn --colour", capsys) == ["--colour"]
    assert missing_fields("PUT /health") == ["/health"]
    assert missing_fields("POST /conversations/{id}/fork to colour") == ["colour"]
