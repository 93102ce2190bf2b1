"""Finds what is new in a chat that is sent whole each time, and the conversation that it belongs to.

Equal words never show that two chats are one, since many people say "Hi" and get the same answer. A chat goes
on in a conversation only if it names it, repeats an idempotency key, or holds the mark of one of our replies.
"""

import re
from contextlib import suppress
from secrets import token_hex
from typing import Annotated, Literal, NamedTuple

from fastapi import HTTPException
from pydantic import BaseModel, Field

from greenroom.agents.messages import BaseChatMessage
from greenroom.agents.models import Image
from greenroom.state import UnknownConversationError
from greenroom.teams._internal import Exchange, request_id

from .._routes import Visit
from .._shapes import Text, as_json
from ._open_webui import as_typed
from ._session import ProtocolSession, caller, digest
from ._text import image_of, task_of, text_of, yes_or_no

_ASK = re.compile(r"\(ask ([^\s()]+)\)\s*$")
_MOST_PROMPTS = 1000  # each costs a look in the store
_DIGITS = "\u2060\u2061\u2062\u2063"  # invisible, and neither trimmed as space nor joined to an emoji
_MARK = re.compile(f"(?:\n\n)?([{_DIGITS}]{{96}})")


class Mark(NamedTuple):
    """Names an exchange. It hides in a reply's text, which is all that every client sends back."""

    conversation: str
    tag: str
    """Stands for the exchange and for who it was sent to, and can't be guessed. A fork's copy has it too."""

    @classmethod
    def last_in(cls, text: str) -> "Mark | None":
        if not (found := _MARK.findall(text)):
            return None
        number = int(found[-1].translate(str.maketrans(_DIGITS, "0123")), 4)
        return cls(f"chat-{number >> 64:032x}", f"{number % 2**64:016x}")

    def __str__(self) -> str:
        number = int(self.conversation.removeprefix("chat-") + self.tag, 16)
        return "".join(_DIGITS[number >> shift & 3] for shift in range(190, -1, -2))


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
        return not (_unmarked(self.text).strip() or self.images)

    def as_task(self) -> BaseChatMessage:
        parts: list[str | Image] = [self.text]
        if isinstance(self.content, list):
            parts = [p.text if isinstance(p, _TextPart) else image_of(p.image_url.url) for p in self.content]
        return task_of([_unmarked(part) if isinstance(part, str) else part for part in parts], self.role)


def _unmarked(text: str) -> str:
    """A team never gets a mark, even one that was pasted along with a reply, so it can't pass one on."""
    return _MARK.sub("", text)


class Prompt(NamedTuple):
    """One of the user's messages."""

    at: int
    """Its place among the chat's messages."""
    key: str
    """Stands for it and the user's messages before it, back to the mark."""
    ask: str | None
    """The ask that the reply before it ended on."""


class Start(NamedTuple):
    """What a reply is made from."""

    session: ProtocolSession
    exchange: Exchange
    position: int
    note: str = ""
    mark: str = ""
    """Empty if the client can name the exchange already."""


class _Anchor(NamedTuple):
    """The last of the chat's replies that is known to be ours."""

    at: int
    mark: Mark
    session: ProtocolSession
    exchange: Exchange


