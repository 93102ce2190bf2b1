"""An exchange as an A2A task. Each of the team's replies is an artifact, named after its speaker."""

import mimetypes
from base64 import b64decode
from collections.abc import AsyncGenerator
from contextlib import aclosing

from a2a.types import a2a_pb2 as pb
from google.protobuf.json_format import ParseDict

from greenroom.agents.models import Image
from greenroom.state import Ask
from greenroom.teams._internal import Exchange, Token

from ._session import Message, ProtocolSession
from ._text import Draft, Replies, question, said_in, text_of

Update = pb.Task | pb.TaskStatusUpdateEvent | pb.TaskArtifactUpdateEvent

_STATES = {
    "working": pb.TASK_STATE_WORKING,
    "asking": pb.TASK_STATE_INPUT_REQUIRED,
    "done": pb.TASK_STATE_COMPLETED,
    "cancelled": pb.TASK_STATE_CANCELED,
    "failed": pb.TASK_STATE_FAILED,
}


def task_id(session: ProtocolSession, exchange: Exchange) -> str:
    """It names its conversation, since GetTask brings nothing else."""
    return f"{exchange.request}:{session.name}"


def needs_naming(exchange: Exchange, open: list[Ask]) -> bool:
    """If an ask was settled behind the client's back, a bare yes might be a late answer to that one."""
    answered_here = sum(answer.has_key for answer in exchange.answers)
    return open[0].kind != "input" and len(open) + answered_here < len(exchange.asks)


def state_of(session: ProtocolSession, exchange: Exchange) -> pb.TaskState:
    return _STATES[session.outcome(exchange).state]


def task_view(session: ProtocolSession, exchange: Exchange) -> pb.Task:
    task = pb.Task(id=task_id(session, exchange), context_id=session.name, status=_status(session, exchange))
    for message in session.task_of(exchange):
        task.history.append(_message(session, exchange, message["id"], pb.ROLE_USER, text_of(message)))
    for answered in (session.answered(each.ask) for each in exchange.answers):
        if answered is None or answered.ask.id not in exchange.asks:  # a signal
            continue
        ask, answer = answered.ask, answered.answer
        task.history.append(_message(session, exchange, ask.id, pb.ROLE_AGENT, question(ask)))
        if not answered.expired:
            text = answer if isinstance(answer, str) else "yes" if answer else "no"
            task.history.append(_message(session, exchange, f"{ask.id}.answer", pb.ROLE_USER, text))
    replies = Replies()
    for message in session.messages(exchange.replies, exchange.end):
        if text := replies.said_in(message).text:
            task.artifacts.append(_artifact(message["id"], message["source"], _parts(message, text)))
    return task


def direct_reply(session: ProtocolSession, exchange: Exchange) -> pb.Message | None:
    """The team's last message, if it asks to be sent by itself and not as a task's artifact."""
    for last in session.messages(exchange.replies, exchange.end)[-1:]:
        if session.outcome(exchange).state == "done" and last["metadata"].get("a2a") == "message":
            parts = _parts(last, said_in(last).text)
            return pb.Message(message_id=last["id"], context_id=session.name, role=pb.ROLE_AGENT, parts=parts)
    return None


async def updates(
    session: ProtocolSession, exchange: Exchange, *, past_asks: bool = False
) -> AsyncGenerator[Update]:
    """The task as it stands, then its changes until it is over or, unless `past_asks`, asks something."""
    state, position = state_of(session, exchange), session.end_of(exchange)
    yield task_view(session, exchange)
    while state == pb.TASK_STATE_WORKING or (past_asks and state == pb.TASK_STATE_INPUT_REQUIRED):
        if state == pb.TASK_STATE_INPUT_REQUIRED:
            await session.until_answered(exchange)
            if state_of(session, exchange) == pb.TASK_STATE_WORKING:
                yield _status_update(session, exchange)
        async with aclosing(_artifact_updates(session, exchange, position)) as changes:
            async for change in changes:
                yield change
        state, position = state_of(session, exchange), session.end_of(exchange)
        yield _status_update(session, exchange)


