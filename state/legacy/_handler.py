"""The steps of a message to a durable actor, in whichever format it was begun."""

import hashlib
from typing import TYPE_CHECKING

from greenroom.runtime import pack, unpack
from greenroom.runtime._internal import pack_plain, to_data

from .._errors import ReplayError
from .._snapshot import thaw
from ..steps._handler import HandlerSteps, read_steps
from ..steps._index import StepIndex
from ..steps._log import FORMAT, Call, Record, StepLog
from ..steps._scope import Scope
from ._steps import PositionalIndex, index_for, upgrade_error

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import Letter, MessageHistory, StepHost


def is_positional(letter: "Letter", history: "MessageHistory") -> bool:
    return letter.format == 1 or any(part.startswith(f"{letter.id}/") for part in history.parts)


def handler_steps(host: "StepHost") -> HandlerSteps:
    letter = host.letter
    if letter.format != 1 and not host.history.parts:
        return HandlerSteps(StepIndex(StepLog()), host, 0)
    if is_positional(letter, host.history):
        return _PositionalSteps(host)
    log, records = read_steps(letter.id, host.history)
    format = records[0].get("format", 2) if records else FORMAT
    return HandlerSteps(index_for(format, log, letter.id), host, len(records))


class _PositionalSteps(HandlerSteps):
    """For a message that release 0.1.0 may have begun. It kept only outcomes, each under its position."""

    def __init__(self, host: "StepHost") -> None:
        super().__init__(PositionalIndex(StepLog(), host.letter.id), host, 0)

    def next_key(self) -> str | None:
        # The scope may be that of a conversation which the handler runs.
        scope = Scope.current()
        if not (scope and scope.recorder and isinstance(index := scope.recorder.index, PositionalIndex)):
            return None
        return f"{scope.recorder.policy.conversation}:{index.next_position(scope.carry_on())}"

    def on_new(self, call: Call) -> Record | None:
        data = self._host.history.parts.get(self.conversation + call.key)
        if data is None:
            return None
        record: Record = unpack(data)
        if record["call"] != _fingerprint(call):
            raise ReplayError(
                f"The handler ran again, and its {call.kind} {call.name!r} is not the call that is on record "
                f"there, of {record['name']!r}. Put what varies between runs in a step of its own."
            )
        return None if "lost" in record else upgrade_error(record)

    def write(self, record: Record, call: Call | None) -> None:
        if call and record["kind"] == "step" and not self.recorder.closed:
            outcome = {field: thaw(record[field]) for field in ("value", "error", "lost") if field in record}
            data = pack({"name": call.name, "call": _fingerprint(call), **outcome})
            self._host.history.note(self.conversation + call.key, data)
            self._host.keep_publishes()


def _fingerprint(call: Call) -> bytes:
    # A model's reply stands even if the prompt has changed, as in a conversation.
    input = None if call.kind == "model" else thaw(call.input)
    # `pack` would sort a set, which the release did not.
    return hashlib.sha256(pack_plain(to_data([call.kind, call.name, input]))).digest()
