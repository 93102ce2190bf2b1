"""A record as a rerun needs it: runs of turns, and the calls that each run holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from greenroom.state import Playback, Recording, UnknownConversationError
from greenroom.state._internal import (
    EFFECTS,
    READING,
    Call,
    Entry,
    Setting,
    ancestors,
    edit_message,
    edit_state,
)

from ..._stop import Stop

Message = Mapping[str, Any]

_LOOKUPS = ("list_tools", "read_thread", "thread")  # which format 1 recorded as steps


@dataclass(slots=True, eq=False)
class Turn:
    speakers: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    calls: list[Entry] = field(default_factory=list)
    """Its effects, but for those within another and what people typed."""
    readings: dict[str, Entry] = field(default_factory=dict)
    """What the clock and the outside world told its inner teams, by key within the turn."""
    said: dict[str, list[Any]] = field(default_factory=dict)
    """In a plain state, each speaker's own messages."""


@dataclass(slots=True, eq=False)
class Round:
    """One run of a team, from its task, if it has one, to where it stopped or was left."""

    task: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    last_words: list[Message] = field(default_factory=list)
    stop: Stop | None = None
    failure: str | None = None
    state: Mapping[str, Any] | None = None
    """What the team had been loaded with just before."""
    held: list[Entry] = field(default_factory=list)
    """The effects and answers that are yet to be read back."""
    setting: Setting = field(default_factory=Setting)
    format: int = 0
    """Of its journal, if it has one."""
    is_open: bool = False
    """Whether its last turn is unfinished."""
    is_plain: bool = False
    """It comes from a plain state, which does not say why a run stopped, or who spoke at once."""
    hidden: Sequence[str] = ()
    """The paths of the agents within which it holds no calls."""

    @property
    def messages(self) -> list[Message]:
        return [*self.task, *(each for turn in self.turns for each in turn.messages), *self.last_words]

    def take(self, call: Call, turn: int) -> Entry | None:
        """An equal call on record, from the turn at this index if it has one. Each is given once."""
        equals = [entry for entry in self.held if self._is_actor(entry, call) and _is_equal(entry, call)]
        own = self.turns[turn].calls if turn < len(self.turns) else []
        entry = next((each for each in equals if is_among(each, own)), equals[0] if equals else None)
        if entry is not None:
            inside = f"{entry.key}/" if entry.outcome else None
            self.held = [e for e in self.held if e is not entry and not (inside and e.key.startswith(inside))]
        return entry

    def hider_of(self, call: Call) -> str | None:
        """The participant that makes this call, if the record could not show whether it did."""
        is_hidden = any(call.actor.startswith(f"{path}/") for path in self.hidden)
        return call.actor.partition("/")[0] if is_hidden else None

    def reading_for(self, call: Call, turn: int) -> Entry | None:
        return self.turns[turn].readings.get(_within_turn(call)) if turn < len(self.turns) else None

    def _is_actor(self, entry: Entry, call: Call) -> bool:
        """A plain state does not name the members of a team that is used as a tool."""
        return entry.actor == call.actor or (self.is_plain and call.actor.startswith(f"{entry.actor}/"))

    def join_turns(self, index: int, speakers: Sequence[str]) -> None:
        """Take the turns from `index` on for one, if they are those of `speakers`, who speak at once."""
        turns = self.turns[index : index + len(speakers)]
        if self.is_plain and sorted(name for turn in turns for name in turn.speakers) == sorted(speakers):
            messages = [message for turn in turns for message in turn.messages]
            calls = [call for turn in turns for call in turn.calls]
            said = {name: own for turn in turns for name, own in turn.said.items()}
            self.turns[index : index + len(speakers)] = [Turn(list(speakers), messages, calls, said=said)]


@dataclass(slots=True)
class Past:
    """The `settled` rounds stand, and the `live` ones are played again."""

    settled: list[Round]
    live: list[Round]
    stop: Stop | None = None
    """If an edit ends the first live round before it has a turn: how."""

    @property
    def first_turn(self) -> int:
        return 1 + sum(len(round.turns) for round in self.settled)

    def edit(self, edits: Mapping[str, str]) -> None:
        """Change settled messages, tasks and what people typed, wherever they are held."""
        unused, said = set(edits), list[Message]()
        for round in (*self.settled, *self.live):
            if round.state is not None:
                earlier = {each["id"]: edits[each["id"]] for each in said if each["id"] in edits}
                round.state = edit_state(round.state, said, earlier)
            said += round.messages
            is_settled = round in self.settled
            lists = [round.task, *(turn.messages for turn in round.turns), round.last_words]
            for messages in lists:
                for index, message in enumerate(messages):
                    if (text := edits.get(message["id"])) is not None:
                        messages[index] = edit_message(message, text)
                        if not is_settled and messages is not round.task:
                            _edit_answer(round, message, text)
                        unused.discard(message["id"])
        if unused:
            raise UnknownConversationError(f"The record has no message {min(unused)!r}")


