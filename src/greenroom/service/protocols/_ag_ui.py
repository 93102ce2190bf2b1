"""AG-UI. A thread is a conversation, and an ask is an interrupt."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, HTTPException, Request, Response

from greenroom.state import AlreadyAnsweredError, Approval, Ask
from greenroom.teams._internal import Exchange

from .._errors import explain
from .._routes import Here, Visit
from ._ag_ui_events import Translator, was_told_of
from ._ag_ui_threads import Thread
from ._requests import STOPPING, ReplyStream, name_conversation, parsed
from ._session import ProtocolSession, digest, require_team

router = APIRouter()


class _Unwanted(HTTPException):
    """The client would send these messages again with every later run, so its history must lose them."""

    def __init__(self, detail: str, body: ui.RunAgentInput, messages: list[ui.UserMessage]) -> None:
        super().__init__(422, detail)
        ids = {message.id for message in messages}
        self.history = [message for message in body.messages if message.id not in ids]


@router.post("/ag-ui/{team}")
async def run(
    team: str, here: Here, request: Request, on_disconnect: Literal["continue", "cancel"] = "continue"
) -> Response:
    """A client's Stop only closes the connection, as a network fault does, so the URL says what to do."""
    require_team(here, team)
    body, stop = await parsed(request, ui.RunAgentInput), None
    with here.backend.reader():
        try:
            thread = await Thread.open(here, team, body)
            exchange, start = await _begin(thread, body)
            events = _reply(thread.session, body, exchange, start)
            if on_disconnect == "cancel":
                stop = partial(thread.session.cancel_unattended, exchange)
        except Exception as error:
            if (problem := explain(error)).status_code not in (409, 422):
                raise problem from None
            return _stream(here, body, _refusal(problem))
    response = _stream(here, body, events, stop)
    return name_conversation(response, thread.session.id)


def _stream(
    visit: Visit,
    body: ui.RunAgentInput,
    events: AsyncIterator[ui.BaseEvent],
    stop: Callable[[], Awaitable[None]] | None = None,
) -> Response:
    farewell = EventEncoder().encode(ui.RunErrorEvent(message=STOPPING, code="503")).encode()
    return ReplyStream(visit.backend, _encoded(body, events), farewell, stop)


async def _begin(thread: Thread, body: ui.RunAgentInput) -> tuple[Exchange, int]:
    """Act on the request. Gives the exchange to follow, and from where."""
    match body.forwarded_props:
        case {"toolChoice": {"function": {"name": str(name)}}}:  # as CopilotKit asks for suggestions
            raise HTTPException(422, f"A team can't be made to call the client's tool {name!r:.80}")
    session, new = thread.session, thread.new
    try:
        task = thread.task()
    except HTTPException as error:
        raise _Unwanted(error.detail, body, new) from None
    if body.resume:
        session.require_existing()
        is_answer, is_repeat = any(entry.status == "resolved" for entry in body.resume), not session.asks
        if new and is_answer and not is_repeat:
            raise _Unwanted("Answer the interrupts first, and send the message after that run", body, new)
        resumed = await _resume(session, body.resume, gives_up=not is_answer)
        if not new:
            if is_answer and is_repeat:
                await session.retry(resumed[0])
            return resumed
    if new:
        # A run that the client has stopped may since have come to an ask, which the client can't answer.
        exchange = await thread.send(task, interrupt=not was_told_of(body.messages, session.asks))
    else:
        exchange = await thread.repeat()
    return exchange, exchange.replies


async def _resume(
    session: ProtocolSession, entries: list[ui.ResumeEntry], *, gives_up: bool
) -> tuple[Exchange, int]:
    by_id = {entry.interrupt_id: entry for entry in entries}
    exchange = next((each for each in reversed(session.exchanges) if by_id.keys() <= each.asks), None)
    if exchange is None or len(by_id) < len(entries):
        raise HTTPException(422, "resume names an interrupt twice, or one that this thread does not have")
    start = session.end_of(exchange)
    _check_repeats(session, entries)
    if asks := [ask for ask in session.asks if ask.id in by_id]:
        if missing := [ask.id for ask in session.asks if ask.id not in by_id]:
            raise HTTPException(422, f"resume must answer every open interrupt, and lacks {missing}")
        if gives_up:
            await session.cancel(exchange)
        else:
            await session.answer(*(_keyed(ask, by_id[ask.id]) for ask in asks))
    return exchange, min((each.position for each in exchange.answers if each.ask in by_id), default=start)


