"""The ways into a cluster: requests, publishes and timers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from secrets import token_hex
from typing import Any

import anyio

from .._cancellation import CancellationToken
from .._errors import RuntimeStoppedError
from .._ids import AgentId, TopicId
from .._schedules import When
from .._traffic import Traffic
from .._turns import current_handler
from ..durable._attempt import Handler
from ..durable._engine import Outbox
from ..durable._ledger import MailChange
from ..durable._letters import Letter, Verb, address_of, derived_id, digest_of, published, text_of
from ..durable._records import CANCELLED, encode_error, result_of
from ..serialization._codec import Codec, encode_value
from ._post import Post
from ._tasks import Tasks, retry_forever
from ._waits import trace

MAX_ADDRESS = 2_000  # a line of the NATS protocol holds 4,096 bytes, and a key of an index about 2,700


class Sender:
    """Sends for a `NatsRuntime`, while that is open. It is the engine's `Transport`."""

    mail_is_in_store = False

    def __init__(
        self,
        codec: Codec,
        traffic: Traffic,
        request_timeout: float,
        on_timers: Callable[[Sequence[MailChange]], None],
    ) -> None:
        self.codec = codec
        self._traffic = traffic
        self.background = Tasks()
        self._request_timeout = request_timeout
        self._on_timers = on_timers
        self.writes = Tasks()
        self._waits: set[anyio.CancelScope] = set()
        self._open_post: Post | None = None

    @property
    def post(self) -> Post:
        if self._open_post is None:
            raise RuntimeStoppedError("The runtime is not open: use `async with NatsRuntime(...)`")
        return self._open_post

    def open(self, post: Post) -> None:
        self._open_post = post

    async def ask(
        self,
        verb: Verb,
        message: Any,
        recipient: AgentId,
        sender: AgentId | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
        key: str | None = None,
    ) -> Any:
        """`key` is that of the step which the request is."""
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        post, handler, to = self.post, self.handler(), checked_address(recipient)
        message_id, position = key if message_id is None else message_id, handler and handler.next_id()
        id = derived_id(position or text_of(message_id) or token_hex(16), to)
        body, chain = encode_value(self.codec, message), handler.chain(id) if handler else ()
        letter = Letter(id, to, body, verb, text_of(message_id), text_of(sender), None, post.id, chain)
        if not position:  # or it is what release 0.1.0 may have sent already
            attempt = "" if letter.reenters else token_hex(16)
            letter = letter._replace(format=2, attempt=attempt, digest=digest_of(message_id, body))
        timeout = self._request_timeout if timeout is None else timeout
        late = TimeoutError(f"{recipient} did not reply within {timeout} s")
        with self._waiting(timeout, late) as deadline:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if handler:
                await handler.prepare(id, key)
            try:
                with post.request(letter) as inbox:
                    while isinstance(item := await inbox.get(), Letter):
                        if handler:
                            await post.reply(item, await handler.answer(id, item))
            except BaseException:
                if self._open_post and not (handler and handler.attempt.interruption):
                    try:
                        if deadline.cancel_called:
                            with anyio.CancelScope(shield=True):
                                late.args = (f"{late}{await trace(post.broker, recipient)}",)
                    finally:
                        post.give_up(letter, encode_error(late) if deadline.cancel_called else CANCELLED)
                raise
        return result_of(self.codec, item)

    @contextmanager
    def _waiting(self, timeout: float | None, late: TimeoutError) -> Iterator[anyio.CancelScope]:
        """A wait on the cluster, which the timeout or `close` ends."""
        with anyio.move_on_after(timeout) as scope:
            self._waits.add(scope)
            try:
                yield scope
            finally:
                self._waits.remove(scope)
        if scope.cancelled_caught:
            raise (
                late
                if self._open_post
                else RuntimeStoppedError("The runtime closed. The message may yet arrive.")
            )

    def close(self) -> None:
        self._open_post = None
        for scope in self._waits:
            scope.cancel()

    async def publish(
        self,
        message: Any,
        topic_id: TopicId,
        sender: AgentId | None,
        cancellation_token: CancellationToken | None,
        message_id: str | None,
        key: str | None = None,
    ) -> None:
        """From outside a handler's own code."""
        cancellable = cancellation_token.scope() if cancellation_token else nullcontext()
        late = TimeoutError(f"A publish to {topic_id} was not stored within {self._request_timeout} s")
        with cancellable, self._waiting(self._request_timeout, late):
            id = key or token_hex(16)
            letters = await self._letters(message, topic_id, sender, message_id, id)
            if not letters:
                self._traffic.note_unheard(message, topic_id)
            await self.post.send_all(letters)

    async def hold_publish(
        self,
        outbox: Outbox,
        message: Any,
        topic: TopicId,
        sender: AgentId | None,
        message_id: str | None,
        id: str,
    ) -> None:
        letters = await self._letters(message, topic, sender, message_id, id)
        if not letters:
            outbox.actions.append(lambda: self._traffic.note_unheard(message, topic))
        outbox.letters.update((letter.id, letter) for letter in letters)

    async def _letters(
        self, message: Any, topic: TopicId, sender: AgentId | None, message_id: str | None, id: str
    ) -> list[Letter]:
        post, body = self.post, encode_value(self.codec, message)
        recipients = [
            (pattern, recipient)
            for pattern, name in await retry_forever(post.ledger.subscribers, topic.type)
            if (recipient := AgentId(name, topic.source)) != sender and checked_address(recipient)
        ]
        return published(body, topic, recipients, sender, message_id, id)

    def timer_in_memory(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        """All timers are stored."""

    def notice(self, changes: Sequence[MailChange]) -> None:
        self._on_timers(changes)

    def in_background(self, work: Callable[[], Any]) -> None:
        self.writes.start(work())

    def handler(self) -> Handler | None:
        """The handler of this runtime that the running code is part of."""
        handler: Handler | None = current_handler.get()
        return handler if handler and handler.is_open and handler.attempt.engine.transport is self else None


def checked_address(id: AgentId) -> str:
    address = address_of(id)
    if len(address) > MAX_ADDRESS:
        raise ValueError(f"The id {str(id)[:40]!r}... is over {MAX_ADDRESS:,} bytes when percent-encoded")
    return address
