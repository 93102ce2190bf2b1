"""An agent or a team as a tool. Such a call is a scope, not a step: the calls inside it are the steps."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel, ConfigDict

from greenroom.runtime import CancellationToken, trace_tool_span
from greenroom.state import Scope, Snapshot, Snapshotted, snapshot_of, workflow
from greenroom.state._internal import CallQueue

from .._overrides import is_covered, never_wrapped
from .._protocols import ChatAgent, TaskResult, Team
from ..messages import AnyMessage, BaseChatMessage
from ._base import BaseStreamTool
from ._tool_call import ToolCall


class TaskRunnerToolArgs(BaseModel):
    model_config = ConfigDict(defer_build=True)

    task: str


class TaskRunnerTool(BaseStreamTool[TaskRunnerToolArgs, AnyMessage, TaskResult], Snapshotted):
    """Calls made at the same time take turns."""

    def __init__(
        self, runner: ChatAgent | Team, name: str, description: str, return_value_as_last_message: bool
    ) -> None:
        super().__init__(TaskRunnerToolArgs, TaskResult, name, description, strict=True)
        self._greenroom_runner, self.__last_only = runner, return_value_as_last_message
        self.__turns = CallQueue()

    @workflow
    async def run(self, args: TaskRunnerToolArgs, cancellation_token: CancellationToken) -> TaskResult:
        *_, result = [item async for item in self.run_stream(args, cancellation_token)]
        assert isinstance(result, TaskResult)
        return result

    async def run_stream(
        self, args: TaskRunnerToolArgs, cancellation_token: CancellationToken
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        async with self.__turns.take(self.__turns.suspensions):
            if not is_covered(self) and (self.needs_approval or not Scope.lacks("agent scopes")):
                call = ToolCall(self, args.model_dump())
                await call.start_scope()
                args = type(args).model_validate(call.arguments)
            stream = self._greenroom_runner.run_stream(task=args.task, cancellation_token=cancellation_token)
            async with aclosing(stream):
                async for item in stream:
                    yield item

    @never_wrapped
    async def run_json(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> Any:
        *_, result = [item async for item in self.run_json_stream(args, cancellation_token, call_id)]
        return result

    @never_wrapped
    async def run_json_stream(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> AsyncGenerator[Any, None]:
        with trace_tool_span(self.name, tool_description=self.description, tool_call_id=call_id):
            async with aclosing(
                self.run_stream(self._args_type.model_validate(args), cancellation_token)
            ) as stream:
                async for item in stream:
                    yield item

    def return_value_as_string(self, value: TaskResult) -> str:
        said = [message for message in value.messages if isinstance(message, BaseChatMessage)]
        if self.__last_only:
            return said[-1].to_model_text() if said else ""
        return "\n\n".join(f"{m.source}: {m.to_model_text()}" for m in said if m.source != "user")

    async def reset(self) -> None:
        runner = self._greenroom_runner
        await (runner.reset() if isinstance(runner, Team) else runner.on_reset(CancellationToken()))

    async def _greenroom_release(self) -> None:
        await self._greenroom_runner.close()

    async def snapshot(self) -> Snapshot:
        return await snapshot_of(self._greenroom_runner)

    async def save_state_json(self) -> Mapping[str, Any]:
        return await self._greenroom_runner.save_state()

    async def load_state_json(self, state: Mapping[str, Any]) -> None:
        await self._greenroom_runner.load_state(state)


class AgentTool(TaskRunnerTool):
    """Gives an agent a task, under the agent's name and description."""

    def __init__(self, agent: ChatAgent, return_value_as_last_message: bool = False) -> None:
        super().__init__(agent, agent.name, agent.description, return_value_as_last_message)


class TeamTool(TaskRunnerTool):
    """Gives a team a task."""

    def __init__(
        self, team: Team, name: str, description: str, return_value_as_last_message: bool = False
    ) -> None:
        super().__init__(team, name, description, return_value_as_last_message)
