"""A connection to NATS that lasts until it is closed here.

nats-py reconnects after a network fault, but closes for good on most of a server's `-ERR` lines, such as
the one that follows a reload with a mistyped password. Then a new client takes over its subscriptions.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from .._support._extras import needs_extra
from .._support._logging import logger
from ._tasks import Tasks, retry_forever

with needs_extra("cluster"):
    import nats
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.aio.subscription import Subscription

PATIENCE = 2.0  # seconds for which one call to the server is waited for
_CHECK_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class _Listener:
    subject: str
    hear: Callable[[Msg], Awaitable[None]]
    subscription: Subscription | None = None


class Connection:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=PATIENCE)
        self.first_error: Exception | None = None
        """It names the cause of a failure to connect better than the last does."""
        self._urls = url.split(",")
        self._options = {"error_cb": self._on_error, "reconnect_time_wait": 0.25, **options}
        self._listeners: set[_Listener] = set()
        self._keeper = Tasks()

    async def open(self) -> None:
        await self._connect()
        self._keeper.start(self._keep_open())

    async def close(self) -> None:
        await self._keeper.cancel()
        await _close(self.client)

    @asynccontextmanager
    async def subscribed(self, subject: str, hear: Callable[[Msg], Awaitable[None]]) -> AsyncIterator[None]:
        """If the client is closed, hearing begins with the next."""
        self._listeners.add(listener := _Listener(subject, hear))
        try:
            await self._subscribe(listener)
            yield
        finally:
            self._listeners.remove(listener)
            await _unsubscribe(listener)

    async def _connect(self) -> None:
        client = Client()
        try:
            # With no buffer, a call fails while the server is away, instead of arriving late.
            await client.connect(self._urls, **self._options, max_reconnect_attempts=1, pending_size=0)
        except BaseException:
            await _close(client)
            raise
        client.options["max_reconnect_attempts"] = -1
        self.client, self.jetstream = client, client.jetstream(timeout=PATIENCE)
        for listener in list(self._listeners):
            await self._subscribe(listener)

    async def _subscribe(self, listener: _Listener) -> None:
        with suppress(nats.errors.ConnectionClosedError):
            listener.subscription = await self.client.subscribe(listener.subject, cb=listener.hear)
        if listener not in self._listeners:  # its block has ended meanwhile
            await _unsubscribe(listener)

    async def _keep_open(self) -> None:
        # Not `closed_cb`: that is the user's to set, and nats-py skips it if it closes while connecting.
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self.client.is_closed:
                logger.warning(
                    "NATS closed the connection, so it is opened again: %s", self.client.last_error
                )
                await retry_forever(self._connect)

    async def _on_error(self, error: Exception) -> None:
        self.first_error = self.first_error or error
        logger.info("NATS: %r", error)


async def _unsubscribe(listener: _Listener) -> None:
    if listener.subscription:
        with suppress(nats.errors.Error):
            await listener.subscription.unsubscribe()


async def _close(client: Client) -> None:
    with suppress(Exception):  # it was never open, or the server is away
        await asyncio.wait_for(client.close(), PATIENCE)
