"""The rules for effects, which hold wherever steps are recorded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NoReturn
from uuid import uuid4

import anyio

from .._errors import ConversationError, DivergenceError
from .._snapshot import thaw
from ._ask import AskKind, Suspended
from ._claims import UNNAMED, Claims, is_reworded
from ._log import EFFECTS, Entry, Record, StepLog, title

PATIENCE = 5.0
"""Seconds for which an effect waits for other tasks to claim their recorded steps."""


@dataclass(slots=True)
class Call:
    """What a recorder needs to know of a step."""

    key: str
    actor: str
    kind: str
    name: str
    input: Any
    lane: str = ""
    in_task: bool = False
    """Whether it runs in a task that the turn's own code started."""
    within: str | None = None
    """The idempotency key of the effect that it is a part of."""
    failure: Record | None = field(default=None, init=False)
    details: Record | None = field(default=None, init=False)
    """More fields for the record of its next ask."""
    is_optional: bool = field(default=False, init=False)
    """Whether a turn that is being given up may go on without it, as if it had given None."""


class Recorder(ABC):
    """One try at a turn or a handler. A subclass says where its records go."""

    positional = False
    """Whether steps are known by their positions, as release 0.1.0 recorded them."""
    resumable = True
    """Whether code that is unwound by `Suspended` will run again from its start."""
    approval_timeout: float | None = None
    follows_choices = True
    """Whether a recorded choice stands, or is checked against today's."""

    def __init__(self, conversation: str, log: StepLog, turn: int = 0) -> None:
        self.conversation, self.log, self.turn = conversation, log, turn
        self.claims = Claims(log)
        self.closed = False
        self.fault: ConversationError | None = None
        """Raised again and again, since the code in between may have caught it."""
        self.held: dict[str, Call] = {}
        self.raised: list[BaseException] = []
        """What steps have raised, as opposed to the code around them."""
        self.failed_in: list[tuple[BaseException, str]] = []
        self.orphans: list[Entry] = []
        """Calls that were read back though their tools are gone."""
        self.read_back = 0
        self._news: anyio.Event | None = None

    @abstractmethod
    def note(self, record: Record) -> None:
        """Add a record to the log, for the next flush."""

    @abstractmethod
    async def flush(self) -> None: ...

    def check(self) -> None:
        if self.fault is not None:
            raise self.fault

    def diverge(self, actor: str, problem: str) -> NoReturn:
        self.fail(DivergenceError(self.turn, actor or "the team", problem))

    def fail(self, fault: ConversationError) -> NoReturn:
        self.fault = fault
        raise fault

    # Finding a step's record

    def place(self, call: Call, glimpse: Record | None) -> None:
        """Turn the stem in `call.key` into a key."""
        call.key = self.claims.step_key(call.key, call.kind, call.lane)
        if call.key not in self.log.entries and (entry := self.nearest(call, glimpse)):
            call.key = self.claims.claim(entry.key)
        self.wake()

    def nearest(self, call: Call, glimpse: Record | None) -> Entry | None:
        """A reply stands even if the prompt was edited: asking again could order other effects."""
        if glimpse is None or call.name != UNNAMED:
            return None
        beside = self.claims.beside(call.key, call.kind, call.name)
        return next((e for e in beside if e.lane == call.lane and is_reworded(e.input, glimpse)), None)

    async def recall(self, call: Call) -> Record | None:
        """The step's recorded outcome, or None if it has to run."""
        self.check()
        if call.key not in self.log.entries and call.kind in EFFECTS and not self.positional:
            # An equal call is on record for another task. If none comes for it, the tasks have changed.
            await self._wait_until(lambda: not self.claims.equals(call.key))
            if equals := self.claims.equals(call.key):
                call.key, call.lane = self.claims.claim(equals[0].key), equals[0].lane
        entry = self.log.entries.get(call.key)
        if entry is None:
            return None
        self.compare(call, entry)
        if entry.outcome is not None:
            self.claims.claim_inside(call.key)
            self.read_back += 1
            self.wake()
        return entry.outcome

    def compare(self, call: Call, entry: Entry) -> None:
        """A key that is a position says nothing of what stands there."""
        if self.positional:
            self.require_same(call, entry, input_too=call.kind != "model")

    def require_same(self, call: Call, entry: Entry, *, input_too: bool = True) -> None:
        from .._compare import difference

        if title(call) != title(entry):
            self.diverge(call.actor, f"{title(call)} stands where the record has {title(entry)}")
        if input_too and (today := thaw(call.input)) != entry.input:
            self.diverge(call.actor, difference(f"the input of {title(call)}", entry.input, today))

    def was_declined(self, call: Call) -> bool:
        """Whether a person said no to an equal call in a turn that was given up."""
        return False

    # Making the call

    async def start(self, call: Call) -> str:
        """Commit that an effect is about to start, and give its idempotency key."""
        await self._let_others_claim(call)
        key = self.note_start(call)
        await self.flush()
        return key

    def note_start(self, call: Call) -> str:
        self._refuse_if_passed(call)
        entry = self.log.entries.get(call.key)
        key = (entry and entry.effect_key) or self.new_key(call)
        self.note_about(call, {"kind": "start", "effect_key": key})
        return key

    def unrecorded(self, call: Call) -> None:  # noqa: B027
        """An effect that can't be read back is about to run. A rerun does not let it."""

    def new_key(self, call: Call) -> str:
        return uuid4().hex

    def note_outcome(self, call: Call, outcome: Record) -> None:
        self.note_about(call, {"kind": "step", **outcome})
        self.claims.claim_inside(call.key)

    def hold(self, call: Call, outcome: Record) -> None:
        """Keep a failure, to be recorded only if the code carries on past it."""
        call.failure, self.held[call.key] = outcome, call
        if call.kind in EFFECTS and call.key in self.log.entries:
            self.note({"kind": "retry", "key": call.key})

    def confirm(self, call: Call) -> None:
        """The code has gone on past this failure, so it must meet the same one when it runs again."""
        if self.held.pop(call.key, None) and call.failure:
            self.note_outcome(call, call.failure)

    def choose(self, call: Call, choice: Any) -> Any:
        """The recorded choice or, if there is none, today's, which is recorded."""
        entry = self.log.entries.get(call.key)
        if entry and entry.outcome:
            return entry.outcome["value"]
        self.note_outcome(call, {"value": choice})
        return choice

    async def answer(self, call: Call, kind: AskKind, prompt: str, id: str | None) -> Any:
        """The answer to the step's ask of this kind. Raise `Suspended` if there is none yet."""
        self.check()
        entry = self.log.entries.get(call.key)
        if entry is not None:
            self.compare(call, entry)
        if entry is None or kind not in entry.asks:
            await self._let_others_claim(call)
            self._refuse_if_passed(call)
            self.note_ask(call, kind, prompt, id)
        elif "answer" in entry.asks[kind]:
            return entry.asks[kind]["answer"]
        raise Suspended

    def note_ask(self, call: Call, kind: AskKind, prompt: str, id: str | None = None) -> None:
        details = {name: value for name, value in (call.details or {}).items() if value is not None}
        self.note_about(
            call, {"kind": "ask", "id": id or uuid4().hex, "ask": kind, "prompt": prompt, **details}
        )

    def early_signal(self, name: str) -> Record | None:
        """The first signal of this name that came before anything waited for it."""
        return None

    def note_about(self, call: Call, record: Record) -> None:
        record["key"] = call.key
        if call.key not in self.log.entries:
            record |= {"actor": call.actor, "step": call.kind, "name": call.name, "input": call.input}
            if call.lane:
                record["lane"] = call.lane
            if call.in_task:
                record["in_task"] = True
        self.note(record)

    # The end

    def finish(self, *, whole: bool) -> None:
        """The code has ended. If it ran `whole`, it may not have skipped an effect or a person's yes."""
        self.check()
        for entry in self.claims.left_over() if whole else ():
            if entry.is_binding and (entry.has_happened or entry.approved is not False):
                self.diverge(entry.actor, f"{title(entry)} is no longer called")
        for call in list(self.held.values()):
            self.confirm(call)
        self.closed = True

    def reject_replies(self, error: BaseException) -> None:
        """If an agent's own code failed, forget the replies that led to it: the model is asked again."""
        causes: list[BaseException] = [error]
        for each in causes:
            inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            causes += [
                cause for cause in (each.__cause__, *inner) if cause is not None and cause not in causes
            ]
        scope = next((key for raised, key in self.failed_in if raised in causes), None)
        if scope is None or any(each in causes for each in self.raised) or self.fault:
            return
        keys: list[str] = []
        for entry in self.log.entries.values():
            if entry.key.startswith(f"{scope}/"):
                if entry.kind in EFFECTS or entry.kind == "choice":
                    keys = []  # what came before has been acted on
                elif keys or entry.kind == "model":
                    keys.append(entry.key)
        if keys:
            self.note({"kind": "reject", "keys": keys})

    # No new effect starts while an earlier one lies unclaimed

    def wake(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None

    async def _let_others_claim(self, call: Call) -> None:
        def is_settled() -> bool:
            passed = self.claims.in_the_way(call.key)
            has_tasks = self.positional or call.in_task or any(each.in_task for each in passed)
            return not (passed and has_tasks)

        await self._wait_until(is_settled)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        if not condition():
            with anyio.move_on_after(PATIENCE):
                while not (condition() or self.fault):
                    self._news = self._news or anyio.Event()
                    await self._news.wait()

    def _refuse_if_renamed(self, call: Call, orphan: Entry) -> None:
        """A model that sees a new tool in the place of the one that it called may call that one too."""
        if (orphan.actor, orphan.input) != (call.actor, call.input):
            return
        before = takewhile(lambda entry: entry is not orphan, self.log.entries.values())
        requests = [entry.input for entry in before if entry.kind == "model" and entry.actor == call.actor]
        if requests and all(tool["name"] != call.name for tool in requests[-1]["tools"]):
            problem = (
                f"{title(call)} is new, and would repeat the finished call of {orphan.name!r}, which is gone"
            )
            self.diverge(call.actor, problem)

    def _refuse_if_passed(self, call: Call) -> None:
        self.check()
        for orphan in self.orphans:
            self._refuse_if_renamed(call, orphan)
        if passed := self.claims.in_the_way(call.key):
            if title(passed[0]) == title(call):
                self.require_same(call, passed[0])
            self.diverge(
                call.actor, f"{title(call)} would start, but {title(passed[0])} on record was not called"
            )
