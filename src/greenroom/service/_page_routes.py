"""What the page asks about conversations, so that it has to guess nothing."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import anyio.to_thread
from fastapi import APIRouter, Depends, HTTPException, Query

from greenroom.agents.models import ModelError
from greenroom.state import Approval, DamagedJournalError, Recording, TeamParts, UnknownConversationError
from greenroom.state.journal._internal import Failure, Section, Timeline, failures_of, prompt_of
from greenroom.teams import AgentError, rerun
from greenroom.teams._internal import Chart, chart_of, members

from . import _shapes as shapes
from ._errors import logger, redact_error
from ._routes import _ONE, After, Here, Id, PathName, _id_for
from ._shapes import Reply
from ._views import glance, render

_timelines = WeakKeyDictionary[Recording, Timeline]()

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
Index = Annotated[int, Query(ge=0)]


@router.get("/session")
async def session(here: Here) -> dict[str, Any]:
    """The teams, an id for a new conversation, and whether durable actors are in this request's reach."""
    access = here.access
    return {
        "teams": here.backend.host.teams,
        "new_id": await access.new_id(),
        "actors": access.reaches_actors,
    }


@router.get("/asks", response_model=dict[str, Any])
async def asks(here: Here, after: After = "", limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Reply:
    """The open asks of `limit` conversations that wait, newest first. Pass `next` as `after`."""
    waiting, following = await here.listing(after, limit, "", {"status": "waiting", "newest": True})
    found = []
    for each in waiting:
        try:
            overview = await here.backend.store.overview(each.id)
        except (UnknownConversationError, DamagedJournalError):
            continue
        if overview.status == "waiting" and overview.owner == each.owner:  # the id may have been used again
            about = {"conversation": each.id, "team": each.label, "owner": each.owner}
            found += [{**about, "ask": ask} for ask in overview.waiting]
    return Reply({"asks": found, "next": following})


@router.get(f"{_ONE}/answers/{{ask}}", response_model=dict[str, Any])
async def fate_of_ask(id: Id, ask: PathName, here: Here) -> Reply:
    """Its `fate`: `open`, `approved`, `denied`, `answered`, `expired`, or `gone` with its turn."""
    recording = await _recording(here, id)
    answered = next((each for each in recording.answers if each.ask.id == ask), None)
    if answered is None:
        return Reply({"fate": "open" if any(each.id == ask for each in recording.waiting) else "gone"})
    if answered.expired or not isinstance(answer := answered.answer, Approval):
        return Reply({"fate": "expired" if answered.expired else "answered"})
    details = {"by": answer.by, "reason": answer.reason, "arguments": answer.arguments}
    return Reply({"fate": "approved" if answer.approved else "denied", **details})


@router.get(f"{_ONE}/timeline", response_model=dict[str, Any])
async def timeline(id: Id, here: Here, start: Index = 0) -> Reply:
    """The `sections` from `start` on, the `queued` tasks, and the seconds since there was last any news."""
    reading = await here.backend.parts.readings.get(id)
    recording, queued = reading.recording, [task.data["messages"] for task in reading.inbox.queued]
    sections = (await _sections(recording))[start:]
    news = max(
        [_timelines[recording].last_time, *(_time(each.message) for each in recording.transcript[-1:])]
    )
    body = {"sections": sections, "queued": queued, "quiet_seconds": max(0, time.time() - news)}
    return await anyio.to_thread.run_sync(Reply, body)


@router.get(f"{_ONE}/chart", response_model=Chart)
async def chart(id: Id, here: Here) -> Reply:
    """The members, and the edges of graphs. A state holds no edges, so those come from today's team."""
    reading = await here.backend.parts.readings.get(id)
    state, _ = await reading.moment(None)
    saved = Chart([path for path, _ in members(state)] if state else [])
    if state and _has_graph(state) and here.backend.parts.factories.find(reading.recording.label):
        async with here.backend.spare_team(reading.recording) as team:
            if set((today := chart_of(team)).members) == set(saved.members):
                return Reply(today)
    return Reply(saved)


@router.get(f"{_ONE}/actors", response_model=dict[str, Any])
async def actors(id: Id, here: Here, turn: shapes.Turn | None = None, full: str | None = None) -> Reply:
    """The next speakers and each actor's state after a turn, with long lists and texts cut short.

    With `full`, it is the whole state of that participant or, if that is empty, of the manager.
    """
    state, chosen = await (await here.backend.parts.readings.get(id)).moment(turn)
    if full is None:
        return Reply(glance(state, chosen))
    team = TeamParts.split(state) if state else None
    if team is None or (full and full not in team.participants):
        raise HTTPException(404, f"The state has no actor {full!r}")
    return await anyio.to_thread.run_sync(Reply, team.participants[full] if full else team.manager)


@router.get(f"{_ONE}/markdown", response_model=list[list[str | None]])
async def markdown(
    id: Id, here: Here, start: Index = 0, limit: Annotated[int, Query(ge=1, le=100)] = 100
) -> Reply:
    """The text of messages as safe HTML, counting from 0. What a person typed is left as it is."""
    recording = await _recording(here, id)
    transcript = recording.transcript[start : start + limit]
    typed = {index for section in await _sections(recording) for index in section.typed}
    return Reply(await anyio.to_thread.run_sync(render, transcript, start, typed))


@router.get(f"{_ONE}/prompt", response_model=dict[str, Any])
async def prompt(id: Annotated[str, Depends(_id_for("inspect"))], here: Here, call: Index) -> Reply:
    """All that the model was sent in a call, by its number in the timeline, and its reply."""
    recording = await _recording(here, id)
    return await anyio.to_thread.run_sync(lambda: Reply(prompt_of(recording, call)))


@router.get(f"{_ONE}/errors", response_model=list[Failure])
async def errors(id: Annotated[str, Depends(_id_for("inspect"))], here: Here) -> Reply:
    """The exceptions of its tools and other steps, with the text that the transcript leaves out."""
    recording = await _recording(here, id)
    return await anyio.to_thread.run_sync(lambda: Reply(failures_of(recording)))


@router.post(f"{_ONE}/rerun", response_model=dict[str, Any])
async def rerun_conversation(
    id: Annotated[str, Depends(_id_for("rerun"))], here: Here, body: shapes.RerunBody
) -> Reply:
    """Run today's team with live models on the record. No effect runs, and nothing is stored."""
    recording = await here.backend.store.read(id)
    async with here.backend.spare_team(recording) as team:
        try:
            result = await rerun(
                team,
                recording,
                from_turn=body.from_turn,
                edit=body.edit,
                factory=here.backend.factory_of(recording),
            )
        except (AgentError, ModelError) as error:
            logger.error("The rerun of %r failed", id, exc_info=error)
            raise HTTPException(502, redact_error(error)) from None
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise HTTPException(422, str(error)) from None
    # A change of ending may quote an error's text.
    changes = [
        f"Turn {each.turn}: the run ends another way" if each.kind == "ending" else str(each)
        for each in result.changes
    ]
    return Reply(
        {"changes": changes, "pairs": [each._asdict() for each in result.pairs], "usage": result.usage}
    )


async def _recording(here: Here, id: str) -> Recording:
    return (await here.backend.parts.readings.get(id)).recording


async def _sections(recording: Recording) -> list[Section]:
    return await anyio.to_thread.run_sync(_timelines.setdefault(recording, Timeline()).sections, recording)


def _time(message: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(message["created_at"]).timestamp() if "created_at" in message else 0


def _has_graph(state: Mapping[str, Any]) -> bool:
    teams = [state, *(member for _, member in members(state) if member.get("type") == "TeamState")]
    return any(TeamParts.split(team).manager.get("type") == "GraphManagerState" for team in teams)
