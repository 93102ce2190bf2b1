"""Tells before a deploy whether a conversation would carry on under today's code."""

from contextlib import AbstractContextManager, suppress
from typing import NoReturn

from greenroom.state import ConversationError, Recording, StateError, Suspended
from greenroom.state._internal import in_context
from greenroom.state.journal._internal import DryRun

from .._errors import AgentError, SpeakerError
from .._run import Boundary, Choice, Run
from .._stop import Stop
from .._team import BaseGroupChat, actors_of
from ._edits import boundaries_of, decide
from ._redeploy import Upgrade, load_into


async def check(team: BaseGroupChat, recording: Recording, *, upgrade: Upgrade | None = None) -> str | None:
    """Why the conversation would not carry on with this new team, or None if nothing stands in its way.

    It loads the state, and follows an open turn up to its first new call. It makes none, and writes nothing.
    """
    if recording.rerun_of or not (state := recording.state_at()):
        return None
    turn = DryRun(recording.id, recording._head.turn_record)
    try:
        await load_into(team, state, upgrade)
        if recording._head.is_edited and not turn.turn_record.has_begun:
            (await decide(team, await team.save_state(), boundaries_of(recording))).require_possible()
        if turn.turn_record.speakers:
            with in_context(*recording._head.setting), suppress(Suspended):
                await actors_of(team).result(_DryRun(turn))
            turn.recorder.check()
            if turn.saw_it_all:
                turn.recorder.finish_open()
    except (StateError, ConversationError, SpeakerError) as error:
        return str(turn.recorder.fault or error)
    except AgentError as error:
        return (
            str(turn.recorder.fault or error) if turn.recorder.fault or recording.status != "failed" else None
        )
    return None


class _DryRun(Run):
    resumes = True

    def __init__(self, turn: DryRun) -> None:
        super().__init__([], None, streaming=False, echo_task=False)
        self._turn = turn

    def scope(self) -> AbstractContextManager[None]:
        return self._turn.scope()

    def chosen(self) -> Choice:
        return Choice(self._turn.turn_record.speakers, list)

    def verdict(self, boundary: Boundary, stop: Stop | None) -> NoReturn:
        self._turn.recorder.finish(whole=True)
        raise Suspended
