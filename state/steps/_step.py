"""Steps: calls whose results are committed, and read back instead of being made again."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from time import monotonic
from types import MappingProxyType
from typing import Any, NoReturn, Self, TypeVar

import anyio

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import (
    StateEdit,
    cancel_scope,
    cancellation,
    current_task,
    dump_error,
    error_of_exit,
    excuse_task,
    is_being_cancelled,
    is_cancellation,
    load_error,
)

from .._errors import Cancelled, ConversationError
from .._snapshot import thaw
from ._ask import AskKind, Suspended
from ._changes import changes_of, owner_of, redo_changes
from ._doubt import is_in_doubt, reported_result
from ._limit import Claim, GiveBack, refuse_second_share
from ._log import EFFECTS, Call, Entry, Event, Record, StepKind
from ._read_back import read_back, report_replies
from ._recorder import Recorder
from ._scope import Scope, stray_error
from ._workflow import is_workflow

T = TypeVar("T")


class UnrecordableError(ConversationError, TypeError):
    """A step has ended, and what it gave can't be stored."""


class Step(Call):
    """One call in a turn. `Step.begin` gives it its place, and `run` does the rest.

    A caller that streams takes the parts of `run` one by one: `recall`, then `attempt`, and then `commit`.
    """

    can_wait = False
    """Whether its code is a workflow, which may wait and then run again from its start."""
    is_optional = False
    """Whether a turn that is being given up may go on without it, as if it had given None."""
    refusal: Exception | None = None
    """Raised in place of a first start. A step that an earlier try has started still goes on."""
    details: Mapping[str, Any] = MappingProxyType({})
    """More fields for the record of its next ask."""
    is_unwound = False
    """A wait within it has raised `Suspended`, so it has no result, whatever its code makes of that."""
    so_far: Mapping[str, Any] = MappingProxyType({})
    """More fields for the record of a cancel or a failure: what its code has seen of a stream."""
    after_commit: tuple[Callable[[], object], ...] = ()
    queued_for: object = None
    stop: anyio.CancelScope | None = None
    """Around its code, or its wait."""
    is_running = was_cancelled = _may_run = _is_interrupted = False
    _inside: Scope | None = None
    _owner: str | None = None
    _edit: StateEdit | None = None

    def __init__(self, scope: Scope, recorder: Recorder, kind: str, name: str, input: Any) -> None:
        Call.__init__(self, "", scope.actor, kind, name, input, in_task=scope.in_task)
        self.scope, self.recorder = scope, recorder
        self.asker = id(current_task())
        """Not the task itself, whose error would refer back to this step."""
        self.busy = 0
        """How many of its parts are being awaited."""
        if scope.is_stray:
            self.refusal = stray_error(self.title)

    @classmethod
    def begin(
        cls,
        kind: StepKind,
        name: str,
        input: Callable[[], Any],
        *,
        known_by: Callable[[Any], tuple[Any, str]] | None = None,
        tag: str = "",
        is_call: bool = False,
    ) -> Self | None:
        """The next step of the current scope, or None if nothing is being recorded.

        It is known by its name, any `tag`, and its input, or else by what `known_by` gives for that, with a
        fingerprint. With `is_call`, it is known as the call that a model asked for.
        """
        outer = Scope.current()
        if outer is None or (recorder := outer.recorder) is None or kind in recorder.index.lacks:
            return None
        if outer.is_over:
            if recorder.is_sealed:
                raise cancellation()
            if kind in EFFECTS:
                raise stray_error(f"the {kind} {name!r}")
            return None
        if outer.is_unwound:
            excuse_task()
            raise Suspended
        scope = outer.carry_on()
        step = cls(scope, recorder, kind, name, input())
        identity, step.fingerprint = known_by(step.input) if known_by else (step.input, "")
        recorder.index.place(step, scope, (kind, name, identity, tag), is_call=is_call)
        recorder.placed(step)
        # Only an effect names its task, since a deploy may add or drop the other steps.
        if kind in EFFECTS or "tasks by effect" in recorder.index.lacks:
            scope.name_task(step.key)
        return step

    def calls(self, function: Any, *args: Any) -> None:
        """Learn from the step's function whether it may wait, and whether it may change its actor."""
        self.can_wait |= is_workflow(function)
        if (owner := owner_of(function, args, self.scope)) is not None:
            self._owner = owner

    @property
    def entry(self) -> Entry | None:
        """What is on record of it."""
        return self.recorder.log.entries.get(self.key)

    @property
    def copies_arguments(self) -> bool:
        """A step that is read back changes no argument, so its first run must not either.

        One that is given its actor is the exception: what it changes in that one's state is recorded.
        """
        return (
            self._owner is None and self.refusal is None and "whole values" not in self.recorder.index.lacks
        )

    @property
    def within(self) -> str | None:
        """The idempotency key of the effect that it is a part of."""
        return self.scope.effect_key

    @property
    def may_wait(self) -> bool:
        return self.scope.runs_again

    @property
    def may_have_started(self) -> bool:
        entry = self.entry
        if "starts" not in self.recorder.index.lacks or self.recorder.policy.resumable:
            return bool(entry and entry.in_doubt)
        return not (entry and "approval" in entry.asks and not entry.approved)

    async def run(
        self,
        call: Callable[[], Awaitable[T]],
        dump: Callable[[T], Any],
        load: Callable[[Any], T],
        told: Callable[[str], Any] = str,
    ) -> T:
        """Read the step back, or make the call and commit what it gives.

        An effect's caller gets what was recorded, on the first run too. `told` makes a result of what a
        person says, should the real one be lost.
        """
        if recorded := await self.recall():
            return load(recorded[0])
        if self._owner is None:
            return await self._run(call, dump, load, told)
        async with self.turn():
            return await self._run(call, dump, load, told)

    async def _run(
        self,
        call: Callable[[], Awaitable[T]],
        dump: Callable[[T], Any],
        load: Callable[[Any], T],
        told: Callable[[str], Any],
    ) -> T:
        value = await self.value_of(call, told)
        try:
            data = dump(value)
            if self.kind != "model":
                value = load(thaw(data))
        except (TypeError, ValueError) as error:
            await self.lose(error)
        await self.commit(data)
        self._inside = None  # which refers back to this step
        return value

    def value_of(self, call: Callable[[], Awaitable[T]], told: Callable[[str], Any]) -> Awaitable[T]:
        return self._value_of_later_try(call, told) if self.entry else self.attempt(call)

    async def _value_of_later_try(self, call: Callable[[], Awaitable[T]], told: Callable[[str], Any]) -> T:
        reported: tuple[T] | None = await reported_result(self, told)
        return reported[0] if reported else await self.attempt(call)

    # Reading back

    async def recall(self) -> tuple[Any] | None:
        """The recorded value in a tuple, or None if the step has to run. Raises a recorded failure again."""
        self.in_task |= id(current_task()) != self.asker  # as in `gather(step(...), step(...))`
        outcome = await self._guarded(self._recall())
        if outcome is None:
            return None
        report_replies(self.recorder.replies_inside.get(self.key, ()))
        if "error" in outcome:
            self.recorder.raised += (error := load_error(outcome["error"]),)
            if not isinstance(error, Cancelled):
                self.hold(error)
            raise error
        return (thaw(outcome["value"]),)

    def pass_by(self) -> None:
        """For a step that is not going to be read back in its turn, so that no other waits for that."""
        self.recorder.order.done(Event(self.key, "end"))
        self.recorder.order.done(Event(self.key, "cancel"))

    async def _recall(self) -> Record | None:
        recorder, order = self.recorder, self.recorder.order
        entry = await recorder.find(self) if recorder.log.entries else None
        if entry is None or (ending := entry.ending) is None:
            if not order.is_idle:
                await self._wait_to_run()
            self._may_run = True
            recorder.check()
            # One that was waiting goes back to that first, so that a cancel finds all such together.
            is_waiting = entry and any("answer" not in ask for ask in entry.asks.values())
            # So does a request that was cut off, since the cancel has to reach its recipient.
            is_sent = self.kind == "message" and entry and entry.in_doubt
            if not (is_waiting or is_sent or self.can_wait) and recorder.take_cancel():
                await self.end_as_cancelled()
            if (outcome := recorder.policy.on_new(self)) is not None:
                await redo_changes(outcome, self, self.scope)
            return outcome
        await read_back(self, entry, ending)
        return ending

    async def _wait_to_run(self) -> None:
        """A call that is not going to run does not wait, since the recorded events may be waiting for it."""
        is_declined = self.kind != "input" and (entry := self.entry) is not None and entry.approved is False
        is_left_out = self.is_optional and not self.recorder.policy.resumable
        if not (self._may_run or is_declined or is_left_out):
            await self.recorder.order.wait_to_run(self)
            self._may_run = True

    # Running

    @asynccontextmanager
    async def turn(self, holder: object = None) -> AsyncIterator[None]:
        """Run alone among the calls that change this step's actor or, if it has none, `holder`."""
        owner = None if self._owner is None else self.scope.owners[self._owner]
        holder = holder if owner is None else owner
        if holder is None or ((entry := self.entry) and entry.ending):
            yield
            return
        await self._guarded(self._wait_to_run())
        is_held = any(step.queued_for is holder for step in self.scope.in_step)
        self.queued_for = holder
        async with nullcontext() if is_held else self.recorder.queue_of(holder).take():
            if owner is not None:
                self._edit = await StateEdit.begin(owner)
            yield

    async def take_share(self, claim: Claim) -> GiveBack:
        """Wait for a share of a limit. Nothing has happened yet, so a cancel ends that at once."""
        refuse_second_share(claim)
        if (recorder := self.recorder).take_cancel():
            await self.end_as_cancelled()
        recorder.queued[self] = None
        recorder.wake()
        try:
            give_back = await self.stoppable(recorder.policy.take_share(claim))
        finally:
            recorder.queued.pop(self, None)
        if self._is_interrupted or recorder.policy.take_cancel():  # just as the share came
            give_back()
            await self.end_as_cancelled()
        return give_back

    async def start(self) -> str | None:
        """Get leave to make the call. An effect is on record from here on, and this gives its key."""
        if (inside := self._inside) is None:
            scope, key = self.scope, None
            if self.kind in EFFECTS:
                if scope.is_over:
                    raise stray_error(self.title)
                if self.refusal is not None and not (self.entry and self.entry.effect_key):
                    raise self.refusal
                key = await self._guarded(self.recorder.start(self))
            inside = self._inside = scope.inside(self.key, key or scope.effect_key)
            inside.in_step, self.is_running = (*scope.in_step, self), True
            if self.kind == "model":  # a client's calls to other clients are not steps
                inside.recorder = None
        return inside.effect_key

    async def attempt(
        self, call: Callable[[], Awaitable[T]], left: Callable[[], Awaitable[Any]] | None = None
    ) -> T:
        """Make the call, or one part of a streamed call, in the step's own scope.

        If it is a tool's and fails, what it has `left` is recorded beside the error.
        """
        if self._inside is None:
            await self.start()
        inside = self._inside
        assert inside is not None
        try:
            inside.__enter__()
            try:
                return await (self.stoppable if self.kind in EFFECTS else self._guarded)(call())
            except SystemExit as exit:
                raise error_of_exit(exit) from exit
            finally:
                inside.leave()
        except ConversationError as error:
            if isinstance(error, Cancelled) and self.kind == "message" and not self._is_interrupted:
                await self.fail(error)
            raise
        except Exception as error:
            if self.kind == "step" and (copy := _as_read_back(error)):
                await self.fail(copy, left)
                raise copy from copy.__cause__
            await self.fail(error, left)
            raise

    async def stoppable(self, work: Awaitable[T]) -> T:
        """As `_guarded`, and the edge of the handler or the turn can cancel it, as can `interrupt`."""
        if (edge := self.scope.edge) is None:
            return await self._guarded(work)
        with cancel_scope() as self.stop:
            self.recorder.running[self] = None
            try:
                if edge.is_over:
                    self.stop.cancel()
                return await self._guarded(work)
            finally:
                self.stop = self.recorder.running.pop(self, None)
                self.recorder.wake()
        if self._is_interrupted:
            await self.end_as_cancelled()
        raise cancellation()

    def interrupt(self) -> None:
        """Have it raise `Cancelled`."""
        if self.stop is not None:
            self._is_interrupted = True
            self.stop.cancel()

    async def end_as_cancelled(self) -> NoReturn:
        """Unlike a failure, this is never taken back."""
        is_unknown = self.kind != "message" and is_in_doubt(self)
        error = Cancelled(
            f"The message was cancelled{f' during {self.title}, of unknown outcome' * is_unknown}"
        )
        self._is_interrupted = True
        self.recorder.raised += (error,)
        try:
            await self._end({"error": dump_error(error), "cancelled": True})
        finally:
            self.recorder.is_cancelling = False
        raise error

    async def stand_by(self, wait: Awaitable[None]) -> None:
        """Await a wait, which the end of its handler or turn does not hold out for."""
        if edge := self.scope.edge:
            edge.busy -= 1
        try:
            await self.stoppable(wait)
        except Suspended:
            if holder := self.scope.in_step[-1] if self.scope.in_step else edge:
                holder.is_unwound = True
            excuse_task()  # code that races its waits will never ask each for this error
            raise
        finally:
            if edge:
                edge.busy += 1

    async def pause(self, seconds: float) -> None:
        """Sleep before another try. The run is not at rest meanwhile."""
        self.recorder.busy += 1
        try:
            await anyio.sleep(seconds)
        finally:
            self.recorder.busy -= 1
            self.recorder.wake()

    async def _guarded(self, work: Awaitable[T]) -> T:
        """Await any part of the step. The edge waits for it, and a cancellation during it is recorded."""
        edge = self.scope.edge if self.kind in EFFECTS else None
        recorder = self.recorder
        if edge:
            edge.busy += 1
        self.busy += 1
        recorder.busy += 1
        try:
            return await work
        except BaseException as error:
            if is_cancellation(error) and not self._is_interrupted:
                await self.note_cancel(by_token=not is_being_cancelled())
            elif self.in_task and isinstance(error, Exception) and recorder.policy.is_taken_over:
                # Its handler is being cancelled, and will never ask this task for its error.
                raise cancellation() from error
            raise
        finally:
            self.busy -= 1
            recorder.busy -= 1
            if edge:
                edge.busy -= 1
            if recorder.waits or (edge and edge.is_awaited):
                recorder.wake()

    # Ending

    async def fail(
        self, error: Exception, left: Callable[[], Awaitable[Any]] | None = None, *, is_settled: bool = False
    ) -> None:
        """A failure is taken back if it fails its turn. A tool's is stored at once, as a model's result.

        A timeout leaves the outcome unknown, unless it `is_settled`.
        """
        if isinstance(error, Cancelled) and self.recorder.policy.take_cancel():
            await self.end_as_cancelled()  # the callee has heard of this run's own cancel first
        self.recorder.raised += (error,)
        outcome: Record = {"error": dump_error(error), **self.so_far}
        if isinstance(error, TimeoutError) and self.kind in EFFECTS and not is_settled:
            outcome["timed_out"] = True
        if self.recorder.policy.is_live and not isinstance(error, Cancelled):
            self.hold(error)
        if self.kind == "tool":
            try:
                value = left and await left()
                await self._end(outcome | {"value": value} if value else outcome)
            except ConversationError:
                raise
            except Exception as problem:
                await self.lose(problem)
            self.recorder.after_failures += tuple((self.key, start) for start in self.after_commit)
        elif self.recorder.policy.is_live:
            await self._end(outcome, flush=False)  # with the next commit is soon enough

    async def commit(self, value: Any) -> None:
        try:
            await self._end({"value": value})
        except SerializationError as error:
            await self.lose(error)
        for start in self.after_commit:
            start()

    async def lose(self, error: Exception) -> NoReturn:
        """Fail the run, and see to it that the call is not made again unasked."""
        self._edit = None
        if self.kind in EFFECTS:
            await self._end({"lost": True})
        fault = UnrecordableError(f"Cannot record {self.name}. {error}")
        fault.__cause__ = error
        self.recorder.fail(fault)

    async def _end(self, outcome: Record, *, flush: bool = True) -> None:
        self._close()
        if self.is_unwound:
            raise Suspended
        if not self.recorder.closed:
            await self._guarded(self._deliver(outcome, flush=flush))

    async def _deliver(self, outcome: Record, *, flush: bool) -> None:
        recorder, event = self.recorder, Event(self.key, "end")
        if recorder.waits:
            await recorder.waits.let_step_end()
        while self._edit and recorder.order.has_new_ends:
            # Reading back sets what this step left. So that must include what the code makes of those.
            await recorder.order.wait_in_line(self)
        if self._edit:
            outcome |= await changes_of(self._edit, self._owner, recorder.policy)
        before = recorder.order.place_for(self)
        recorder.note_outcome(self, outcome | {"before": list(before)} if before else outcome)
        recorder.order.add(event, before)
        try:
            if flush:
                await recorder.policy.flush()
            await recorder.order.wait_for(event, self)
        finally:
            recorder.order.done(event)

    async def note_cancel(self, *, by_token: bool = False) -> None:
        """Its code does not wait for its end, and must not on a later run."""
        recorder = self.recorder
        if self.was_cancelled:
            return
        self.was_cancelled = True
        self._close()
        recorder.order.done(Event(self.key, "end"))
        is_late = recorder.closed or recorder.has_given_up  # as when a dropped stream is collected
        is_own = recorder.policy.is_live and not (recorder.policy.is_cut_off or is_late)
        if is_own and "order" not in recorder.index.lacks:
            record = {"kind": "cancel", "after": round(monotonic() - recorder.began, 3), **self.so_far}
            if by_token:
                record["by_token"] = True
            if before := recorder.order.place_for_cancel():
                record["before"] = list(before)
            with anyio.CancelScope(shield=True), suppress(ConversationError, SerializationError):
                recorder.note(self, record | await changes_of(self._edit, self._owner, recorder.policy))
                recorder.index.claim_inside(self.key)
                self.hold()

    def hold(self, error: Exception | None = None) -> None:
        """Its failure or its cancel is taken back, unless the code goes on past it."""
        if error is not None and self.kind == "tool":
            self.recorder.tool_errors[self.key] = error
        self.recorder.held[self.key] = self
        self.scope.hold(self)

    def _close(self) -> None:
        self.is_running = False
        if self._inside is not None:
            self._inside.close()

    # Waiting

    async def ask(self, kind: AskKind, prompt: str, id: str | None = None) -> Any:
        def details() -> Record:
            if self.refusal is not None:
                raise self.refusal
            self.refuse_wait_in_step()
            return {**self.details, "id": id}

        return await self.recorder.answer(self, kind, prompt, details)

    def refuse_wait_in_step(self) -> None:
        """A wait unwinds the turn, which would make a step around it do its work twice."""
        outer = next((step for step in reversed(self.scope.in_step) if not step.can_wait), None)
        if outer and "workflows" not in self.recorder.index.lacks:
            self.recorder.fail(
                ConversationError(
                    f"{outer.title.capitalize()} is a step, which runs once and can't wait. Mark its "
                    "function with @workflow, and put each effect before the wait in a step of its own."
                )
            )

    async def ask_again(self, kind: AskKind, prompt: str) -> NoReturn:
        self.recorder.note_ask(self, kind, prompt, dict(self.details))
        await self.recorder.wait(self, kind)
        raise AssertionError("a person's answer is taken as a run begins")

    async def request_id(self) -> str:
        """For an input, an id that stays the same while it is awaited, and is never used again."""
        if id := self.recorder.index.request_id(self):
            return id
        entry = self.entry
        if entry is None:
            await self.recall()  # a replay has no place for a new one
        return (entry and entry.effect_key) or await self.start() or ""


def _as_read_back(error: Exception) -> Exception | None:
    """The error as a later run will get it, if its record lacks an attribute, such as an HTTP response.

    Code that reads that attribute then fails in its first test, and not after its first wait or crash.
    """
    copy = load_error(dump_error(error))
    if not (lost := sorted(vars(error).keys() - vars(copy).keys())):
        return None
    copy.add_note(f"A step's error is recorded without {', '.join(lost)}. Read that inside the step.")
    return copy.with_traceback(error.__traceback__)
