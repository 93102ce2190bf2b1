"""The rules for effects, which hold wherever steps are recorded, and the policies that say where that is.

There is one `Recorder`. A live turn, a handler, a replay and a rerun differ only in their `Policy`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from itertools import takewhile
from time import monotonic, time
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import uuid4

import anyio

from greenroom.runtime._internal import NO_WAIT, Change, current_scope, current_task, let_others_run

from .._errors import ConversationError, DivergenceError
from ._ask import AskKind, Suspended
from ._index import StepIndex
from ._limit import Claim, GiveBack, take_in_process
from ._log import EFFECTS, Call, Entry, Event, Record, ancestors
from ._order import PATIENCE, Order
from ._queue import CallQueue
from ._waits import Waits

if TYPE_CHECKING:
    from ._step import Step


class Recorder:
    """One try at a turn or a handler."""

    closed = False
    is_sealed = False
    """It was closed while it waited, and its tasks are being cancelled."""
    waits: Waits | None = None
    is_cancelling = False
    """A step has taken the run's cancel, and the code has yet to hear of it."""
    fault: ConversationError | None = None
    """Raised again and again, since the code in between may have caught it."""
    raised: tuple[BaseException, ...] = ()
    """What steps have raised, as opposed to the code around them."""
    failed_in: tuple[tuple[BaseException, str], ...] = ()
    orphans: tuple[Entry, ...] = ()
    """Calls that were read back though their tools are gone."""
    after_commit: tuple[Callable[[], object], ...] = ()
    new_times: dict[str, str] | None = None
    """When messages were made. That matters only once an effect or a wait follows, and is written with it."""
    after_failures: tuple[tuple[str, Callable[[], object]], ...] = ()
    """What failed tools gave to `after_commit`, by their keys. It starts once their failures stand."""
    streams: tuple[Step, ...] = ()
    """The streamed model calls that have no result yet, and whose chunks the code may build on."""
    _repeating = frozenset[str]()  # the speakers that have had a stream read back, and nothing new since
    has_given_up = False
    read_back = 0
    _news: anyio.Event | None = None

    def __init__(self, policy: Policy, index: StepIndex) -> None:
        self.policy, self.index, self.log = policy, index, index.log
        self.order, self.began = Order(index.log, index, policy.on_waited_out), monotonic()
        self.busy = 0
        """The sum of its steps' counts."""
        self.running: dict[Step, None] = {}
        """The effects whose code is running or waiting, and can be stopped."""
        self.queued: dict[Step, None] = {}
        """The steps that wait for a share of a limit."""
        self.retrying: dict[str, Exception] = {}
        """By the key of a sleep between two tries of a step, the error of the first."""
        self.held: dict[str, Call] = {}
        """The failed or cancelled steps that the code has not yet gone past, and the timers it called off."""
        self.tool_errors: dict[str, Exception] = {}
        self.replies_inside: dict[str, list[Any]] = {}
        """For each step, what models replied within it."""
        for entry in self.log.entries.values():
            if entry.kind == "model" and entry.outcome and "value" in entry.outcome:
                for outer in filter(self.log.entries.__contains__, ancestors(entry.key)):
                    self.replies_inside.setdefault(outer, []).append(entry.outcome["value"])
        self._queues: dict[int, tuple[object, CallQueue]] = {}

    def check(self) -> None:
        self.policy.check()
        if self.fault is not None:
            raise self.fault

    def diverge(self, actor: str, problem: str) -> NoReturn:
        self.fail(self.policy.divergence(actor, problem))

    def fail(self, fault: ConversationError) -> NoReturn:
        self.fault = fault
        raise fault

    def take_cancel(self) -> bool:
        """Whether a new call is to end as cancelled.

        The calls of one `gather` all do, since none was made by code that knew of the cancel.
        """
        self.is_cancelling = self.is_cancelling or self.policy.take_cancel()
        return self.is_cancelling

    def queue_of(self, owner: object) -> CallQueue:
        """In which the calls that change one object take turns."""
        if id(owner) not in self._queues:
            self._queues[id(owner)] = owner, CallQueue()
        return self._queues[id(owner)][1]

    # Finding a step's record

    def placed(self, call: Call) -> None:
        self.policy.on_placed(call)
        for entry in self.log.failed.values():
            # `repeats` compares the inputs too, but this rules most failures out at far less cost.
            is_equal = entry.input == call.input and entry.actor == call.actor and call.repeats(entry)
            if is_equal and entry.key != call.key and self.has_heard_of(entry.key):
                call.follows = entry
        self._arrived(call)

    def has_heard_of(self, key: str) -> bool:
        """For a step that has ended, whether this run's code knows that."""
        return key not in self.index.unclaimed and self.order.has_come(key)

    async def find(self, call: Call) -> Entry | None:
        """What is on record of the call."""

        def twin() -> Entry | None:
            return next((each for each in self.index.equals(call) if each.length == call.length), None)

        self.check()
        if call.key not in self.log.entries and call.kind in EFFECTS and twin():
            # An equal call is on record for another task. If none comes for it, the tasks have changed.
            await self.wait_until(lambda: not twin())
            if equal := twin():
                call.key, call.task = self.index.claim(equal.key), equal.task
                self._arrived(call)
        if entry := self.log.entries.get(call.key):
            self.policy.on_match(call, entry)
        return entry

    def choose(self, call: Call, choice: Any) -> Any:
        """The recorded choice or, if there is none, today's, which is recorded."""
        entry = self.log.entries.get(call.key)
        if entry and entry.outcome:
            self.policy.on_choice(call, entry.outcome["value"], choice)
            return entry.outcome["value"]
        self.note_outcome(call, {"value": choice})
        return choice

    def pass_by(self, scope_key: str) -> list[Any]:
        """The code has no need to make a scope's steps again, so no other step is to wait for them.

        Gives the replies of models among them.
        """
        passed = [entry for entry in self.index.left_over() if entry.key.startswith(f"{scope_key}/")]
        self.index.claim_inside(scope_key)
        self.order.drop_inside(scope_key)
        return [
            e.outcome["value"] for e in passed if e.kind == "model" and e.outcome and "value" in e.outcome
        ]

    def _arrived(self, call: Call) -> None:
        if self.log.entries:
            self.order.done(Event(call.key, "start"))
            self.wake()

    def note_repeating(self, call: Call, is_repeating: bool) -> None:
        speaker = {_speaker_of(call.actor)}
        self._repeating = self._repeating | speaker if is_repeating else self._repeating - speaker

    def repeats_chunks(self) -> bool:
        """Whether the chunks that the running code emits are taken to have been shown by an earlier run."""
        scope = current_scope.get() if self._repeating else None
        return scope is not None and _speaker_of(scope.actor) in self._repeating

    # Making the call

    async def start(self, call: Call) -> str:
        """Commit that an effect is about to start, and give its idempotency key."""
        await self.policy.prepare_effect()
        if self.index.unclaimed:
            await self._let_others_claim(call)
        key = self.note_start(call)
        await self.policy.flush()
        return key

    def note_start(self, call: Call) -> str:
        self.policy.on_start(call)
        self._refuse_if_passed(call)
        entry = self.log.entries.get(call.key)
        # Of calls that overlap, only the first to start takes the key of the one that failed.
        earlier = call.follows.effect_key if call.follows else None
        key = (entry and entry.effect_key) or call.own_key or (earlier in self.log.failed and earlier)
        key = key or self.index.new_effect_key(call)
        self.note(call, {"kind": "start", "effect_key": key})
        return key

    def note_outcome(self, call: Call, outcome: Record) -> None:
        self.note(call, {"kind": "step", **outcome})
        self.index.claim_inside(call.key)
        if self._repeating:
            self.note_repeating(call, False)

    def note(self, call: Call, record: Record) -> None:
        if self.new_times and record["kind"] in ("start", "ask"):
            record["times"], self.new_times = self.new_times, None
        record["key"] = call.key
        if call.key not in self.log.entries:
            record.update(actor=call.actor, step=call.kind, name=call.name, input=call.input)
            if call.fingerprint:
                record["fingerprint"] = call.fingerprint
            if call.task:
                record["lane"] = call.task
            if call.in_task:
                record["in_task"] = True
            if call.length is not None:
                record["length"] = call.length
        self.policy.write(record, call)

    async def answer(self, call: Step, kind: AskKind, prompt: str, ask: Callable[[], Record]) -> Any:
        """The answer to the step's ask of this kind. With none, record `ask()` and wait."""
        self.check()
        if entry := self.log.entries.get(call.key):
            self.policy.on_match(call, entry)
        asked = entry.asks.get(kind) if entry else None
        may_race = call.may_race(kind) and self.policy.blocks_for(call, kind)
        if may_race and asked and "answer" in asked:
            return await self.wait(call, kind)  # until its turn
        if (
            answered := asked
            if asked and "answer" in asked
            else self.policy.on_unanswered(call, kind, prompt)
        ):
            return answered["answer"]
        if asked is None:
            details = ask()
            await self._let_others_claim(call)
            self._refuse_if_passed(call)
            self.note_ask(call, kind, prompt, details)
        return await self.wait(call, kind)

    async def wait(self, step: Step, kind: AskKind) -> Any:
        """For the answer to an ask that is on record."""
        if not self.policy.blocks_for(step, kind):
            if self.streams:
                await let_others_run()  # a stream that was dropped is closed by a task of its own
                self.settle_streams([step], id(current_task()))  # the other tasks go on
            raise Suspended
        self.waits = self.waits or Waits(self)
        await self.waits.block(step, ask := self.log.entries[step.key].asks[kind])
        return ask["answer"]

    def settle_streams(self, waits: list[Step], reader: int | None = None) -> None:
        """The run after a wait must get the same text from each stream, or from each of the task `reader`.

        So one that is open is refused, as it has no record. The record of one that was dropped stands.
        """
        for stream in self.streams:
            if any(wait.scope.edge is stream.scope.edge for wait in waits):
                if not stream.is_running:
                    self.confirm(stream)
                elif reader in (None, stream.asker):
                    advice = "Read it to its end, or close it with aclose(), before the wait."
                    self.fail(ConversationError(f"A model's stream is still open at a wait. {advice}"))

    def note_ask(self, call: Call, kind: AskKind, prompt: str, details: Record) -> None:
        given = {name: value for name, value in details.items() if value is not None}
        self.note(call, {"kind": "ask", "id": uuid4().hex, "ask": kind, "prompt": prompt, **given})

    # Failures

    def confirm(self, call: Call) -> None:
        """The code has gone on past this failure, so it must meet the same one when it runs again."""
        entry = self.log.entries.get(call.key)
        if call.key in self.held and entry and entry.cancel:
            # An earlier failure may be why it was cancelled, as in a task group. If that step ran again and
            # succeeded, this one would block for a cancellation that never came.
            for key in list(takewhile(call.key.__ne__, self.held)):
                del self.held[key]
        self.held.pop(call.key, None)

    def give_up(self, error: BaseException) -> None:
        """This try has ended with `error`. Take back the failures that it did not get past.

        A turn that only waits will run again as it ran, so its failures stand. Its cancellations do not,
        since the wait itself may have caused them.
        """
        held, self.held, self.has_given_up = self.held, {}, True
        if self.policy.is_live:
            for entry in filter(None, map(self.log.entries.get, held)):
                if entry.kind == "tool" and not entry.cancel:
                    # Its error may have become a model's result. Only one that no code caught is taken back.
                    if entry.effect_key and self.tool_errors.get(entry.key) in _causes(error):
                        self.policy.write({"kind": "retry", "key": entry.key, "uncaught": True}, None)
                elif entry.cancel or (entry.outcome and not isinstance(error, Suspended)):
                    # If it left the record, its call would take the result of the next equal one.
                    stays = {"stays": True} if self.index.has_later_equal(entry.key) else {}
                    self.policy.write({"kind": "retry", "key": entry.key, **stays}, None)
            if isinstance(error, Exception):
                self._reject_replies(error)
        after_failures, self.after_failures = self.after_failures, ()
        for key, start in after_failures:
            if key in self.log.entries and self.log.entries[key].outcome:
                start()

    def _reject_replies(self, error: BaseException) -> None:
        """If an agent's own code failed, forget the replies that led to it: the model is asked again."""
        causes = _causes(error)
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
            self.policy.write({"kind": "reject", "keys": keys}, None)

    def forget_last_readings(self) -> None:
        """No effect came of the last times and queries that the code read. Its next try reads them afresh."""
        latest = takewhile(
            lambda entry: entry.kind == "lookup" or (entry.kind, entry.name) == ("choice", "now"),
            reversed(self.log.entries.values()),
        )
        if keys := [entry.key for entry in latest]:
            self.policy.write({"kind": "reject", "keys": keys}, None)

    # The end

    def finish(self, *, whole: bool) -> None:
        """The code has ended. If it ran `whole`, it may not have skipped an effect or a person's yes."""
        self.check()
        for entry in self.index.left_over() if whole and self.index.unclaimed else ():
            if entry.is_binding and (entry.has_happened or entry.approved is not False):
                self.diverge(entry.actor, f"{entry.title} is no longer called")
        self.held, self.closed = {}, True
        self.after_commit += tuple(start for _, start in self.after_failures)

    def finish_open(self) -> None:
        """The code has come to the end of an open turn's record. It must have come by all of it."""
        self.check()
        for entry in self.index.left_over():
            if entry.is_binding or entry.asks:
                self.diverge(entry.actor, f"{entry.title} is no longer called")

    # No new effect starts while an earlier one lies unclaimed

    def hear(self) -> None:
        """There is a new signal, answer, reply or cancel."""
        if self.waits:
            self.waits.hear()
        self.wake()

    def wake(self) -> None:
        """Something has changed that `wait_until` may be waiting for."""
        self.order.look_again()
        if self.waits:
            self.waits.look_again()
        if self._news is not None:
            self._news.set()
            self._news = None

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """For no longer than `PATIENCE`."""
        if not condition():
            with anyio.move_on_after(PATIENCE):
                while not condition():
                    self._news = self._news or anyio.Event()
                    await self._news.wait()

    async def _let_others_claim(self, call: Call) -> None:
        def is_settled() -> bool:
            skipped = self.index.skipped_effects(call.key)
            return bool(self.fault) or not (skipped and self.index.may_run_in_tasks(call, *skipped))

        if "order" in self.index.lacks:  # or the order has seen to it
            await self.wait_until(is_settled)

    def _refuse_if_renamed(self, call: Call, orphan: Entry) -> None:
        """A model that sees a new tool in the place of the one that it called may call that one too."""
        if (orphan.actor, orphan.input) != (call.actor, call.input):
            return
        before = takewhile(lambda entry: entry is not orphan, self.log.entries.values())
        requests = [entry.input for entry in before if entry.kind == "model" and entry.actor == call.actor]
        if requests and all(tool["name"] != call.name for tool in requests[-1]["tools"]):
            problem = (
                f"{call.title} is new, and would repeat the finished call of {orphan.name!r}, which is gone"
            )
            self.diverge(call.actor, problem)

    def _refuse_if_passed(self, call: Call) -> None:
        self.check()
        for orphan in self.orphans:
            self._refuse_if_renamed(call, orphan)
        if skipped := self.index.skipped_effects(call.key):
            problem = call.difference(skipped[0]) if skipped[0].title == call.title else None
            self.diverge(
                call.actor,
                problem or f"{call.title} would start, but {skipped[0].title} on record was not called",
            )


