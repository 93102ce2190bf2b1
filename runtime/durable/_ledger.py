"""What durable actors need of a store. `greenroom.state` provides it on SQLite and on PostgreSQL.

An actor is named by its address throughout. A write waits out an outage for the store's stated time.
"""

from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from ._history import MessageHistory
from ._letters import Letter

STARTED, AT_ONCE = -1.0, 0.0
"""Due times that put a half-handled letter ahead of other mail, and that ahead of timers."""


class Mail(NamedTuple):
    """A letter that waits in the store, under a name that is unique for its recipient."""

    actor: str
    name: str
    letter: str
    due: float
    started: bool
    sender: str | None
    data: bytes


class MailChange(NamedTuple):
    """Put `mail` under a name or, if it is None, remove what is there."""

    actor: str
    name: str
    mail: Mail | None
    if_letter: str | None = None
    """Only if this letter is there still, and has not been replaced."""


class Commit(NamedTuple):
    letter: str
    sender: str | None
    parts: Mapping[str, bytes]
    mail: Sequence[MailChange] = ()
    state: bytes | None = None


class Look(NamedTuple):
    """An actor just before a message."""

    epoch: int | None
    next_due: float | None
    history: MessageHistory


class Wait(NamedTuple):
    """A runtime wants an actor's lock, and meanwhile keeps others locked."""

    actor: str
    waiter: str
    blocks: Sequence[str]


class Claim(Protocol):
    """An epoch of an actor."""

    epoch: int
    state: bytes | None
    """As last committed."""
    last_was_barren: bool
    """Whether the epoch before this one committed nothing."""

    async def commit(self, commit: Commit) -> bool:
        """All or nothing, and refused unless this epoch is the latest.

        Raises `SerializationError` if the store can never hold it. After any other error, it may be stored.
        """

    async def erase(self, *, sent: bool) -> None:
        """Delete the actor and all its records, unless this epoch is over. It is over afterwards."""


class StepHost(Protocol):
    """The handler whose steps are recorded."""

    letter: Letter
    history: MessageHistory

    async def flush(self) -> None: ...

    def check(self) -> None:
        """Raise if the handler may not go on."""

    @property
    def is_cut_off(self) -> bool:
        """Whether it is being cancelled from outside."""

    def keep_publishes(self) -> None:
        """Record all that it has published so far, for steps that can't have anything attached."""

    def redo(self, item: Any) -> Awaitable[None]:
        """Do again what was attached to a step that has been read back."""


class Steps(Protocol):
    """Records the model calls, tool calls, requests and `step`s of one handler, or reads them back."""

    recorder: Any
    earlier_keys: set[str]
    """The idempotency keys of the effects that earlier tries started."""

    def recording(self, agent: object) -> AbstractAsyncContextManager[None]:
        """The block of the handler. Its steps have all ended by the time that this exits."""

    def callback(self, request: str, number: int) -> AbstractAsyncContextManager[None]:
        """The block of a call that has come back by way of a request. No step returns while it runs."""

    def attach(self, item: Any) -> None:
        """Keep plain data with the running step, and with those around it."""

    def note_request(self, request: str, effect_key: str | None) -> None:
        """The step with this key, or the running one, sends a request."""

    def is_in_step(self) -> bool: ...

    def is_running(self) -> bool:
        """Whether the running code is the handler's: not a callee's, nor a task that it left."""

    def next_key(self) -> str | None:
        """Take a place among steps that are known by position. None if they are not."""


class Ledger(Protocol):
    @property
    def is_closed(self) -> bool: ...

    # Actors

    async def claim(self, actor: str) -> Claim:
        """Begin a new epoch of an actor, which fences all earlier ones."""

    async def epochs(self, actors: Sequence[str]) -> dict[str, int]: ...

    async def state(self, actor: str) -> bytes | None: ...

    async def states(self) -> dict[str, bytes]:
        """The committed state of every actor that has one."""

    # Records

    async def look(self, actor: str, letter: str) -> Look: ...

    async def read(self, parts: Sequence[tuple[str, str, str]]) -> dict[tuple[str, str, str], bytes]:
        """Those that exist, of parts that are each named by actor, letter and part."""

    async def put(self, actor: str, letter: str, part: str, data: bytes, sender: str | None = None) -> None:
        """Write one part, whoever owns the actor."""

    async def dead_letters(self, limit: int, actor: str | None = None) -> list[tuple[str, float, bytes]]:
        """The letter, time and data of the latest parts named `dead`, oldest first."""

    async def prune(self, retention: float, dead_letters: int, before: float | None = None) -> None:
        """Delete records that are older, by `retention` seconds, than `before` and all half-handled mail.

        So many of the latest dead letters are kept, with their steps.
        """

    def steps(self, host: StepHost) -> Steps: ...

    # Mail and timers

    async def post(self, changes: Sequence[MailChange]) -> None:
        """Make the changes together, whoever owns the actors."""

    async def mail(self, actor: str, until: float, limit: int) -> list[Mail]:
        """What is due by then, in the order in which to handle it."""

    async def started(self, actor: str) -> list[str]:
        """The letters that the actor has half handled."""

    async def next_due(self, types: Sequence[str]) -> dict[str, float]:
        """For each of these first halves of an address that has mail, when the first is due."""

    async def due(
        self, type: str, until: float, after: tuple[float, int], limit: int
    ) -> list[tuple[str, float, int]]:
        """The actor, due time and number of each piece of mail, in order of the last two."""

    # Locks, for processes that share a store without NATS

    async def lock(self, actor: str, *, unasked: bool = False) -> bool:
        """Take it if it is free. With `unasked`, not from a holder that may be coming back from an outage."""

    async def unlock(self, actor: str) -> None: ...

    async def note_waits(self, waits: Sequence[Wait], seconds: float) -> None:
        """Add or renew waits, which lapse after so long."""

    async def end_wait(self, actor: str, waiter: str) -> None: ...

    async def waits(self) -> list[Wait]:
        """Oldest first."""

    # A cluster's subscriptions

    async def subscribe(self, pattern: str, agent_type: str) -> None:
        """A pattern is a topic type, or a prefix of one followed by `*`."""

    async def unsubscribe(self, pattern: str, agent_type: str) -> None: ...

    async def subscribers(self, topic_type: str) -> list[tuple[str, str]]:
        """The pattern and the agent type of each subscription that matches."""


class ClusterStore(Protocol):
    async def ledger(self) -> Ledger:
        """Raises if the store cannot be shared between machines."""
