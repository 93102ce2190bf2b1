"""What the engine needs of a store. `greenroom.state` provides it on SQLite and on PostgreSQL.

An **address** names an actor or a conversation. Its **inbox** is the mail that waits for it. Its **log** is
an actor's state with the records of its messages, or a conversation's journal. A **worker** may write to that
log only while it holds the address's **lease**.

The store is the only truth. **Hints** tell other workers to look at it sooner than their poll would.
Whatever returns a `Future` here waits out an outage for the store's stated time, and then fails.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from .._errors import UndeliverableException
from .._support._future import Future
from ._history import MessageHistory, Parts
from ._letters import Letter

if TYPE_CHECKING:
    from ._attempt import Attempt
    from ._labels import Index, Labels
    from ._pauses import Pause

FIRST, URGENT, STARTED, AT_ONCE, PARKED = -3.0, -2.0, -1.0, 0.0, 1e300
"""An inbox is sorted by when its mail is due. These are the times of mail that waits for no clock.

The marker of a pause comes first, then what is meant for a running handler, then a half-handled letter, and
then other mail. Parked mail wakes nobody.
"""

PAGE = 64
"""How much mail one look brings."""

EVERYONE = ""
"""In place of a worker's id, as the recipient of a hint."""


class LeaseLost(UndeliverableException):
    """The address has another holder by now, or the store lacks a commit that it had confirmed."""


class Mail(NamedTuple):
    """A letter that waits in an inbox, under a name that is unique there."""

    address: str
    name: str
    letter: str
    due: float
    started: bool
    sender: str | None
    data: bytes
    type: str
    """Workers look for the mail of the types that they host."""


class MailChange(NamedTuple):
    """Put `mail` under a name or, if it is None, remove what is there."""

    address: str
    name: str
    mail: Mail | None
    if_letter: str | None = None
    """Only if this letter is there still, and has not been replaced."""


class Append(NamedTuple):
    """Rows for a journal that has `position` rows, with its new summary."""

    id: str
    position: int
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
    asking: bool
    """Whether a person could answer one of its asks."""


@dataclass(slots=True)
class Commit:
    """What is stored all together, or not at all."""

    records: dict[str, tuple[Parts, str | None]] = field(default_factory=dict)
    """By letter, parts of its history, and its sender."""
    mail: dict[tuple[str, str], MailChange] = field(default_factory=dict)
    state: bytes | None = None
    append: Append | None = None
    release: bool = False
    """The lease ends with it."""
    labels: "Labels | None" = None
    """By which the address is found. Those of other names stay."""
    is_work: bool = False
    """Whether a handler has done something. Its actor is listed from then on, and expires from then."""

    def record(self, letter: str, parts: Parts, sender: str | None = None) -> None:
        if letter in self.records:
            earlier, known_sender = self.records[letter]
            self.records[letter] = earlier | parts, sender or known_sender
        elif parts:
            self.records[letter] = parts, sender

    def change(self, change: MailChange) -> None:
        """Of several changes to one name, the last stands."""
        self.mail[change.address, change.name] = change

    def absorb(self, later: "Commit") -> None:
        for letter, record in later.records.items():
            self.record(letter, *record)
        self.mail |= later.mail
        self.release |= later.release
        self.is_work |= later.is_work
        self.labels = later.labels or self.labels
        if later.state is not None:
            self.state = later.state
        if self.append and later.append:
            rows = [*self.append.rows, *later.append.rows]
            self.append = later.append._replace(position=self.append.position, rows=rows)
        else:
            self.append = self.append or later.append


class Look(NamedTuple):
    """What a holder wants to know: the mail that is due `until` then, and the histories of some letters."""

    until: float
    known: Collection[str] = ()
    """The names of mail that it has already."""
    letters: Collection[str] = ()
    expects_nothing: bool = False
    """Then a shorter query goes first, which only says whether there is any mail."""


class Inbox(NamedTuple):
    """What a look found. A timer has its place among the mail by when it came due."""

    mail: list[Mail]
    histories: dict[str, Parts]
    """Of that mail, less any marker, and of the letters that were asked for, unless they have none."""
    has_more: bool


class Shares(Protocol):
    """What a worker holds of the limits that all workers share. It loses that as it loses its leases."""

    on_held_back: Callable[[str, bool], None] | None
    """Told when an address begins to wait for shares, and when it has stopped."""

    async def take(
        self, claim: Any, address: str, on_wait: Callable[[], None] | None = None
    ) -> Callable[[], None]:
        """Gives what ends the share."""


