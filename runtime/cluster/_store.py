"""What a cluster needs of a store. `greenroom.state` provides it on PostgreSQL."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from typing import Protocol

Parts = dict[str, bytes]
"""What is on record about one letter, by the name of each part."""

RECEIPT = "receipt"  # the letter was handled: its outcome and its publishes
CANCEL = "cancel"  # its caller has given up: the outcome that it is to have
DEAD = "dead"  # it failed with no caller to tell
BLOB = "blob"  # bytes that were too large for NATS


class Steps(Protocol):
    """A block in which model calls, tool calls and `step` are recorded, or read back."""

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...

    def next_key(self) -> str | None:
        """Take a place among the steps. It is the same each time that the handler runs, or else None."""


class Ledger(Protocol):
    """A cluster's durable half. A call that raises is made again, so each must be safe to repeat."""

    async def claim(self, actor: str) -> tuple[int, bytes | None]:
        """Begin a new epoch of an actor, which fences all earlier ones. Returns it, and the actor's state."""

    async def epochs(self, actors: Sequence[str]) -> dict[str, int]:
        """The latest epoch of each actor."""

    async def commit(
        self, actor: str, epoch: int, number: int, state: bytes | None, letter: str, parts: Parts
    ) -> bool:
        """Write `parts`, and `state` unless it is None, all or nothing.

        Refused unless `epoch` is the latest, and no commit with a higher `number` was made in it.
        """

    async def put(self, actor: str, letter: str, part: str, data: bytes) -> None:
        """Write one part, whoever owns the actor."""

    async def read(
        self, letters: Sequence[tuple[str, str]], part: str | None = None
    ) -> dict[tuple[str, str], Parts]:
        """All parts, or just one, of each `(actor, letter)` that has any."""

    async def states(self) -> dict[str, bytes]:
        """The committed state of every actor that has one."""

    async def dead_letters(self, limit: int) -> list[bytes]:
        """The latest parts named `dead`, oldest first."""

    async def prune(self, before: datetime, dead_letters: int) -> None:
        """Delete the parts that were written before a time, except for so many of the latest `dead` ones."""

    async def subscribe(self, pattern: str, agent_type: str) -> None:
        """A pattern is a topic type, or a prefix of one followed by `*`."""

    async def unsubscribe(self, pattern: str, agent_type: str) -> None: ...

    async def subscribers(self, topic_type: str) -> list[tuple[str, str]]:
        """The pattern and the agent type of each subscription that matches."""

    def steps(
        self,
        name: str,
        recorded: Mapping[str, bytes],
        note: Callable[[str, bytes], None],
        flush: Callable[[], Awaitable[None]],
    ) -> Steps:
        """Steps for one handler. They `note` parts that start with `name`, and `flush` to commit them."""


class ClusterStore(Protocol):
    async def ledger(self) -> Ledger:
        """Raises if the store cannot be shared between machines."""
