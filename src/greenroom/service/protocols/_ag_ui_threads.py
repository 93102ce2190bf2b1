"""Finds what is new in an AG-UI thread, and the conversation that holds the rest.

The client sends its whole history with each run, but the journal is the record. A journal only grows, so when
the user edits a message, the thread goes on in a fork. The fork's id is made from that message, which the
client sends again with every later run.
"""

from dataclasses import dataclass
from typing import Self

from ag_ui import core as ui
from fastapi import HTTPException

from greenroom.agents.messages import BaseChatMessage
from greenroom.agents.models import Image
from greenroom.teams._internal import Exchange

from .._routes import Visit
from ._session import ProtocolSession, derived_id, digest
from ._text import image_of, task_of, text_of

_FROM_THREAD = {"protocol": "ag-ui"}  # in the metadata of a task's last message


@dataclass(slots=True)
class Thread:
    """One request's view of a thread. Get one from `open`."""

    history: list[ui.Message]
    session: ProtocolSession
    heard: int = 0
    """How many of the history's messages there are up to the last that the team has had."""
    exchange: Exchange | None = None
    """The one which that message began."""

    @classmethod
    async def open(cls, visit: Visit, team: str, body: ui.RunAgentInput) -> Self:
        thread = cls(body.messages, await ProtocolSession.open(visit, team, body.thread_id))
        if not thread.session.exchanges:
            return thread
        may_be_edit = True  # only the first prompt after one that was heard can have begun a fork
        for count, message in enumerate(body.messages, 1):
            if not isinstance(message, ui.UserMessage):
                continue
            exchange = _begun_by(thread.session, message)
            if exchange is None and may_be_edit:
                fork = await ProtocolSession.existing(visit, team, _fork_id(thread.session, message))
                if fork and fork.own_exchanges:
                    thread.session, exchange = fork, fork.own_exchanges[0]
            if may_be_edit := exchange is not None:
                thread.heard, thread.exchange = count, exchange
        return thread

    @property
    def _unheard(self) -> list[ui.UserMessage]:
        return [each for each in self.history[self.heard :] if isinstance(each, ui.UserMessage)]

    @property
    def new(self) -> list[ui.UserMessage]:
        """The user's messages at the end of the history that the team has not had."""
        new = []
        for message in reversed(self.history[self.heard :]):
            if not isinstance(message, ui.UserMessage):
                break
            new.append(message)
        return new[::-1]

    def task(self) -> list[BaseChatMessage]:
        return [_task(message) for message in self.new]

    async def send(self, task: list[BaseChatMessage], *, interrupt: bool) -> Exchange:
        """Give the team the new messages, in a fork if they take the place of others."""
        task[-1].metadata.update(_FROM_THREAD)
        parent, exchanges = self.session, self.session.exchanges
        if (kept := self._count_kept()) < len(exchanges):
            edit = self._unheard[0]
            # A client may also change a message and keep those after it, which the fork has not had.
            between = self.history[self.history.index(edit, self.heard) : -len(task)]
            task = [*filter(None, map(_retold, between)), *task]
            self.session = await parent.fork(exchanges[kept - 1] if kept else None, _fork_id(parent, edit))
            await parent.cancel(exchanges[-1])
        return await self.session.send(task, _key(self.new[-1]), interrupt=interrupt)

    def _count_kept(self) -> int:
        """How many of the conversation's exchanges the user has not edited away."""
        exchanges = self.session.exchanges
        if rewritten := self.session.find(_key(self._unheard[0])):
            return exchanges.index(rewritten[0])
        # A client that keeps no history sends only its new message, and that takes nothing back.
        if self.exchange is not None:
            for number in range(exchanges.index(self.exchange) + 1, len(exchanges)):
                # The client never had a task that came in another way, so it has not dropped one either.
                task = self.session.task_of(exchanges[number])
                if task and _FROM_THREAD.items() <= task[-1]["metadata"].items():
                    return number
        return len(exchanges)

    async def repeat(self) -> Exchange:
        """The exchange of the last message, which is tried again if it had failed."""
        if self.exchange is None or self._unheard:
            raise HTTPException(422, "A run needs a new user message at the end of its messages, or a resume")
        message = self.history[self.heard - 1]
        assert isinstance(message, ui.UserMessage)
        exchange = await self.session.send([_task(message)], _key(message))
        await self.session.retry(exchange)
        return exchange


def _key(message: ui.UserMessage) -> str:
    return f"ag-ui {digest(message.id)}"


def _fork_id(session: ProtocolSession, edit: ui.UserMessage) -> str:
    return derived_id(session.id, edit.id, _words(edit))


def _begun_by(session: ProtocolSession, message: ui.UserMessage) -> Exchange | None:
    """An edit may keep a message's id, so its words must match too."""
    found = session.find(_key(message))
    return found[0] if found and text_of(session.task_of(found[0])[-1]) == _words(message) else None


def _words(message: ui.UserMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    return "\n".join(part.text if isinstance(part, ui.TextPart) else "<image>" for part in message.content)


def _task(message: ui.UserMessage) -> BaseChatMessage:
    content = message.content
    return task_of([content] if isinstance(content, str) else [_part(each) for each in content])


def _retold(message: ui.Message) -> BaseChatMessage | None:
    if isinstance(message, ui.AssistantMessage) and (message.content or "").strip():
        return task_of([message.content or ""], "assistant")
    return _task(message) if isinstance(message, ui.UserMessage) else None


def _part(part: object) -> str | Image:
    if isinstance(part, ui.TextPart):
        return part.text
    if isinstance(part, ui.ImagePart) and isinstance(part.source, ui.DataSource):
        return image_of(part.source.value)
    raise HTTPException(422, "A message holds only text, and images as data")
