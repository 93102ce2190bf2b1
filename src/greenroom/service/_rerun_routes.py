"""Reruns, which spend on models and so end when their caller goes."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Header, HTTPException, Response

from greenroom.agents.models import ModelError
from greenroom.teams import AgentError, Change, rerun

from . import _shapes as shapes
from ._errors import explain, logger, redact_error
from ._events import EventStream, sse
from ._routes import _ONE, Here, _id_for
from ._shapes import Reply

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})


@router.post(f"{_ONE}/rerun", response_model=dict[str, Any])
async def rerun_conversation(
    id: Annotated[str, Depends(_id_for("rerun"))],
    here: Here,
    body: shapes.RerunBody,
    accept: Annotated[str, Header()] = "",
) -> Response:
    """Run today's team with live models on the record. No effect runs, and nothing is stored.

    As `text/event-stream` it gives a `turn` as each begins, and then a `result` or an `error`. Closing that
    stream stops the rerun.
    """
    if accept != "text/event-stream":
        return Reply(await _rerun(here, id, body, None))
    outlet, events = anyio.create_memory_object_stream[bytes](math.inf)

    def on_turn(turn: int, speakers: list[str]) -> None:
        outlet.send_nowait(sse("turn", {"turn": turn, "speakers": speakers}))

    async def produce() -> None:
        with outlet:
            try:
                outlet.send_nowait(sse("result", await _rerun(here, id, body, on_turn)))
            except Exception as error:
                problem = explain(error)
                outlet.send_nowait(sse("error", {"detail": problem.detail, "status": problem.status_code}))

    return EventStream(here.backend, events, data_sender_callable=produce)


async def _rerun(
    here: Here, id: str, body: shapes.RerunBody, on_turn: Callable[[int, list[str]], None] | None
) -> dict[str, Any]:
    backend, recording = here.backend, await here.host.store.read(id)
    async with backend.spare_team(recording) as team:
        try:
            result = await rerun(
                team,
                recording,
                from_turn=body.from_turn,
                edit=body.edit,
                factory=backend.factory_of(recording),
                on_turn=on_turn,
            )
        except (AgentError, ModelError) as error:
            logger.error("The rerun of %r failed", id, exc_info=error)
            raise HTTPException(502, redact_error(error)) from None
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise HTTPException(422, str(error)) from None
    pairs = [each._asdict() for each in result.pairs]
    return {"changes": list(map(_worded, result.changes)), "pairs": pairs, "usage": result.usage}


def _worded(change: Change) -> str:
    if change.kind != "ending":
        return str(change)
    # A failure is given with its error's text, which may quote a key.
    then, now = ("fails" if f"{each}".startswith("fails") else each for each in (change.before, change.after))
    return f"Turn {change.turn}: the run {now}, but in the record it {then}"
