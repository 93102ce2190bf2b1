"""What a journal needs of a store."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Append(NamedTuple):
    """Rows for a journal that still has `position` rows and the checksum `previous`, with its new summary."""

    id: str
    position: int
    previous: int
    length: int
    checksum: int
    rows: Sequence[bytes]
    label: str
    status: str
    turns: int
    updated: float


class AppendLog(Protocol):
    async def append(self, append: Append) -> bool:
        """Whether the journal stood where `append` expects. Cancelling the wait does not withdraw it."""
