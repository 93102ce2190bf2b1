"""A factory's tools share what is derived from their signatures, and nothing else."""

from functools import partial
from typing import Annotated, Literal

from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken


def closure(tenant, kind=str, default="x"):
    async def find(order: Annotated[kind, "Which"] = default, lines: list[int] | None = None) -> str:
        return f"{tenant} {order}"

    return find


class Desk:
    def find(self, order: str, shop: str) -> str:
        return order


def properties(function):
    return FunctionTool(function, "").schema["parameters"]["properties"]


async def test_new_closures_methods_and_partials_build_no_new_model():
    for make in closure, lambda _: Desk().find, lambda name: partial(Desk().find, shop=name):
        assert FunctionTool(make("ann"), "").args_type() is FunctionTool(make("bob"), "").args_type()
    tools = [FunctionTool(closure(name), "") for name in ("ann", "bob")]
    assert [await tool.run_json({}, CancellationToken()) for tool in tools] == ["ann x", "bob x"]


def test_one_code_with_another_signature_has_another_schema():
    for default in 1, True, 1.0, "ann", ["ann"], ["bob"]:
        assert repr(properties(closure("", object, default))["order"]["default"]) == repr(default)
    for names in ("ann", "bob"), ("cy", "di"):
        assert properties(closure("", Literal[names], names[0]))["order"]["enum"] == list(names)
    bound = [Desk().find, partial(Desk().find, "1"), partial(Desk().find, shop="1")]
    assert [list(properties(each)) for each in bound] == [["order", "shop"], ["shop"], ["order"]]


def test_an_edit_to_one_tools_schema_reaches_no_other():
    properties(closure("ann"))["order"]["enum"] = ["ann's order"]
    assert "enum" not in properties(closure("bob"))["order"]
