"""Where in a turn the running code stands, which gives each step a key that survives a restart."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar, Token
from types import MappingProxyType
from typing import Any, ClassVar

import anyio

from greenroom.runtime._internal import NO_WAIT, current_scope, let_others_run

from .._errors import ConversationError
from ._ask import Suspended
from ._index import NEW_TASK, THE_CALL, Feature
from ._log import Call
from ._order import PATIENCE
from ._recorder import Recorder

_probe: ContextVar[None] = ContextVar("probe")
_OF_NO_TASK = Context().run(_probe.set, None)


class Edge:
    """The end of a handler, or of one participant's turn. No effect of its code outlasts it."""

    has_ended = False
    """Its own code has returned or raised, and only the steps that are under way go on."""
    is_over = False
    is_unwound = False
    """A wait of its own code has raised `Suspended`, which a task may have kept to itself."""
    _runs: tuple[Callable[[], object], ...] = ()  # what stops each team that its code is running
    _inner: tuple[Edge, ...] = ()  # of those teams' open turns
    _tasks: list[Scope] | None = None

    def __init__(self, scope: Scope) -> None:
        assert scope.recorder is not None
        self._scope, self._recorder, self.outer = scope, scope.recorder, scope.edge
        self.busy = 0
        """How many of its effects are running, or are on their way to or from the store."""

    @property
    def is_awaited(self) -> bool:
        """Whether this or an edge around it waits for its effects."""
        return self.has_ended or (self.outer is not None and self.outer.is_awaited)

    @property
    def _is_busy(self) -> bool:
        return bool(self.busy) or any(edge._is_busy for edge in self._inner)

    @contextmanager
    def run(self, stop: Callable[[], object]) -> Iterator[None]:
        self._runs += (stop,)
        try:
            yield
        finally:
            self._runs = tuple(each for each in self._runs if each is not stop)
            self._recorder.wake()

    def add_task(self, scope: Scope) -> None:
        """A task's scope and its context refer to each other, until this parts them."""
        self._tasks = self._tasks or []
        self._tasks.append(scope)

    def __aenter__(self) -> Awaitable[None]:
        if self.outer:
            self.outer._inner += (self,)
        self._scope.__enter__()
        return NO_WAIT

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope, recorder = self._scope, self._recorder
        del self._scope  # which refers to this
        try:
            if not isinstance(error, GeneratorExit):
                self.has_ended = True
                if self.busy or self._runs or recorder.running or recorder.index.unclaimed:
                    await self._stop_steps(recorder, scope.key, error)
                self.is_over = True
            if error is None:
                if self.is_unwound:
                    raise Suspended
                scope.confirm_failures()
        except BaseException as raised:
            scope.__exit__(None, raised, None)
            raise
        finally:
            while self._tasks:
                self._tasks.pop()._mark = _OF_NO_TASK
            if self.outer:
                self.outer._inner = tuple(edge for edge in self.outer._inner if edge is not self)
        scope.__exit__(kind, error, traceback)

    async def _stop_steps(self, recorder: Recorder, key: str, error: BaseException | None) -> None:
        """Let the running effects finish, since one that is cut off is made again. Then cancel them."""

        def is_settled() -> bool:
            """A task that the code does not wait for may have got further the first time."""
            entries = () if error or self._is_busy else recorder.index.left_over()
            is_behind = any(e.in_task and e.is_binding and e.key.startswith(f"{key}/") for e in entries)
            return not (self._is_busy or is_behind)

        def stops() -> Iterator[anyio.CancelScope]:
            return (step.stop for step in recorder.running if step.stop and step.scope.edge is self)

        is_interrupted = isinstance(error, anyio.get_cancelled_exc_class() | KeyboardInterrupt)
        try:
            if not (is_interrupted or recorder.fault or is_settled()):
                with anyio.move_on_after(PATIENCE):
                    while not is_settled():
                        await recorder.wait_until(is_settled)
                        await let_others_run()  # such as a step that waited for another's turn to end
        finally:
            self.is_over = True
            for stop in stops():
                stop.cancel()
            for stop_run in self._runs:
                stop_run()
            with anyio.CancelScope(shield=True):
                # A team keeps its turn's calls as it stops, and the state that is saved next must have them.
                await recorder.wait_until(lambda: not (self._runs or any(stops())))


