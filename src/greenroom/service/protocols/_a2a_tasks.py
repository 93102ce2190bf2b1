"""An exchange as an A2A task. Each of the team's replies is an artifact, named after its speaker."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from a2a.types import a2a_pb2 as pb

from greenroom.state import Ask
from greenroom.teams._internal import Exchange, Token

from ._session import ProtocolSession
from ._text import Replies, question, text_of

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
    return f"{exchange.request}:{session.id}"


def needs_naming(exchange: Exchange, open: list[Ask]) -> bool:
    """If an ask was settled behind the client's back, a bare yes might be a late answer to that one."""
    answered_here = sum(answer.has_key for answer in exchange.answers)
    return open[0].kind != "input" and len(open) + answered_here < len(exchange.asks)


def task_view(session: ProtocolSession, exchange: Exchange) -> pb.Task:
    task = pb.Task(id=task_id(session, exchange), context_id=session.id, status=_status(session, exchange))
    for message in session.messages(exchange.start, exchange.replies):
        task.history.append(_message(session, exchange, message["id"], pb.ROLE_USER, text_of(message)))
    replies = Replies()
    for message in session.messages(exchange.replies, exchange.end):
        if text := replies.text_of(message):
            task.artifacts.append(_artifact(message["id"], message["source"], text))
    return task


async def updates(session: ProtocolSession, exchange: Exchange) -> AsyncGenerator[Update]:
    """The task as it stands, then its changes until it is over or asks something."""
    task, earlier = task_view(session, exchange), session.messages(exchange.replies, exchange.end)
    yield task
    if task.status.state != pb.TASK_STATE_WORKING:
        return
    replies = Replies(earlier)
    drafts: dict[str, tuple[str, str]] = {}  # by speaker, the draft's key and its artifact's id

    def change(
        id: str, source: str, text: str, append: bool = False, last_chunk: bool = False
    ) -> pb.TaskArtifactUpdateEvent:
        artifact = _artifact(id, source, text)
        return pb.TaskArtifactUpdateEvent(
            task_id=task.id, context_id=session.id, artifact=artifact, append=append, last_chunk=last_chunk
        )

    async with aclosing(session.follow(exchange, exchange.replies + len(earlier))) as items:
        async for item in items:
            if isinstance(item, Token):
                draft = item.draft, item.message_id or item.draft
                earlier_draft, drafts[item.source] = drafts.get(item.source), draft
                if earlier_draft and earlier_draft != draft:
                    yield change(earlier_draft[1], item.source, "", last_chunk=True)
                yield change(draft[1], item.source, item.text, append=earlier_draft == draft)
                continue
            text, open_draft = replies.text_of(item), drafts.pop(item["source"], None)
            if open_draft and not (text and open_draft[1] == item["id"]):  # it came to nothing
                yield change(open_draft[1], item["source"], "", last_chunk=True)
            if text:  # whole, in place of its tokens
                yield change(item["id"], item["source"], text, last_chunk=True)
    yield pb.TaskStatusUpdateEvent(task_id=task.id, context_id=session.id, status=_status(session, exchange))


def _status(session: ProtocolSession, exchange: Exchange) -> pb.TaskStatus:
    outcome = session.outcome(exchange)
    status = pb.TaskStatus(state=_STATES[outcome.state])
    if outcome.asks:
        ask = outcome.asks[0]
        text = question(ask, by_name=needs_naming(exchange, outcome.asks))
        status.message.CopyFrom(_message(session, exchange, ask.id, pb.ROLE_AGENT, text))
    elif outcome.failure:
        status.message.CopyFrom(
            _message(session, exchange, f"{exchange.request}.failure", pb.ROLE_AGENT, outcome.failure)
        )
    return status


def _message(session: ProtocolSession, exchange: Exchange, id: str, role: pb.Role, text: str) -> pb.Message:
    return pb.Message(
        message_id=id,
        context_id=session.id,
        task_id=task_id(session, exchange),
        role=role,
        parts=[pb.Part(text=text)],
    )


def _artifact(id: str, source: str, text: str) -> pb.Artifact:
    return pb.Artifact(artifact_id=id, name=source, parts=[pb.Part(text=text)])
