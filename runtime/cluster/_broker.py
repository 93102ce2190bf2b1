"""NATS JetStream as mailboxes and as the election of each actor's owner.

The stream MAIL holds a subject for each actor. The work queue WAKE holds at most one token for each, and
whichever worker holds a token unacknowledged owns the actor. JetStream gives it to another when the
holder's heartbeats stop.

Invariant: while an actor has mail, WAKE holds its token or a job that will make one.

- A sender stores the mail, and then a token. If that is refused, a token existed after the mail did.
- A token is removed only once its release job is stored, so that a crash cannot stop that. The job waits
  until the token is gone, and then looks for mail: either it sees the mail or the sender's token is accepted.
- A sender that dies between its two writes was never told that it had sent. `sweep` mends that case.

Every call here is safe to repeat. Nothing here keeps two workers from both believing that they own an
actor: the epoch in the store does.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Self

from .._support._extras import needs_extra
from ..durable._letters import derived_id, subject_token
from ._connection import PATIENCE, Connection
from ._streams import MAIL, WAKE, declare_streams
from ._tasks import retry_forever

with needs_extra("cluster"):
    import nats
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.js import JetStreamContext
    from nats.js.api import AckPolicy, RawStreamMsg
    from nats.js.errors import APIError, NotFoundError

_SET_UP_SECONDS = 10.0  # a new stream or queue has a leader to elect
_RELEASES = "releases"
_BATCH = 8
_SUBJECTS_PAGE = 100_000  # as many as JetStream lists at once
_MOST_CALLS = 256  # at once. More would time out in the queue, and their retries would lengthen it
_ASK_SECONDS = 0.25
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
    def __init__(self, connection: Connection, lease: float) -> None:
        self._connection = connection
        self.lease = lease
        self._calls = asyncio.Semaphore(_MOST_CALLS)

    @classmethod
    async def connect(cls, url: str, lease: float, replicas: int | None, options: Mapping[str, Any]) -> Self:
        """Connect, or raise `ConnectionError`. Once connected, it reconnects for ever."""
        connection = Connection(url, {"ping_interval": max(lease / 4, 1), **options})
        try:
            await connection.open()
            await declare_streams(connection.client.jetstream(timeout=_SET_UP_SECONDS), replicas)
        except BaseException as error:
            await connection.close()
            if not isinstance(error, nats.errors.Error | OSError):
                raise
            no_jetstream = isinstance(error, APIError) and error.code is None  # nothing answered
            cause = "JetStream is not enabled" if no_jetstream else str(connection.first_error or error)
            raise ConnectionError(f"Cannot use the NATS server: {cause or 'no reply'}") from error
        return cls(connection, lease)

    async def close(self) -> None:
        await self._connection.close()

    @property
    def _client(self) -> Client:
        return self._connection.client

    @property
    def _jetstream(self) -> JetStreamContext:
        return self._connection.jetstream

    @property
    def max_bytes(self) -> int:
        return int(self._client.max_payload) // 2  # reading mail back encodes it as base64

    # Mail

    async def post(self, address: str, data: bytes) -> None:
        await retry_forever(self._add, f"greenroom.mail.{address}", data)
        await retry_forever(self._wake, address)

    async def next_mail(self, address: str, after: int) -> tuple[int, bytes] | None:
        found = await self._find(MAIL, seq=after + 1, subject=f"greenroom.mail.{address}", next=True)
        return (found.seq or 0, found.data or b"") if found else None

    async def trim(self, address: str, through: int) -> None:
        async with self._calls:
            await self._jetstream.purge_stream(MAIL, subject=f"greenroom.mail.{address}", seq=through + 1)

    async def erase(self, address: str, through: int) -> None:
        """Trim, and overwrite the bytes in the server's files. It syncs the disk for each parcel."""
        while (mail := await self.next_mail(address, 0)) and mail[0] <= through:
            async with self._calls:
                await self._jetstream.delete_msg(MAIL, mail[0])

    async def count_mailboxes(self) -> int:
        """How many actors have mail."""
        return int((await self._state(MAIL)).get("num_subjects", 0))

    async def mailboxes(self) -> set[str]:
        """The actors that have mail."""
        return await self._addresses(MAIL, "greenroom.mail.")

    async def sweep(self, on_mail: Callable[[str], None]) -> datetime:
        """Wake the actors that have mail and no token. Returns a time before which no mail is left."""
        now = datetime.now(UTC)
        with_mail = await self.mailboxes()
        for address in with_mail:
            on_mail(address)
        for address in with_mail - await self._addresses(WAKE, "greenroom.wake."):
            await self._wake(address)
        oldest = await self._find(MAIL, seq=1, subject="greenroom.mail.>", next=True)
        return min(now, oldest.time) if oldest and oldest.time else now

    async def _addresses(self, stream: str, prefix: str) -> set[str]:
        found, offset = set[str](), 0
        while True:
            page = (await self._state(stream, subjects_filter=f"{prefix}>", offset=offset)).get(
                "subjects", {}
            )
            size = len(found)
            found.update(subject.removeprefix(prefix) for subject in page)
            if len(page) < _SUBJECTS_PAGE or len(found) == size:
                return found
            offset += len(page)

    async def _state(self, stream: str, **query: Any) -> dict[str, Any]:
        """nats-py's `stream_info` has neither the count of subjects nor their later pages."""
        subject, data = f"$JS.API.STREAM.INFO.{stream}", json.dumps(query).encode()
        info = json.loads((await self._client.request(subject, data, _SET_UP_SECONDS)).data)
        if "error" in info:
            raise ConnectionError(f"JetStream did not describe {stream}: {info['error']}")
        return dict(info["state"])

    # Tokens

    async def declare(self, agent_type: str | None) -> None:
        """Make the queue of a type's tokens, or with None that of release jobs. It outlives all workers."""
        subject = f"wake.{subject_token(agent_type)}.*" if agent_type else "release.*"
        await self._client.jetstream(timeout=_SET_UP_SECONDS).add_consumer(
            WAKE,
            durable_name=_queue(agent_type),
            filter_subject=f"greenroom.{subject}",
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=self.lease,
            max_ack_pending=-1,
            max_waiting=65_536,
        )

    async def is_declared(self, agent_type: str) -> bool:
        try:
            await self._jetstream.consumer_info(WAKE, _queue(agent_type))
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
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{WAKE}.{_queue(agent_type)}"
        if not wanted():
            return
        reply_to, inbox = self._client.new_inbox(), asyncio.Queue[Msg]()
        async with self._connection.subscribed(reply_to, inbox.put):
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
        # The job does this too, but behind a queue of others the token would be delivered again first.
        await self._client.publish(token.ack_subject, b"+ACK")

    async def finish_release(self, job: Token) -> None:
        """Do a release job. If this fails, JetStream has it done again."""
        address, sequence, ack_subject = json.loads(job.data)
        async with self._calls:
            await self._client.request(ack_subject, b"+ACK", PATIENCE)
        # The acknowledgement is confirmed before the token has left the stream.
        while await self._find(WAKE, seq=sequence):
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

    async def _add(self, subject: str, data: bytes) -> None:
        async with self._calls:
            await self._jetstream.publish(subject, data)

    async def _add_once(self, subject: str, data: bytes) -> None:
        try:
            await self._add(subject, data)
        except APIError as error:
            if error.err_code != _NOT_STORED or "per subject" not in (error.description or ""):
                raise

    async def _find(self, stream: str, **query: Any) -> RawStreamMsg | None:
        try:
            async with self._calls:
                return await self._jetstream.get_msg(stream, **query)
        except NotFoundError as error:
            if error.err_code != _NO_MESSAGE:
                raise
            return None

    # Notices, which are not stored and may be lost

    async def notify(self, subject: str, data: bytes) -> None:
        with suppress(nats.errors.Error):
            await self._client.publish(f"greenroom.{subject}", data)

    async def ask_workers(self, subject: str, data: bytes) -> bytes:
        """The first answer, or nothing if none comes soon."""
        with suppress(nats.errors.Error):
            return (await self._client.request(f"greenroom.{subject}", data, _ASK_SECONDS)).data
        return b""

    async def keep_answering(self, subject: str, answer: Callable[[bytes], bytes | None]) -> None:
        async def on_message(message: Msg) -> None:
            if message.reply and (data := answer(message.data)):
                await message.respond(data)

        async with self._connection.subscribed(f"greenroom.{subject}", on_message):
            await asyncio.Event().wait()

    def listening(
        self, subject: str, hear: Callable[[bytes], Awaitable[None]]
    ) -> AbstractAsyncContextManager[None]:
        async def on_message(message: Msg) -> None:
            await hear(message.data)

        return self._connection.subscribed(f"greenroom.{subject}", on_message)


def _queue(agent_type: str | None) -> str:
    return derived_id(agent_type) if agent_type else _RELEASES
