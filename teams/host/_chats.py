"""Builds a conversation's team for each run or, where loading it would be slow, keeps it for the next."""

import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import timedelta
from typing import Any

from greenroom.agents import TaskResult
from greenroom.agents.messages import AnyMessage
from greenroom.runtime import RetryPolicy
from greenroom.runtime._internal import cancel_scope
from greenroom.state import Journal, Store
from greenroom.state.journal._internal import Item

from ..conversation._conversation import Conversation
from ..conversation._recorded_run import RecordedRun
from ..conversation._redeploy import Upgrade
from ._factories import Factories

KEPT_FROM = 50  # turns. A shorter conversation loads in less time than a turn takes
MOST_KEPT = 32


class HostedChat(Conversation):
    built_for: tuple[float, Mapping[str, object]]
    """When the conversation was born, since an id may be used again, and the context that the factory had."""
    journal: Journal
    """Its runner's, which has the lease."""

    on_message: Callable[[AnyMessage], None] | None = None
    """Told of each token, and of each message once it is committed."""

    async def _prepare(self, *arguments: Any) -> RecordedRun | TaskResult:
        if isinstance(run := await super()._prepare(*arguments), RecordedRun):
            run.on_message = self.on_message
        return run

    def _open_journal(self) -> AbstractAsyncContextManager[Journal]:
        return nullcontext(self.journal)

    async def _ready(self) -> Journal:
        self.journal.check()  # after a fault the runner starts over, with a new lease
        return self.journal

    def _kept_apart(self, journal: Journal) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # its team was checked as the factory made it


class Chats:
    def __init__(
        self,
        store: Store,
        factories: Factories,
        upgrade: Upgrade | Mapping[str, Upgrade] | None,
        retry: RetryPolicy,
        approval_timeout: float | timedelta | None,
    ) -> None:
        self.store, self._factories, self._retry = store, factories, retry
        self._upgrade, self._approval_timeout = upgrade, approval_timeout
        self._kept: dict[str, HostedChat] = {}

    @asynccontextmanager
    async def open(self, journal: Journal, team: str, task: Item | None) -> AsyncIterator[HostedChat]:
        """With a team for the context of `task` or, if there is none, of the task that it carries on."""
        sent = task.data.get("context") if task else None
        id, head = journal.id, journal.head
        born, context = head.born, head.context_for(sent) if task else head.setting.context
        if id in self._kept and self._kept[id].built_for != (born, context):
            await self.forget(id)
        chat = self._kept.pop(id, None) or await self._build(id, team, context)
        chat.built_for, chat._task_context, is_worth_keeping = (born, context), sent, False
        chat.journal = journal
        try:
            async with chat:
                if not chat.journal.head.is_hosted:
                    chat.journal.note({"kind": "about", "at": time.time(), "hosted": True})
                yield chat
                is_worth_keeping = chat.turns >= KEPT_FROM and chat.status != "failed"
        finally:
            chat.on_message = None
            with cancel_scope(shield=True):
                if is_worth_keeping:
                    self._kept[id] = chat
                else:
                    await chat.team.close()
                if len(self._kept) > MOST_KEPT:
                    await self.forget(next(iter(self._kept)))

    async def forget(self, id: str) -> None:
        if chat := self._kept.pop(id, None):
            await chat.team.close()

    async def close(self) -> None:
        for id in list(self._kept):
            await self.forget(id)

    async def _build(self, id: str, name: str, context: Mapping[str, object] | None) -> HostedChat:
        upgrade = self._upgrade.get(name) if isinstance(self._upgrade, Mapping) else self._upgrade
        team = await self._factories.build(name, context)
        chat = HostedChat(
            team,
            self.store,
            id,
            label=name,
            resumable=True,
            upgrade=upgrade,
            approval_timeout=self._approval_timeout,
        )
        chat._retry = self._retry
        return chat