class Lease(Protocol):
    """The right to commit to one address. Each lease has a higher epoch, which fences all earlier ones."""

    address: str
    epoch: int
    state: bytes | None
    """As of the latest commit, which may still be on its way."""
    follows_a_crash: bool
    """Whether the last holder vanished without releasing the address."""
    fault: Exception | None
    """Why it commits no more. What is stored may then differ from what its holder knows."""
    on_fault: Callable[[], None] | None
    is_released: bool

    @property
    def shares(self) -> Shares: ...

    def look(self, look: Look) -> Future[Inbox]: ...

    def commit(self, commit: Commit) -> Future[None]:
        """Commits are stored in order, with no gap. Those that wait behind another are merged.

        One that the store can never hold fails with `SerializationError`, and is no fault if it was alone.
        """

    def flushed(self) -> Future[None]:
        """Ends as the latest commit does."""

    def release(self, last: Commit | None = None) -> Future[None]: ...

    def lose(self) -> None:
        """Fail as if another worker had taken the address."""


class Acquired(NamedTuple):
    lease: Lease | None
    inbox: Inbox
    holder: str | None
    """The worker that has it, if this one does not."""


class NewMail(NamedTuple):
    """A hint that an address has mail."""

    type: str
    address: str
    due: float


class Reply(NamedTuple):
    """A hint that a try at a request has ended. An outcome that is too long to carry is None."""

    letter: str
    attempt: str
    outcome: bytes | None


class HostHint(NamedTuple):
    """A hint between the hosts of conversations."""

    sender: str
    data: Any


Hint = NewMail | Reply | HostHint


class Channel(Protocol):
    """Carries hints between workers, and may lose any of them."""

    most_bytes: int

    async def listen(self, worker: str, hear: Callable[[bytes], None]) -> None: ...

    def send(self, to: str, data: bytes, sender: str) -> None: ...

    async def stop(self, worker: str) -> None: ...


class Wait(NamedTuple):
    """A request waits for an address in another process, and meanwhile holds other addresses up."""

    address: str
    name: str
    since: float
    blocks: Sequence[str]


class Worker(Protocol):
    """One runtime's hold on a store. It renews all its leases with one write."""

    id: str
    on_mail: Callable[[Mail, str | None], None] | None
    """Told of each piece of mail that it has stored, and of who holds its address."""

    @property
    def shares(self) -> Shares: ...

    def acquire(self, address: str, look: Look, again: Lease | None = None) -> Future[Acquired]:
        """`again` is a lease of its own that has met a fault, and that this is to replace."""

    def post(
        self,
        changes: Sequence[MailChange],
        admitted: tuple[str, int] | None = None,
        after: Lease | None = None,
    ) -> Future[bool]:
        """Change mail, whoever holds the addresses.

        With `admitted`, only if that address has admitted just so many posts, of which this is one more.
        If that address has no other mail, `after` may give its last lease. Unless another has followed
        that, the same commit then takes the next, for the driver that the mail wakes.
        """

    async def erase(self, leases: Sequence[Lease], *, sent: bool = False) -> list[str]:
        """Delete addresses with all that they hold, which ends the leases. Gives those that were held."""

    async def host(self, types: Mapping[str, str]) -> None:
        """Say that it runs just these types, each with the signature of its labels."""

    async def has_peer(self, type: str, unlike: str | None = None) -> bool:
        """Whether another live worker runs this type, and has another signature than `unlike`."""

    async def close(self) -> None:
        """Release all that it holds. It may be used again."""


class StepHost(Protocol):
    """The handler whose steps are recorded."""

    letter: Letter
    history: MessageHistory
    attempt: "Attempt"

    def act(self, message: Any) -> Awaitable[Any]:
        """Give the message to the agent."""

    @property
    def is_cut_off(self) -> bool:
        """Whether it is being cancelled from outside."""

    @property
    def is_taken_over(self) -> bool:
        """Whether it has lost its lease, and so will commit nothing more."""

    def keep_publishes(self) -> None:
        """Record all that it has published so far, for steps that can't have anything attached."""

    def redo(self, item: Any) -> Awaitable[None]:
        """Do again what was attached to a step that has been read back."""

    may_wait: bool
    """Not so in a call that has come back, since the message that led to it is in the middle of a request."""

    @property
    def is_asked_to_cancel(self) -> bool: ...

    def now(self) -> float: ...

    def seal(self, pause: "Pause", state: bytes | None, waits: Sequence[str]) -> None:
        """Cancel the handler, and commit the pause with this state. `waits` are the keys of steps."""


