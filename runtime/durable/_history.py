"""All that is on record about one letter. The store holds it as parts, which this file names."""

from collections.abc import Iterator, Sequence

from ..serialization._packing import pack_plain, unpack_plain
from ._letters import Letter, dump_letters, load_letters
from ._records import Receipt, dump_dead
from ._sends import Send

Parts = dict[str, bytes]

RECEIPT = "receipt"  # the letter was handled
DEAD = "dead"  # it failed with no caller to tell
_OPENED = "opened"  # something was committed before its handler ended
GIVEN_UP = "given up"  # the outcome that an operator has given it
_BEFORE = "before"  # while it holds its actor up, the state from which each of its runs starts
_AFTER = "after"  # the state that it leaves if it gets no further, unless that is the committed one
_SENT = "sent"  # it has waited: what its waits have sent, and the steps that waited last
_ASKED = "asked to cancel"  # which of its tries was, most recently
_TOOK, _CANCELLED = "took/", "cancelled call/"
FINAL = "failed/*"  # a failure after which no try may follow, since the state has moved on
_FAILED, _CRASHES, _RETRIES, _STEP_END = "failed/", "deaths", "retries", ".end"


def failure_part(letter: Letter) -> str:
    """A failure settles only the try that met it."""
    return _FAILED + letter.attempt


def cancel_part(letter: Letter) -> str:
    return "cancel" + letter.attempt


def soft_cancel_part(attempt: str) -> str:
    """Its handler is to get `Cancelled`, where a caller that gives up has its tasks cancelled."""
    return f"{_ASKED}/{attempt}"


def status_part(letter: Letter) -> str:
    """What its caller has been told while it is paused or parked, should the hint be lost."""
    return f"status/{letter.attempt}"


def reply_part(request: str) -> str:
    return f"reply/{request}"


