"""Base classes for chat agents."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext
from copy import deepcopy
from typing import Any, ClassVar, cast

from greenroom.runtime import CancellationToken, trace_invoke_agent_span
from greenroom.runtime._internal import implementer
from greenroom.state import BaseState, Scope

from ._protocols import ChatAgent, Response, Task, TaskResult, task_messages
from ._relay import Relay
from .messages import AnyMessage, BaseChatMessage, HandoffMessage, ModelClientStreamingChunkEvent
from .models import LLMMessage

Emit = Callable[[AnyMessage], Awaitable[None]]

_NO_STATE = {"type": "BaseState", "version": "1.0.0"}


class BaseChatAgent(ChatAgent):
    """For an agent of your own, write `produced_message_types`, `on_messages` and `on_reset`."""

    def __init__(self, name: str, description: str) -> None:
        if not name.isidentifier():
            raise ValueError(f"The agent name must be a valid Python identifier, not {name!r}.")
        self._name, self._description = name, description

    @property
    def name(self) -> str:
        return self._name

    @property
    def description(self) -> str:
        return self._description

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[AnyMessage | Response, None]:
        """Yield messages as they come, and the response last."""
        response = await self.on_messages(messages, cancellation_token)
        for message in response.inner_messages or ():
            yield message
        yield response

    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        messages, token = task_messages(task), cancellation_token or CancellationToken()
        with trace_invoke_agent_span(self.name, agent_description=self.description), token.scope():
            response = await self.on_messages(messages, token)
        shown = messages if output_task_messages else []
        return TaskResult(messages=[*shown, *(response.inner_messages or ()), response.chat_message])

    async def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        messages = task_messages(task)
        relay: Relay[AnyMessage | TaskResult] = Relay(cancellation_token)
        shown: list[AnyMessage] = []

        async def show(message: AnyMessage) -> None:
            if not isinstance(message, ModelClientStreamingChunkEvent):
                shown.append(message)
            await relay.send(message)

        async def work() -> TaskResult:
            for message in messages if output_task_messages else ():
                await show(message)
            await show((await take_turn(self, messages, relay.token, show)).chat_message)
            return TaskResult(messages=shown)

        async with aclosing(relay.stream(work)) as stream:
            async for item in stream:
                yield item

    async def on_pause(self, cancellation_token: CancellationToken) -> None:
        """Called when the team pauses, perhaps during this agent's turn."""

    async def on_resume(self, cancellation_token: CancellationToken) -> None:
        """Called when the team resumes."""

    async def save_state(self) -> Mapping[str, Any]:
        return _NO_STATE.copy()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        BaseState.read(state)

    async def close(self) -> None:
        """Release what the agent holds."""


class EmittingAgent(BaseChatAgent):
    """An agent written as one coroutine, `respond`, from which both `on_messages` and its stream follow."""

    _greenroom_responder: ClassVar[type["EmittingAgent"]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._greenroom_responder = implementer(cls, "respond")

    @abstractmethod
    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        """Take a turn, awaiting `emit` with each message on the way. Cancelling `token` cancels this call."""

    async def on_messages(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> Response:
        token = cancellation_token or CancellationToken()
        with token.scope():
            if _stream_of(self) is EmittingAgent.on_messages_stream:
                return await _respond(self, messages, token, _ignore)
            return await _read(self, self.on_messages_stream(messages, token), _ignore)

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[AnyMessage | Response, None]:
        relay: Relay[AnyMessage | Response] = Relay(cancellation_token)
        async with aclosing(
            relay.stream(lambda: _respond(self, messages, relay.token, relay.send))
        ) as stream:
            async for item in stream:
                yield item


async def take_turn(
    agent: ChatAgent, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
) -> Response:
    """Run any agent's turn, passing what it streams to `emit`."""
    stream = _stream_of(agent)
    with trace_invoke_agent_span(agent.name, agent_description=agent.description):
        if stream is EmittingAgent.on_messages_stream:
            return await _respond(cast(EmittingAgent, agent), messages, token, emit)
        if stream is not BaseChatAgent.on_messages_stream:
            return await _read(agent, agent.on_messages_stream(messages, token), emit)
        response = await agent.on_messages(messages, token)
        if not isinstance(response, Response):
            raise ValueError(f"The agent {agent.name} did not give a Response")
        for message in response.inner_messages or ():
            await emit(message)
        return response


def _respond(
    agent: EmittingAgent, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
) -> Awaitable[Response]:
    return agent._greenroom_responder.respond(agent, messages, token, emit)


def agent_scope(name: str) -> AbstractContextManager[None]:
    """Sets an agent's own steps apart from those of the code around it, which a deploy may add or drop."""
    return nullcontext() if Scope.lacks("agent scopes") else Scope.child(of=name)


def _stream_of(agent: ChatAgent) -> object:
    """The function behind `on_messages_stream`. Unless a user has replaced it, it can be bypassed."""
    return getattr(agent.on_messages_stream, "__func__", None)


async def _read(
    agent: ChatAgent, stream: AsyncGenerator[AnyMessage | Response, None], emit: Emit
) -> Response:
    response = None
    async with aclosing(stream):
        async for item in stream:
            if isinstance(item, Response):
                response = item
            else:
                await emit(item)
    if response is None:
        raise ValueError(f"The agent {agent.name} did not give a Response")
    return response


async def _ignore(message: AnyMessage) -> None:
    pass


def for_context(messages: Sequence[BaseChatMessage]) -> list[LLMMessage]:
    """What an agent's model is to see of them. Each agent gets its own copy of what a handoff brings."""
    heard: list[LLMMessage] = []
    for message in messages:
        if isinstance(message, HandoffMessage):
            heard += deepcopy(message.context)
        heard.append(message.to_model_message())
    return heard
