"""Where in a turn the running code stands, which gives each step a key that survives a restart."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar, Token
from types import MappingProxyType
from typing import Any, ClassVar

import anyio

from greenroom.runtime._internal import current_scope, let_others_run

from .._errors import ConversationError
from ._ask import Suspended
from ._index import NEW_TASK, THE_CALL, Feature
from ._log import Call
from ._order import PATIENCE
from ._recorder import Recorder

_probe: ContextVar[None] = ContextVar("probe")


class Edge:
    """The end of a handler, or of one participant's turn. No effect of its code outlasts it."""

    __slots__ = ("busy", "has_ended", "is_over", "is_unwound", "outer", "stops")

    def __init__(self, outer: Edge | None) -> None:
        self.outer = outer
        self.has_ended = False
        """Its own code has returned or raised, and only the steps that are under way go on."""
        self.is_over = False
        self.is_unwound = False
        """A wait of its own code has raised `Suspended`, which a task may have kept to itself."""
        self.busy = 0
        """How many of its effects are running, or are on their way to or from the store."""
        self.stops: set[anyio.CancelScope] = set()


class Scope:
    """A part of a turn, such as a participant's or a tool call's. Use it once, with `with`.

    With no recorder it only marks the code as part of a turn, and may carry an idempotency key.
    """

    __slots__ = (
        "_awaits_call",
        "_failures",
        "_is_member",
        "_mark",
        "_origin",
        "_parent",
        "_restore",
        "actor",
        "edge",
        "effect_key",
        "in_step",
        "in_task",
        "key",
        "owners",
        "recorder",
        "task",
    )

    outbox: ClassVar[Any]
    """Makes steps of the messages that leave the turn."""

    def __init__(
        self, recorder: Recorder | None, key: str = "", actor: str = "", effect_key: str | None = None
    ) -> None:
        self.recorder, self.key, self.actor, self.effect_key = recorder, key, actor, effect_key
        self.task, self.in_task = "", False
        self.edge: Edge | None = None
        self.in_step: tuple[Any, ...] = ()
        """The steps that this lies within, the outermost first."""
        self.owners: Mapping[str, Any] = _NOBODY
        """The actor and the participants whose code this is, by name."""
        self._origin: Scope | None = None  # for a task's copy, the scope whose code started the task
        self._parent: Scope | None = None
        self._failures: list[Call] = []
        self._awaits_call = self._is_member = False

    def __enter__(self) -> None:
        if self.recorder is not None:
            self.recorder.index.open(self.key)
        self._restore: Token[Any] = current_scope.set(self)
        self._mark = _probe.set(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current_scope.reset(self._restore)
        if self.recorder is not None:
            if self._is_member and isinstance(error, Exception):
                self.recorder.failed_in.append((error, self.key))
            self.close()

    @contextmanager
    def part(self) -> Iterator[None]:
        """Enter for one part of a streamed call. `close` ends the scope."""
        self.__enter__()
        try:
            yield
        finally:
            current_scope.reset(self._restore)

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.index.close(self.key)
            self.recorder.wake()
        while self._parent is not None and self._failures:
            self._parent.hold(self._failures.pop(0))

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
        while scope._failures and scope.recorder and not scope.is_stray:
            scope.recorder.confirm(scope._failures.pop(0))
        return scope

    def hold(self, failure: Call) -> None:
        """Keep a step's failure until this task goes on, or the one that started it."""
        self._failures.append(failure)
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
        scope._mark = _probe.set(None)
        return scope

    # The edge

    @asynccontextmanager
    async def bounded(self, owner: object) -> AsyncIterator[None]:
        """Enter as the handler or the turn of `owner`. Its steps have all ended when this exits."""
        edge = self.edge = Edge(self.edge)
        self.owners = {**self.owners, self.actor: owner}
        with self:
            try:
                yield
            except BaseException as error:
                if not isinstance(error, GeneratorExit):
                    await self._end(edge, lambda: True, may_finish=not _is_interruption(error))
                raise
            await self._end(edge, self._has_reached_its_record, may_finish=True)
            if edge.is_unwound:
                raise Suspended
            while self._failures and self.recorder:
                self.recorder.confirm(self._failures.pop(0))

    async def _end(self, edge: Edge, is_whole: Callable[[], bool], *, may_finish: bool) -> None:
        """Let the running effects finish, since one that is cut off is made again. Then cancel them."""

        def is_settled() -> bool:
            return not edge.busy and is_whole()

        assert self.recorder is not None
        edge.has_ended = True
        try:
            if may_finish and not self.recorder.fault and not is_settled():
                with anyio.move_on_after(PATIENCE):
                    while not is_settled():
                        await self.recorder.wait_until(is_settled)
                        await let_others_run()  # such as a step that waited for another's turn to end
        finally:
            edge.is_over = True
            for stop in edge.stops:
                stop.cancel()
            if edge.stops or edge.busy:
                with anyio.CancelScope(shield=True):
                    await self.recorder.wait_until(lambda: not edge.stops)

    def _has_reached_its_record(self) -> bool:
        """A task that the code does not wait for may have got further the first time."""
        entries = self.recorder.index.left_over() if self.recorder else ()
        return not any(e.in_task and e.is_binding and e.key.startswith(f"{self.key}/") for e in entries)

    @property
    def is_over(self) -> bool:
        """Whether the handler or the turn has ended, with all its steps."""
        edge = self.edge
        while edge is not None and not edge.is_over:
            edge = edge.outer
        return edge is not None or (self.recorder is not None and self.recorder.closed)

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


_NOBODY: Mapping[str, Any] = MappingProxyType({})


def stray_error(what: str) -> ConversationError:
    return ConversationError(
        f"This task has outlived its handler or its turn, so {what} is refused. "
        "Await the task there, or start it with after_commit."
    )


def _is_interruption(error: BaseException) -> bool:
    return isinstance(error, anyio.get_cancelled_exc_class() | KeyboardInterrupt)
