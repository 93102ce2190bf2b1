"""Workbenches of a fixed list of tools."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from greenroom.runtime import CancellationToken
from greenroom.state import ConversationError, Snapshot, Snapshotted, StateError, snapshot_of, thaw

from .._overrides import never_wrapped
from ..messages import BaseMessage
from ..models import ToolSchema
from ._approval import NeedsApproval
from ._base import BaseTool
from ._errors import report
from ._pictures import pictured
from ._runner import TaskRunnerTool
from ._workbench import ToolOverride, ToolResult, Workbench, left_to_tools, result_of


class StaticWorkbench(Snapshotted, Workbench):
    """A tool's failure comes back as a result with `is_error` set. `prefix` goes before each name."""

    def __init__(
        self,
        tools: Sequence[BaseTool[Any, Any]],
        tool_overrides: Mapping[str, ToolOverride] | None = None,
        *,
        prefix: str = "",
        needs_approval: NeedsApproval = False,
    ) -> None:
        self._tools, self._tool_overrides = list(tools), dict(tool_overrides or {})
        self.__prefix = prefix
        if needs_approval is not False:
            self.needs_approval = needs_approval
        names = [self.__override(tool)["name"] for tool in self._tools]
        if len(set(names)) < len(names):
            raise ValueError(f"Tool names must be unique: {names}")
        self._greenroom_tools = dict(zip(names, self._tools, strict=True))
        # Most have none, and a snapshot is taken several times in each turn.
        self.__with_state = tuple(filter(_has_state, self._tools))

    @never_wrapped
    async def list_tools(self) -> list[ToolSchema]:
        return [tool.schema | self.__override(tool) for tool in self._tools]

    @left_to_tools
    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        tool = self._greenroom_tools.get(name)
        if tool is None:
            return result_of(name, [f"Tool {name} not found."], is_error=True)
        try:
            value = await tool.run_json(
                arguments or {}, cancellation_token or CancellationToken(), call_id=call_id
            )
            return _success(name, tool, value)
        except Exception as error:
            return _failure(name, error, tool)

    async def start(self) -> None:
        """There is nothing to start."""

    async def stop(self) -> None:
        """There is nothing to stop."""

    async def reset(self) -> None:
        """Reset the agents and teams among the tools. Any other tool keeps its state."""
        for tool in self._tools:
            if isinstance(tool, TaskRunnerTool):
                await tool.reset()

    async def snapshot(self) -> Snapshot:
        """The state of each tool that has one; empty if none has."""
        states = {}
        for tool in self.__with_state:
            state = (
                await snapshot_of(tool)
                if isinstance(tool, Snapshotted)
                else thaw(await tool.save_state_json())
            )
            if state:
                states[tool.name] = state
        return {"tools": states} if states else {}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        tools = {tool.name: tool for tool in self._tools}
        for name, saved in state.get("tools", {}).items():
            if name in tools:
                with StateError.at("tools", name):
                    await tools[name].load_state_json(saved)

    def _greenroom_tool_named(self, name: str) -> object:
        return self._greenroom_tools.get(name)

    def __override(self, tool: BaseTool[Any, Any]) -> Any:
        if (override := self._tool_overrides.get(tool.name)) is None:
            return {"name": self.__prefix + tool.name}
        fields = override.model_dump(exclude_none=True)
        return {**fields, "name": self.__prefix + fields.get("name", tool.name)}


class StaticStreamWorkbench(StaticWorkbench):
    @left_to_tools
    async def call_tool_stream(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        """What a streaming tool reports, then the `ToolResult`."""
        tool: Any = self._greenroom_tools.get(name)
        if not hasattr(tool, "run_json_stream"):
            yield await self.call_tool(name, arguments, cancellation_token, call_id)
            return
        held: list[Any] = []
        item = None
        try:
            stream = tool.run_json_stream(arguments or {}, cancellation_token or CancellationToken(), call_id)
            async with aclosing(stream):
                async for item in stream:
                    if held:
                        yield held.pop()
                    # Any item may prove to be the last, and so the result; but a message is shown at once.
                    if isinstance(item, BaseMessage):
                        yield item
                    else:
                        held.append(item)
            result = _success(name, tool, item)
        except Exception as error:
            result = _failure(name, error, tool)
        yield result


def _has_state(tool: BaseTool[Any, Any]) -> bool:
    saves = getattr(tool.save_state_json, "__func__", None)
    return saves is not BaseTool.save_state_json or hasattr(tool, "snapshot")


def _success(name: str, tool: BaseTool[Any, Any], value: Any) -> ToolResult:
    return result_of(name, pictured(value) or [tool.return_value_as_string(value)])


def _failure(name: str, error: Exception, tool: object = None) -> ToolResult:
    if isinstance(error, ConversationError):
        raise error
    return result_of(name, [report(name, error, tool)], is_error=True)
