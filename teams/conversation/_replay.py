"""Runs today's code on a record, with no model, tool or person."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from os import PathLike
from typing import Any

from greenroom.agents.messages import AnyMessage, ModelClientStreamingChunkEvent
from greenroom.state import Playback, Recording, ReplayError, Store, Suspended, read_file
from greenroom.state._internal import in_context

from .._run import Boundary, Choice, Run
from .._stop import Stop
from .._team import BaseGroupChat, actors_of
from ._recast import ContextFactory, Teams
from ._recorded_run import take_identity
from ._redeploy import load_into
from ._replay_state import replay_state
from ._result import Change, ReplayResult

Source = Store | Recording | Mapping[str, Any] | str | PathLike[str]


async def replay(
    team: BaseGroupChat,
    source: Source,
    conversation: str | None = None,
    *,
    until: int | None = None,
    factory: ContextFactory | None = None,
) -> ReplayResult:
    """Play a record on `team`, writing nothing, and raise `DivergenceError` where the team departs from it.

    `source` is a store, with the id of a `conversation`; a recording; a saved `TeamState`; or a file of
    either. The team is left after turn `until`, or the last, ready to go on live. `factory(context)`
    builds the team for tasks that were sent with a context of their own, as their host did.

    A saved state holds no prompts, so only speakers, messages and contexts are checked. It also lacks the
    calls of custom and nested agents, whose saved messages stand in and are listed as `unchecked`.
    """
    source = await read_record(team, source, conversation)
    if not isinstance(source, Recording):
        return await replay_state(team, source, until)
    await load_into(team, source.opening_state() or await team.save_state())
    async with Teams(team, source.context, factory) as teams:
        result = await _play(teams, _Script(source, until), has_failed=source.status == "failed")
        await teams.switch(source.context)
    return result


async def _play(teams: Teams, script: "_Script", *, has_failed: bool) -> ReplayResult:
    result = ReplayResult(messages=[])
    while (first := script.turn) is not None:
        if script.end["kind"] in ("load", "abandon"):
            state = script.end["state"]
            script.advance()
            # It is the next task's team that a state was upgraded for.
            await teams.switch((script.turn or first).setting.context, state)
            continue
        await teams.switch(first.setting.context)
        team, actors = teams.current, actors_of(teams.current)
        task = actors.message_types.load(script.end["messages"]) if script.end["kind"] == "task" else []
        run = _ReplayRun(task, script)
        try:
            with suppress(Suspended), in_context(*first.setting):
                result.stop_reason = (await actors.result(run)).stop_reason
        except Exception:
            script.check()
            if not (script.turn and script.turn.is_open and has_failed):
                raise
        result.messages = [*result.messages, *run.result(None).messages]
        if script.turn is not None and script.turn.is_open and run.turn is script.turn:
            script.turn.recorder.finish_open()
            script.advance()
            result.open_turn = True
        elif script.turn is first:
            script.check()
            raise ReplayError(f"The team would not take turn {first.turn_record.turn}: {result.stop_reason}")
        elif "state" in run.last_end:  # what its agents kept of a turn that a stop cut short
            await team.load_state(run.last_end["state"])
    result.turns, result.steps = script.turns, script.steps
    result.model_changes = list(script.model_changes.values())
    return result


async def read_record(
    team: BaseGroupChat, source: Source, conversation: str | None
) -> Recording | Mapping[str, Any]:
    """The record that `source` stands for, if it may be played on `team`."""
    if isinstance(source, Store) != (conversation is not None):
        raise TypeError("Give a conversation's id with a store, and only with a store")
    if actors_of(team).around_load is not None:
        raise RuntimeError("The team is in an open conversation, which would record this. Use a new team.")
    if isinstance(source, Store):
        source = await source.read(conversation or "")
    elif isinstance(source, str | PathLike):
        source = read_file(source)
    if isinstance(source, Recording):
        source.require_real()
    return source


def _model_change(turn: int, actor: str, recorded: Mapping[str, Any], today: Mapping[str, Any]) -> Change:
    keys = [key for key in {**recorded, **today} if recorded.get(key) != today.get(key)]
    before, after = (", ".join(f"{key}={side.get(key)!r}" for key in keys) for side in (recorded, today))
    return Change("model", turn, actor, before, after, f"{actor} has {after}, and had {before}")


class _Script:
    def __init__(self, recording: Recording, until: int | None) -> None:
        self._turns = recording.playbacks(until)
        self.turn = next(self._turns, None)
        self.turns = self.steps = 0
        self.model_changes: dict[tuple[str, str], Change] = {}

    def advance(self) -> None:
        self.turns += self.end["kind"] == "turn"
        self.steps += self.now.recorder.read_back
        for actor, *models in self.now.other_models:
            change = _model_change(self.now.turn, actor, *models)
            self.model_changes.setdefault((actor, change.cause), change)
        self.turn = next(self._turns, None)

    @property
    def now(self) -> Playback:
        assert self.turn is not None
        return self.turn

    @property
    def end(self) -> Mapping[str, Any]:
        """The record of the boundary that the team is to reach next."""
        return self.now.turn_record.end or {"kind": "none"}

    @property
    def is_cut_short(self) -> bool:
        return bool(self.end["kind"] == "stop" and self.end.get("stop_kind") == "external")

    def check(self) -> None:
        if self.turn is not None:
            self.turn.recorder.check()


class _ReplayRun(Run):
    resumes = True

    def __init__(self, task: list[Any], script: _Script) -> None:
        super().__init__(task, None, streaming=False, echo_task=True)
        self._script, self._setting = script, script.now.setting
        self.turn: Playback | None = None
        self.last_end: Mapping[str, Any] = {}

    async def proceed(self) -> bool:
        script = self._script
        if script.turn is None or script.end["kind"] in ("task", "load", "abandon"):
            return False
        if script.turn.setting != self._setting:  # a host took the conversation over here
            return False
        if script.is_cut_short and script.now.turn_record.speakers is None:
            self.external_stop.cancel()
        return True

    def scope(self) -> AbstractContextManager[None]:
        self.turn = self._script.now
        return self.turn.scope()

    def chosen(self) -> Choice:
        return Choice(None, self._check_speakers)

    def _check_speakers(self, speakers: Sequence[str]) -> Sequence[str]:
        self._script.now.check_speakers(speakers)
        if self._script.is_cut_short:  # the choice stands, but the turn was undone
            self.external_stop.cancel()
            raise Suspended
        return speakers

    def verdict(self, boundary: Boundary, stop: Stop | None) -> Stop | None:
        turn, end = self._script.now, self._script.end
        if turn.is_open:
            raise Suspended
        turn.recorder.finish(whole=boundary == "turn")
        if end.get("stop_kind") in ("external", "timeout"):
            return Stop(end["stop_kind"], end["stop"])  # the clock and the outside world are not replayed
        if boundary != end["kind"] or (stop is None) != (end["stop"] is None):
            reasons = stop and stop.reason, end["stop"]
            today, then = (f"stops ({reason})" if reason else "goes on" for reason in reasons)
            turn.recorder.diverge("", f"the run {today}, but in the record it {then}")
        return stop

    async def show(self, message: AnyMessage) -> None:
        if not isinstance(message, ModelClientStreamingChunkEvent):
            take_identity(message, self._script.now.expect(message.dump()))
            self.deliver(message)

    async def commit(self, boundary: Boundary, messages: Sequence[AnyMessage], stop: Stop | None) -> None:
        self.last_end = self._script.end
        for message in messages:
            take_identity(message, self._script.now.expect(message.dump(), self.last_end["messages"]))
        self._script.advance()
        await super().commit(boundary, messages, stop)
