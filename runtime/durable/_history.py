"""All that is on record about one letter. The store holds it as parts, which this file names."""

from collections.abc import Iterator

from ..serialization._packing import pack_plain, unpack_plain
from ._letters import Letter, dump_letters, load_letters
from ._records import Receipt, dump_dead

Parts = dict[str, bytes]

RECEIPT = "receipt"  # the letter was handled
DEAD = "dead"  # it failed with no caller to tell
_OPENED = "opened"  # something was committed before its handler ended
_FAILED, _CRASHES, _STEP_END = "failed/", "deaths", ".end"


def failure_part(letter: Letter) -> str:
    """A failure settles only the try that met it."""
    return _FAILED + letter.attempt


def cancel_part(letter: Letter) -> str:
    return "cancel" + letter.attempt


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
        if data := self.parts.get(failure_part(letter)):
            return Receipt.load(data)
        receipt = self.receipt
        if receipt is None or (letter.attempt and receipt.is_failure and receipt.type_name is None):
            return None
        return receipt if receipt.is_for(letter) else None

    def has_other_message(self, letter: Letter) -> bool:
        return letter.digest is not None and not all(each.is_for(letter) for each in self.receipts)

    def open(self, letter: Letter) -> None:
        """Note what has to go with its first commit, so that another message can't take its id."""
        if _OPENED not in self.parts:
            self.note(_OPENED, Receipt.of(letter, b"").dump())

    def success(self, receipt: Receipt) -> Parts:
        return {RECEIPT: receipt.dump()}

    def failure(self, letter: Letter, receipt: Receipt, *, is_dead: bool) -> Parts:
        dead = {DEAD: dump_dead(letter, receipt.outcome)} if is_dead else {}
        return {failure_part(letter): receipt.dump(), **dead}

    def cancelled_with(self, letter: Letter) -> bytes | None:
        """The outcome that it is to have, if its caller has given up."""
        return self.parts.get(cancel_part(letter))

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
        return None if data is None else float(unpack_plain(data))

    def set_unreadable(self, letter: Letter, now: float) -> None:
        self.note(f"unreadable{letter.attempt}", pack_plain(now))
