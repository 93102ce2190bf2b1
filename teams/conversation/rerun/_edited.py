"""The point from which a rerun starts, which an edit may move."""

from collections.abc import Iterator, Mapping
from typing import Any

from greenroom.state import Recording, ReplayError, UnknownConversationError

from ..._team import BaseGroupChat
from .._edits import Boundary, Decisions, boundaries_of, decide
from .._replay_state import start_afresh
from ._past import Past, past_of
from ._plain import past_of_state

Record = Recording | Mapping[str, Any]


async def edited_past(team: BaseGroupChat, record: Record, from_turn: int, edits: Mapping[str, str]) -> Past:
    """The record, cut before `from_turn` or, if the edits lead the team another way sooner, there."""
    try:
        past, decided = await _cut(team, record, from_turn, edits, in_same_run=False)
    except (ReplayError, UnknownConversationError) as error:
        if not edits or from_turn == 1:
            raise
        # The turn after the last is one that only an edit can bring about.
        past, decided = await _cut(team, record, from_turn, edits, in_same_run=True)
        if not (decided and decided.departure):
            raise error from None
    if decided and decided.departure and (decided.is_early or past.live[0].task):
        boundary, kind = decided.departure
        turn, after_turn = boundary.turn + (kind == "ending"), kind == "ending" and bool(boundary.speakers)
        past, decided = await _cut(team, record, turn, edits, in_same_run=after_turn)
    if decided:
        decided.require_possible()
        past.live[0].state, past.stop = decided.state, decided.stop
    return past


async def _cut(
    team: BaseGroupChat, record: Record, turn: int, edits: Mapping[str, str], *, in_same_run: bool
) -> tuple[Past, Decisions | None]:
    await start_afresh(team)
    if isinstance(record, Recording):
        past = past_of(record, turn, in_same_run=in_same_run)
    else:
        past = await past_of_state(team, record, turn, in_same_run=in_same_run)
    if not (edits and past.settled):
        past.edit(edits)
        return past, None
    boundaries = boundaries_of(record) if isinstance(record, Recording) else list(_boundaries(past))
    past.edit(edits)
    assert past.live[0].state is not None
    return past, await decide(team, past.live[0].state, boundaries)


def _boundaries(past: Past) -> Iterator[Boundary]:
    """Those of a plain state, which does not say where its runs ended."""
    turns = 0
    for round in past.settled:
        yield Boundary(turns, (), list(round.task))
        for turn in round.turns:
            yield Boundary(turns := turns + 1, turn.speakers, list(turn.messages))
