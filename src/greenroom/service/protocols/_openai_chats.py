"""Finds what is new in a chat that is sent whole each time, and the conversation that it belongs to."""

import re
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

from fastapi import HTTPException
from pydantic import BaseModel, Field

from greenroom.agents.messages import BaseChatMessage
from greenroom.agents.models import Image
from greenroom.state import Ask, ConversationExistsError, UnknownConversationError
from greenroom.teams._internal import Exchange, request_id

from .._routes import Visit
from .._shapes import Text, as_json
from ._session import ProtocolSession, caller, digest
from ._text import answer_of, image_of, question, task_of, yes_or_no

_ASK = re.compile(r"\(ask ([^\s()]+)\)\s*$")
_MOST_PROMPTS = 1000  # each costs a look in the store


class _TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class _Url(BaseModel):
    url: Annotated[str, Field(pattern=r"^data:")]


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, _TextPart))
        return self.content or ""

    @property
    def images(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.image_url.url for part in parts if isinstance(part, _ImagePart)]

    @property
    def is_blank(self) -> bool:
        return not (self.text.strip() or self.images)

    def as_task(self) -> BaseChatMessage:
        parts: list[str | Image] = [self.text]
        if isinstance(self.content, list):
            parts = [p.text if isinstance(p, _TextPart) else image_of(p.image_url.url) for p in self.content]
        return task_of(parts, self.role)


class Prompt(NamedTuple):
    """One of the user's messages."""

    message: ChatMessage
    key: str
    """Stands for it and all the user's messages before it."""
    ask: str | None
    """The ask that the reply before it ended on."""


class Start(NamedTuple):
    exchange: Exchange
    position: int
    note: str = ""


def asking(ask: Ask) -> str:
    """The id comes back with the history, so a yes is only ever taken for the ask that was shown."""
    return f"{question(ask)} (ask {ask.id})"


class Chat:
    def __init__(self, messages: list[ChatMessage]) -> None:
        self._messages = [each for each in messages if each.role in ("user", "assistant")]
        if not self._messages or self._messages[-1].role != "user":
            raise HTTPException(422, "The last message must be the user's")
        self._prompts: list[Prompt] = []
        key, ask = "", None
        for message in self._messages:
            if message.role == "user":
                key = digest(key, message.text, message.images, ask)
                self._prompts.append(Prompt(message, key, ask))
            else:
                ask = found[1] if (found := _ASK.search(message.text[-300:])) else None

    async def find(self, visit: Visit, team: str, user: str | None) -> ProtocolSession:
        """With no id from the client, a conversation is named after the prompt with which it began."""
        if len(self._prompts) > _MOST_PROMPTS:
            raise HTTPException(422, f"A chat of over {_MOST_PROMPTS:,} prompts needs X-Conversation-Id")
        who = digest(await caller(visit), as_json(await visit.access.context()), user, team)
        ids = [f"chat-{digest(who, prompt.key)}" for prompt in reversed(self._prompts)]
        for id in ids:
            try:
                await visit.backend.store.overview(id)
            except UnknownConversationError:
                continue
            session = await ProtocolSession.open(visit, team, id)
            if (turn := self._parting(session)) is None:
                return session
            await visit.access.require(id, "fork")
            await visit.access.require(ids[0], "fork")
            with suppress(ConversationExistsError):
                await visit.backend.store.fork(id, turn, to=ids[0])
            break
        return await ProtocolSession.open(visit, team, ids[0])

    def _parting(self, session: ProtocolSession) -> int | None:
        """If the conversation has gone on in another way than this chat, the last turn that they share."""
        last = self._prompts[-1]
        if session.find(last.key) or (last.ask and yes_or_no(last.message.text) is not None):
            return None
        known = next(filter(None, (session.find(prompt.key) for prompt in reversed(self._prompts))), None)
        return known[0].last_turn if known else None

    async def take(self, session: ProtocolSession, idempotency_key: str | None) -> Start:
        """Act on the last prompt, unless that has been done."""
        prompt = self._prompts[-1]
        key = f"openai {digest(idempotency_key)}" if idempotency_key else prompt.key
        task = prompt.message.as_task()
        if found := session.find(key):
            if found[0].request == request_id(session.id, key):
                await session.send([task], key)  # which refuses another task under the same key
            await session.retry(found[0])
            return Start(*found)
        if session.asks or self._is_late(session):
            return await self._answer(session, prompt, key)
        earlier = [each.as_task() for each in self._unheard(session, idempotency_key) if not each.is_blank]
        exchange = await session.send([*earlier, task], key)
        return Start(exchange, exchange.replies)

    def _unheard(self, session: ProtocolSession, idempotency_key: str | None) -> list[ChatMessage]:
        """What goes to the team ahead of the last prompt."""
        if not session.exchanges:  # a chat that began elsewhere brings its history along, once
            return self._messages[:-1]
        unheard: list[ChatMessage] = []
        for message, prompt in zip(self._messages[-2::-1], self._prompts[-2::-1], strict=False):
            # Prompts that came under keys of the client's own can't be told from new ones.
            if idempotency_key or message.role != "user" or session.find(prompt.key):
                break
            unheard.append(message)
        return unheard[::-1]

    def _is_late(self, session: ProtocolSession) -> bool:
        """Whether the last prompt is a yes or a no to an ask that is no longer open."""
        prompt = self._prompts[-1]
        is_ours = any(prompt.ask in exchange.asks for exchange in session.exchanges)
        return is_ours and yes_or_no(prompt.message.text) is not None

    async def _answer(self, session: ProtocolSession, prompt: Prompt, key: str) -> Start:
        exchange = next(
            (each for each in session.exchanges if prompt.ask in each.asks), session.exchanges[-1]
        )
        now = session.end_of(exchange)
        if ask := next((each for each in session.asks if each.id == prompt.ask), None):
            if (value := answer_of(ask, prompt.message.text)) is None:
                return Start(exchange, now, "That is not a yes or a no, so nothing was done.")
            await session.answer((ask, value, key))
            return Start(exchange, now)
        if self._is_late(session):
            since = next((each.position for each in exchange.answers if each.ask == prompt.ask), now)
            return Start(exchange, since, "That ask was settled already, so this answer changed nothing.")
        latest = session.exchanges[-1]
        return Start(
            latest,
            session.end_of(latest),
            "Your message was not passed on, as the team is waiting for an answer.",
        )
