"""The steps of a handler on a cluster, which are read back if the handler has to run again."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from greenroom.runtime import pack, unpack

from .._errors import ConversationError, ReplayError
from .._snapshot import thaw
from ._scope import Scope
from ._step import Ask, Step


class HandlerSteps:
    """A `Recorder` for one message, and the block in which it records."""

    def __init__(
        self,
        name: str,
        recorded: Mapping[str, bytes],
        note: Callable[[str, bytes], None],
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        self.conversation, self.closed = name, False
        self._recorded, self._note, self._flush = recorded, note, flush
        self._scope = Scope(self)

    def __enter__(self) -> None:
        self._scope.__enter__()

    def __exit__(self, *error: object) -> None:
        self.closed = True
        self._scope.__exit__(*error)

    def next_key(self) -> str | None:
        # The scope may be that of a conversation which the handler runs.
        scope = Scope.current()
        return f"{scope.recorder.conversation}:{scope.next_key()}" if scope and scope.recorder else None

    def recall(self, step: Step) -> dict[str, Any] | None:
        data = self._recorded.get(self._part(step))
        if data is None:
            return None
        record: dict[str, Any] = unpack(data)
        if record["call"] != _fingerprint(step):
            raise ReplayError(
                f"The handler ran again, and its {step.kind} {step.name!r} is not the call that is on record "
                f"there, of {record['name']!r}. Put what varies between runs in a step of its own."
            )
        return record

    async def commit(self, step: Step, outcome: dict[str, Any]) -> None:
        if not self.closed:  # unless a stray task has outlived the handler
            self.hold(step, outcome)
            await self._flush()

    def hold(self, step: Step, outcome: dict[str, Any]) -> None:
        self._note(self._part(step), pack({"name": step.name, "call": _fingerprint(step), **thaw(outcome)}))

    async def answer(self, step: Step, ask: Ask) -> Any:
        raise ConversationError(f"Only a Conversation can wait for a person to answer: {ask.prompt}")

    def _part(self, step: Step) -> str:
        return self.conversation + step.key


def _fingerprint(step: Step) -> bytes:
    # A model's reply stands even if the prompt has changed, as in a conversation.
    input = None if step.kind == "model" else thaw(step.input)
    return hashlib.sha256(pack([step.kind, step.name, input])).digest()
