"""The runners of one process, and how it keeps up with what other processes do."""

from contextlib import suppress
from contextvars import Context
from itertools import count

import anyio

from greenroom.runtime import AgentRuntime, LocalRuntime, RuntimeStoppedError, detach
from greenroom.state import Store, StoreError

from ._chats import Chats
from ._feed import Feed
from ._inbox import Inbox, read_inbox
from ._runner import Runner, logger

_TICK = 0.5  # seconds
_READS_A_TICK = 100  # more conversations take turns


class Runners:
    def __init__(
        self, runtime: AgentRuntime, store: Store, chats: Chats, max_runs: int, inbox_limit: int
    ) -> None:
        self.runtime, self.store, self.chats, self.inbox_limit = runtime, store, chats, inbox_limit
        self.feed = Feed(self._start_ticking)
        self.slots = anyio.Semaphore(max_runs, fast_acquire=True)
        self.is_cluster = not isinstance(runtime, LocalRuntime)
        """A cluster's actor stays on one worker, and its run with it. A local one follows its mail."""
        self.is_closing = self._is_ticking = False
        self.by_id: dict[str, Runner] = {}

    async def wake(self, id: str, team: str, inbox: Inbox) -> None:
        """This is a task of its own, which inherits no context from whoever sent the actor's message."""
        self.feed.poke(id)
        if id in self.by_id:
            self.by_id[id].hear(inbox)
        elif not self.is_closing:
            runner = self.by_id[id] = Runner(self, id, team, inbox)
            self._start_ticking()
            await self._serve(runner)

    def is_running(self, id: str) -> bool:
        return id in self.by_id

    async def may_take_over(self, id: str) -> bool:
        with suppress(StoreError):
            return self.is_cluster or await self.store.is_unattended(id)
        return False

    async def let_go(self, id: str) -> None:
        if self.is_cluster and (runner := self.by_id.get(id)):
            runner.life.cancel()
            await runner.ended.wait()

    async def close(self, timeout: float) -> None:
        self.is_closing = True
        if runners := [runner for runner in self.by_id.values() if runner.chat]:
            logger.warning("Stopping once the open turns have ended: %d to go", len(runners))
        for runner in runners:
            if runner.chat:
                runner.chat.suspend()
        try:
            with anyio.move_on_after(timeout):
                for runner in runners:
                    await runner.ended.wait()
        finally:
            with anyio.CancelScope(shield=True):
                for runner in (runners := list(self.by_id.values())):
                    runner.life.cancel()
                for runner in runners:
                    await runner.ended.wait()
                await self.chats.close()

    async def _serve(self, runner: Runner) -> None:
        try:
            with runner.life, suppress(RuntimeStoppedError):
                await runner.serve()
        except Exception:
            logger.exception("Cannot run %r, and will try again", runner.id)
        finally:
            del self.by_id[runner.id]
            runner.ended.set()
            self.feed.end(runner.id)

    def _start_ticking(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            Context().run(detach, self._tick)

    async def _tick(self) -> None:
        """Only while something runs or is watched here."""
        try:
            for tick in count():
                await anyio.sleep(_TICK)
                if not (self.feed.watched or (self.by_id and not self.is_closing)):
                    return
                for id in _share([id for id in self.feed.watched if id not in self.by_id], tick):
                    self.feed.poke(id)
                for id in _share([] if self.is_cluster else list(self.by_id), tick):
                    with suppress(StoreError):
                        await self._look_for_cancel(id)
        finally:
            self._is_ticking = False

    async def _look_for_cancel(self, id: str) -> None:
        """Another process may have taken one for a run that is here."""
        if (runner := self.by_id.get(id)) and (chat := runner.chat) and not self.is_closing:
            inbox = await read_inbox(self.store, runner.actor)
            if runner.chat is chat:
                runner.hear(inbox)


def _share(ids: list[str], tick: int) -> list[str]:
    stride = 1 + len(ids) // _READS_A_TICK
    return ids[tick % stride :: stride]