def _keyed(ask: Ask, entry: ui.ResumeEntry) -> tuple[Ask, str | bool | Approval, str]:
    key = f"ag-ui answer {digest(ask.id, entry.payload)}"
    if entry.status == "resolved":
        return ask, _answer(ask, entry.payload), key
    if ask.kind == "approval":
        return ask, Approval(False, reason="The user cancelled the request."), key
    raise HTTPException(
        422, f"The run can't go on without an answer to the interrupt {ask.id!r}. Resolve it, or cancel all."
    )


def _check_repeats(session: ProtocolSession, entries: list[ui.ResumeEntry]) -> None:
    """The first answer stands. One that says the same again is harmless."""
    for entry in entries:
        earlier = session.answered(entry.interrupt_id)
        if earlier is None or entry.status == "cancelled":
            continue
        first, second = earlier.answer, _answer(earlier.ask, entry.payload)
        if isinstance(first, Approval) and isinstance(second, Approval):
            is_same = first.approved == second.approved and (not first or first.arguments == second.arguments)
        else:
            is_same = first == second
        if not is_same:
            fate = "has expired" if earlier.expired else "has another answer already"
            raise AlreadyAnsweredError(
                f"The interrupt {entry.interrupt_id!r} {fate}. Resume it as cancelled to see what followed."
            )


def _answer(ask: Ask, payload: Any) -> str | bool | Approval:
    match ask.kind, payload:
        case "approval", {"approved": bool(approved)}:
            try:
                return Approval(approved, reason=payload.get("reason"), arguments=payload.get("editedArgs"))
            except TypeError as error:
                raise HTTPException(422, str(error)) from None
        case "outcome", {"tookEffect": bool(took_effect)}:
            return took_effect
        case "input", {"text": str(text)} if text.strip():
            return text
    raise HTTPException(422, f"The payload for the interrupt {ask.id!r} does not fit its responseSchema")


def _interrupt(ask: Ask, translator: Translator) -> ui.Interrupt:
    fields = {
        "approval": {"approved": "boolean", "reason": "string", "editedArgs": "object"},
        "outcome": {"tookEffect": "boolean"},
        "input": {"text": "string"},
    }[ask.kind]
    call = translator.claim_call(ask)
    return ui.Interrupt(
        id=ask.id,
        reason="input_required"
        if ask.kind == "input"
        else "tool_call"
        if call and ask.kind == "approval"
        else "confirmation",
        message=ask.prompt,
        tool_call_id=call,
        response_schema={
            "type": "object",
            "properties": {name: {"type": kind} for name, kind in fields.items()},
            "required": [next(iter(fields))],
        },
        expires_at=ask.expires.isoformat() if ask.expires else None,
        metadata={"kind": ask.kind, "tool": ask.tool, "arguments": dict(ask.arguments or {})}
        if ask.tool
        else None,
    )


async def _reply(
    session: ProtocolSession, body: ui.RunAgentInput, exchange: Exchange, start: int
) -> AsyncIterator[ui.BaseEvent]:
    translator = Translator(body.messages, session.messages(exchange.replies, start))
    async with aclosing(session.follow(exchange, start)) as items:
        async for item in items:
            for event in translator.hear(item):
                yield event
    ended = session.outcome(exchange)
    for event in translator.finish(ended.asks):
        yield event
    if ended.state == "failed":
        yield ui.RunErrorEvent(message=ended.failure, code="run_failed")
        return
    outcome: Any = ui.RunFinishedSuccessOutcome()
    if ended.state == "cancelled":
        outcome = ui.RunFinishedCancelledOutcome()
    elif ended.asks:
        outcome = ui.RunFinishedInterruptOutcome(
            interrupts=[_interrupt(ask, translator) for ask in ended.asks]
        )
    yield ui.RunFinishedEvent(thread_id=body.thread_id, run_id=body.run_id, outcome=outcome)


async def _refusal(problem: HTTPException) -> AsyncIterator[ui.BaseEvent]:
    if isinstance(problem, _Unwanted):
        yield ui.MessagesSnapshotEvent(messages=problem.history)
    yield ui.RunErrorEvent(message=problem.detail, code=str(problem.status_code))


async def _encoded(body: ui.RunAgentInput, events: AsyncIterator[ui.BaseEvent]) -> AsyncGenerator[bytes]:
    encode = EventEncoder().encode
    yield encode(ui.RunStartedEvent(thread_id=body.thread_id, run_id=body.run_id)).encode()
    try:
        async for event in events:
            yield encode(event).encode()
    except Exception as error:
        async for event in _refusal(explain(error)):
            yield encode(event).encode()
