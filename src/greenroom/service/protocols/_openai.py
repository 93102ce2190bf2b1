"""OpenAI's chat completions. A team is a model."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Literal
from uuid import uuid4

from fastapi import APIRouter, HTTPException, Request, Response
from openai.types import CompletionUsage, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from greenroom.teams._internal import Token

from .._errors import explain
from .._routes import Here, Visit
from .._shapes import Reply, as_json
from ._openai_chats import Chat, ChatMessage, Start, asking
from ._requests import STOPPING, ReplyStream, parsed, while_connected
from ._session import Message, ProtocolSession, require_team
from ._text import Replies

router = APIRouter(prefix="/v1")
_CONVERSATION = "X-Conversation-Id"


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    """Other settings are ignored, since front ends always send some and a team has its own."""

    model: str
    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    user: str | None = None


@router.get("/models")
async def models(here: Here) -> Response:
    return Reply({"object": "list", "data": [_model(team) for team in here.backend.host.teams]})


@router.get("/models/{team}")
async def model(team: str, here: Here) -> Response:
    require_team(here, team)
    return Reply(_model(team))


def _model(team: str) -> dict[str, object]:
    return Model(id=team, object="model", created=0, owned_by="greenroom").to_dict()


@router.post("/chat/completions")
async def complete(here: Here, request: Request) -> Response:
    try:
        with here.backend.reader():
            return await while_connected(request, lambda: _complete(here, request))
    except Exception as error:
        problem = explain(error)
        return Reply(_error(problem), problem.status_code, problem.headers)


async def _complete(visit: Visit, request: Request) -> Response:
    body = await parsed(request, _Body)
    require_team(visit, body.model)
    chat, key = Chat(body.messages), None
    if (id := request.headers.get(_CONVERSATION)) is None:
        session = await chat.find(visit, body.model, body.user)
    else:
        session, key = (
            await ProtocolSession.open(visit, body.model, id),
            request.headers.get("Idempotency-Key"),
        )
    writer = _Writer(session, await chat.take(session, key), streams=bool(body.stream))
    about = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": body.model}
    response: Response
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        farewell = {"data": as_json(_error(HTTPException(503, STOPPING)))}
        response = ReplyStream(visit.backend, _chunks(writer, about, with_usage), farewell)
    else:
        message = {"role": "assistant", "content": "".join([text async for text in writer.texts()])}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        whole = {**about, "object": "chat.completion", "choices": [choice], "usage": writer.usage}
        response = Reply(ChatCompletion.model_validate(whole).to_dict())
    response.headers[_CONVERSATION] = session.id
    return response


class _Writer:
    """An exchange as one text, which can only grow. Speakers who overlap take turns in it."""

    def __init__(self, session: ProtocolSession, start: Start, *, streams: bool) -> None:
        self.usage = CompletionUsage(prompt_tokens=0, completion_tokens=0, total_tokens=0)
        self._session, self._start, self._streams = session, start, streams
        self._replies = Replies(session.messages(start.exchange.replies, start.position))
        self._speaker: str | None = None
        self._has_text = False
        self._live: Token | None = None  # the draft that is being passed on, with its text so far
        self._passed_over: set[str] = set()  # drafts that began meanwhile
        self._held: list[tuple[str, str]] = []  # messages that came meanwhile

    async def texts(self) -> AsyncIterator[str]:
        exchange, position, note = self._start
        if note:
            yield self._paragraph(None, note)
        async with aclosing(self._session.follow(exchange, position)) as items:
            async for item in items:
                if text := self._token(item) if isinstance(item, Token) else self._message(item):
                    yield text
        if text := self._release():
            yield text
        outcome = self._session.outcome(exchange)
        if outcome.state == "failed":
            # The SDK would try again at once, and each try runs the team.
            raise HTTPException(500, outcome.failure, {"X-Should-Retry": "false"})
        if outcome.state == "cancelled":
            yield self._paragraph(None, "The run was cancelled.")
        elif outcome.asks:
            yield self._paragraph(None, asking(outcome.asks[0]))

    def _token(self, token: Token) -> str:
        live = self._live
        if live and live.draft == token.draft:
            self._live = live._replace(text=live.text + token.text)
            return token.text
        if not self._streams or token.draft in self._passed_over or (live and live.source != token.source):
            self._passed_over.add(token.draft)
            return ""
        self._live = token
        return self._paragraph(token.source, token.text)

    def _message(self, message: Message) -> str:
        if used := message.get("models_usage"):
            self.usage.prompt_tokens += used["prompt_tokens"]
            self.usage.completion_tokens += used["completion_tokens"]
            self.usage.total_tokens = self.usage.prompt_tokens + self.usage.completion_tokens
        text, rest = self._replies.text_of(message), ""
        if (live := self._live) and live.source == message["source"]:
            self._live = None
            if text.startswith(live.text):
                text, rest = "", text.removeprefix(live.text)
        if text:
            self._held.append((message["source"], text))
        return "" if self._live else rest + self._release()

    def _release(self) -> str:
        held, self._held = self._held, []
        return "".join(self._paragraph(source, text) for source, text in held)

    def _paragraph(self, source: str | None, text: str) -> str:
        """A change of speaker is marked, so a team of one reads as a plain model."""
        if source and self._speaker not in (None, source):
            text = f"**{source}:** {text}"
        gap = "\n\n" if self._has_text else ""
        self._speaker, self._has_text = source or self._speaker, True
        return gap + text


async def _chunks(writer: _Writer, about: dict[str, Any], with_usage: bool) -> AsyncGenerator[dict[str, str]]:
    def chunk(**fields: Any) -> dict[str, str]:
        made = ChatCompletionChunk(**about, object="chat.completion.chunk", **fields)
        return {"data": as_json(made.to_dict())}

    def delta(finish_reason: str | None = None, **fields: str) -> dict[str, str]:
        return chunk(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])

    yield delta(role="assistant", content="")
    try:
        async for text in writer.texts():
            yield delta(content=text)
    except Exception as error:
        yield {"data": as_json(_error(explain(error)))}
        return
    yield delta("stop")
    if with_usage:
        yield chunk(choices=[], usage=writer.usage)
    yield {"data": "[DONE]"}


def _error(problem: HTTPException) -> dict[str, Any]:
    kind = "server_error" if problem.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": problem.detail, "type": kind, "param": None, "code": None}}
