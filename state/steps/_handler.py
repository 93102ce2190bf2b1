"""The steps of a durable actor's handler, which are read back if the handler has to run again."""

import hashlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from greenroom.runtime import DeadlockError, pack
from greenroom.runtime._internal import NO_WAIT, Change, error_of_exit, unpack_to_show

from .._errors import Cancelled, ConversationError, DivergenceError
from .._snapshot import thaw
from ._ask import AskKind
from ._index import StepIndex
from ._limit import Claim, GiveBack
from ._log import FORMAT, Call, Entry, Event, Record, StepLog, ancestors
from ._news import News
from ._recorder import Policy
from ._scope import Scope
from ._spent import Stopwatch
from ._values import prompt_summary

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import MessageHistory, StepHost


_FROM_THE_CALLER = frozenset({"input", "value"})  # which may hold snapshots, or be changed later


class _Ended(Policy):
    """For the tasks that outlive a handler, whose recorder is closed."""

    def write(self, record: Record, call: Call | None) -> None:
        pass


_ENDED = _Ended("", StepIndex(StepLog()))


class HandlerSteps(Policy):
    """The policy for one message to a durable actor."""

    longest_pause, takes_replies = 5.0, True
    _news: "News | None" = None

    def __init__(self, index: StepIndex, host: "StepHost", written: int) -> None:
        super().__init__(host.letter.id, index)
        self._host, self._written, self._stopwatch = host, written, Stopwatch(self.log.entries.values())
        self._attached: dict[str, list[Any]] = {}  # under the key of each scope that it was made in
        self._no_waits: tuple[str, type[Exception]] | None = None
        if not host.may_wait:
            self._refuse_waits("its caller is in turn waiting for this actor")
        elif "order" in index.lacks:
            self._refuse_waits("it is too old")
        self._senders: dict[str, str] = {}  # the key of the step that makes each request

    def _refuse_waits(self, why: str, error: type[Exception] = DeadlockError) -> None:
        self._no_waits, self.takes_replies, self.longest_pause = (why, error), False, math.inf

    async def run(self, agent: object, message: Any) -> Any:
        if why := getattr(agent, "_why_no_waits", None):
            self._refuse_waits(why, ConversationError)  # which no agent takes for a tool's result
        try:
            if self.log.asks:
                self.news.take_peoples_answers()
            async with Scope(self.recorder).bounded(agent):
                try:
                    reply = await self._host.act(message)
                except SystemExit as exit:
                    raise error_of_exit(exit) from exit
            # Other messages have had the actor since it failed, so it may find that its work is not wanted.
            self.recorder.finish(whole=not (self.index.unclaimed and self._host.history.was_passed))
        except BaseException as error:
            self.recorder.give_up(error)
            # The failure of a call that came back is a part of its caller's run, and must happen again.
            if self._host.may_wait and self.is_live and self.fate_of(error) == "failed":
                self.recorder.forget_last_readings()
            raise
        finally:
            self.recorder.closed = True
            self._let_go()
        return reply

    def _let_go(self) -> None:
        """Cut the reference cycles, unless a task that the handler has left is still in a step."""
        if not self.recorder.busy:
            self.recorder.policy, self.recorder.waits = _ENDED, None
            self.recorder.order.let_go()
            self._news = None
            del self._host

    def is_running(self) -> bool:
        scope = Scope.current()
        return scope is not None and scope.recorder is self.recorder and not scope.is_stray

    async def busy_with(self, work: Awaitable[None]) -> None:
        scope = Scope.current()
        with scope.busy() if scope and scope.recorder is self.recorder else nullcontext():
            await work

    def has_ended(self, key: str) -> bool:
        entry = self.log.entries.get(key)
        return bool(entry and entry.ending) and self.recorder.has_heard_of(key)

    def is_in_step(self) -> bool:
        scope = Scope.current()
        return bool(scope and scope.recorder is self.recorder and scope.effect_key)

    def place(self) -> str | None:
        scope = Scope.current()
        return scope.key if scope and scope.recorder is self.recorder and scope.runs_again else None

    def next_key(self) -> str | None:
        return None

    # The policy

    def write(self, record: Record, call: Call | None) -> None:
        if self.recorder.closed:
            return
        if record.get("step") == "model":  # the whole request would cost as much as the history
            summary = prompt_summary(record["input"])
            record["input"] = summary | {"tools": [{"name": tool["name"]} for tool in summary["tools"]]}
        if record["kind"] in ("step", "cancel") and record["key"] in self._attached:
            record["did"] = self._attached[record["key"]].copy()
        if record["kind"] == "answer" and "signal" in record:
            self._host.attempt.take_signal(self.log.asks[record["id"]]["signal"], record.pop("signal"))
        if not self._written:
            record["format"] = FORMAT
        for field in record.keys() & _FROM_THE_CALLER:
            record[field] = thaw(record[field])
        self._stopwatch.stamp(record)
        data = pack(record)
        self.log.absorb(record)
        self._host.history.add_step(self.conversation, self._written, data, is_end=record["kind"] == "step")
        self._written += 1

    def flush(self) -> Awaitable[None]:
        return NO_WAIT if self.recorder.closed else self._host.attempt.flush()

    def check(self) -> None:
        self._host.attempt.check()

    @property
    def is_cut_off(self) -> bool:
        return self._host.is_cut_off

    async def take_share(self, claim: Claim) -> GiveBack:
        return await self._host.attempt.engine.worker.shares.take(claim, self._host.letter.to)

    @property
    def is_taken_over(self) -> bool:
        return self._host.is_taken_over

    def basis(self) -> str:
        attempt = self._host.attempt
        digest = hashlib.blake2b(attempt.starts_from or b"", digest_size=8).hexdigest()
        return f"{digest} {getattr(attempt.agent, 'version', '')}"

    def check_upgrade(self, owner: Any, changes: list[Change], basis: str) -> None:
        if hasattr(owner, "_check_upgrade") and (version := basis.partition(" ")[2]):
            host = self._host
            owner._check_upgrade(changes, int(version), host.attempt.committed, host.history.has_waited)

    def divergence(self, actor: str, problem: str) -> DivergenceError:
        letter = self._host.letter
        where = f"{letter.recipient}, in {actor}" if actor else str(letter.recipient)
        return DivergenceError(0, where, problem, letter.title)

    def fate_of(self, error: BaseException) -> Literal["cancelled", "diverged", "failed"]:
        if isinstance(self.recorder.fault, DivergenceError):
            return "diverged"
        rest = error.split(Cancelled)[1] if isinstance(error, BaseExceptionGroup) else error
        return "cancelled" if rest is None or isinstance(rest, Cancelled) else "failed"

    # Waiting

    @property
    def news(self) -> News:
        self._news = self._news or News(self, self._host)
        return self._news

    def now(self) -> float:
        return self._host.now()

    def on_unanswered(self, call: Call, kind: AskKind, prompt: str) -> None:
        if self._no_waits:
            (why, error), letter = self._no_waits, self._host.letter
            raise error(f"{letter.recipient} can't wait in {letter.title}, since {why}: {prompt}")

    def blocks_for(self, call: Call, kind: AskKind) -> bool:
        return True

    async def fetch_news(self, asks: list[Record]) -> None:
        await self.news.fetch(asks)

    def news_for(self, ask: Record) -> Record | None:
        return self.news.answer_to(ask)

    @property
    def has_yet_to_wait(self) -> bool:
        return not self._host.history.has_waited

    async def seal(self, asks: list[Record], has_changed: Callable[[], bool]) -> bool:
        host, state = self._host, await self._host.attempt.state()
        if not (has_changed() or self.recorder.closed):
            if self.recorder.new_times:
                self.write({"kind": "times", "times": self.recorder.new_times}, None)
            self.recorder.closed = self.recorder.is_sealed = True
            host.seal(self.news.pause(asks), state, [ask["key"] for ask in asks])
        return True

    @property
    def retries_asked(self) -> int:
        return sum(part.startswith("retry/") for part in self._host.history.parts)

    def take_cancel(self) -> bool:
        return self._host.is_asked_to_cancel and self.news.take_cancel()

    @property
    def has_cancelled(self) -> bool:
        return self.news.has_cancelled

    def hear(self) -> None:
        if not self.recorder.closed:
            self.news.hear()

    # What a step did besides giving its result

    def attach(self, item: Any) -> None:
        if (scope := Scope.current()) and scope.recorder is self.recorder and scope.key:
            self._attach(scope.key, item)

    def _attach(self, key: str, item: Any) -> None:
        for each in key, *ancestors(key):
            self._attached.setdefault(each, []).append(item)

    def note_request(self, request: str, effect_key: str | None) -> None:
        if effect_key is None:
            key = scope.key if (scope := Scope.current()) and scope.recorder is self.recorder else ""
        else:
            entries = reversed(self.log.entries.values())
            key = next((entry.key for entry in entries if entry.effect_key == effect_key), "")
        if key:
            self._senders.setdefault(request, key)
            self._attach(key, ["request", request])

    @asynccontextmanager
    async def callback(self, request: str, number: int) -> AsyncIterator[None]:
        """It is one event, so that a second try finds the handler's tasks as the call found them."""
        order, sender = self.recorder.order, self._senders.get(request, "")
        if (event := self.log.callbacks.get((request, number))) is None:
            event = Event(f"{sender}/{request}.{number}", "callback")
            self.write({"kind": "callback", "key": event.key, "callback": [request, number]}, None)
            order.add(event)
        order.expect(event)
        try:
            await order.wait_for(event, Call(event.key, "", "message", request, None, in_task=True))
            yield
        finally:
            order.done(event)

    async def replay(self, ending: Record, entry: Entry) -> None:
        items = [["callback", *ending["callback"]]] if "callback" in ending else ending.get("did")
        if items:
            with Scope(self.recorder, entry.key, entry.actor, entry.effect_key):
                for item in items:
                    await self._host.redo(item)


def read_steps(letter: str, history: "MessageHistory") -> tuple[StepLog, list[Record]]:
    log, records = StepLog(), list(map(unpack_to_show, history.steps(letter)))
    for record in records:
        log.absorb(record)
    return log, records
