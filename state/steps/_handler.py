"""The steps of a handler on a cluster, which are read back if the handler has to run again."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from greenroom.runtime import pack, unpack

from .._errors import ConversationError, ReplayError
from .._snapshot import thaw
from ._ask import AskKind
from ._log import Record, StepLog
from ._positions import positional_key, upgrade_error
from ._recorder import Call, Recorder
from ._scope import Scope


class HandlerSteps(Recorder):
    """A `Recorder` for one message, and the block in which it records."""

    positional = True

    def __init__(
        self,
        name: str,
        recorded: Mapping[str, bytes],
        note: Callable[[str, bytes], None],
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(name, StepLog())
        self._recorded, self._note, self._flush = recorded, note, flush
        self._scope = Scope(self)

    def __enter__(self) -> None:
        self._scope.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.closed = True
        self._scope.__exit__(*error)

    def next_key(self) -> str | None:
        # The scope may be that of a conversation which the handler runs.
        scope = Scope.current()
        if scope is None or scope.recorder is None or not scope.recorder.positional:
            return None
        return f"{scope.recorder.conversation}:{scope.carry_on().next_position()}"

    async def recall(self, call: Call) -> Record | None:
        data = self._recorded.get(self.conversation + call.key)
        if data is None:
            return None
        record: Record = unpack(data)
        if record["call"] != _fingerprint(call):
            raise ReplayError(
                f"The handler ran again, and its {call.kind} {call.name!r} is not the call that is on record "
                f"there, of {record['name']!r}. Put what varies between runs in a step of its own."
            )
        return None if "lost" in record else upgrade_error(record)

    async def start(self, call: Call) -> str:
        return positional_key(self.conversation, call.key)

    def note_outcome(self, call: Call, outcome: Record) -> None:
        if not self.closed:  # unless a stray task has outlived the handler
            record = {"name": call.name, "call": _fingerprint(call), **thaw(outcome)}
            self._note(self.conversation + call.key, pack(record))

    def hold(self, call: Call, outcome: Record) -> None:
        self.note_outcome(call, outcome)

    def note(self, record: Record) -> None:
        """Only outcomes are kept."""

    async def flush(self) -> None:
        if not self.closed:
            await self._flush()

    async def answer(self, call: Call, kind: AskKind, prompt: str, id: str | None) -> Any:
        raise ConversationError(f"Only a Conversation can wait for a person to answer: {prompt}")


def _fingerprint(call: Call) -> bytes:
    # A model's reply stands even if the prompt has changed, as in a conversation.
    input = None if call.kind == "model" else thaw(call.input)
    return hashlib.sha256(pack([call.kind, call.name, input])).digest()
