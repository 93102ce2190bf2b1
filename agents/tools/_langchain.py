"""A LangChain tool as one of ours."""

from __future__ import annotations

import sys
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import BaseModel, ConfigDict, SecretStr

from greenroom.runtime import CancellationToken, call_function, needs_extra
from greenroom.state import Component, ConfigError
from greenroom.state._internal import find, name_of, need_trust

from ..models import ParametersSchema, ToolSchema
from ._base import BaseTool
from ._errors import ToolError

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool as LangChainTool


class _Arguments(BaseModel):
    """Any arguments: LangChain validates them, and a validator must not run twice."""

    model_config = ConfigDict(defer_build=True, extra="allow")


class _Config(BaseModel, defer_build=True):
    langchain_tool: str
    """The name of a tool, or of a class that `settings` are for."""
    settings: dict[str, Any] | None = None
    needs_approval: bool = False
    approval_timeout: float | timedelta | None = None
    at_most_once: bool = False


class LangChainToolAdapter(BaseTool[BaseModel, Any], Component[_Config]):
    """Runs a LangChain tool. One that is not async runs in a thread; an async one needs asyncio.

    It can be dumped as a config if the tool is a `@tool` at the top of a module, or an instance of a class
    there whose settings are text and numbers.
    """

    component_config_schema = _Config

    def __init__(self, langchain_tool: LangChainTool) -> None:
        with needs_extra("langchain"):
            from langchain_core import tools
            from langchain_core.utils.function_calling import convert_to_openai_function
        if not isinstance(langchain_tool, tools.BaseTool):
            raise TypeError(f"Expected a LangChain tool, not {type(langchain_tool).__name__}")
        super().__init__(_Arguments, object, langchain_tool.name, langchain_tool.description)
        self._langchain_tool = langchain_tool
        parameters = convert_to_openai_function(langchain_tool).get("parameters", {})
        self.__json_schema = {"type": "object", "properties": {}, **parameters}

    @property
    def schema(self) -> ToolSchema:
        parameters = cast(ParametersSchema, self.__json_schema)
        return ToolSchema(name=self.name, description=self.description, parameters=parameters, strict=False)

    def _greenroom_arguments_title(self) -> str:
        return str(getattr(self._langchain_tool.args_schema, "__name__", ""))

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> Any:
        from langchain_core.tools import ToolException

        tool, arguments = self._langchain_tool, args.model_dump()
        if not isinstance(tool.args_schema, dict):  # an injected argument is not the model's to give
            shown = self.__json_schema["properties"]
            arguments = {name: value for name, value in arguments.items() if name in shown}
        try:
            with cancellation_token.scope():
                return await call_function(partial(tool.arun if _is_async(tool) else tool.run, arguments))
        except ToolException as error:  # LangChain's own class for text that is meant for the model
            raise ToolError(str(error)) from error

    def _to_config(self) -> _Config:
        tool = self._langchain_tool
        name, settings = _by_name(tool) or _by_class(tool)
        if callable(self.needs_approval):
            raise ConfigError("this config can't hold a function, so set it after loading", "needs_approval")
        return _Config(
            langchain_tool=name,
            settings=settings,
            needs_approval=self.needs_approval,
            approval_timeout=self.approval_timeout,
            at_most_once=self.at_most_once,
        )

    @classmethod
    def _from_config(cls, config: _Config) -> Self:
        need_trust(f"this would let the config call {config.langchain_tool!r}")
        found = find(config.langchain_tool)
        adapter = cls(found if config.settings is None else found(**config.settings))
        adapter.needs_approval, adapter.at_most_once = config.needs_approval, config.at_most_once
        adapter.approval_timeout = config.approval_timeout
        return adapter


def _is_async(tool: LangChainTool) -> bool:
    from langchain_core import tools

    if isinstance(tool, tools.StructuredTool | tools.Tool):
        return tool.coroutine is not None
    return type(tool)._arun is not tools.BaseTool._arun  # the method that LangChain has subclasses write


def _by_name(tool: LangChainTool) -> tuple[str, None] | None:
    """For a tool that is kept at the top of its function's module, as `@tool` leaves it."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    if module := sys.modules.get(getattr(function, "__module__", "")):
        for name, value in vars(module).items():
            if value is tool:
                return f"{module.__name__}.{name}", None
    return None


def _by_class(tool: LangChainTool) -> tuple[str, dict[str, Any]]:
    given = sorted(tool.model_fields_set)
    plain = all(isinstance(getattr(tool, field), str | int | float | SecretStr | None) for field in given)
    if not (plain and (name := name_of(type(tool)))):
        raise ConfigError(
            f"a config cannot name the tool {tool.name!r}: define it with @tool at the top of a module, "
            "or as a class there whose settings are text and numbers",
            "langchain_tool",
        )
    return name, tool.model_dump(mode="json", include=set(given), by_alias=True)
