"""NATS JetStream as mailboxes and as the election of each actor's owner.

The stream MAIL holds a subject for each actor. The work queue WAKE holds at most one token for each, and
whichever worker holds a token unacknowledged owns the actor. JetStream gives it to another when the
holder's heartbeats stop.

Invariant: while an actor has mail, WAKE holds its token or a job that will make one.

- A sender stores the mail, and then a token. If that is refused, a token existed after the mail did.
- Only a release job removes a token. It waits until the token is gone, and only then looks for mail. So
  either it sees the mail or the sender's token is accepted. The job is durable, so a crash cannot stop it.
- A sender that dies between its two writes was never told that it had sent. `sweep` mends that case.

Every call here is safe to repeat. Nothing here keeps two workers from both believing that they own an
actor: the epoch in the store does.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Self

from .._support._extras import needs_extra
from .._support._logging import logger
from ..durable._letters import derived_id, subject_token
from ._tasks import retry_forever

with needs_extra("cluster"):
    import nats
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.js.api import AckPolicy, RawStreamMsg
    from nats.js.errors import APIError, NotFoundError

PATIENCE = 2.0  # seconds for which one call to the server is waited for
_MAIL, _WAKE = "GREENROOM_MAIL", "GREENROOM_WAKE"
_STREAMS: dict[str, dict[str, Any]] = {
    _MAIL: {"subjects": ["greenroom.mail.*.*"]},
    _WAKE: {
        "subjects": ["greenroom.wake.*.*", "greenroom.release.*"],
        "retention": "workqueue",
        "max_msgs_per_subject": 1,
        "discard": "new",
        "discard_new_per_subject": True,
    },
}
_RELEASES = "releases"
_BATCH = 8
_NO_MESSAGE, _NOT_STORED = 10037, 10077  # JetStream's codes


@dataclass(frozen=True, slots=True)
class Token:
    """One delivery of an actor's token, or of a release job."""

    address: str
    sequence: int
    redelivered: bool  # an earlier holder went silent
    ack_subject: str
    data: bytes
    expires: float  # with no heartbeat, by this process's clock