def _status_update(session: ProtocolSession, exchange: Exchange) -> pb.TaskStatusUpdateEvent:
    return pb.TaskStatusUpdateEvent(
        task_id=task_id(session, exchange), context_id=session.name, status=_status(session, exchange)
    )


async def _artifact_updates(
    session: ProtocolSession, exchange: Exchange, start: int
) -> AsyncGenerator[pb.TaskArtifactUpdateEvent]:
    task, replies = task_id(session, exchange), Replies(session.messages(exchange.replies, start))
    drafts: dict[str, Draft] = {}  # by speaker

    def change(
        id: str, source: str, parts: list[pb.Part], append: bool = False, last_chunk: bool = False
    ) -> pb.TaskArtifactUpdateEvent:
        artifact = _artifact(id, source, parts)
        return pb.TaskArtifactUpdateEvent(
            task_id=task, context_id=session.name, artifact=artifact, append=append, last_chunk=last_chunk
        )

    def emptied(draft: Draft) -> pb.TaskArtifactUpdateEvent:
        """For a draft that came to nothing."""
        return change(draft.id, draft.source, [pb.Part(text="")], last_chunk=True)

    async with aclosing(session.follow(exchange, start)) as items:
        async for item in items:
            if isinstance(item, Token):
                draft = drafts.get(item.source)
                if draft is None or draft.key != item.draft:
                    if draft and draft.text:
                        yield emptied(draft)
                    draft = drafts[item.source] = Draft(item)
                has_begun = bool(draft.text)
                if text := draft.add(item).text:
                    yield change(draft.id, draft.source, [pb.Part(text=text)], append=has_begun)
            elif item["type"] != "ThoughtEvent":
                text, draft = replies.said_in(item).text, drafts.pop(item["source"], None)
                if draft and draft.text and not (text and draft.id == item["id"]):
                    yield emptied(draft)
                if text:  # whole, in place of its tokens
                    yield change(item["id"], item["source"], _parts(item, text), last_chunk=True)


def _parts(message: Message, text: str) -> list[pb.Part]:
    content, about = message["content"], message.get("metadata") or {}
    if isinstance(content, dict):
        part = pb.Part(media_type="application/json")
        ParseDict(content, part.data)
        return [part]
    if isinstance(content, list):
        return [pb.Part(text=each) if isinstance(each, str) else _picture(each["data"]) for each in content]
    if name := about.get("filename"):
        kind = about.get("media_type") or mimetypes.guess_type(name)[0] or "text/plain"
        if url := about.get("url"):
            return [pb.Part(url=url, filename=name, media_type=kind), pb.Part(text=text)]
        return [pb.Part(raw=text.encode(), filename=name, media_type=kind)]
    return [pb.Part(text=text)]


def _picture(base64: str) -> pb.Part:
    data = b64decode(base64)
    return pb.Part(raw=data, media_type=Image(data).media_type)


def _status(session: ProtocolSession, exchange: Exchange) -> pb.TaskStatus:
    outcome = session.outcome(exchange)
    status = pb.TaskStatus(state=_STATES[outcome.state])
    status.timestamp.FromMicroseconds(changed_at(exchange))
    if outcome.asks:
        ask = outcome.asks[0]
        text = question(ask, by_name=needs_naming(exchange, outcome.asks))
        status.message.CopyFrom(_message(session, exchange, ask.id, pb.ROLE_AGENT, text))
    elif outcome.failure:
        status.message.CopyFrom(
            _message(session, exchange, f"{exchange.request}.failure", pb.ROLE_AGENT, outcome.failure)
        )
    return status


def changed_at(exchange: Exchange) -> int:
    """In microseconds, so that a client's copy of the time compares equal."""
    return int(exchange.changed * 1e6)


def _message(session: ProtocolSession, exchange: Exchange, id: str, role: pb.Role, text: str) -> pb.Message:
    return pb.Message(
        message_id=id,
        context_id=session.name,
        task_id=task_id(session, exchange),
        role=role,
        parts=[pb.Part(text=text)],
    )


def _artifact(id: str, source: str, parts: list[pb.Part]) -> pb.Artifact:
    return pb.Artifact(artifact_id=id, name=source, parts=parts)
