"""The steps of a durable actor's handler, which are read back if the handler has to run again.

Each record is a part of its own, named `step/LETTER/NUMBER`, with `.end` after it if a step has finished.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from greenroom.runtime import pack, unpack

from .._errors import ConversationError, ReplayError
from .._snapshot import thaw
from ._ask import AskKind
from ._log import Record, StepLog
from ._positions import positional_key, upgrade_error
from ._recorder import Call, Recorder
from ._scope import Scope
from ._step import glimpse_of

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import StepHost


class HandlerSteps(Recorder):
    """A `Recorder` for one message, and the block in which it records."""

    def __init__(self, letter: str, recorded: Mapping[str, bytes], host: "StepHost") -> None:
        log, self._count = StepLog(), 0
        for record in records_of(letter, recorded):
            log.absorb(record)
            self._count += 1
        super().__init__(letter, log)
        self._recorded, self._host = recorded, host
        self._attached: list[tuple[str, Any]] = []  # each with the key of the step that it was made in
        self._scope = Scope(self)
        self.earlier_keys = {entry.effect_key for entry in log.entries.values() if entry.effect_key}

    def __enter__(self) -> None:
        self._scope.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._scope.__exit__(kind, error, traceback)
            if error is None:
                self.finish(whole=True)
            elif isinstance(error, Exception):
                self.reject_replies(error)
        finally:
            self.closed = True

    def next_key(self) -> str | None:
        return None

    def check(self) -> None:
        self._host.check()
        super().check()

    def note(self, record: Record) -> None:
        if self.closed:  # a stray task has outlived the handler
            return
        if record.get("step") == "model":  # the whole request would cost as much as the history
            seen = glimpse_of(record["input"])
            record["input"] = seen | {"tools": [{"name": tool["name"]} for tool in seen["tools"]]}
        data = pack(thaw(record))
        self.log.absorb(unpack(data))
        end = ".end" if record["kind"] == "step" else ""
        self._host.note(f"step/{self.conversation}/{self._count:08}{end}", data)
        self._count += 1

    async def flush(self) -> None:
        if not self.closed:
            await self._host.flush()

    def note_start(self, call: Call) -> str:
        self._host.check(before_effect=True)
        return super().note_start(call)

    async def answer(self, call: Call, kind: AskKind, prompt: str, id: str | None) -> Any:
        raise ConversationError(f"Only a Conversation can wait for a person to answer: {prompt}")

    # What a step did besides giving its result

    def is_in_step(self) -> bool:
        scope = Scope.current()
        return bool(scope and scope.recorder is self and scope.effect_key)

    def attach(self, item: Any, effect_key: str | None = None) -> None:
        if effect_key is not None:
            entries = reversed(self.log.entries.values())
            key = next((entry.key for entry in entries if entry.effect_key == effect_key), "")
        else:
            scope = Scope.current()
            key = scope.key if scope and scope.recorder is self else ""
        if key:
            self._attached.append((f"{key}/", item))

    def note_outcome(self, call: Call, outcome: Record) -> None:
        inside = f"{call.key}/"
        items = [item for key, item in self._attached if key.startswith(inside)]
        super().note_outcome(call, {**outcome, "did": items} if items else outcome)

    async def recall(self, call: Call) -> Record | None:
        outcome = await super().recall(call)
        if outcome and "did" in outcome:
            with Scope(self, call.key, call.actor, self.log.entries[call.key].effect_key):
                for item in outcome["did"]:
                    await self._host.redo(item)
        return outcome


class PositionalSteps(HandlerSteps):
    """For a message that release 0.1.0 may have begun. It kept only outcomes, each under its position."""

    positional = True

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
        if not self.closed:
            record = {"name": call.name, "call": _fingerprint(call), **thaw(outcome)}
            self._host.note(self.conversation + call.key, pack(record))

    def hold(self, call: Call, outcome: Record) -> None:
        self.note_outcome(call, outcome)

    def note(self, record: Record) -> None:
        """Only outcomes are kept."""


def handler_steps(letter: str, recorded: Mapping[str, bytes], host: "StepHost", is_old: bool) -> HandlerSteps:
    is_old = is_old or any(part.startswith(f"{letter}/") for part in recorded)
    return (PositionalSteps if is_old else HandlerSteps)(letter, recorded, host)


def records_of(letter: str, recorded: Mapping[str, bytes]) -> Iterator[Record]:
    return (unpack(recorded[part]) for part in sorted(recorded) if part.startswith(f"step/{letter}/"))


def _fingerprint(call: Call) -> bytes:
    # A model's reply stands even if the prompt has changed, as in a conversation.
    input = None if call.kind == "model" else thaw(call.input)
    return hashlib.sha256(pack([call.kind, call.name, input])).digest()