class Scope:
    """A part of a turn, such as a participant's or a tool call's. Use it once, with `with`.

    With no recorder it only marks the code as part of a turn, and may carry an idempotency key.
    """

    outbox: ClassVar[Any]
    """Makes steps of the messages that leave the turn."""

    task, in_task = "", False
    edge: Edge | None = None
    in_step: tuple[Any, ...] = ()
    """The steps that this lies within, the outermost first."""
    owners: Mapping[str, Any] = MappingProxyType({})
    """The actor and the participants whose code this is, by name."""
    _origin: Scope | None = None  # for a task's copy, the scope whose code started the task
    _parent: Scope | None = None
    _failures: tuple[Call, ...] = ()
    _awaits_call = _is_member = False

    def __init__(
        self, recorder: Recorder | None, key: str = "", actor: str = "", effect_key: str | None = None
    ) -> None:
        self.recorder, self.key, self.actor, self.effect_key = recorder, key, actor, effect_key

    def __enter__(self) -> None:
        if self.recorder is not None:
            self.recorder.index.open(self.key)
        self._restore: Token[Any] = current_scope.set(self)
        self._mark = _probe.set(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current_scope.reset(self._restore)
        if self.recorder is not None:
            if isinstance(error, Exception) and self._is_member:
                self.recorder.failed_in += ((error, self.key),)
            self.close()

    def leave(self) -> None:
        """After one part of a streamed call. The scope may be entered again, until `close` ends it."""
        current_scope.reset(self._restore)

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.index.close(self.key)
            self.recorder.wake()
        if self._failures and self._parent is not None:
            failures, self._failures = self._failures, ()
            for failure in failures:
                self._parent.hold(failure)

    @staticmethod
    def current() -> Scope | None:
        """The scope of the running code, or None if nothing is being recorded."""
        scope: Scope | None = current_scope.get()
        return None if scope is None or scope.recorder is None else scope

    @staticmethod
    def lacks(feature: Feature) -> bool:
        """Whether the running turn or handler was begun by a release that did not have this."""
        scope: Scope | None = current_scope.get()
        return scope is not None and scope.recorder is not None and feature in scope.recorder.index.lacks

    @staticmethod
    def has_inner_ask() -> bool:
        """Whether the running code lies within a handler or a participant's turn, and has an open ask."""
        if (scope := Scope.current()) is None or scope.recorder is None or scope.edge is None:
            return False
        asks = scope.recorder.log.asks.values()
        return any("answer" not in ask and ask["key"].startswith(f"{scope.key}/") for ask in asks)

    @staticmethod
    def announce(name: str, input: Any) -> None:
        """Call this before an effect that can be no step."""
        if (scope := Scope.current()) and scope.recorder:
            scope.refuse_stray(name)
            scope.recorder.policy.on_unrecorded(Call(scope.key, scope.actor, "step", name, input))

    @staticmethod
    def child(name: str | None = None, *, of: Any = None) -> Scope:
        """A scope within the current one: a participant's, or else one that is known by what it is `of`."""
        outer = Scope.current()
        if outer is None or outer.recorder is None:
            around = current_scope.get()
            return Scope(None, effect_key=around and around.effect_key)
        parent = outer.carry_on()
        if name is not None:
            key, actor = f"{parent.key}/{name}", f"{parent.actor}/{name}".removeprefix("/")
        else:
            key, actor = outer.recorder.index.scope_key(parent, of), parent.actor
            parent.name_task(key)
        scope = parent.inside(key, parent.effect_key)
        scope.actor, scope._is_member = actor, name is not None
        outer.recorder.index.open(key)  # already, since the scopes beside it may start first
        return scope

    @staticmethod
    def of_call(name: str, arguments: str) -> Scope:
        """The scope of a call that a model asked for, whose step is known whatever becomes of its tool."""
        scope = Scope.child(of=[name, arguments])
        scope._awaits_call = True
        return scope

    @property
    def has_result(self) -> bool:
        """For the scope of a model's call, whether its result is on record."""
        entry = self.recorder and self.recorder.log.entries.get(f"{self.key}/{THE_CALL}")
        return bool(entry and entry.outcome)

    def take_call(self) -> bool:
        """Whether this is the scope of a model's call, and the step that asks is the first to."""
        origin = self._origin or self
        awaited, origin._awaits_call = origin._awaits_call, False
        return awaited

    def inside(self, key: str, effect_key: str | None) -> Scope:
        scope = Scope(self.recorder, key, self.actor, effect_key)
        scope._parent, scope.in_task = self, self.in_task
        scope.edge, scope.in_step, scope.owners = self.edge, self.in_step, self.owners
        return scope

    # Tasks

    def carry_on(self) -> Scope:
        """This task's own view of the scope. Its code is going on, so the failures that it has met stand."""
        scope = self._in_this_task()
        if scope._failures and not scope.is_stray:
            scope.confirm_failures()
        return scope

    def confirm_failures(self) -> None:
        failures, self._failures = self._failures, ()
        if self.recorder is not None:
            for failure in failures:
                self.recorder.confirm(failure)

    def hold(self, failure: Call) -> None:
        """Keep a step's failure until this task goes on, or the one that started it."""
        self._failures += (failure,)
        if self._origin is not None:
            self._origin.hold(failure)

    def name_task(self, key: str) -> None:
        if self.task == NEW_TASK:
            self.task = key.rpartition("/")[2]

    def _in_this_task(self) -> Scope:
        scope = self
        try:
            _probe.reset(self._mark)
        except ValueError:  # a token resets only in the context that made it
            scope = self.inside(self.key, self.effect_key)
            scope._origin, scope._parent, scope.in_task = self, None, True
            scope.task = self.recorder.index.task_key(self) if self.recorder else NEW_TASK
            current_scope.set(scope)
            if self.edge and not self.edge.is_over:
                self.edge.add_task(scope)
        scope._mark = _probe.set(None)
        return scope

    # The edge

    def bounded(self, owner: object) -> Edge:
        """To enter as the handler or the turn of `owner`. Its steps have all ended when that exits."""
        self.edge, self.owners = Edge(self), {**self.owners, self.actor: owner}
        return self.edge

    @contextmanager
    def busy(self) -> Iterator[None]:
        """The block is no step, but the run does not come to rest during it, and the edge waits for it."""
        assert self.recorder is not None
        counters: list[Recorder | Edge] = [self.recorder, self.edge] if self.edge else [self.recorder]
        for each in counters:
            each.busy += 1
        try:
            yield
        finally:
            for each in counters:
                each.busy -= 1
            self.recorder.wake()

    @staticmethod
    def team_run(stop: Callable[[], object]) -> AbstractContextManager[None]:
        """If the block is still running at the edge of the running code, that calls `stop` and waits."""
        scope = Scope.current()
        return scope.edge.run(stop) if scope and scope.edge else nullcontext()

    @property
    def is_over(self) -> bool:
        """Whether the handler or the turn has ended, with all its steps."""
        edge = self.edge
        while edge is not None and not edge.is_over:
            edge = edge.outer
        return edge is not None or (self.recorder is not None and self.recorder.closed)

    @property
    def runs_again(self) -> bool:
        """Whether every step around this code is a workflow, which may wait."""
        return all(step.can_wait for step in self.in_step)

    @property
    def is_unwound(self) -> bool:
        holder = self.in_step[-1] if self.in_step else self.edge
        return holder is not None and bool(holder.is_unwound)

    @property
    def is_stray(self) -> bool:
        """Whether this code has outlived its handler or its turn, and is not finishing a step of theirs."""
        edge = self.edge
        while edge is not None and not edge.has_ended:
            edge = edge.outer
        if edge is None:
            return self.recorder is not None and self.recorder.closed
        return self.is_over or not any(step.is_running and step.scope.edge is edge for step in self.in_step)

    def refuse_stray(self, what: str) -> None:
        if self.is_stray:
            raise stray_error(what)


def stray_error(what: str) -> ConversationError:
    return ConversationError(
        f"This task has outlived its handler or its turn, so {what} is refused. "
        "Await the task there, or start it with after_commit."
    )
