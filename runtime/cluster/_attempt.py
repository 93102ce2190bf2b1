"""One try at a letter: its handler, and the calls that re-enter while that waits.

A try that is cut off is made again elsewhere, from the state before it. So that it does nothing twice:

- Its publishes wait for its commit.
- Its requests go at once, under ids made from its own id and their places among its steps. The recipient's
  receipt is their record.
- Its steps are committed as they end. So are the publishes so far, as a step that is read back makes none.
- A call that re-enters is committed before it runs, and the next try runs it again at the same request.
  Its caller may have committed since, and will not call a second time.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio

from .._context import MessageContext, MessageHandlerContext
from .._errors import OperationCancelled
from .._ids import AgentId, TopicId
from .._protocols import Agent
from ..serialization._codec import Codec, decode_value, encode_value
from ._letters import CANCELLED, Letter, derived_id, dump_letters, encode_error, load_letters
from ._post import Post
from ._store import Parts

_OUTBOX = "outbox"

current_handler: ContextVar[Handler | None] = ContextVar("greenroom.cluster.handler", default=None)


class Attempt:
    def __init__(
        self,
        post: Post,
        codec: Codec,
        agent: Agent,
        recorded: Parts,
        commit: Callable[[Parts], Awaitable[None]],
    ) -> None:
        self.post, self.codec, self.agent, self.recorded = post, codec, agent, recorded
        earlier = load_letters(recorded[_OUTBOX]) if _OUTBOX in recorded else []
        self.outbox = {letter.id: letter for letter in earlier}
        self.running: dict[str, Handler] = {}
        self.answered: dict[str, bytes] = {}  # the outcomes of the calls that re-entered
        self.abandoned = False
        """Set before the attempt is cancelled for a successor's sake, who will want its requests' replies."""
        self._commit = commit
        self._noted: Parts = {}
        self._publishes_noted = len(self.outbox)

    def note(self, part: str, data: bytes) -> None:
        self.recorded[part] = self._noted[part] = data

    async def flush(self) -> None:
        if self._noted:
            if len(self.outbox) > self._publishes_noted:
                self._publishes_noted = len(self.outbox)
                self.note(_OUTBOX, dump_letters(list(self.outbox.values())))
            parts, self._noted = self._noted, {}
            await self._commit(parts)


class Handler:
    """One call of an actor's handler."""

    def __init__(self, attempt: Attempt, letter: Letter) -> None:
        self.attempt, self.letter = attempt, letter
        self.is_open = True
        self.error: BaseException | None = None
        self._outcome = CANCELLED
        self._scope = anyio.CancelScope()
        self._context: MessageContext | None = None
        self._one_call = asyncio.Lock()
        self._steps = attempt.post.ledger.steps(letter.id, attempt.recorded, attempt.note, attempt.flush)

    async def run(self) -> bytes:
        """The handler's outcome."""
        self.attempt.running[self.letter.id] = self
        try:
            async with anyio.create_task_group() as group:  # for a task, and so a context, of its own
                group.start_soon(self._run)
        finally:
            del self.attempt.running[self.letter.id]
        await anyio.lowlevel.checkpoint_if_cancelled()  # a try that is abandoned has no outcome
        return self._outcome

    def cancel(self, outcome: bytes) -> None:
        if self.is_open:
            self._outcome = outcome
            self._scope.cancel()
            if self._context:
                self._context.cancellation_token.cancel()

    async def _run(self) -> None:
        current_handler.set(self)
        with self._scope, self._steps, MessageHandlerContext.populate_context(self.attempt.agent.id):
            try:
                self._outcome = encode_value(self.attempt.codec, await self._act())
            except (KeyboardInterrupt, SystemExit):
                raise
            except (asyncio.CancelledError, OperationCancelled) as error:  # it ends this message only
                self.error = error
                self.cancel(self._outcome)
            except BaseException as error:
                self.error, self._outcome = error, encode_error(error)
            finally:
                self.is_open = False

    async def _act(self) -> Any:
        letter, agent = self.letter, self.attempt.agent
        message = decode_value(self.attempt.codec, letter.body)
        match letter.verb:
            case "metadata":
                return dict(agent.metadata)
            case "save_state":
                return dict(await agent.save_state())
            case "load_state":
                return await agent.load_state(message)
        sender = AgentId.from_str(letter.sender) if letter.sender else None
        topic = TopicId.from_str(letter.topic) if letter.topic else None
        self._context = MessageContext(sender, topic, topic is None, None, letter.message_id or letter.id)
        return await agent.on_message(message, self._context)

    # What the handler sends

    def next_id(self) -> str | None:
        key = self._steps.next_key()
        return derived_id(self.letter.id, key) if key else None

    def chain(self, request: str) -> list[tuple[str, str]]:
        # Nobody waits for a cancelled handler, so what its clean-up sends re-enters none of its callers.
        return [*(() if self._scope.cancel_called else self.letter.chain), (self.letter.to, request)]

    async def prepare(self, request: str) -> None:
        """Before a request is sent: commit what led to it, and catch up with its earlier tries."""
        await self.attempt.flush()
        for data in self._calls_through(request):
            await self._answer(load_letters(data)[0])

    async def reenter(self, request: str, call: Letter) -> None:
        if call.id not in self.attempt.answered:
            self.attempt.note(f"call/{request}/{len(self._calls_through(request))}", dump_letters([call]))
            await self.attempt.flush()
        await self.attempt.post.reply(call, await self._answer(call))

    async def _answer(self, call: Letter) -> bytes:
        async with self._one_call:
            if call.id not in self.attempt.answered:
                self.attempt.answered[call.id] = await Handler(self.attempt, call).run()
        return self.attempt.answered[call.id]

    def _calls_through(self, request: str) -> list[bytes]:
        calls: list[bytes] = []
        while data := self.attempt.recorded.get(f"call/{request}/{len(calls)}"):
            calls.append(data)
        return calls
