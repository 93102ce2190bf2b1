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
from ._open_webui import is_housekeeping
from ._openai_chats import Chat, ChatMessage, Start
from ._requests import CONVERSATION_HEADER, STOPPING, ReplyStream, name_conversation, parsed, while_connected
from ._session import Message, require_team
from ._text import Draft, Replies, Said, is_json, question

router = APIRouter(prefix="/v1")
_NOTHING = Said()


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
    safety_identifier: str | None = None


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
    chat = Chat(visit, body.model, body.messages, request.headers.get("Idempotency-Key"))
    usage = CompletionUsage(prompt_tokens=0, completion_tokens=0, total_tokens=0)
    if is_housekeeping(request.headers, [each.text for each in body.messages if each.role != "system"]):
        return await _response(visit, body, _no_suggestions(), usage)
    if (name := request.headers.get(CONVERSATION_HEADER)) is None:
        start = await chat.take_unnamed(body.user, body.safety_identifier)
    else:
        start = await chat.take_named(name)
    response = await _response(visit, body, _Writer(start, usage, bool(body.stream)).pieces(), usage)
    return name_conversation(response, start.session.id)


async def _no_suggestions() -> AsyncIterator[Said]:
    """Open WebUI looks for its title, tags or queries in a JSON object, and has a default for each."""
    yield Said(text="{}")


async def _response(
    visit: Visit, body: _Body, pieces: AsyncIterator[Said], usage: CompletionUsage
) -> Response:
    """`usage` is read once the pieces have ended."""
    about = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": body.model}
    if body.stream:
        with_usage = body.stream_options and body.stream_options.include_usage
        farewell = {"data": as_json(_error(HTTPException(503, STOPPING)))}
        return ReplyStream(visit.backend, _chunks(pieces, about, usage if with_usage else None), farewell)
    message = {"role": "assistant", "content": "", **_fields(_joined([piece async for piece in pieces]))}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    whole = {**about, "object": "chat.completion", "choices": [choice], "usage": usage}
    return Reply(ChatCompletion.model_validate(whole).to_dict())


def _joined(pieces: list[Said]) -> Said:
    return Said("".join(each.reasoning for each in pieces), "".join(each.text for each in pieces))


def _fields(said: Said) -> dict[str, str]:
    """OpenAI's own API has no field for reasoning. Front ends read this one, which other servers send."""
    fields = {"reasoning_content": said.reasoning, "content": said.text}
    return {name: text for name, text in fields.items() if text}


class _Writer:
    """An exchange as one text, which can only grow. Speakers who overlap take turns in it."""

    def __init__(self, start: Start, usage: CompletionUsage, streams: bool) -> None:
        self._start, self._usage, self._streams = start, usage, streams
        self._replies = Replies(start.session.messages(start.exchange.replies, start.position))
        self._speaker: str | None = None
        self._has_text = self._has_reasoning = False
        self._live: Draft | None = None  # the draft that is being passed on
        self._passed_over: set[str] = set()  # drafts that began meanwhile
        self._held: list[tuple[str, Said]] = []  # messages that came meanwhile

    async def pieces(self) -> AsyncIterator[Said]:
        session, exchange, position, note, mark = self._start
        texts = []
        if note:
            yield self._paragraph(None, Said(text=note))
        async with aclosing(session.follow(exchange, position)) as items:
            async for item in items:
                yield (piece := self._token(item) if isinstance(item, Token) else self._message(item))
                texts.append(piece.text)
        yield (piece := self._release())
        outcome = session.outcome(exchange)
        if outcome.state == "failed":
            # The SDK would try again at once, and each try runs the team.
            raise HTTPException(500, outcome.failure, {"X-Should-Retry": "false"})
        if outcome.asks:
            # The id comes back with the history, so a yes is only ever taken for the ask that was shown.
            ask = outcome.asks[0]
            yield self._paragraph(None, Said(text=f"{question(ask)} {mark}(ask {ask.id})"))
            return
        if outcome.state == "cancelled":
            yield self._paragraph(None, Said(text="The run was cancelled."))
        # In a paragraph of its own it can't spoil a link or a code fence, but it would spoil JSON.
        if mark and not is_json("".join(texts) + piece.text):
            yield self._paragraph(None, Said(text=mark))

    def _token(self, token: Token) -> Said:
        live = self._live
        if not (live and live.key == token.draft):
            is_crowded = live and live.source != token.source
            if not self._streams or is_crowded or token.draft in self._passed_over:
                self._passed_over.add(token.draft)
                return Said()
            live = self._live = Draft(token)
        begun = Said(live.reasoning, live.text)
        return self._paragraph(live.source, live.add(token), begun)

    def _message(self, message: Message) -> Said:
        if used := message.get("models_usage"):
            self._usage.prompt_tokens += used["prompt_tokens"]
            self._usage.completion_tokens += used["completion_tokens"]
            self._usage.total_tokens = self._usage.prompt_tokens + self._usage.completion_tokens
        said, piece = self._replies.said_in(message), Said()
        if (live := self._live) and live.source == message["source"]:
            if message["type"] != "ThoughtEvent":
                self._live = None
            if (rest := live.rest_of(message)) is not None:
                said, piece = Said(), self._paragraph(live.source, rest, Said(live.reasoning, live.text))
        self._held.append((message["source"], said))
        return piece if self._live else _joined([piece, self._release()])

    def _release(self) -> Said:
        held, self._held = self._held, []
        return _joined([self._paragraph(source, said) for source, said in held])

    def _paragraph(self, source: str | None, said: Said, begun: Said = _NOTHING) -> Said:
        """Start a paragraph, or go on with the one `begun`.

        A change of speaker is marked, so a team of one reads as a plain model.
        """
        reasoning, text = said
        if reasoning and not begun.reasoning:
            reasoning, self._has_reasoning = "\n\n" * self._has_reasoning + reasoning, True
        if text and not begun.text:
            if source and self._speaker not in (None, source):
                text = f"**{source}:** {text}"
            text = "\n\n" * self._has_text + text
            self._speaker, self._has_text = source or self._speaker, True
        return Said(reasoning, text)


async def _chunks(
    pieces: AsyncIterator[Said], about: dict[str, Any], usage: CompletionUsage | None
) -> AsyncGenerator[dict[str, str]]:
    def chunk(**fields: Any) -> dict[str, str]:
        made = ChatCompletionChunk(**about, object="chat.completion.chunk", **fields)
        return {"data": as_json(made.to_dict())}

    def delta(finish_reason: str | None = None, **fields: str) -> dict[str, str]:
        return chunk(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])

    yield delta(role="assistant", content="")
    try:
        async for piece in pieces:
            for name, text in _fields(piece).items():
                yield delta(**{name: text})
    except Exception as error:
        yield {"data": as_json(_error(explain(error)))}
        return
    yield delta("stop")
    if usage:
        yield chunk(choices=[], usage=usage)
    yield {"data": "[DONE]"}


def _error(problem: HTTPException) -> dict[str, Any]:
    kind = "server_error" if problem.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": problem.detail, "type": kind, "param": None, "code": None}}
