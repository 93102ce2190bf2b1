"""What waits for a person, and what became of it."""

from contextlib import aclosing
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from greenroom.state import Answered, Approval, Recording

from . import _shapes as shapes
from ._access import Action
from ._routes import _ONE, After, Here, Id, PathName
from ._shapes import Reply

_REFUSAL = "The tool refused the edited arguments: "

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})


@router.get("/asks", response_model=dict[str, Any])
async def asks(
    here: Here,
    signals: Annotated[bool, Query(description="If false, only what a person can answer.")] = True,
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Reply:
    """The open asks of `limit` conversations that have any, newest first. Pass `next` as `after`."""
    entries, cursors, access = list[dict[str, Any]](), list[str](), here.access
    is_served = cache(lambda label: here.backend.parts.factories.find(label) is not None)
    filters: dict[str, Any] = {
        "status": "waiting" if signals else None,
        "asking": not signals,
        "newest": True,
    }
    async with aclosing(here.conversations(after, limit + 1, **filters)) as waiting:
        async for each in waiting:
            if not (
                asks := each.waiting if signals else [ask for ask in each.waiting if ask.kind != "signal"]
            ):
                continue
            if len(cursors) == limit:
                return Reply({"asks": entries, "next": cursors[-1]})
            cursors.append(each.cursor)
            for ask in asks:
                action: Action = "answer" if ask.kind == "input" else "approve"
                may = not access.asks_about_each or await access.is_authorized(each.id, action)
                entries.append(
                    {
                        "conversation": each.id,
                        "team": each.label,
                        "owner": each.owner,
                        "since": each.updated,
                        "ask": ask,
                        "may_answer": may and is_served(each.label),
                    }
                )
    return Reply({"asks": entries, "next": None})


@router.get(f"{_ONE}/answers/{{ask}}", response_model=dict[str, Any])
async def fate_of_ask(id: Id, ask: PathName, here: Here) -> Reply:
    """Its `fate`: `open`, `approved`, `denied`, `refused`, `answered`, `expired`, or `gone` with its turn.

    An open one has the `question`, which is what was last said. A tool has `refused` edited arguments.
    """
    recording = (await here.backend.parts.readings.get(id)).recording
    answered = next((each for each in recording.answers if each.ask.id == ask), None)
    if answered is None:
        is_open = any(each.id == ask for each in recording.waiting)
        return Reply({"fate": "open", "question": _last_said(recording)} if is_open else {"fate": "gone"})
    fate = fate_of(answered.answer, answered.expired)
    is_refused = fate.get("arguments") is not None and _was_refused(recording, answered)
    return Reply({**fate, "fate": "refused"} if is_refused else fate)


def fate_of(answer: object, has_expired: bool) -> dict[str, Any]:
    if has_expired or not isinstance(answer, Approval):
        return {"fate": "expired" if has_expired else "answered"}
    details = {"by": answer.by, "reason": answer.reason, "arguments": answer.arguments}
    return {"fate": "approved" if answer.approved else "denied", **details}


@router.post(f"{_ONE}/answers/{{ask}}", status_code=202)
async def answer(id: Id, ask: PathName, here: Here, body: shapes.AnswerBody) -> shapes.Accepted:
    """Answer an ask. The run carries on once every ask has its answer."""
    waiting = (await here.host.store.overview(id)).waiting
    kind = next((each.kind for each in waiting if each.id == ask), None)
    # An ask that opens between this look and the answer must not be let through as the lesser kind.
    await here.access.require(id, "answer" if kind == "input" else "approve")
    try:
        await here.host.answer(id, ask, await answer_in(here, body, kind))
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return {"id": id}


async def answer_in(here: Here, body: shapes.AnswerBody, kind: str | None) -> str | bool | Approval:
    if kind == "approval" and isinstance(body.answer, bool):
        by = await here.access.user(body.by)
        return Approval(body.answer, by=by, reason=body.reason, arguments=body.arguments)
    if kind is not None and (body.reason is not None or body.arguments is not None):
        raise HTTPException(422, "Only a yes or a no to an approval takes a reason or arguments")
    return body.answer


def _last_said(recording: Recording) -> dict[str, str] | None:
    for shown in reversed(recording.transcript):
        content = shown.message.get("content")
        if not shown.message["type"].endswith("Event") and isinstance(content, str | list):
            parts = [content] if isinstance(content, str) else content
            text = "\n".join(part for part in parts if isinstance(part, str))
            return {"source": shown.message["source"], "text": text}
    return None


def _was_refused(recording: Recording, answered: Answered) -> bool:
    """A refusal is asked again, for the same call."""
    ask, later = answered.ask, recording.answers[recording.answers.index(answered) + 1 :]
    asks = [each.ask for each in later if each.turn == answered.turn]
    asks += recording.waiting if answered.turn > recording.turns else []
    return any(
        each.prompt.startswith(_REFUSAL)
        for each in asks
        if (each.actor, each.tool, each.arguments) == (ask.actor, ask.tool, ask.arguments)
    )
