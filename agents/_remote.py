"""A participant whose turns are taken in another process."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from greenroom.runtime import (
    AgentId,
    AgentRuntime,
    BaseAgent,
    CancellationToken,
    LocalRuntime,
    MessageContext,
)
from greenroom.runtime._internal import EffectKey, outside_turn
from greenroom.state import (
    BaseState,
    Scope,
    Snapshot,
    Snapshotted,
    Step,
    current_context,
    idempotency_key,
    snapshot_of,
    thaw,
)
from greenroom.state._internal import REMOTE_AGENT, in_context, is_hosted, load_snapshot, record

from ._call_log import CallNote, note_call
from ._chat_agent import BaseChatAgent, take_turn
from ._parts import make
from ._protocols import ChatAgent, Response
from .messages import (
    AnyMessage,
    BaseChatMessage,
    HandoffMessage,
    MessageFactory,
    TextMessage,
    ToolCallSummaryMessage,
)
from .tools._call import text_of
from .tools._errors import explain

if TYPE_CHECKING:
    from greenroom.state import RecordedStep

Factory = Callable[[], ChatAgent | Awaitable[ChatAgent]]


class RemoteAgent(Snapshotted, BaseChatAgent):
    """Stands in for the agent that some worker of `runtime` offers under `name`, with `RemoteAgent.host`.

    The state is kept here and sent with each turn, so a team saves, rolls back and forks it as any other.
    In a conversation its steps are recorded, here or on its worker. Tokens are not streamed.

    If either process dies, the turn goes on from its recorded steps, within the retention time. Give any
    `custom_message_types` to both sides.
    """

    def __init__(
        self,
        name: str,
        runtime: AgentRuntime,
        *,
        description: str = "An agent on another worker.",
        custom_message_types: Sequence[type[AnyMessage]] = (),
    ) -> None:
        super().__init__(name, description)
        self._runtime, self._key = runtime, uuid4().hex
        self._custom_types, self._factory = custom_message_types, _knowing(custom_message_types)
        self._state: Snapshot | None = None  # as the factory makes it

    @staticmethod
    async def host(
        runtime: AgentRuntime,
        name: str,
        factory: Factory,
        *,
        custom_message_types: Sequence[type[AnyMessage]] = (),
    ) -> None:
        """Take turns for every `RemoteAgent` of this name. `factory` makes an agent for each turn."""
        host = _SharedHost if _is_in_process(runtime) else _Host
        await host.register(runtime, _type_of(name), partial(host, factory, _knowing(custom_message_types)))

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        custom = (kind for kind in self._custom_types if issubclass(kind, BaseChatMessage))
        return (TextMessage, ToolCallSummaryMessage, HandoffMessage, *custom)

    async def on_messages(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> Response:
        step = Step.begin("step", self.name, lambda: [[each.source, each.to_text()] for each in messages])
        request: dict[str, Any] = {"state": self._state, "messages": [message.dump() for message in messages]}
        # A cluster's worker can't see the conversation.
        request |= {"is_hosted": is_hosted(), "context": current_context()}
        if not _is_in_process(self._runtime):
            turn = await self._take_afar(step, request, cancellation_token)
        elif step and (step.entry or Scope.lacks("agent scopes")):
            turn = await step.run(partial(self._ask, request, "shared", cancellation_token), thaw, dict)
        else:  # its steps are the conversation's own
            turn = await self._ask(request, "shared", cancellation_token)
        *inner, reply = map(self._factory.create, turn["messages"])
        if not isinstance(reply, BaseChatMessage):
            raise ValueError(f"The agent {self.name} did not reply with a chat message")
        self._state = turn["state"]
        return Response(chat_message=reply, inner_messages=inner)

    async def _ask(self, request: object, key: str, token: CancellationToken, id: str | None = None) -> Any:
        host = AgentId(_type_of(self.name), key)
        return await self._runtime.send_message(request, host, cancellation_token=token, message_id=id)

    async def _take_afar(self, step: Step | None, request: object, token: CancellationToken) -> Any:
        async def ask() -> Any:
            if Scope.lacks("message"):
                return await self._ask(request, key, token)
            notes[:], id = notes or [note_call(self.name, "")], EffectKey(idempotency_key())
            with outside_turn():  # the step is this call, and its id lets the worker carry on with it
                return await self._ask(request, key, token, id)

        # A cluster's actor takes one turn at a time, and is dropped when it idles.
        key = f"{step.recorder.policy.conversation}/{step.actor}" if step else self._key
        begun = step and step.entry and step.entry.effect_key
        notes = [note_call(self.name, "")] if begun else []
        if step and begun and not step.recorder.policy.resumable:  # the turn is being given up
            notes[0].inner += await self._calls_made(key, begun)
        turn = await record(step, ask, dict, dict)
        for note in notes:
            note.end(self._factory.create(turn["messages"][-1]).to_text())
        return turn

    async def _calls_made(self, key: str, message_id: str) -> list[CallNote]:
        """They are steps of the actor on its worker, and not of the conversation."""
        actor = await self._runtime.store.actors.read(AgentId(_type_of(self.name), key), limit=1)  # type: ignore[attr-defined]
        steps = [step for each in actor.messages if each.message_id == message_id for step in each.steps]
        return [_note_of(step) for step in steps if step.kind == "tool" and step.key]

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        self._state = None

    async def snapshot(self) -> Snapshot:
        """The state of the agent behind it, so that one can take the place of the other."""
        return await BaseChatAgent.save_state(self) if self._state is None else self._state

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._state = None if state == BaseState().model_dump() else thaw(state)


class _Host(BaseAgent):
    _why_no_waits = "only a team's own process can wait, and this is a RemoteAgent's worker"

    def __init__(self, factory: Factory, messages: MessageFactory) -> None:
        super().__init__("Takes the turns of a RemoteAgent")
        self._factory, self._messages = factory, messages

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> dict[str, Any]:
        heard: list[Any] = [self._messages.create(each) for each in message["messages"]]
        agent, release = await make(self._factory)
        try:
            if message["state"] is not None:
                await load_snapshot(agent, message["state"])
            with in_context(message.get("context"), message.get("is_hosted", False)):
                response = await take_turn(agent, heard, ctx.cancellation_token, _drop)
            said = [*(response.inner_messages or ()), response.chat_message]
            return {"state": await self._save(agent), "messages": [each.dump() for each in said]}
        finally:
            try:
                await agent.close()
            finally:
                await release()

    async def _save(self, agent: ChatAgent) -> Snapshot:
        state: Snapshot = thaw(await snapshot_of(agent))
        return state


class _SharedHost(_Host):
    """Takes all turns in a local runtime, which would keep an actor for each `RemoteAgent` for ever."""

    max_concurrency = None
    _joins_turn = True

    async def _save(self, agent: ChatAgent) -> Snapshot:
        """Nothing is encoded on the way, so a history's messages go to the next turn as they are."""
        return await snapshot_of(agent)


def _type_of(name: str) -> str:
    return REMOTE_AGENT + name


def _note_of(step: "RecordedStep") -> CallNote:
    note = CallNote(step.name, json.dumps(step.input, ensure_ascii=False))
    if step.status == "done":
        note.end(text_of(step.result))
    elif step.status == "failed" and step.error:
        note.end(explain(step.error, None), failed=True)
    return note


def _knowing(kinds: Sequence[type[AnyMessage]]) -> MessageFactory:
    factory = MessageFactory()
    for kind in kinds:
        factory.register(kind)
    return factory


async def _drop(message: AnyMessage) -> None:
    """What matters of the stream is in the response too."""


def _is_in_process(runtime: AgentRuntime) -> bool:
    return isinstance(runtime, LocalRuntime) and not runtime._actors.all_are_durable
