"""What a store needs of a database."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .._errors import StoreError
from ..journal._log import Append


class Database(ABC):
    """Each method raises `StoreError` when the database fails."""

    is_shared = False  # between machines

    @abstractmethod
    async def append(self, append: Append) -> bool:
        """Whether the journal stood where `append` expects. Cancelling the wait does not withdraw it."""

    @abstractmethod
    async def save_actor(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    async def settle(self, id: str) -> None:
        """Wait for a conversation's appends that are on their way."""

    @abstractmethod
    async def close(self) -> None: ...

    async def break_lock(self, id: str) -> None:
        raise StoreError("Only PostgreSQL can take a lock from a process that lives")

    @abstractmethod
    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        """Run a query, whose parameters are `$1`, `$2` and so on."""

    @abstractmethod
    async def delete(self, id: str) -> None: ...

    @abstractmethod
    async def lock(self, id: str) -> bool:
        """Take a conversation's lock, unless anyone has it. It dies with this process."""

    @abstractmethod
    async def unlock(self, id: str) -> None: ...


def schema(blob: str, id_type: str) -> str:
    return f"""
        CREATE TABLE IF NOT EXISTS greenroom_journals (
            id {id_type} PRIMARY KEY, length BIGINT NOT NULL, checksum BIGINT NOT NULL, label TEXT NOT NULL,
            status TEXT NOT NULL, turns BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL);
        CREATE TABLE IF NOT EXISTS greenroom_rows (
            id {id_type} NOT NULL, position BIGINT NOT NULL, data {blob} NOT NULL,
            PRIMARY KEY (id, position));
        CREATE TABLE IF NOT EXISTS greenroom_actors (key TEXT PRIMARY KEY, data {blob} NOT NULL);
    """


def lock_number(id: str) -> int:
    return int.from_bytes(hashlib.sha256(id.encode()).digest()[:8]) >> 2
