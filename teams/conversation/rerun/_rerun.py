"""Plays a record's runs again, one by one, until the last or until an effect halts one."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any

import anyio

from greenroom.agents.messages import AnyMessage, ModelClientStreamingChunkEvent
from greenroom.agents.models import ModelError
from greenroom.state import ConversationError, Recording, Suspended, TeamParts
from greenroom.state._internal import in_context
from greenroom.state.journal._internal import RerunJournal

from ..._run import Boundary, Choice, Run
from ..._stop import Stop
from ..._team import BaseGroupChat, actors_of
from .._recast import ContextFactory, Teams
from .._replay import Source, read_record
from .._result import Change
from ._changes import Comparison, Judge
from ._edited import edited_past
from ._past import Past, Round, Turn
from ._result import RerunResult, TurnPair
from ._steps import Bench, CostCap, NewRound, RerunSteps

_LEAST_EXTRA_TURNS = 5  # a run that no longer stops is followed for as many turns again as it had, or these


async def rerun(
    team: BaseGroupChat,
    source: Source,
    conversation: str | None = None,
    *,
    from_turn: int = 1,
    edit: Mapping[str, str] | None = None,
    live_tools: Collection[str] = (),
    judge: Judge | None = None,
    cap: CostCap | None = None,
    factory: ContextFactory | None = None,
    on_turn: Callable[[int, list[str]], object] | None = None,
) -> RerunResult:
    """Find out what `team` would do now, given a record's tasks, tool results and people's answers.

    Its models are live from `from_turn`. No effect runs: one that the record does not hold ends the rerun,
    unless it is among `live_tools`. `edit` first gives messages, by id, another text. `judge(before, after)`
    says whether two wordings agree. `source` and `factory` are as for `replay`. The team ends up as it was.
    `on_turn(turn, speakers)` is called as each live turn begins.

    - Code that opens a `Conversation`, or a runtime with a store, ends the rerun.
    - OpenAI's hosted tools run within a model call. If that call could write to an `mcp` tool or to a
      `thread` that you gave, the rerun ends, unless `live_tools` has that word.
    - A run that goes on past its recorded end is followed for as many turns again, and at least five.
    - A plain state does not hold the calls within a `SocietyOfMindAgent`. If one makes any, its saved replies
      stand in, and it is listed in `unchecked`. If Magentic-One had planned again, the rerun starts there.
    - The team must have every participant that the record has. After one was renamed or removed, rerun from a
      later turn.
    - A rerun that you store can be read and compared, but it holds no state, so it can't be opened or forked.
    """
    if type(from_turn) is not int or from_turn < 1:
        raise ValueError(f"from_turn is a turn's number, from 1 up, not {from_turn!r}")
    if isinstance(live_tools, str) or not all(isinstance(name, str) for name in live_tools):
        raise TypeError(f"live_tools is a list of names, not {live_tools!r}")
    record = await read_record(team, source, conversation)
    own_state = await team.save_state()
    try:
        past = await edited_past(team, record, from_turn, edit or {})
        if isinstance(record, Recording):
            journal, context = RerunJournal(record.id, record.label, record.owner), record.context
        else:
            journal, context = RerunJournal("state", team.name), {}
        bench = Bench(journal, frozenset(live_tools), cap, on_turn)
        async with Teams(team, context, factory) as teams:
            return await _play(teams, past, bench, judge)
    finally:
        with anyio.CancelScope(shield=True):
            await team.load_state(own_state)  # so that nobody goes on from effects that never ran


async def _play(teams: Teams, past: Past, bench: Bench, judge: Judge | None) -> RerunResult:
    message_types, journal = actors_of(teams.current).message_types, bench.journal
    changes, first = list[Change](), past.first_turn
    pairs, today, played = list[TurnPair](), None, 0
    for round in past.settled:
        pairs += _pairs(round, round, journal.head.turns + 1)
        _copy(round, journal)
    for round in past.live:
        if today and (today.is_halted or today.failure):
            pairs += _pairs(round, Round(), first)
        else:
            is_new = today is None and round.state and _is_new(round.state)
            with in_context(*round.setting):
                await teams.switch(round.setting.context, None if is_new else round.state)
                if today is None and past.stop:
                    today = NewRound(stop=past.stop)
                    journal.boundary("stop", [], past.stop)
                else:
                    today = await _attempt(teams.current, round, bench)
            comparison = Comparison(round, today, first, bench.live_tools)
            changes += comparison.changes()
            changes += await comparison.wording(judge, message_types) if judge else []
            pairs += _pairs(round, today, first)
            played += len(today.turns)
        first += len(round.turns)
    assert today is not None
    recording = journal.finish(reason := _reason(today))
    messages = message_types.load([shown.message for shown in recording.transcript])
    changes.sort(key=lambda change: change.turn)
    return RerunResult(changes, messages, pairs, reason, played, bench.usage, recording, bench.unchecked)


async def _attempt(team: BaseGroupChat, recorded: Round, bench: Bench) -> NewRound:
    actors, today = actors_of(team), NewRound()
    task = actors.message_types.load(recorded.task)
    try:
        while True:
            try:
                await actors.result(run := _Rerun(task, recorded, today, bench))
                goes_on = _was_carried_on(recorded, today)
            except Suspended:
                goes_on = _take_turn_back(recorded, today, bench)
                today.is_halted = not goes_on
            if not goes_on:
                break
            task, today.stop = [], None
    except Exception as error:
        if run.steps is not None:
            run.steps.recorder.check()
        if any(isinstance(each, ConversationError | ModelError) for each in (error, error.__cause__)):
            raise  # the rerun has failed, and not the team
        today.failure = None if today.is_halted else str(error)
    return today


def _take_turn_back(recorded: Round, today: NewRound, bench: Bench) -> bool:
    """If only calls that the record hides have halted it. Their makers' saved messages then stand in."""
    hiders = {name for call in today.refused if (name := recorded.hider_of(call))}
    today.refused = [call for call in today.refused if not recorded.hider_of(call)]
    is_new = not hiders <= set(bench.unchecked)
    bench.unchecked += sorted(hiders.difference(bench.unchecked))
    if today.refused or not is_new:
        return False
    recorded.held += today.turns.pop().calls
    bench.journal.note({"kind": "abandon", "at": time.time()})
    return True