def is_among(entry: Entry, entries: Sequence[Entry]) -> bool:
    return any(each is entry for each in entries)


def past_of(recording: Recording, from_turn: int, *, in_same_run: bool = False) -> Past:
    """If `in_same_run`, it goes on in the run of the turn before, even if that run ended there."""
    rounds, turns = list(_rounds(recording)), 0
    for index, round in enumerate(rounds):
        if (settled := from_turn - 1 - turns) < len(round.turns) + in_same_run:
            if from_turn == 1:
                rounds[0].state = rounds[0].state or recording.opening_state()
                return Past([], rounds)
            head = Round(round.task, round.turns[:settled], setting=round.setting)
            is_over = settled == len(round.turns)
            state = recording.state_at(from_turn - 1) if is_over else recording.state_before(from_turn)
            rest = replace(round, task=[], turns=round.turns[settled:], state=state)
            done = {f"{number}" for number in range(turns + 1, from_turn)}
            rest.held = [each for each in rest.held if _turn_of(each) not in done]
            return Past([*rounds[:index], head], [rest, *rounds[index + 1 :]])
        turns += len(round.turns)
    raise UnknownConversationError(f"{recording.id!r} has {turns} turns to rerun, and no turn {from_turn}")


def _rounds(recording: Recording) -> Iterator[Round]:
    round = Round()
    for playback in recording.playbacks():
        record = playback.turn_record
        end = record.end or {"kind": "open", "messages": []}
        if end["kind"] == "task":
            if round.task or round.turns:
                yield round
                round = Round()
            round.task = list(end["messages"])
        round.setting, round.format, effects = playback.setting, record.format, list(_effects(playback))
        if end["kind"] in ("turn", "open") and record.speakers:
            keys = {entry.key for entry in effects}
            calls = [e for e in effects if e.kind != "input" and keys.isdisjoint(ancestors(e.key))]
            if record.format == 1 and record.end is None:  # a step that was cut off left only those within it
                calls = [entry for entry in calls if entry.kind != "step" or not _is_deep(entry)]
            entries = playback.log.entries.values()
            readings = {
                _within_turn(e): e for e in entries if e.kind == "choice" and e.name.startswith(READING)
            }
            round.turns.append(Turn(record.speakers, [*record.shown, *end["messages"]], calls, readings))
            round.is_open = end["kind"] == "open"
        is_given_up = "state" in end and (end["kind"] == "load" or record.has_calls)
        if not is_given_up:
            round.held += effects
        if end["kind"] == "stop":
            round.last_words = list(end["messages"])
        if end.get("stop") is not None:
            is_policy = end["kind"] == "stop" and end["stop_kind"] == "condition"  # as format 1 has it
            round.stop = Stop("policy" if is_policy else end["stop_kind"], end["stop"])
        if round.stop or is_given_up:
            if round.task or round.turns or round.stop:
                yield round
            round = Round(state=end["state"] if is_given_up else None)
    if round.task or round.turns:
        round.failure = recording.reason if recording.status == "failed" else None
        yield round


def _effects(playback: Playback) -> Iterator[Entry]:
    entries = playback.log.entries
    for entry in entries.values():
        if entry.kind not in EFFECTS:
            continue
        if playback.turn_record.format == 1 and entry.kind == "step":
            if entry.name in _LOOKUPS and not entry.input:
                continue
            is_remote = entry.name == entry.actor.rpartition("/")[2]
            if is_remote and any(key.startswith(f"{entry.key}/") for key in entries):
                continue  # a `RemoteAgent` on a local runtime, which is a scope today
        if entry.outcome is None and "answer" in entry.asks.get("input", ()):
            entry = replace(entry, outcome={"value": entry.asks["input"]["answer"]})
        yield entry


def _within_turn(call: Call) -> str:
    return call.key.partition("/")[2]


def _is_deep(entry: Entry) -> bool:
    return "/" in entry.key.partition(f"/{entry.actor.rpartition('/')[2]}/")[2]


def _turn_of(entry: Entry) -> str:
    return entry.key.partition("/")[0].partition(".")[0]


def _is_equal(entry: Entry, call: Call) -> bool:
    """A person is not asked for by a prompt."""
    if call.kind == "input":
        return (entry.kind, entry.name) == (call.kind, call.name)
    return call.repeats(entry)


def _edit_answer(round: Round, message: Message, text: str) -> None:
    """The message is the n-th of its source, and so came from that person's n-th answer."""
    source = message["source"]
    answers = [each for each in round.held if (each.kind, each.name) == ("input", source) and each.outcome]
    typed = [
        each["id"]
        for turn in round.turns
        for each in turn.messages
        if each["source"] == source and each["type"] in ("TextMessage", "HandoffMessage")
    ]
    if message["id"] not in typed[: len(answers)]:
        raise ValueError(
            f"{source} says the message {message['id']!r} afresh. To edit it, start after its turn."
        )
    answers[typed.index(message["id"])].outcome = {"value": text}
