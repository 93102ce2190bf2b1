"""Hints over core NATS, on a connection that lasts until it is closed here.

nats-py reconnects after a network fault, but closes for good on most of a server's `-ERR` lines, such as
the one that follows a reload with a mistyped password. Then a new client takes over.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any

from .._support._extras import needs_extra
from .._support._logging import logger

with needs_extra("cluster"):
    import nats
    from nats.aio.client import Client
    from nats.aio.msg import Msg

PATIENCE = 2.0  # seconds for which one call to the server is waited for
_CHECK_SECONDS = 0.5
_MOST_UNSENT = 10_000


class NatsChannel:
    """A `Channel` for one worker."""

    most_bytes = 60_000  # well under any server's `max_payload`

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.client = Client()
        self._urls = url.split(",")
        self._options = {"error_cb": self._on_error, "reconnect_time_wait": 0.25, **options}
        self._first_error: Exception | None = None  # it names the cause of a failure better than the last
        self._listener: tuple[str, Callable[[bytes], None]] | None = None
        self._unsent: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue(_MOST_UNSENT)
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        try:
            await self._connect()
        except (nats.errors.Error, OSError) as error:
            cause = str(self._first_error or error) or "no reply"
            raise ConnectionError(f"Cannot use the NATS server: {cause}") from error
        self._tasks = [
            asyncio.create_task(each(), context=Context()) for each in (self._keep_open, self._carry)
        ]

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        if tasks:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._unsent.join(), PATIENCE)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await _close(self.client)

    async def listen(self, worker: str, hear: Callable[[bytes], None]) -> None:
        if self._listener is None:
            self._listener = worker, hear
            with suppress(nats.errors.Error, TimeoutError):  # then the next connection subscribes
                await self._subscribe()
                await self.client.flush(PATIENCE)  # type: ignore[arg-type]

    async def stop(self, worker: str) -> None:
        """`close` follows."""

    def send(self, to: str, data: bytes, sender: str) -> None:
        with suppress(asyncio.QueueFull):
            self._unsent.put_nowait((_subject(to), data))

    async def _carry(self) -> None:
        while True:
            hint = await self._unsent.get()
            with suppress(nats.errors.Error):
                await self.client.publish(*hint)
            self._unsent.task_done()

    async def _connect(self) -> None:
        client = Client()
        try:
            # With no buffer, a hint is dropped while the server is away, instead of arriving late.
            await client.connect(self._urls, **self._options, max_reconnect_attempts=1, pending_size=0)
        except BaseException:
            await _close(client)
            raise
        client.options["max_reconnect_attempts"] = -1
        self.client = client
        await self._subscribe()

    async def _subscribe(self) -> None:
        if self._listener:
            worker, hear = self._listener

            async def on_message(message: Msg) -> None:
                hear(message.data)

            for to in "", worker:
                await self.client.subscribe(_subject(to), cb=on_message)

    async def _keep_open(self) -> None:
        # Not `closed_cb`: that is the user's to set, and nats-py skips it if it closes while connecting.
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self.client.is_closed:
                logger.warning(
                    "NATS closed the connection, so it is opened again: %s", self.client.last_error
                )
                while self.client.is_closed:
                    with suppress(nats.errors.Error, OSError):
                        await self._connect()
                    await asyncio.sleep(_CHECK_SECONDS)

    async def _on_error(self, error: Exception) -> None:
        self._first_error = self._first_error or error
        logger.info("NATS: %r", error)


def _subject(worker: str) -> str:
    return f"greenroom.hints.{worker or 'all'}"


async def _close(client: Client) -> None:
    with suppress(Exception):  # it was never open, or the server is away
        await asyncio.wait_for(client.close(), PATIENCE)
