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
from ._local import LocalRunner, open_local_runner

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
    async with cluster(backend.store) as runtime, open_local_runner(backend, sweeps=False) as local:
        for team in backend.teams.names:
            await _Conversation.register(
                runtime, _type_of(team), partial(_Conversation, backend, local, team)
            )
        for each in await backend.store.conversations(status="running"):  # perhaps from before the cluster
            if (name := backend.teams.find(each.label)) and not await backend.store.is_open(each.id):
                await runtime.publish_message(_Command("look"), TopicId(f"{_type_of(name)}:", each.id))
        yield _Front(backend, runtime)
        for team in backend.teams.names:
            runtime.unregister(_type_of(team))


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


class _Conversation(RoutedAgent):
    def __init__(self, backend: Backend, local: LocalRunner, team: str) -> None:
        super().__init__("A conversation")
        self._backend, self._local, self._team, self._commands = backend, local, team, 0

    @message_handler
    async def on_command(self, message: _Command, ctx: MessageContext) -> _Refusal | None:
        # Neither a failure nor a cancellation may undo the watch: the journal may have been written.
        with anyio.CancelScope(shield=True):
            self._commands += 1
            await self._watch()
            try:
                await self._obey(self.id.key, message)
            except Exception as error:
                reply = explain(error)
                return _Refusal(reply.status_code, reply.detail, dict(reply.headers or {}))
        return None

    @message_handler
    async def on_watch(self, message: _Watch, ctx: MessageContext) -> None:
        if message.after == self._commands and await self._keep_going(self.id.key):
            ending = self._local.ending(self.id.key)
            with anyio.move_on_after(_WATCH_SECONDS):
                await (ending.wait() if ending else anyio.sleep_forever())
            await self._watch()

    async def _obey(self, id: str, command: _Command) -> None:
        await self._take_over(id)
        match command.verb:
            case "start":
                await self._local.start(id, self._team, command.task)
            case "answer":
                await self._local.answer(id, command.ask, command.answer)
            case "cancel":
                await self._local.cancel(id)

    async def _keep_going(self, id: str) -> bool:
        """See to it that an unfinished run is going. False if there is none."""
        if self._local.ending(id):
            return True
        try:
            reading = await self._backend.readings.find(id)
            if reading is None or reading.summary["status"] != "running":
                return False
            if not self._local.is_resting(id):
                await self._take_over(id)
                self._local.resume(id, self._team)
        except StoreError as error:
            logger.error("Cannot read %r, and will keep trying: %s", id, error)
        return True

    async def _take_over(self, id: str) -> None:
        if not self._local.ending(id) and await self._backend.store.is_open(id):
            await anyio.sleep(_LOCK_SECONDS)
            await self._backend.store.break_lock(id)

    async def _watch(self) -> None:
        await self.runtime.publish_message(_Watch(self._commands), TopicId(f"{self.type}:", self.id.key))

    async def save_state(self) -> Mapping[str, Any]:
        return {"commands": self._commands}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._commands = state["commands"]

    async def close(self) -> None:
        await self._local.let_go(self.id.key)


def _type_of(team: str) -> str:
    return "conversation." + re.sub(r"[^\w.]", lambda odd: f"-{ord(odd[0]):x}-", team)
