"""The agent that stands in for a person."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import uuid4

from greenroom.runtime import CancellationToken, call_function, future_done, start_daemon
from greenroom.state import ConversationError, Step

from ._chat_agent import Emit, EmittingAgent
from ._protocols import Response
from ._waits import open_ended_wait
from .messages import BaseChatMessage, HandoffMessage, TextMessage, UserInputRequestedEvent

InputFunc = Callable[[str], str] | Callable[[str, CancellationToken | None], Awaitable[str]]

_request_id: ContextVar[str] = ContextVar("input_request_id")


class UserProxyAgent(EmittingAgent):
    """Gets its replies from `input_func`, which is sync `(prompt)` or async `(prompt, cancellation_token)`.

    With none it reads the console or, in a `Conversation`, ends the run with an ask.

    A handoff to it is answered with a handoff back. A console line that is typed after a prompt was cancelled
    answers its next prompt.
    """

    component_attributes = ("input_func",)

    class InputRequestContext:
        @staticmethod
        def request_id() -> str:
            """Inside an `input_func`, the `request_id` of the event that announced this call."""
            try:
                return _request_id.get()
            except LookupError:
                raise RuntimeError("request_id() works only inside a UserProxyAgent's input_func") from None

    def __init__(
        self, name: str, *, description: str = "A person.", input_func: InputFunc | None = None
    ) -> None:
        super().__init__(name, description)
        self.input_func = input_func
        self.__line: Future[str] | None = None

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        return (TextMessage, HandoffMessage)

    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        handoff = messages[-1] if messages and isinstance(messages[-1], HandoffMessage) else None
        if handoff and handoff.target != self.name:
            raise RuntimeError(f"Handoff message target does not match agent name: {handoff.target}")
        prompt = f"Handoff received from {handoff.source}. " if handoff else ""
        prompt += "Enter your response: "
        step = Step.begin("input", self.name, lambda: prompt)
        if step:
            step.calls(self.input_func)
            step.can_wait |= self.input_func is None
        request_id = await step.request_id() if step else str(uuid4())
        await emit(UserInputRequestedEvent(request_id=request_id, source=self.name))
        read = partial(self.__read, prompt, request_id, token)
        if step and self.input_func is None:
            read = partial(step.ask, "input", prompt, request_id)
        text = await (step.run(read, str, str) if step else read())
        if handoff:
            return Response(
                chat_message=HandoffMessage(content=text, target=handoff.source, source=self.name)
            )
        return Response(chat_message=TextMessage(content=text, source=self.name))

    async def _greenroom_is_private(self) -> bool:
        return type(self) is not UserProxyAgent  # it remembers nothing, though a subclass may

    async def on_reset(self, cancellation_token: CancellationToken | None = None) -> None:
        """A proxy keeps nothing."""

    async def __read(self, prompt: str, request_id: str, token: CancellationToken) -> str:
        restore = _request_id.set(request_id)
        try:
            with open_ended_wait(token):
                return await self.__call(prompt, token)
        except ConversationError:
            raise
        except Exception as error:
            raise RuntimeError(f"Failed to get user input: {error}") from error
        finally:
            _request_id.reset(restore)

    async def __call(self, prompt: str, token: CancellationToken) -> str:
        function: Any = self.input_func
        if function is None or function is input:
            return await self.__read_console(prompt)
        is_async = any(map(inspect.iscoroutinefunction, (function, function.__call__)))
        if is_async and len(inspect.signature(function).parameters) > 1:
            return await function(prompt, token)  # type: ignore[no-any-return]
        text: str = await call_function(partial(function, prompt))
        return text

    async def __read_console(self, prompt: str) -> str:
        # A read that was cancelled still waits, and will get the next line: take it over.
        if self.__line is None:
            self.__line = start_daemon(partial(input, prompt))
        else:
            print(prompt, end="", flush=True)
        await future_done(self.__line)
        line, self.__line = self.__line, None
        return line.result()
