"""A team that speaks as one agent."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

import anyio

from greenroom.runtime import CancellationToken
from greenroom.state import Snapshot, Snapshotted, SocietyOfMindAgentState, StateError, snapshot_of, thaw

from ._call_log import CallNote, current_note, listed, pass_up, reminder
from ._chat_agent import Emit, EmittingAgent, for_context
from ._inference import ask_model
from ._protocols import Response, TaskResult, Team
from ._waits import gives_turn_up
from .context import ChatCompletionContext, UnboundedChatCompletionContext
from .messages import BaseChatMessage, HandoffMessage, TextMessage
from .models import ChatCompletionClient, SystemMessage, UserMessage


class SocietyOfMindAgent(Snapshotted, EmittingAgent, is_agent=True):
    """Runs `team`, has a model write the reply from what it said, and resets it.

    The team's messages are streamed, but they reach neither an outer team nor its termination condition.
    """

    DEFAULT_DESCRIPTION = "An agent that answers by consulting a team of its own."
    DEFAULT_INSTRUCTION = "You were given a request, and your team worked on it. This is what they said:"
    DEFAULT_RESPONSE_PROMPT = "Now answer the request in full, without mentioning that discussion."

    def __init__(
        self,
        name: str,
        team: Team,
        model_client: ChatCompletionClient,
        *,
        description: str = DEFAULT_DESCRIPTION,
        instruction: str = DEFAULT_INSTRUCTION,
        response_prompt: str = DEFAULT_RESPONSE_PROMPT,
        model_context: ChatCompletionContext | None = None,
    ) -> None:
        super().__init__(name, description)
        self._team, self._model_client = team, model_client
        self._instruction, self._response_prompt = instruction, response_prompt
        self._model_context = UnboundedChatCompletionContext() if model_context is None else model_context

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        return (TextMessage,)

    @property
    def model_context(self) -> ChatCompletionContext:
        """What the agent heard before this turn, which the team is given along with what is new."""
        return self._model_context

    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        is_in_charge, turn = current_note.get() is None, CallNote()
        try:
            with turn.around():
                return await self.__respond(messages, token, emit)
        except BaseException as error:
            # Its team has gone back to before the turn. Within another team, that one would remind it.
            if turn.inner and is_in_charge and gives_turn_up(error):
                with anyio.CancelScope(shield=True):
                    await self._model_context.add_message(reminder(listed(turn.inner)).to_model_message())
            raise
        finally:
            pass_up(turn.inner)

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        await self._team.reset()
        await self._model_context.clear()

    async def close(self) -> None:
        await self._team.close()

    async def snapshot(self) -> Snapshot:
        return {
            "type": "SocietyOfMindAgentState",
            "version": "1.0.0",
            "inner_team_state": await snapshot_of(self._team),
            "llm_context": await snapshot_of(self._model_context),
        }

    async def load_state(self, state: Mapping[str, Any]) -> None:
        async with self.__all_or_nothing():
            await self.__load(state)

    async def __respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        async with self.__all_or_nothing():
            reply = await self.__sum_up(await self.__consult(messages, token, emit), token)
            for each in for_context(messages):
                await self._model_context.add_message(each)
            await self._team.reset()
        return Response(chat_message=reply, inner_messages=[])

    async def __consult(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> list[BaseChatMessage]:
        task = list(messages)
        if earlier := await self._model_context.get_messages():
            # Only a handoff can carry model messages. This one passes the turn to nobody.
            text = "relevant previous messages"
            task.insert(0, HandoffMessage(content=text, source=self.name, target="", context=earlier))
        stream = self._team.run_stream(
            task=task or None, cancellation_token=token, output_task_messages=False
        )
        async with aclosing(stream):
            async for item in stream:
                if isinstance(item, TaskResult):
                    result = item
                else:
                    await emit(item)
        return [message for message in result.messages if isinstance(message, BaseChatMessage)]

    async def __sum_up(self, said: Sequence[BaseChatMessage], token: CancellationToken) -> TextMessage:
        if not said:
            return TextMessage(content="No response.", source=self.name)
        talk = [message.to_model_message() for message in said]
        prompt = [self.__direct(self._instruction), *talk, self.__direct(self._response_prompt)]
        result = await ask_model(self._model_client, prompt, source=self.name, cancellation_token=token)
        return TextMessage(content=str(result.content), source=self.name, models_usage=result.usage)

    def __direct(self, text: str) -> SystemMessage | UserMessage:
        if self._model_client.model_info.get("multiple_system_messages"):
            return SystemMessage(content=text)
        return UserMessage(content=text, source="user")

    @asynccontextmanager
    async def __all_or_nothing(self) -> AsyncIterator[None]:
        before = await SocietyOfMindAgent.snapshot(self)
        try:
            yield
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self.__load(thaw(before))
            raise

    async def __load(self, state: Mapping[str, Any]) -> None:
        saved = SocietyOfMindAgentState.read(state, "inner_team_state")
        with StateError.at("inner_team_state"):
            await self._team.load_state(saved.inner_team_state)
        with StateError.at("llm_context"):
            await self._model_context.load_state(saved.llm_context)
