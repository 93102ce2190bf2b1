"""Tools behind an actor, for programs that are written on the runtime with no chat agents."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from greenroom.runtime import (
    AgentId,
    AgentRuntime,
    BaseAgent,
    CancellationToken,
    MessageContext,
    RoutedAgent,
    message_handler,
)
from greenroom.state import ConversationError, Scope

from .._parallel import run_parallel
from ..models import (
    AssistantMessage,
    ChatCompletionClient,
    FunctionCall,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    LLMMessage,
    ToolSchema,
)
from ._base import Tool
from ._errors import report
from ._workbench import refuse_call


class ToolException(Exception):
    """A call that gave no result. `content` is what to tell the model."""

    def __init__(self, call_id: str, content: str, name: str) -> None:
        super().__init__(call_id, content, name)
        self.call_id, self.content, self.name = call_id, content, name

    def __str__(self) -> str:
        return self.content


class ToolNotFoundException(ToolException):
    """The agent has no tool of that name."""


class InvalidToolArgumentsException(ToolException):
    """The arguments are not JSON."""


class ToolExecutionException(ToolException):
    """The tool refused its arguments, or failed."""


class ToolAgent(RoutedAgent):
    """Answers a `FunctionCall` with its result, or raises a `ToolException`. Calls run at once."""

    max_concurrency = None
    _joins_turn = True

    def __init__(self, description: str, tools: list[Tool]) -> None:
        super().__init__(description)
        self._tools = tools

    @property
    def tools(self) -> list[Tool]:
        return self._tools

    @message_handler
    async def handle_function_call(
        self, message: FunctionCall, ctx: MessageContext
    ) -> FunctionExecutionResult:
        id, name = message.id, message.name
        tool = next((tool for tool in self._tools if tool.name == name), None)
        if tool is None:
            earlier = await refuse_call(name, _parsed(message), f"Error: Tool not found: {name}")
            if earlier.is_error:
                raise ToolNotFoundException(id, earlier.to_text(), name)
            return FunctionExecutionResult(
                content=earlier.to_text("<image>"), name=name, call_id=id, is_error=False
            )
        try:
            arguments = json.loads(message.arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            problem = f"Error: Invalid arguments: {message.arguments}"
            raise InvalidToolArgumentsException(id, problem, name) from error
        try:
            text = tool.return_value_as_string(await tool.run_json(arguments, ctx.cancellation_token, id))
        except ConversationError:
            raise
        except Exception as error:
            raise ToolExecutionException(id, f"Error: {report(name, error, tool)}", name) from error
        return FunctionExecutionResult(content=text, name=name, call_id=id, is_error=False)


def _parsed(call: FunctionCall) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(call.arguments)
    return None


async def tool_agent_caller_loop(
    caller: BaseAgent | AgentRuntime,
    tool_agent_id: AgentId,
    model_client: ChatCompletionClient,
    input_messages: Sequence[LLMMessage],
    tool_schema: Sequence[ToolSchema | Tool],
    cancellation_token: CancellationToken | None = None,
    caller_source: str = "assistant",
) -> list[LLMMessage]:
    """Ask the model and send its calls to a `ToolAgent`, until it answers in text. Gives the new messages."""

    async def send(call: FunctionCall) -> FunctionExecutionResult:
        result: FunctionExecutionResult
        try:
            result = await caller.send_message(call, tool_agent_id, cancellation_token=cancellation_token)
        except ToolException as error:
            result = FunctionExecutionResult(
                content=error.content, name=call.name, call_id=call.id, is_error=True
            )
        return result

    new: list[LLMMessage] = []
    while True:
        reply = await model_client.create(
            [*input_messages, *new], tools=tool_schema, cancellation_token=cancellation_token
        )
        new.append(AssistantMessage(content=reply.content, thought=reply.thought, source=caller_source))
        if isinstance(reply.content, str):
            return new
        results = await run_parallel(
            [(Scope.of_call(call.name, call.arguments), partial(send, call)) for call in reply.content]
        )
        new.append(FunctionExecutionResultMessage(content=results))
