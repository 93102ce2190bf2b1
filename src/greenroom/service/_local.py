"""Runs conversations in this process. Replicas meet only in the store, where a lock picks a run's owner."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import count
from uuid import uuid4

import anyio
from anyio.abc import TaskGroup
from fastapi import HTTPException

from greenroom.agents import TaskResult
from greenroom.agents.messages import TextMessage
from greenroom.runtime import OperationCancelled
from greenroom.state import AlreadyAnsweredError, ConversationBusyError, OpenTurnError, StoreError
from greenroom.teams import Conversation

from .._handoff import as_reply
from ._admission import admit
from ._backend import Backend
from ._errors import logger, too_many

_TICK = 0.5  # seconds between looks at what other replicas have done
_TICKS_A_SWEEP = 4
_READS_A_TICK = 100  # more watched conversations take turns
_RETRY_SECONDS = 60  # before a run that could not be resumed is tried again
_PATIENCE = 10  # seconds that a request waits for a conversation's lock
_CANCEL_KEY = "greenroom.service/cancel"  # among the store's actors: the latest request to cancel


class _Run:
    def __init__(self, id: str, team: str, task: TextMessage | None) -> None:
        self.id, self.team, self.task = id, team, task
        self.chat: Conversation | None = None
        self.scope = anyio.CancelScope()  # cancelled to give the turn up
        self.lease = anyio.CancelScope()  # cancelled to leave the turn to another process
        self.settled = anyio.Event()  # the task is committed, or has met with `refusal`
        self.refusal: Exception | None = HTTPException(409, "The run was stopped as it started")
        self.ended = anyio.Event()

    def accept(self) -> None:
        self.refusal = None
        self.settled.set()


@asynccontextmanager
async def open_local_runner(backend: Backend, *, sweeps: bool = True) -> AsyncIterator["LocalRunner"]:
    """Unless it `sweeps` the store for runs that were cut off, it resumes only those it is told to."""
    async with anyio.create_task_group() as tasks:
        runner = LocalRunner(backend, tasks)
        tasks.start_soon(runner.patrol, sweeps)
        yield runner
        await runner.stop()
        tasks.cancel_scope.cancel()


class LocalRunner:
    def __init__(self, backend: Backend, tasks: TaskGroup) -> None:
        self._backend, self._tasks = backend, tasks
        self._store, self._feed, self._readings = backend.store, backend.feed, backend.readings
        self._runs: dict[str, _Run] = {}
        self._retry_at: dict[str, float] = {}
        self._stopping = False
        self._last_cancel: bytes | None = None
        self._runs_at_last_look: set[_Run] = set()

    async def start(self, id: str, team: str, task: TextMessage | None) -> None:
        async def attempt() -> None:
            reading = await self._readings.find(id)
            if not admit(reading, self._backend.teams, team, task):
                return
            if self._stopping:
                raise HTTPException(503, "The server is shutting down", {"Retry-After": "1"})
            if id in self._runs:
                raise ConversationBusyError(f"The conversation {id!r} is busy")
            if not self._has_room():
                raise too_many("runs", self._backend.limits.runs)
            if task is None:
                await self._carry_on(id, team)
                return
            run = self._launch(id, team, task)
            await run.settled.wait()
            if run.refusal is not None:
                raise run.refusal

        await patiently(attempt)

    async def answer(self, id: str, ask: str, answer: str | bool) -> None:
        async def attempt() -> None:
            summary = (await self._readings.get(id)).summary
            team = self._backend.teams.require(summary["team"])
            if summary["status"] == "running":
                raise AlreadyAnsweredError("The conversation is running, and waits on no ask")
            async with self._store.journal(id) as journal:
                try:
                    await journal.answer(ask, answer)
                except ValueError as error:
                    raise HTTPException(422, str(error)) from None
            self.resume(id, team)

        await patiently(attempt)

    async def cancel(self, id: str) -> None:
        async def attempt() -> None:
            if run := self._runs.get(id):
                run.scope.cancel()
            try:
                await self._abandon(id)
            except ConversationBusyError:
                if run is None:
                    await self._store.save_actor(_CANCEL_KEY, f"{uuid4()} {id}".encode())
                raise ConversationBusyError(
                    f"The run did not stop in {_PATIENCE} seconds. It is open in a process that is stuck "
                    "or is not a server, or its agent resists cancellation."
                ) from None

        await patiently(attempt)
        self._feed.poke(id)

    async def _abandon(self, id: str) -> None:
        async with self._store.journal(id) as journal:
            if not journal.head.turn_is_open:
                return
            if not journal.head.turn_record.has_calls:
                await journal.abandon(reason="Cancelled")
                return
            name = self._backend.teams.require(journal.head.label)  # whose agents are to keep the calls
        async with await self._backend.teams.build(name) as team, Conversation(team, self._store, id) as chat:
            await chat.abandon("Cancelled")

    def resume(self, id: str, team: str) -> None:
        """Carry on if the journal says `running`. What can't be done now is left to a later try."""
        self._feed.poke(id)
        if id not in self._runs and self._has_room():
            self._launch(id, team, None)

    def ending(self, id: str) -> anyio.Event | None:
        """What is set when the conversation's run in this process ends. None if it has none."""
        return self._runs[id].ended if id in self._runs else None

    def is_resting(self, id: str) -> bool:
        """Whether the conversation failed here too lately to be resumed unasked."""
        return id in self._retry_at

    async def let_go(self, id: str) -> None:
        """Leave a run to another process: at once or, in a shutdown, after its turn."""
        if run := self._runs.get(id):
            if not self._stopping:
                run.lease.cancel()
            await run.ended.wait()

    async def patrol(self, sweeps: bool) -> None:
        """Keep up with the other replicas: what they write, what they ask to cancel and what they drop."""
        failing = False
        for tick in count():
            elsewhere = [id for id in self._feed.watched if id not in self._runs]
            stride = 1 + len(elsewhere) // _READS_A_TICK
            for id in elsewhere[tick % stride :: stride]:
                self._feed.poke(id)
            self._retry_at = {id: at for id, at in self._retry_at.items() if at > anyio.current_time()}
            try:
                await self._heed_cancel()
                if sweeps and not tick % _TICKS_A_SWEEP:
                    await self._sweep()
                failing = False
            except StoreError as error:
                if not failing:
                    logger.error("Cannot reach the store, and will keep trying: %s", error)
                failing = True
            await anyio.sleep(_TICK)

    async def stop(self) -> None:
        self._stopping = True
        if runs := list(self._runs.values()):
            logger.warning("Stopping once the open turns have ended: %d to go", len(runs))
        for run in runs:
            if run.chat is not None:
                run.chat.suspend()
        with anyio.move_on_after(self._backend.limits.shutdown_seconds):
            for run in runs:
                await run.ended.wait()

    def _has_room(self) -> bool:
        return not self._stopping and len(self._runs) < self._backend.limits.runs

    def _launch(self, id: str, team: str, task: TextMessage | None) -> _Run:
        run = self._runs[id] = _Run(id, team, task)
        self._tasks.start_soon(self._own, run)
        return run

    async def _carry_on(self, id: str, team: str) -> None:
        async with self._store.journal(id) as journal:
            admit(await self._readings.find(id), self._backend.teams, team, None)
            await journal.end_run("running", None)
        self.resume(id, team)

    async def _own(self, run: _Run) -> None:
        try:
            with run.lease:
                async with await self._backend.teams.build(run.team) as team:
                    run.chat = Conversation(team, self._store, run.id, label=run.team, resumable=True)
                    async with run.chat as chat:
                        with run.scope:
                            await self._play(run, chat)
                        if run.scope.cancelled_caught:
                            await chat.abandon()
        except Exception as error:
            if run.task is not None and not run.settled.is_set():
                run.refusal = error
            elif not isinstance(error, ConversationBusyError):
                logger.error("The run of %r failed", run.id, exc_info=error)
                if not isinstance(error, StoreError):
                    self._retry_at[run.id] = anyio.current_time() + _RETRY_SECONDS
        finally:
            del self._runs[run.id]
            run.chat = None
            run.settled.set()
            run.ended.set()
            self._feed.end(run.id)

    async def _play(self, run: _Run, chat: Conversation) -> None:
        # Judged again now that the lock is held: another replica may have been quicker.
        if run.task is None:
            if chat.status != "running":
                return
        elif not admit(await self._readings.find(run.id), self._backend.teams, run.team, run.task):
            run.accept()
            return
        task = None if run.task is None else await as_reply(run.task, chat.team)
        try:
            async with aclosing(chat.run_stream(task=task)) as stream:
                async for item in stream:
                    if self._stopping:
                        chat.suspend()
                    if not isinstance(item, TaskResult):
                        run.accept()
                        self._feed.hear(run.id, item)
                    elif not run.settled.is_set():
                        run.refusal = HTTPException(409, f"The team took no task: {item.stop_reason}")
        except OpenTurnError:
            advice = "The last turn is unfinished. Start a run with no task to carry on, or cancel it."
            raise HTTPException(409, advice) from None
        except OperationCancelled:
            await chat.abandon()
        except asyncio.CancelledError:
            # One that an agent raised itself would stop every other run, and this one would be resumed.
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            await chat.abandon()

    async def _heed_cancel(self) -> None:
        """A request that is new since the last look was made after the runs of that time began."""
        runs = set(self._runs.values())
        request = await self._store.load_actor(_CANCEL_KEY)
        if request is not None and request != self._last_cancel:
            run = self._runs.get(request.decode().partition(" ")[2])
            if run is not None and run in self._runs_at_last_look:
                run.scope.cancel()
        self._last_cancel, self._runs_at_last_look = request, runs

    async def _sweep(self) -> None:
        """Resume each conversation that is `running` while nobody has its lock, or may return for it."""
        for each in await self._store.conversations(status="running"):
            team = self._backend.teams.find(each.label)
            if team is None or not self._has_room() or each.id in self._runs or self.is_resting(each.id):
                continue
            # Asking for the lock first spares building a team for every run of every other replica.
            if await self._store.is_unattended(each.id):
                self.resume(each.id, team)


async def patiently(attempt: Callable[[], Awaitable[None]]) -> None:
    """Try until the conversation's lock is free. A run holds it for a moment after its last commit."""
    deadline, pause = anyio.current_time() + _PATIENCE, 0.01
    while anyio.current_time() < deadline:
        with suppress(ConversationBusyError):
            await attempt()
            return
        await anyio.sleep(pause := min(pause * 2, _TICK / 2))
    await attempt()