def _is_new(state: Mapping[str, object]) -> bool:
    """A team that was new on record is new today, with today's members and initial messages."""
    return not TeamParts.split(state).manager["message_thread"]


def _was_carried_on(recorded: Round, today: NewRound) -> bool:
    """Whether the run on record must have stopped here too. A plain state does not show such a stop."""
    at = len(today.turns)
    if not (recorded.is_plain and today.stop and 0 < at < len(recorded.turns)) or today.last_words:
        return False
    then, now = (each.turns[at - 1].messages[-1].get("content") for each in (recorded, today))
    return today.stop.kind in ("max_turns", "policy") or bool(then == now)


class _Rerun(Run):
    resumes = True

    def __init__(self, task: list[Any], recorded: Round, today: NewRound, bench: Bench) -> None:
        super().__init__(task, None, streaming=False, echo_task=True)
        self._recorded, self._today, self._bench = recorded, today, bench
        self.steps: RerunSteps | None = None

    async def proceed(self) -> bool:
        recorded = self._recorded
        extra = max(len(recorded.turns), _LEAST_EXTRA_TURNS) if recorded.stop else 0
        return len(self._today.turns) < len(recorded.turns) + extra

    def scope(self) -> AbstractContextManager[None]:
        self.steps = RerunSteps(self._bench, self._recorded, self._today)
        self._turn = self.steps.today
        return self.steps.scope()

    def chosen(self) -> Choice:
        return Choice(None, self._note_speakers)

    def _note_speakers(self, speakers: Sequence[str]) -> Sequence[str]:
        self._recorded.join_turns(len(self._today.turns), speakers)
        self._turn.speakers = list(speakers)
        self._today.turns.append(self._turn)
        self._bench.journal.note({"kind": "speakers", "names": list(speakers)})
        if self._bench.on_turn:
            self._bench.on_turn(self._bench.journal.head.turns + 1, list(speakers))
        return speakers

    def stand_in(self, name: str) -> list[Any] | None:
        at, turns = len(self._today.turns) - 1, self._recorded.turns
        if name not in self._bench.unchecked or at >= len(turns) or name not in turns[at].speakers:
            return None
        self._turn.calls += [call for call in turns[at].calls if call.actor.partition("/")[0] == name]
        return turns[at].said[name]

    def verdict(self, boundary: Boundary, stop: Stop | None) -> Stop | None:
        assert self.steps is not None
        self.steps.recorder.check()
        if self._today.is_halted:  # the team's code has caught it and gone on
            raise Suspended
        recorded = self._recorded
        is_last = len(self._today.turns) == len(recorded.turns)
        if is_last and recorded.stop and recorded.stop.kind in ("external", "timeout"):
            return recorded.stop  # the clock and the outside world are not run again
        return stop

    async def show(self, message: AnyMessage) -> None:
        if not isinstance(message, ModelClientStreamingChunkEvent):
            self._turn.messages.append(dump := message.dump())
            self._bench.journal.note({"kind": "shown", "messages": [dump]})

    async def commit(self, boundary: Boundary, messages: Sequence[AnyMessage], stop: Stop | None) -> None:
        today, dumps = self._today, [message.dump() for message in messages]
        {"task": today.task, "turn": self._turn.messages, "stop": today.last_words}[boundary].extend(dumps)
        today.stop = stop
        self._bench.journal.boundary(boundary, dumps, stop)


def _copy(round: Round, journal: RerunJournal) -> None:
    if round.task:
        journal.boundary("task", round.task)
    for turn in round.turns:
        journal.note({"kind": "speakers", "names": turn.speakers})
        journal.boundary("turn", turn.messages)
    if round.stop:
        journal.boundary("stop", round.last_words, round.stop)


def _pairs(recorded: Round, today: Round, first: int) -> Iterator[TurnPair]:
    pairs = [TurnPair(first - 1, recorded.task, today.task, is_task=True)]
    for number, (then, now) in enumerate(zip_longest(recorded.turns, today.turns, fillvalue=Turn()), first):
        pairs.append(TurnPair(number, then.messages, now.messages))
    pairs.append(TurnPair(pairs[-1].turn, recorded.last_words, today.last_words))
    return (pair for pair in pairs if pair.before or pair.after)


def _reason(today: NewRound) -> str:
    if today.refused:
        return f"The rerun ended at {today.refused[0].name}, for which the record has no result"
    return today.failure or (
        today.stop.reason if today.stop else "The rerun went as far as the record allows"
    )
