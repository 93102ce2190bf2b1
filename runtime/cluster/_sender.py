"""The ways into a cluster: requests, publishes and timers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from secrets import token_hex
from typing import Any

import anyio

from .._cancellation import CancellationToken
from .._errors import RuntimeStoppedError
from .._ids import AgentId, TopicId
from .._supervision import DeadLetter, DeadLetterLog
from .._support._event_loop import threadsafe
from ..serialization._codec import Codec, encode_value
from ._attempt import Handler, current_handler
from ._letters import (
    CANCELLED,
    Letter,
    Verb,
    address_of,
    derived_id,
    encode_error,
    result_of,
)
from ._post import Post
from ._tasks import Tasks, retry_forever


class Sender:
    """Sends for a `NatsRuntime`, while that is open."""

    def __init__(self, codec: Codec, request_timeout: float, dead_letters: DeadLetterLog) -> None:
        self.codec = codec
        self.background = Tasks()
        self._request_timeout = request_timeout
        self._dead_letters = dead_letters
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
    ) -> Any:
        """A request with the `message_id` of an earlier one gets that one's outcome."""
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        post, handler, to = self.post, self.handler(), address_of(recipient)
        id = derived_id((handler and handler.next_id()) or _checked(message_id) or token_hex(16), to)
        body, chain = encode_value(self.codec, message), handler.chain(id) if handler else ()
        letter = Letter(id, to, body, verb, _checked(message_id), _text(sender), None, post.id, chain)
        timeout = self._request_timeout if timeout is None else timeout
        late = TimeoutError(f"{recipient} did not reply within {timeout} s")
        with self._waiting(timeout, late) as deadline:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if handler:
                await handler.prepare(id)
            try:
                with post.request(letter) as inbox:
                    while isinstance(item := await inbox.get(), Letter):
                        if handler:
                            await handler.reenter(id, item)
            except BaseException:
                if self._open_post and not (handler and handler.attempt.abandoned):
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
        if not isinstance(topic_id, TopicId):
            raise TypeError(f"A topic must be a TopicId, not {topic_id!r}")
        post, handler, body = self.post, self.handler(), encode_value(self.codec, message)
        id = key or (handler and handler.next_id()) or token_hex(16)
        details = _checked(message_id) or id, _text(sender), _checked(str(topic_id))
        cancellable = cancellation_token.scope() if cancellation_token else nullcontext()
        late = TimeoutError(f"A publish to {topic_id} was not stored within {self._request_timeout} s")
        with cancellable, self._waiting(None if handler else self._request_timeout, late):
            letters = [
                Letter(derived_id(id, pattern, name), address_of(recipient), body, "handle", *details)
                for pattern, name in await retry_forever(post.ledger.subscribers, topic_id.type)
                if (recipient := AgentId(name, topic_id.source)) != sender
            ]
            if handler and handler.is_open:
                handler.attempt.outbox.update((letter.id, letter) for letter in letters)
            else:
                await post.send_all(letters)

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, sender: AgentId | None
    ) -> CancellationToken:
        if not delay >= 0:
            raise ValueError(f"A delay must be 0 seconds or more, not {delay!r}")
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        post, timer = self.post, CancellationToken()
        letter = Letter(
            token_hex(16), address_of(recipient), encode_value(self.codec, message), sender=_text(sender)
        )

        async def fire() -> None:
            with anyio.CancelScope() as scope:
                timer.add_callback(threadsafe(scope.cancel))
                await anyio.sleep(delay)
                if error := await post.unknown(recipient.type):
                    self._dead_letters.add(DeadLetter(message, recipient, sender, error))
                else:
                    post.send(letter)

        self.background.start(fire())
        return timer

    def handler(self) -> Handler | None:
        """The handler of this runtime that the running code is part of."""
        handler = current_handler.get()
        return handler if handler and handler.is_open and handler.attempt.post is self.post else None


def _text(sender: AgentId | None) -> str | None:
    return _checked(str(sender)) if sender else None


def _checked(text: str | None) -> str | None:
    """Refuse now what could not be packed later, in a parcel that others share."""
    return None if text is None else str.encode(text).decode()
