"""How hints travel without NATS: by Unix datagrams beside SQLite, and by `NOTIFY` on PostgreSQL.

The workers of one open store share its channel, and hear each other directly.
"""

import hashlib
import os
import socket
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from pathlib import Path

import anyio

from greenroom.runtime import detach
from greenroom.runtime._internal import current_loop, logger
from greenroom.runtime.durable._internal import EVERYONE, new_id

_ID = 32  # characters, with which each payload names its recipient


def private_folder() -> Path | None:
    """Where this user's processes on this machine find each other, if they can do so unobserved."""
    with suppress(OSError):
        (folder := Path(tempfile.gettempdir(), f"greenroom-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    return None


class StoreChannel(ABC):
    """`Channel` gives the contract."""

    most_bytes: int

    def __init__(self) -> None:
        self._listeners: dict[str, Callable[[bytes], None]] = {}

    async def listen(self, worker: str, hear: Callable[[bytes], None]) -> None:
        self._listeners[worker] = hear
        await self._open()

    async def stop(self, worker: str) -> None:
        self._listeners.pop(worker, None)
        if not self._listeners:
            await self.close()

    def send(self, to: str, data: bytes, sender: str) -> None:
        for worker, hear in self._listeners.items():
            if worker != sender and to in (worker, EVERYONE):
                current_loop().call_later(partial(hear, data))
        if to not in self._listeners:
            self._broadcast(to.encode().ljust(_ID) + data)

    def _receive(self, payload: bytes) -> None:
        to = payload[:_ID].decode("latin-1").strip()
        for worker, hear in list(self._listeners.items()):
            if to in (worker, EVERYONE):
                hear(payload[_ID:])

    @abstractmethod
    async def _open(self) -> None:
        """Begin to hear other processes, unless it does already. A failure only loses hints."""

    @abstractmethod
    def _broadcast(self, payload: bytes) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """It may be opened again."""


class DatagramChannel(StoreChannel):
    """Each open store binds a socket in a folder that is named after the database's file."""

    most_bytes = 2_000  # macOS carries no more

    def __init__(self, database: Path) -> None:
        super().__init__()
        self._digest = hashlib.sha256(os.fsencode(database.resolve())).hexdigest()[:16]
        self._socket: socket.socket | None = None
        self._folder, self._name = "", new_id()[:12]

    async def _open(self) -> None:
        if self._socket is None and (private := private_folder()):
            own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            try:
                own.setblocking(False)
                os.makedirs(folder := os.path.join(private, self._digest), exist_ok=True)
                own.bind(os.path.join(folder, self._name))
            except OSError as error:
                own.close()
                logger.info("Other processes will be heard only by polling: %s", error)
            else:
                self._socket, self._folder = own, folder
                Context().run(detach, self._hear, own)

    async def _hear(self, own: socket.socket) -> None:
        with suppress(anyio.ClosedResourceError, OSError):
            while self._socket is own:
                await anyio.wait_readable(own)
                with suppress(BlockingIOError):
                    while self._socket is own:
                        self._receive(own.recv(2 * self.most_bytes))

    def _broadcast(self, payload: bytes) -> None:
        if self._socket is None:
            return
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name != self._name:
                    self._send_to(os.path.join(self._folder, name), self._socket, payload)

    def _send_to(self, path: str, own: socket.socket, payload: bytes) -> None:
        with suppress(OSError):  # such as a queue that is full
            try:
                own.sendto(payload, path)
            except ConnectionRefusedError:  # its process has died
                os.unlink(path)

    async def close(self) -> None:
        own, self._socket = self._socket, None
        if own is not None:
            anyio.notify_closing(own)
            own.close()
            with suppress(OSError):
                os.unlink(os.path.join(self._folder, self._name))
                os.rmdir(self._folder)