class Steps(Protocol):
    """Records the model calls, tool calls, requests and `step`s of one handler, or reads them back."""

    recorder: Any

    async def run(self, agent: object, message: Any) -> Any:
        """Have the host act. Its steps have all ended by the time that this does."""

    def callback(self, request: str, number: int) -> AbstractAsyncContextManager[None]:
        """The block of a call that has come back by way of a request. No step returns while it runs."""

    def attach(self, item: Any) -> None:
        """Keep plain data with the running step, and with those around it."""

    def note_request(self, request: str, effect_key: str | None) -> None:
        """The step with this key, or the running one, sends a request."""

    def busy_with(self, work: Awaitable[None]) -> Awaitable[None]:
        """Work that is no step, and that neither a wait nor the handler's end may cut short."""

    def has_ended(self, key: str) -> bool:
        """Whether the code has heard how this step ended."""

    def is_in_step(self) -> bool: ...

    def place(self) -> str | None:
        """The key of the running code's scope, if that code runs again after a wait."""

    def is_running(self) -> bool:
        """Whether the running code is the handler's: not a callee's, nor a task that it left."""

    def next_key(self) -> str | None:
        """Take a place among steps that are known by position. None if they are not."""

    def hear(self) -> None:
        """There is news or a signal, or the clock has been moved."""

    @property
    def has_cancelled(self) -> bool:
        """Whether the handler has been given `Cancelled`, in this run or an earlier one."""

    def fate_of(self, error: BaseException) -> Literal["cancelled", "diverged", "failed"]: ...


class Commands(Protocol):
    """Each checks what is sent against what is stored, and gives the mail to post. `key` is its step's."""

    async def signal(
        self, address: str, name: str, value: Any, now: float, key: str | None, is_busy: bool
    ) -> MailChange: ...

    async def answer(self, address: str, ask_id: str, value: Any, now: float) -> MailChange:
        """It stores the mail too, so that only one of two answers counts. A post tells the holder of it."""

    async def cancel(self, address: str, running: Letter | None) -> MailChange:
        """For the actor's current message, which is `running` if this worker knows that."""

    def cancel_of(self, address: str, request: str) -> MailChange:
        """For the request that has this name."""


class Due(NamedTuple):
    address: str
    name: str
    due: float
    number: int
    holder: str | None


class Storage(Protocol):
    """All that needs no lease."""

    channel: Channel
    """The store's own way to carry hints."""
    commands: Commands
    outage_timeout: float

    @property
    def is_closed(self) -> bool: ...

    def worker(self, lease_seconds: float) -> Worker: ...

    def steps(self, host: StepHost) -> Steps: ...

    def patient_reads(self) -> AbstractContextManager[None]:
        """In the block, reads wait out an outage too, as the write that they lead to will."""

    async def state(self, address: str) -> bytes | None: ...

    async def states(self) -> dict[str, bytes]:
        """The committed state of every actor that has one."""

    # Mail and records

    async def next_due(self, types: Sequence[str]) -> dict[str, float]:
        """For each of these types that has mail, when the first is due."""

    async def due(self, type: str, until: float, after: tuple[float, int], limit: int) -> list[Due]:
        """In order of time and number."""

    def has_mail(self, address: str, name: str, letter: str) -> Future[bool]: ...

    async def mail_of(self, letter: Letter) -> list[Mail]:
        """Each try at it that is in its inbox, and each question about its result."""

    async def discard_dead(self, address: str, letter: str, data: bytes) -> None:
        """Unless a later failure has replaced that dead letter."""

    async def named(self, address: str, name: str) -> Mail | None: ...

    async def parked(self, address: str, *, signals: bool) -> list[Mail]:
        """Either the signals or the rest, in the order in which they came."""

    async def read(self, parts: Sequence[tuple[str, str, str]]) -> dict[tuple[str, str, str], bytes]:
        """Those that exist, of parts that are each named by address, letter and part."""

    async def put(self, address: str, letter: str, part: str, data: bytes) -> bytes:
        """Write a part unless it is there, and give what is there then."""

    async def dead_letters(self, limit: int) -> list[tuple[str, str, float, bytes]]:
        """The address, letter, time and data of the latest, oldest first."""

    async def prune(self, prefixes: Sequence[str], retention: float) -> None:
        """Delete the records of addresses that begin so, once they are older than all half-handled mail.

        They must be older by `retention` seconds. A dead letter stays, with its steps.
        """

    async def share_waits(self, worker: str, waits: Sequence[Wait], seconds: float) -> list[Wait]:
        """Replace a worker's waits with these, which lapse after so long, and give those of all workers."""

    # Types and subscriptions. A pattern is a topic type, or a prefix of one followed by `*`.

    def is_declared(self, agent_type: str) -> Future[bool]: ...

    async def declare(self, agent_types: Sequence[str], subscriptions: Sequence[tuple[str, str]]) -> None: ...

    async def indexes(self) -> dict[str, "Index"]:
        """Of the types that have one."""

    async def reindex(self, type: str, index: "Index", labels: Callable[[bytes], "Labels"] | None) -> None:
        """Give each of a type's actors the labels of its stored state, and drop those of other fields."""

    async def unsubscribe(self, pattern: str, agent_type: str) -> None: ...

    async def subscribers(self, topic_type: str, max_age: float) -> list[tuple[str, str]]:
        """The pattern and agent type of each subscription that matches, as of at most so long ago."""
