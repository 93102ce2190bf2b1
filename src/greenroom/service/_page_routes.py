"""What the page asks about conversations, so that it has to guess nothing."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import anyio.to_thread
from fastapi import APIRouter, Depends, HTTPException, Query

from greenroom.state import Recording, TeamParts
from greenroom.state.journal._internal import Failure, Section, Timeline, failures_of, prompt_of
from greenroom.teams._internal import Chart, chart_of, members

from . import _shapes as shapes
from ._access import Action
from ._actor_access import indexed_in_reach
from ._markdown import render
from ._routes import _ONE, Here, Id, _id_for
from ._shapes import Reply
from ._views import glance

_timelines = WeakKeyDictionary[Recording, Timeline]()

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
Index = Annotated[int, Query(ge=0)]


@router.get("/session")
async def session(here: Here) -> dict[str, Any]:
    """The teams, an id for a new conversation, and what this request can do."""
    access, teams = here.access, here.backend.host.teams
    return {
        "teams": teams,
        "new_id": (new_id := await access.new_id()),
        "may_create": bool(teams) and await access.may_create(new_id),
        "writable": here.backend.is_writable,
        "knows_user": access.knows_user,
        "actors": await indexed_in_reach(here) is not None,
        "limits": access.sees_limits,
    }


@router.get(f"{_ONE}/allowed")
async def allowed(id: Id, here: Here) -> list[Action]:
    """The actions that this request may take in the conversation."""
    reading = await here.backend.parts.readings.get(id)
    actions = await here.access.allowed(id)
    if reading.recording.rerun_of is not None:
        actions = [each for each in actions if each in ("read", "inspect", "label", "delete")]
    if not here.backend.parts.factories.find(reading.recording.label):
        actions = [each for each in actions if each in ("read", "inspect", "fork", "label", "delete")]
    return [each for each in actions if here.backend.is_writable or each in ("read", "inspect")]


@router.get(f"{_ONE}/timeline", response_model=dict[str, Any])
async def timeline(id: Id, here: Here, start: Index = 0) -> Reply:
    """The `sections` from `start` on, the `queued` tasks, and the seconds since there was last any news."""
    reading = await here.backend.parts.readings.get(id)
    recording = reading.recording
    queued = [{"id": task.id, "messages": task.data["messages"]} for task in reading.inbox.queued]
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


async def _recording(here: Here, id: str) -> Recording:
    return (await here.backend.parts.readings.get(id)).recording


async def _sections(recording: Recording) -> list[Section]:
    return await anyio.to_thread.run_sync(_timelines.setdefault(recording, Timeline()).sections, recording)


def _time(message: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(message["created_at"]).timestamp() if "created_at" in message else 0


def _has_graph(state: Mapping[str, Any]) -> bool:
    teams = [state, *(member for _, member in members(state) if member.get("type") == "TeamState")]
    return any(TeamParts.split(team).manager.get("type") == "GraphManagerState" for team in teams)