class Broker:
    def __init__(self, client: Client, lease: float) -> None:
        self._client = client
        self._jetstream = client.jetstream(timeout=PATIENCE)
        self.lease = lease

    @classmethod
    async def connect(cls, url: str, lease: float, options: Mapping[str, Any]) -> Self:
        """Connect, or raise `ConnectionError`. Once connected, it reconnects for ever."""
        client, errors = Client(), list[Exception]()

        async def on_error(error: Exception) -> None:
            errors[:] = errors or [error]
            logger.info("NATS: %r", error)

        defaults = {"error_cb": on_error, "reconnect_time_wait": 0.25, "ping_interval": max(lease / 4, 1)}
        broker = cls(client, lease)
        try:
            # With no buffer, a call fails while the server is away, instead of arriving late.
            await client.connect(
                url.split(","), **{**defaults, **options}, max_reconnect_attempts=1, pending_size=0
            )
            client.options["max_reconnect_attempts"] = -1
            for name, config in _STREAMS.items():
                try:
                    await broker._jetstream.stream_info(name)
                except NotFoundError:
                    await broker._jetstream.add_stream(name=name, **config)
        except (nats.errors.Error, OSError) as error:
            await broker.close()
            no_jetstream = isinstance(error, APIError) and error.code is None  # nothing answered
            cause = "JetStream is not enabled" if no_jetstream else str([error, *errors][-1]) or "no reply"
            raise ConnectionError(f"Cannot use the NATS server: {cause}") from error
        return broker

    async def close(self) -> None:
        with suppress(Exception):  # it was never open, or the server is away
            await asyncio.wait_for(self._client.close(), PATIENCE)

    @property
    def max_bytes(self) -> int:
        return int(self._client.max_payload) // 2  # reading mail back encodes it as base64

    # Mail

    async def post(self, address: str, data: bytes) -> None:
        await retry_forever(self._jetstream.publish, f"greenroom.mail.{address}", data)
        await retry_forever(self._wake, address)

    async def next_mail(self, address: str, after: int) -> tuple[int, bytes] | None:
        found = await self._find(_MAIL, seq=after + 1, subject=f"greenroom.mail.{address}", next=True)
        return (found.seq or 0, found.data or b"") if found else None

    async def trim(self, address: str, through: int) -> None:
        await self._jetstream.purge_stream(_MAIL, subject=f"greenroom.mail.{address}", seq=through + 1)

    async def sweep(self) -> datetime:
        """Wake the actors that have mail and no token. Returns a time before which no mail is left."""
        now = datetime.now(UTC)
        mail = (await self._jetstream.stream_info(_MAIL, "greenroom.mail.>")).state
        tokens = (await self._jetstream.stream_info(_WAKE, "greenroom.wake.>")).state.subjects or {}
        for subject in mail.subjects or ():
            address = subject.removeprefix("greenroom.mail.")
            if f"greenroom.wake.{address}" not in tokens:
                await self._wake(address)
        oldest = await self._find(_MAIL, seq=1, subject="greenroom.mail.>", next=True)
        return min(now, oldest.time) if oldest and oldest.time else now

    # Tokens

    async def declare(self, agent_type: str | None) -> None:
        """Make the queue of a type's tokens, or with None that of release jobs. It outlives all workers."""
        subject = f"wake.{subject_token(agent_type)}.*" if agent_type else "release.*"
        await self._jetstream.add_consumer(
            _WAKE,
            durable_name=_queue(agent_type),
            filter_subject=f"greenroom.{subject}",
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=self.lease,
            max_ack_pending=-1,
            max_waiting=65_536,
        )

    async def is_declared(self, agent_type: str) -> bool:
        try:
            await self._jetstream.consumer_info(_WAKE, _queue(agent_type))
        except NotFoundError:
            return False
        return True

    async def pull(
        self, agent_type: str | None, take: Callable[[Token], None], wanted: Callable[[], bool]
    ) -> None:
        """Take from a queue for as long as that is `wanted`.

        One at a time, so that workers share it; in batches while there is a backlog, as after a failover.
        nats-py's `fetch` will not do: it may return what an earlier call asked for, with its lease half gone.
        """
        # A frozen worker is still given what it has asked for, so it asks for a short while only.
        wait, batch = min(self.lease / 4, 0.5), 1
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{_WAKE}.{_queue(agent_type)}"
        if not wanted():
            return
        reply_to, inbox = self._client.new_inbox(), asyncio.Queue[Msg]()
        async with self._subscribed(reply_to, inbox.put):
            while wanted():
                expires = monotonic() + self.lease
                ask = json.dumps({"batch": batch, "expires": int(wait * 1e9)}).encode()
                await self._client.publish(subject, ask, reply_to)
                for _ in range(batch):
                    async with asyncio.timeout(wait + PATIENCE):
                        message = await inbox.get()
                    if not message.reply:
                        if (message.headers or {}).get("Status") != "408":
                            raise ConnectionError(f"JetStream refused to deliver: {message.headers}")
                        batch = 1
                        break
                    address, about = message.subject.split(".", 2)[2], message.metadata
                    again = about.num_delivered > 1
                    batch = _BATCH if again or about.num_pending > 4 * _BATCH else 1
                    take(Token(address, about.sequence.stream, again, message.reply, message.data, expires))

    async def renew(self, token: Token) -> None:
        await self._client.publish(token.ack_subject, b"+WPI")

    async def release(self, token: Token) -> None:
        job = json.dumps([token.address, token.sequence, token.ack_subject]).encode()
        await self._add_once(f"greenroom.release.{token.sequence}", job)

    async def finish_release(self, job: Token) -> None:
        """Do a release job. If this fails, JetStream has it done again."""
        address, sequence, ack_subject = json.loads(job.data)
        await self._client.request(ack_subject, b"+ACK", PATIENCE)
        # The acknowledgement is confirmed before the token has left the stream.
        while await self._find(_WAKE, seq=sequence):
            if monotonic() > job.expires:
                return
            await self._client.publish(ack_subject, b"+ACK")
            await asyncio.sleep(0.02)
        if await self.next_mail(address, 0):
            await self._wake(address)
        await self._client.publish(job.ack_subject, b"+ACK")

    async def wake_for_store(self, address: str) -> None:
        """See to it that an actor has an owner, and that the owner looks in the store."""
        await self._add_once(f"greenroom.wake.{address}", b"due")

    async def _wake(self, address: str) -> None:
        await self._add_once(f"greenroom.wake.{address}", b"")

    async def _add_once(self, subject: str, data: bytes) -> None:
        try:
            await self._jetstream.publish(subject, data)
        except APIError as error:
            if error.err_code != _NOT_STORED or "per subject" not in (error.description or ""):
                raise

    async def _find(self, stream: str, **query: Any) -> RawStreamMsg | None:
        try:
            return await self._jetstream.get_msg(stream, **query)
        except NotFoundError as error:
            if error.err_code != _NO_MESSAGE:
                raise
            return None

    # Notices, which are not stored and may be lost

    async def notify(self, subject: str, data: bytes) -> None:
        with suppress(nats.errors.Error):
            await self._client.publish(f"greenroom.{subject}", data)

    def listening(
        self, subject: str, hear: Callable[[bytes], Awaitable[None]]
    ) -> AbstractAsyncContextManager[None]:
        async def on_message(message: Msg) -> None:
            await hear(message.data)

        return self._subscribed(f"greenroom.{subject}", on_message)

    @asynccontextmanager
    async def _subscribed(self, subject: str, hear: Callable[[Msg], Awaitable[None]]) -> AsyncIterator[None]:
        subscription = await self._client.subscribe(subject, cb=hear)
        try:
            yield
        finally:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()


def _queue(agent_type: str | None) -> str:
    return derived_id(agent_type) if agent_type else _RELEASES