class Policy(ABC):
    """Says where one run's records go, and what becomes of a call that has none. By default, it runs."""

    is_live = True
    """Whether steps really run, and so may fail or be cancelled."""
    is_real = True
    """Whether it may change anything outside the run. A rerun is live, and is not real."""
    resumable = True
    """Whether code that is unwound by `Suspended` will run again from its start."""
    follows_choices = True
    """Whether a recorded choice stands, or is checked against today's."""
    checks_fields = False
    """Whether an agent's fields are lost unless its `save_state` has them."""
    approval_timeout: float | None = None
    longest_pause = 60.0
    """Seconds between two tries of a step, above which the delay is a wait."""
    takes_replies = False
    """Whether it has an inbox, to which an actor that waits can send its reply."""

    def __init__(self, conversation: str, index: StepIndex, turn: int = 0) -> None:
        self.conversation, self.turn = conversation, turn
        self.log, self.index = index.log, index
        self.recorder = Recorder(self, index)

    # The record

    @abstractmethod
    def write(self, record: Record, call: Call | None) -> None:
        """Add a record to the log, for the next flush."""

    def flush(self) -> Awaitable[None]:
        """Commit what has been written."""
        return NO_WAIT

    def check(self) -> None:  # noqa: B027
        """Raise if the run may not go on."""

    @property
    def is_taken_over(self) -> bool:
        """Whether another run is to take this one's place."""
        return False

    @property
    def is_cut_off(self) -> bool:
        """Whether the run is being cancelled from outside, rather than by its own code."""
        return False

    def basis(self) -> str | None:
        """Names the state that the run started from, if a later run can start from another."""
        return None

    def check_upgrade(self, owner: Any, changes: list[Change], basis: str) -> None:  # noqa: B027
        """Raise a `LookupError` with the name of a changed field whose meaning is not that of `basis`."""

    def divergence(self, actor: str, problem: str) -> DivergenceError:
        return DivergenceError(self.turn, actor or "the team", problem)

    # A call on its way

    def on_placed(self, call: Call) -> None:  # noqa: B027
        """The call has its key. A policy that knows of other records may put one under it."""

    def on_match(self, call: Call, entry: Entry) -> None:
        """The record has an entry under the call's key."""
        if problem := self.index.difference(call, entry):
            self.recorder.diverge(call.actor, problem)

    def on_waited_out(self, reader: Call | None, entry: Entry) -> None:
        """No code has come for a recorded step in time. `reader` waited for it, and is being read back."""
        if not entry.is_binding:
            if self.is_live and entry.outcome:  # or each later run would wait for it again
                self.write({"kind": "passed", "key": entry.key}, None)
        elif reader and not self.index.runs_beside(entry.key, reader.key):
            problem = f"{entry.title} came before the end of {reader.title}, and does not today"
            self.recorder.diverge(reader.actor, problem)

    def on_choice(self, call: Call, recorded: Any, today: Any) -> None:  # noqa: B027
        """A recorded choice is about to stand for today's."""

    async def replay(self, ending: Record, entry: Entry) -> None:  # noqa: B027
        """Do again what a step that is read back did besides giving its result."""

    def on_new(self, call: Call) -> Record | None:
        """The call has no outcome on record. Give one for it, or None to let it run, or raise."""
        return None

    def on_unanswered(self, call: Call, kind: AskKind, prompt: str) -> Record | None:
        """The call's ask has no answer on record. Give an ask that has one, or None to wait, or raise."""
        return None

    def prepare_effect(self) -> Awaitable[None]:
        """Wait until an effect may start."""
        return NO_WAIT

    async def take_share(self, claim: Claim) -> GiveBack:
        """Wait for a share of a limit. A run that has a store counts there."""
        return await take_in_process(claim)

    def on_start(self, call: Call) -> None:  # noqa: B027
        """An effect is about to be recorded as started. Raise to prevent it."""

    def on_unrecorded(self, call: Call) -> None:
        """An effect that can be no step is about to run."""
        if not self.is_live:
            raise Suspended

    # Waiting

    def now(self) -> float:
        return time()

    def blocks_for(self, call: Call, kind: AskKind) -> bool:
        """Whether a wait of this kind blocks. If not, it raises `Suspended` at once."""
        return False

    async def fetch_news(self, asks: list[Record]) -> None:  # noqa: B027
        """Read what `news_for` will need for these asks, whose waits are new."""

    def news_for(self, ask: Record) -> Record | None:
        """The answer that a signal or a reply would give an ask, with the time at which that came.

        A signal is used up only once its answer is written.
        """
        return None

    @property
    def has_yet_to_wait(self) -> bool:
        """Whether the run is a handler's that no wait has sealed so far."""
        return False

    async def seal(self, asks: list[Record], has_changed: Callable[[], bool]) -> bool:
        """The run only waits. False has it unwound by `Suspended`."""
        return False

    @property
    def retries_asked(self) -> int:
        """How often an operator has asked for the run to be tried again now."""
        return 0

    def take_cancel(self) -> bool:
        """True once, after the run was asked to cancel."""
        return False

    # What only a conversation knows

    def was_declined(self, call: Call) -> bool:
        """Whether a person said no to an equal call in a turn that was given up."""
        return False

    def kept_signal(self, name: str) -> Record | None:
        """The first signal of this name that no wait has taken."""
        return None


def _speaker_of(actor: str) -> str:
    """The participant of the outermost team."""
    return actor.partition("/")[0]


def _causes(error: BaseException) -> list[BaseException]:
    """With itself, and those in its groups."""
    causes = [error]
    for each in causes:
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        causes += [cause for cause in (each.__cause__, *inner) if cause is not None and cause not in causes]
    return causes
