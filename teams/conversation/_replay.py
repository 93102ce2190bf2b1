"""Runs today's code on a record, with no model, tool or person."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any

from greenroom.agents import TaskResult
from greenroom.agents.messages import AnyMessage, ModelClientStreamingChunkEvent
from greenroom.state import Playback, Recording, ReplayError, Store, Suspended, read_file

from .._run import Boundary, Run
from .._team import BaseGroupChat, engine_of
from ..conditions._built_in import EXTERNAL_REASON, TIMEOUT_REASON
from ._conversation import take_identity
from ._replay_state import replay_state


async def replay(
    team: BaseGroupChat,
    source: Store | Recording | Mapping[str, Any] | str | PathLike[str],
    conversation: str | None = None,
    *,
    until: int | None = None,
) -> TaskResult:
    """Play a record on `team`, writing nothing, and raise `DivergenceError` where the team departs from it.

    `source` is a store, with the id of a `conversation`; a recording; a saved `TeamState`; or a file of
    either. The team is left after turn `until`, or the last, ready to go on live.
    """
    if isinstance(source, Store) != (conversation is not None):
        raise TypeError("Give a conversation's id with a store, and only with a store")
    if isinstance(source, Store):
        source = await source.read(conversation or "")
    elif isinstance(source, str | PathLike):
        source = read_file(source)
    if not isinstance(source, Recording):
        return await replay_state(team, source, until)
    script = _Script(source, until)
    await team.load_state(source.opening_state())
    messages: list[AnyMessage] = []
    result = TaskResult(messages=[])
    while (first := script.turn) is not None:
        if script.end["kind"] == "load":
            await team.load_state(script.end["state"])
            script.advance()
            continue
        task = (
            engine_of(team).message_types.load(script.end["messages"]) if script.end["kind"] == "task" else []
        )
        try:
            result = await engine_of(team).result(_ReplayRun(task, script))
        except Exception:
            script.check()
            raise
        if script.turn is first:
            raise ReplayError(f"The team would not take turn {first.turn_record.turn}: {result.stop_reason}")
        messages += result.messages
    return TaskResult(messages=messages, stop_reason=result.stop_reason)


class _Script:
    def __init__(self, recording: Recording, until: int | None) -> None:
        self._turns = recording.playbacks(until)
        self.advance()

    def advance(self) -> None:
        self.turn = next(self._turns, None)

    @property
    def now(self) -> Playback:
        assert self.turn is not None
        return self.turn

    @property
    def end(self) -> Mapping[str, Any]:
        """The record of the boundary that the team is to reach next."""
        return self.now.turn_record.end or {}

    @property
    def is_cut_short(self) -> bool:
        return bool(self.end["kind"] == "stop" and self.end["stop"] == EXTERNAL_REASON)

    def check(self) -> None:
        if self.turn is not None:
            self.turn.check()


class _ReplayRun(Run):
    def __init__(self, task: list[Any], script: _Script) -> None:
        super().__init__(task, None, streaming=False, echo_task=True)
        self._script = script

    async def proceed(self) -> bool:
        script = self._script
        if script.turn is None or script.end["kind"] in ("task", "load"):
            return False
        if script.is_cut_short and script.now.turn_record.speakers is None:
            self.external_stop.cancel()
        return True

    def scope(self) -> AbstractContextManager[None]:
        return self._script.now.scope()

    def chose(self, speakers: Sequence[str]) -> None:
        self._script.now.check_speakers(speakers)
        if self._script.is_cut_short:  # the choice stands, but the turn was undone
            self.external_stop.cancel()
            raise Suspended

    def verdict(self, boundary: Boundary, stop_reason: str | None) -> str | None:
        turn, end = self._script.now, self._script.end
        turn.finish(whole=boundary == "turn")
        recorded: str | None = end["stop"]
        if recorded and (EXTERNAL_REASON in recorded or TIMEOUT_REASON in recorded):
            return recorded  # the clock and the outside world are not replayed
        if boundary != end["kind"] or (stop_reason is None) != (recorded is None):
            today, then = (f"stops ({reason})" if reason else "goes on" for reason in (stop_reason, recorded))
            turn.diverge("", f"the run {today}, but in the record it {then}")
        return stop_reason

    async def show(self, message: AnyMessage) -> None:
        if not isinstance(message, ModelClientStreamingChunkEvent):
            take_identity(message, self._script.now.expect(message.dump()))
            self.deliver(message)

    async def commit(
        self, boundary: Boundary, messages: Sequence[AnyMessage], stop_reason: str | None
    ) -> None:
        for message in messages:
            take_identity(message, self._script.now.expect(message.dump(), self._script.end["messages"]))
        self._script.advance()
        await super().commit(boundary, messages, stop_reason)
