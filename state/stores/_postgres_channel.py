"""Hints by `LISTEN` and `NOTIFY`, on one connection. Those of one moment share a transaction."""

import asyncio
from base64 import b64decode, b64encode
from contextlib import suppress
from contextvars import Context
from typing import Any

from greenroom.runtime._internal import callback_context

from .._errors import StoreError
from ._channels import StoreChannel
from ._postgres_server import Server, naming_errors

_REPLY_SECONDS = 10
_CHECK_SECONDS = 5  # between signs of life, without which a connection could be lost unnoticed
_RECONNECT_SECONDS = 0.5
_MOST_UNSENT = 10_000
# Two stores in one database, in different schemas, must not hear each other.
_SET_UP = """
    SELECT 'greenroom_' || 'greenroom_journals'::regclass::oid, set_config('synchronous_commit', 'off', false)
"""
_NOTIFY = "SELECT pg_notify($1, payload) FROM unnest($2::text[]) AS payload"


class NotifyChannel(StoreChannel):
    most_bytes = 5_900  # a payload is under 8,000 characters

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server
        self._task: asyncio.Task[None] | None = None
        self._unsent: list[str] = []
        self._news, self._has_tried = asyncio.Event(), asyncio.Event()

    async def _open(self) -> None:
        if self._task is None:
            self._has_tried.clear()
            self._task = asyncio.create_task(self._keep_open(), context=Context())
        await self._has_tried.wait()

    def _broadcast(self, payload: bytes) -> None:
        if self._task is not None and len(self._unsent) < _MOST_UNSENT:
            self._unsent.append(b64encode(payload).decode())
            self._news.set()

    async def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            self._news.set()
            await asyncio.wait([task], timeout=0.5)  # for what is unsent
            task.cancel()
            await asyncio.wait([task])

    async def _keep_open(self) -> None:
        own = asyncio.current_task()
        while self._task is own:
            try:
                with suppress(StoreError), naming_errors():
                    connection = await self._server.connect()
                    try:
                        await self._serve(connection, own)
                    finally:
                        connection.terminate()
            finally:
                self._has_tried.set()
            if self._task is own:
                self._unsent.clear()
                await asyncio.sleep(_RECONNECT_SECONDS)

    async def _serve(self, connection: Any, own: object) -> None:
        def hear(_: object, sender: int, name: str, payload: str) -> None:
            if sender != backend:
                with suppress(ValueError):
                    callback_context().run(self._receive, b64decode(payload))

        name = await connection.fetchval(_SET_UP, timeout=_REPLY_SECONDS)
        backend = await connection.fetchval("SELECT pg_backend_pid()", timeout=_REPLY_SECONDS)
        await connection.add_listener(name, hear)
        connection.add_termination_listener(lambda _: self._news.set())
        self._has_tried.set()
        while self._task is own or self._unsent:
            if not self._unsent:
                timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._news.set)
                await self._news.wait()
                timer.cancel()
            self._news.clear()
            unsent, self._unsent = self._unsent, []
            await connection.execute(_NOTIFY, name, unsent, timeout=_REPLY_SECONDS)