class MessageHistory:
    def __init__(self, parts: Parts | None = None) -> None:
        self.parts: Parts = {} if parts is None else parts
        self.unsaved: Parts = {}
        """Those of the parts that the next commit is to write."""

    def note(self, part: str, data: bytes) -> None:
        self.parts[part] = self.unsaved[part] = data

    def take_unsaved(self) -> Parts:
        unsaved, self.unsaved = self.unsaved, {}
        return unsaved

    def take_over(self, earlier: "MessageHistory") -> None:
        """Add what an outage kept an earlier try here from storing, unless another process has carried on."""
        if self.parts.keys() <= earlier.parts.keys():
            for part in earlier.parts.keys() - self.parts.keys():
                self.note(part, earlier.parts[part])

    # How it has ended

    @property
    def receipt(self) -> Receipt | None:
        return Receipt.load(self.parts[RECEIPT]) if RECEIPT in self.parts else None

    @property
    def receipts(self) -> Iterator[Receipt]:
        """That of its success, those of its failures from the last, and the empty one of its first record."""
        failures = [name for name in reversed(self.parts) if name.startswith(_FAILED)]
        return (
            Receipt.load(self.parts[name]) for name in (RECEIPT, *failures, _OPENED) if name in self.parts
        )

    def settled(self, letter: Letter) -> Receipt | None:
        """How the letter has ended already, if it has."""
        failure, last = self.parts.get(failure_part(letter)), self._last_word(letter)
        # Whoever asks for the result of a call wants that of its last try.
        return Receipt.load(failure) if failure and not (last and letter.verb == "result") else last

    def _last_word(self, letter: Letter) -> Receipt | None:
        receipt = Receipt.load(self.parts[FINAL]) if FINAL in self.parts else self.receipt
        if receipt is None or (letter.attempt and receipt.is_failure and receipt.type_name is None):
            return None
        return receipt if receipt.is_for(letter) else None

    @property
    def was_passed(self) -> bool:
        """Whether a try has failed, and let its actor go on to other messages."""
        return any(name.startswith(_FAILED) for name in self.parts) and not self.has_waited

    def has_other_message(self, letter: Letter) -> bool:
        return letter.digest is not None and not all(each.is_for(letter) for each in self.receipts)

    def open(self, letter: Letter, message: object) -> None:
        """Note what has to go with its first commit, so that another message can't take its id."""
        if _OPENED not in self.parts:
            self.note(_OPENED, Receipt.of(letter, b"", message).dump())

    def success(self, receipt: Receipt) -> Parts:
        return {RECEIPT: receipt.dump()}

    def failure(self, letter: Letter, receipt: Receipt, *, is_dead: bool) -> Parts:
        dead = {DEAD: dump_dead(letter, receipt.outcome)} if is_dead else {}
        final = {FINAL: receipt.dump()} if self.has_waited or GIVEN_UP in self.parts else {}
        return {failure_part(letter): receipt.dump(), **dead, **final}

    def cancelled_with(self, letter: Letter) -> bytes | None:
        """The outcome that it is to have, if its caller has given up."""
        if GIVEN_UP in self.parts or self.has_waited:
            return self.parts.get(GIVEN_UP)
        unopened = None if _OPENED in self.parts else self.parts.get(soft_cancel_part(letter.attempt))
        return self.parts.get(cancel_part(letter)) or unopened

    def note_news(self, part: str, data: bytes) -> None:
        self.note(part, data)
        if part.startswith(prefix := soft_cancel_part("")):
            self.note(_ASKED, part.removeprefix(prefix).encode())

    def is_asked_to_cancel(self, letter: Letter) -> bool:
        """A caller that has crashed knows only its latest try, which may be queued behind the running one."""
        latest = self.parts.get(_ASKED)
        is_open = latest is not None and _FAILED + latest.decode() not in self.parts
        return is_open or soft_cancel_part(letter.attempt) in self.parts

    # Its pauses

    @property
    def holds_actor(self) -> bool:
        """Whether it has been paused, and has not ended since. Other mail may be parked behind it."""
        return bool(self.parts.get(_BEFORE))

    @property
    def state_before(self) -> bytes | None:
        return self.parts[_BEFORE][1:] or None

    def start_from(self, committed: bytes | None) -> bytes | None:
        """Each run of a message that has waited starts from the state before it."""
        return self.state_before if self.holds_actor else committed

    def hold_actor(self, state: bytes | None) -> None:
        if not self.holds_actor:
            self.note(_BEFORE, b"s" + (state or b""))

    def release_actor(self) -> Parts:
        return {part: b"" for part in (_BEFORE, _AFTER) if self.parts.get(part)}

    @property
    def state_if_given_up(self) -> bytes | None:
        return self.parts.get(_AFTER) or None

    def set_state_if_given_up(self, state: bytes | None) -> None:
        if state != self.state_if_given_up:
            self.note(_AFTER, state or b"")

    @property
    def has_waited(self) -> bool:
        return _SENT in self.parts

    @property
    def sent(self) -> list[Send]:
        return unpack_plain(self.parts[_SENT])[0] if _SENT in self.parts else []

    @property
    def last_waits(self) -> list[str]:
        """The keys of the steps."""
        return unpack_plain(self.parts[_SENT])[1] if _SENT in self.parts else []

    def note_wait(self, sent: list[Send], waits: Sequence[str]) -> None:
        self.note(_SENT, pack_plain([sent, list(waits)]))
        if self.retries:
            self.note(_RETRIES, pack_plain(0))

    def note_signal(self, name: str) -> None:
        """It has taken the signal that has this name in the inbox."""
        self.note(_TOOK + name, b"")

    @property
    def unsaved_signals(self) -> list[str]:
        return [part.removeprefix(_TOOK) for part in self.unsaved if part.startswith(_TOOK)]

    def note_cancelled_call(self, address: str, request: str) -> None:
        self.note(_CANCELLED + request, address.encode())

    @property
    def unsaved_cancelled_calls(self) -> list[tuple[str, str]]:
        calls = {part: data for part, data in self.unsaved.items() if part.startswith(_CANCELLED)}
        return [(data.decode(), part.removeprefix(_CANCELLED)) for part, data in calls.items()]

    def reply(self, request: str) -> tuple[float, bytes] | None:
        """When the request of this name ended, and how, if that has come as news."""
        data = self.parts.get(reply_part(request))
        return None if data is None else tuple(unpack_plain(data))

    @property
    def retries(self) -> int:
        """After outages of a model, since its last wait."""
        return int(unpack_plain(self.parts[_RETRIES])) if _RETRIES in self.parts else 0

    def note_retry(self) -> None:
        self.note(_RETRIES, pack_plain(self.retries + 1))

    # Its handler's steps, and those of the calls that came back to it

    def steps(self, letter: str) -> list[bytes]:
        return [self.parts[name] for name in sorted(self.parts) if name.startswith(f"step/{letter}/")]

    def add_step(self, letter: str, number: int, record: bytes, *, is_end: bool) -> None:
        self.note(f"step/{letter}/{number:08}{_STEP_END * is_end}", record)

    def callbacks(self, request: str) -> list[Letter]:
        """The calls that came back by way of one of its requests."""
        calls: list[Letter] = []
        while data := self.parts.get(f"call/{request}/{len(calls)}"):
            calls += load_letters(data)
        return calls

    def add_callback(self, request: str, call: Letter) -> int:
        """Its number among those of its request, which it may have already."""
        ids = [each.id for each in self.callbacks(request)]
        if call.id in ids:
            return ids.index(call.id)
        self.note(f"call/{request}/{len(ids)}", dump_letters([call]))
        return len(ids)

    # What has kept it from being handled

    @property
    def crashes(self) -> int:
        """In a row, with no step finished since the first of them."""
        count, finished = unpack_plain(self.parts[_CRASHES]) if _CRASHES in self.parts else (0, 0)
        return int(count) if self._finished_steps <= finished else 0

    def set_crashes(self, count: int) -> None:
        self.note(_CRASHES, pack_plain([count, self._finished_steps]))

    @property
    def _finished_steps(self) -> int:
        return sum(name.endswith(_STEP_END) for name in self.parts)

    def unreadable_since(self, letter: Letter) -> float | None:
        """When a process first found that it could not decode the letter."""
        data = self.parts.get(f"unreadable{letter.attempt}")
        return float(unpack_plain(data)) if data else None

    def set_unreadable(self, letter: Letter, now: float | None) -> None:
        self.note(f"unreadable{letter.attempt}", b"" if now is None else pack_plain(now))