class Chat:
    """One request's messages. `take_named` and `take_unnamed` act on the last, unless that has been done."""

    def __init__(
        self, visit: Visit, team: str, messages: list[ChatMessage], idempotency_key: str | None
    ) -> None:
        self._visit, self._team, self._idempotency_key = visit, team, idempotency_key
        self._messages = [each for each in messages if each.role in ("user", "assistant")]
        if not self._messages or self._messages[-1].role != "user":
            raise HTTPException(422, "The last message must be the user's")
        self._prompts = self._prompts_from(0, "")
        self._yes_or_no = yes_or_no(as_typed(self._messages[-1].text))
        self._who = ""

    def _prompts_from(self, start: int, key: str) -> list[Prompt]:
        prompts, ask = [], None
        for at, message in enumerate(self._messages[start:], start):
            if message.role == "user":
                key = digest(key, message.text, message.images, ask)
                prompts.append(Prompt(at, key, ask))
            else:
                ask = found[1] if (found := _ASK.search(message.text[-300:])) else None
        if self._idempotency_key:
            prompts[-1] = prompts[-1]._replace(key=f"openai {digest(self._idempotency_key)}")
        return prompts

    async def take_named(self, name: str) -> Start:
        session = await ProtocolSession.open(self._visit, self._team, name)
        if self._prompts[-1].ask and self._yes_or_no is not None:
            session.require_existing()
        return await self._take(session, None if session.exchanges else 0)

    async def take_unnamed(self, user: str | None, safety_identifier: str | None) -> Start:
        """`user` and `safety_identifier` are who the client says that it speaks for."""
        self._who = digest(await caller(self._visit), self._team, user, safety_identifier)
        marks = [
            (at, mark)
            for at, message in enumerate(self._messages)
            if message.role == "assistant" and (mark := Mark.last_in(message.text))
        ]
        if anchor := await self._anchor(marks):
            self._prompts = self._prompts_from(anchor.at, digest(anchor.mark))
            start = await self._take(*await self._branch(anchor))
        elif not marks and (session := await self._asking()):
            start = await self._take(session, None)
        else:
            start = await self._take(await self._new(), 0)
        mark = Mark(start.session.name, self._tag(start.session, start.exchange))
        return start if anchor and anchor.mark == mark else start._replace(mark=str(mark))

    # Finding the conversation

    def _tag(self, session: ProtocolSession, exchange: Exchange) -> str:
        return digest(self._who, [message["id"] for message in session.task_of(exchange)[:1]])[:16]

    async def _anchor(self, marks: list[tuple[int, Mark]]) -> _Anchor | None:
        while marks:
            at, mark = marks[-1]
            if not (session := await self._existing(mark.conversation)):
                return None
            by_tag = {self._tag(session, each): each for each in session.exchanges}
            if mark.tag not in by_tag:
                return None
            intact = self._count_intact(marks, session, by_tag)
            if intact == len(marks) or self._is_ours(session):
                return _Anchor(at, mark, session, by_tag[mark.tag])
            marks = marks[:intact]
        return None

    def _count_intact(
        self, marks: list[tuple[int, Mark]], session: ProtocolSession, by_tag: dict[str, Exchange]
    ) -> int:
        """How many marked replies come before the first whose prompt the client has changed since."""
        start = 0
        for number, (at, mark) in enumerate(marks):
            texts = [
                as_typed(_unmarked(each.text)) for each in self._messages[start:at] if each.role == "user"
            ]
            if texts and mark.tag in by_tag:
                # A front end may add to a prompt as it sends it, and keep only what was typed.
                heard = "\n".join(map(text_of, session.task_of(by_tag[mark.tag])))
                if not any(text.strip() in heard for text in texts[-_MOST_PROMPTS:]):
                    return number
            start = at
        return len(marks)

    async def _branch(self, anchor: _Anchor) -> tuple[ProtocolSession, int | None]:
        """The conversation that the chat goes on in and, for a new fork, the first message that it lacks."""
        if len(self._prompts) > _MOST_PROMPTS:
            raise HTTPException(422, f"Over {_MOST_PROMPTS:,} prompts follow the last reply from this server")

        def fork_id(prompt: Prompt) -> str:
            return f"chat-{digest(anchor.mark, prompt.key)}"

        last = self._prompts[-1]
        session, shared, lacking = anchor.session, anchor.exchange, anchor.at + 1
        # A prompt may have been taken though its reply has no mark, as when the client stopped reading it.
        for prompt in self._prompts:
            taker = session if session.find(prompt.key) else await self._existing(fork_id(prompt))
            if taker and (found := taker.find(prompt.key)):
                if prompt is last:
                    return taker, None
                session, shared = taker, found[0]
                lacking = prompt.at + 1 + (self._messages[prompt.at + 1].role == "assistant")
        if shared.end is None or self._is_verdict(session):
            return session, None
        return await session.fork(shared, to=fork_id(last)), lacking

    async def _asking(self) -> ProtocolSession | None:
        """For a client that drops invisible characters: an ask's id is also known only to its own chat."""
        if (ask := self._prompts[-1].ask) is None:
            return None
        store, owner = self._visit.backend.store, self._visit.access.named_owner
        for each in await store.conversations(status="waiting", team=self._team, owner=owner):
            if re.fullmatch("chat-[0-9a-f]{32}", each.id):
                with suppress(UnknownConversationError):
                    if any(open.id == ask for open in (await store.overview(each.id)).waiting):
                        return await self._existing(each.id)
        return None

    async def _new(self) -> ProtocolSession:
        id = token_hex(16)
        if self._idempotency_key:
            id = digest(self._who, as_json(await self._visit.access.context()), self._idempotency_key)
        return await ProtocolSession.open(self._visit, self._team, f"chat-{id}")

    async def _existing(self, id: str) -> ProtocolSession | None:
        return await ProtocolSession.existing(self._visit, self._team, id)

    # Acting on the last prompt

    async def _take(self, session: ProtocolSession, lacking: int | None) -> Start:
        """A conversation that is new to the chat is also given its messages from `lacking` on."""
        key, task = self._prompts[-1].key, self._messages[-1].as_task()
        if found := session.find(key):
            if self._idempotency_key and found[0].request == request_id(session.id, key):
                await session.send([task], key)  # which refuses another task under the same key
            await session.retry(found[0])
            return Start(session, *found)
        if session.asks or self._is_verdict(session):
            return await self._answer(session)
        earlier = self._unheard(session) if lacking is None else self._messages[lacking:-1]
        # A front end's Stop only closes the connection. The user has moved on if the chat has that prompt.
        taken = [found[0] for prompt in self._prompts[:-1] if (found := session.find(prompt.key))]
        exchange = await session.send(
            [*(each.as_task() for each in earlier if not each.is_blank), task],
            key,
            interrupt=any(not each.is_over for each in taken),
        )
        return Start(session, exchange, exchange.replies)

    def _unheard(self, session: ProtocolSession) -> list[ChatMessage]:
        """The prompts just before the last that never arrived."""
        start = self._prompts[-1].at
        for prompt in self._prompts[-2::-1]:
            # Prompts that came under keys of the client's own can't be told from new ones.
            if self._idempotency_key or prompt.at != start - 1 or session.find(prompt.key):
                break
            start = prompt.at
        return self._messages[start:-1]

    def _is_ours(self, session: ProtocolSession) -> bool:
        """Whether the last prompt follows one of this conversation's asks."""
        return any(self._prompts[-1].ask in exchange.asks for exchange in session.exchanges)

    def _is_verdict(self, session: ProtocolSession) -> bool:
        """Whether the last prompt is a yes or a no to one of those asks, open or not."""
        return self._yes_or_no is not None and self._is_ours(session)

    async def _answer(self, session: ProtocolSession) -> Start:
        prompt, latest = self._prompts[-1], session.exchanges[-1]
        exchange = next((each for each in session.exchanges if prompt.ask in each.asks), latest)
        now = session.end_of(exchange)
        if ask := next((each for each in session.asks if each.id == prompt.ask), None):
            value = _unmarked(self._messages[-1].text) if ask.kind == "input" else self._yes_or_no
            if value is None:
                return Start(session, exchange, now, "That is not a yes or a no, so nothing was done.")
            await session.answer((ask, value, prompt.key))
            return Start(session, exchange, now)
        if self._is_verdict(session):
            since = next((each.position for each in exchange.answers if each.ask == prompt.ask), now)
            note = "That ask was settled already, so this answer changed nothing."
            return Start(session, exchange, since, note)
        note = "Your message was not passed on, as the team is waiting for an answer."
        return Start(session, latest, session.end_of(latest), note)
