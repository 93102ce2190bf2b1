"""Runs each conversation on the worker that owns its cluster actor.

Any server sends its commands to the actor, which gives them to its worker's local runner. A run outlasts the
command that started it, so the actor sends itself a `_Watch` for as long as the journal says `running`. That
keeps the actor where it is, and it is the mail on which a successor carries the run on.

A frozen owner still has the conversation's lock. Its successor breaks that, and the journal's
compare-and-append refuses whatever the old owner writes afterwards.
"""

import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup
from fastapi import HTTPException

from greenroom.agents.messages import TextMessage
from greenroom.runtime import (
    AgentId,
    MessageContext,
    RoutedAgent,
    TopicId,
    UndeliverableException,
    message_handler,
)
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import Store, StoreError

from ._admission import admit
from ._backend import Backend, Runner
from ._errors import explain, logger
from ._local import _LocalRunner, _Run

Cluster = Callable[[Store], NatsRuntime]

_WATCH_SECONDS = 2  # the longest that a command waits behind a run
_LOCK_SECONDS = 0.5  # someone who only looks at a lock has let go by then
_COMMAND_SECONDS = 60


@dataclass
class _Command:
    verb: Literal["start", "answer", "cancel", "look"]
    task: TextMessage | None = None
    ask: str = ""
    answer: bool | str = ""


@dataclass
class _Refusal:
    status: int
    detail: str
    headers: dict[str, str]


@dataclass
class _Watch:
    after: int  # how many commands: a later one has started a watch of its own


@asynccontextmanager
async def open_cluster_runner(cluster: Cluster, backend: Backend) -> AsyncIterator[Runner]:
    async with cluster(backend.store) as runtime, anyio.create_task_group() as tasks:
        worker = _Worker(backend, tasks)
        tasks.start_soon(worker.patrol)
        for team in backend.teams.names:
            await _Conversation.register(runtime, _type_of(team), partial(_Conversation, worker, team))
        for each in await backend.store.conversations(status="running"):  # perhaps from before the cluster
            if (name := backend.teams.find(each.label)) and not await backend.store.is_open(each.id):
                await runtime.publish_message(_Command("look"), TopicId(f"{_type_of(name)}:", each.id))
        yield _Front(backend, runtime)
        for team in backend.teams.names:
            runtime.unregister(_type_of(team))
        await worker.stop()
        tasks.cancel_scope.cancel()


class _Front:
    def __init__(self, backend: Backend, runtime: NatsRuntime) -> None:
        self._backend, self._runtime = backend, runtime

    async def start(self, id: str, team: str, task: TextMessage | None) -> None:
        if admit(await self._backend.readings.find(id), self._backend.teams, team, task):
            await self._send(id, team, _Command("start", task))

    async def answer(self, id: str, ask: str, answer: str | bool) -> None:
        await self._send(id, await self._team_of(id), _Command("answer", None, ask, answer))

    async def cancel(self, id: str) -> None:
        await self._send(id, await self._team_of(id), _Command("cancel"))

    async def _team_of(self, id: str) -> str:
        return self._backend.teams.require((await self._backend.readings.get(id)).summary["team"])

    async def _send(self, id: str, team: str, command: _Command) -> None:
        actor = AgentId(_type_of(team), id)
        try:
            refusal = await self._runtime.send_message(command, actor, timeout=_COMMAND_SECONDS)
        except (TimeoutError, UndeliverableException):
            raise HTTPException(503, "No worker has answered", {"Retry-After": "5"}) from None
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        self._backend.feed.poke(id)
        if refusal:
            raise HTTPException(refusal.status, refusal.detail, refusal.headers)


class _Worker(_LocalRunner):
    """A local runner that resumes a run when its actor says so, and stops it when its actor moves."""

    def __init__(self, backend: Backend, tasks: TaskGroup) -> None:
        super().__init__(backend, tasks)
        self._leases: dict[str, anyio.CancelScope] = {}

    async def obey(self, id: str, team: str, command: _Command) -> None:
        await self._take_over(id)
        match command.verb:
            case "start":
                await self.start(id, team, command.task)
            case "answer":
                await self.answer(id, command.ask, command.answer)
            case "cancel":
                await self.cancel(id)

    async def watch(self, id: str, team: str) -> bool:
        """See to it that an unfinished run is going, and wait for it a while. False if there is none."""
        try:
            if id not in self._runs:
                reading = await self._readings.find(id)
                if reading is None or reading.summary["status"] != "running":
                    self._retry_at.pop(id, None)
                    return False
                if self._retry_at.get(id, 0) < anyio.current_time():
                    await self._take_over(id)
                    self._resume(id, team)
        except StoreError as error:
            logger.error("Cannot read %r, and will keep trying: %s", id, error)
        with anyio.move_on_after(_WATCH_SECONDS):
            await (self._runs[id].ended.wait() if id in self._runs else anyio.sleep_forever())
        return True

    async def let_go(self, id: str) -> None:
        """Leave a run to the actor's next owner: at once or, in a shutdown, after its turn."""
        if run := self._runs.get(id):
            if not self._stopping:
                self._leases[id].cancel()
            await run.ended.wait()

    async def _take_over(self, id: str) -> None:
        if id not in self._runs and await self._store.is_open(id):
            await anyio.sleep(_LOCK_SECONDS)
            await self._store.break_lock(id)

    def _launch(self, id: str, team: str, task: TextMessage | None) -> _Run:
        self._leases[id] = anyio.CancelScope()
        return super()._launch(id, team, task)

    async def _own(self, run: _Run) -> None:
        with self._leases[run.id]:
            try:
                await super()._own(run)
            finally:
                del self._leases[run.id]

    async def _sweep(self) -> None:
        """Mail takes the place of this."""


class _Conversation(RoutedAgent):
    def __init__(self, worker: _Worker, team: str) -> None:
        super().__init__("A conversation")
        self._worker, self._team, self._commands = worker, team, 0

    @message_handler
    async def on_command(self, message: _Command, ctx: MessageContext) -> _Refusal | None:
        # Neither a failure nor a cancellation may undo the watch: the journal may have been written.
        with anyio.CancelScope(shield=True):
            self._commands += 1
            await self._watch()
            try:
                await self._worker.obey(self.id.key, self._team, message)
            except Exception as error:
                reply = explain(error)
                return _Refusal(reply.status_code, reply.detail, dict(reply.headers or {}))
        return None

    @message_handler
    async def on_watch(self, message: _Watch, ctx: MessageContext) -> None:
        if message.after == self._commands and await self._worker.watch(self.id.key, self._team):
            await self._watch()

    async def _watch(self) -> None:
        await self.runtime.publish_message(_Watch(self._commands), TopicId(f"{self.type}:", self.id.key))

    async def save_state(self) -> Mapping[str, Any]:
        return {"commands": self._commands}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._commands = state["commands"]

    async def close(self) -> None:
        await self._worker.let_go(self.id.key)


def _type_of(team: str) -> str:
    return "conversation." + re.sub(r"[^\w.]", lambda odd: f"-{ord(odd[0]):x}-", team)
