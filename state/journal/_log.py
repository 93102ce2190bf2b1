"""What a journal needs of a store."""

import re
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
    overview: bytes
    owner: str
    team: str
    parent: str
    active: float
    """When its status last changed, or a request came. Indexes on `updated` would slow every commit."""


def team_of(label: str) -> str:
    """`greenroom run` labels a conversation with `module:factory`, and a service with the factory's name."""
    return label.rpartition(":")[2]


def host_type(team: str) -> str:
    """The type of the durable actors that hold the inboxes of a team's conversations."""
    return "hosted." + re.sub(r"[^\w.]", lambda odd: f"-{ord(odd[0]):x}-", team)


class AppendLog(Protocol):
    async def append(self, append: Append) -> bool:
        """Store the rows, or give False if the journal holds anything else from `position` on.

        It is safe to repeat, also with more rows: those that an earlier try stored are skipped. It raises
        `StoreError` once an outage has outlasted the store's timeout, and the rows may then be stored or not.
        `UnstorableError` comes at once, and stores nothing. Cancelling the wait does not withdraw the rows.
        """

    def holds(self, id: str) -> bool:
        """Whether this store is sure that it still has the conversation's lock. If not, ask `regain`."""

    async def regain(self, id: str) -> bool:
        """Wait until the lock is held again, or give False: someone took or broke it, and it stays lost.

        It raises `StoreError` if neither is known within the store's outage timeout.
        """
