"""Before a turn is given up, its agents take it as far as it is recorded, so that they keep their calls."""

import json
from contextlib import AbstractContextManager, suppress
from typing import NoReturn

import anyio

from greenroom.agents._internal import CallNote, note_ending
from greenroom.agents.messages import AnyMessage
from greenroom.state import Journal, Snapshot, Suspended, snapshot_of
from greenroom.state._internal import Entry, in_context
from greenroom.state.journal._internal import WindUp

from .._run import Boundary, Choice, Run
from .._stop import Stop
from .._team import BaseGroupChat, actors_of
from ._recorded_run import take_identity

_PATIENCE = 10  # seconds: nothing is called, but an agent's own code may wait for anything


async def wind_up(team: BaseGroupChat, journal: Journal) -> Snapshot | None:
    """From the last boundary: the team with what it keeps of the open turn, or None if that is nothing."""
    record, actors = journal.head.turn_record, actors_of(team)
    if not record.has_calls:
        return None
    turn = WindUp(journal.id, record, patience := anyio.move_on_after(_PATIENCE))
    # Any error may come, since the code may have changed.
    with patience, suppress(Suspended, Exception), in_context(*journal.head.setting):
        await actors.result(_WindUpRun(turn))
    turn.recorder.closed = True
    missed = [entry for entry in turn.index.left_over() if _is_call(entry)]
    for name in record.speakers or ():
        with in_context(*journal.head.setting):
            notes = [_note(entry) for entry in missed if entry.actor.partition("/")[0] == name]
        actors.remind(name, notes)
    return await snapshot_of(team)


class _WindUpRun(Run):
    def __init__(self, turn: WindUp) -> None:
        super().__init__([], None, streaming=False, echo_task=False)
        self._turn = turn

    def scope(self) -> AbstractContextManager[None]:
        return self._turn.scope()

    def chosen(self) -> Choice:
        if not (speakers := self._turn.turn_record.speakers):
            raise Suspended
        return Choice(speakers, list)

    def verdict(self, boundary: Boundary, stop: Stop | None) -> NoReturn:
        raise Suspended

    async def show(self, message: AnyMessage) -> None:
        if earlier := self._turn.find_shown(message.dump()):
            take_identity(message, earlier)


def _is_call(entry: Entry) -> bool:
    """A tool's, a workbench's or an executor's. The arguments of a `step` are a list, and not for a model."""
    return entry.kind == "tool" or (
        entry.kind == "step" and (isinstance(entry.input, dict) or entry.name == "execute_code_blocks")
    )


def _note(entry: Entry) -> CallNote:
    note = CallNote(entry.name, json.dumps(entry.input, ensure_ascii=False), started=entry.has_happened)
    note_ending(note, entry)
    return note
