"""What an edit of the past changes in a team's decisions: who is to speak next, and whether the run ends.

Editing a state changes only its texts. The manager has drawn conclusions from those, such as which edge of
a graph to follow, and only the team can draw them again. So its manager is taken through the thread twice,
with the old texts and with the new, and whatever differs between the two is the edit's doing. No agent
speaks in this, and no model or effect is called.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from greenroom.agents.messages import AnyMessage, MultiModalMessage
from greenroom.state import ConversationError, Recording, Suspended, TeamParts, thaw
from greenroom.state._internal import Setting, in_context
from greenroom.state.journal._internal import DryRun, TurnRecord

from .._errors import AgentError
from .._messages import Contribution
from .._stop import Stop
from .._team import BaseGroupChat, actors_of
from ._saved_thread import SavedThread

Message = Mapping[str, Any]


class ImpossibleEditError(ConversationError, ValueError):
    """With an edited text, the team would not have taken the turns that follow it in the record."""


@dataclass(slots=True)
class Boundary:
    """A task, which has no speakers, or a turn. Its messages have the texts from before the edit."""

    turn: int
    """How many turns had ended by then."""
    speakers: Sequence[str]
    messages: Sequence[Message]
    has_ended: bool | None = None
    """Whether the run ended here, if the record says."""
    loaded: Mapping[str, Any] | None = None
    """The state that the team had been loaded with since the boundary before."""
    setting: Setting = field(default_factory=Setting)


class Departure(NamedTuple):
    """Where the edit first leads off the record: to other speakers for this turn, or to another ending."""

    boundary: Boundary
    kind: Literal["speakers", "ending"]


@dataclass(slots=True)
class Decisions:
    state: Mapping[str, Any]
    """The edited state with what its manager now concludes, unless the departure is early."""
    departure: Departure | None = None
    is_early: bool = False
    """Whether tasks or turns are on record that could not follow the departure."""
    stop: Stop | None = None
    """How the run ends at the departure, if it does."""

    def require_possible(self) -> None:
        if self.departure is None or not self.is_early:
            return
        boundary, kind = self.departure
        if kind == "speakers":
            outcome, turn = (
                f"{', '.join(boundary.speakers)} would not take turn {boundary.turn}",
                boundary.turn - 1,
            )
        else:
            place = (
                f"turn {boundary.turn}" if boundary.speakers else f"the task before turn {boundary.turn + 1}"
            )
            outcome, turn = f"the run would {'end' if self.stop else 'go on'} after {place}", boundary.turn
        raise ImpossibleEditError(
            f"With the edited text {outcome}, so what follows could not have happened. Fork at turn {turn}."
        )


def boundaries_of(recording: Recording) -> list[Boundary]:
    """Its tasks and turns, with the texts by which its manager has judged them."""
    found: list[Boundary] = []
    loaded: Mapping[str, Any] | None = recording.opening_state()
    unjudged: dict[str, str] = {}
    for playback in recording.playbacks():
        record = playback.turn_record
        if (end := record.end) is None or "messages" not in end:  # it is open, given up or upgraded
            continue
        if "edits" in end:
            unjudged |= end["edits"]
            continue
        if unjudged:
            found, unjudged = _edited(found, unjudged), {}
            found[-1].has_ended = None
        if end["kind"] == "load":
            loaded = end["state"]
        elif end["kind"] == "stop":
            for last in found[-1:]:
                last.has_ended = True
        else:
            speakers = record.speakers if end["kind"] == "turn" else None
            messages = [*(record.shown if speakers else ()), *end["messages"]]
            turn, has_ended = record.turn - (not speakers), end["stop"] is not None
            found.append(Boundary(turn, speakers or (), messages, has_ended, loaded, playback.setting))
            loaded = None
    return found


def _edited(boundaries: Sequence[Boundary], edits: Mapping[str, str]) -> list[Boundary]:
    def edited(message: Message) -> Message:
        return {**message, "content": edits[message["id"]]} if message["id"] in edits else message

    return [replace(each, messages=list(map(edited, each.messages))) for each in boundaries]


async def decide(team: BaseGroupChat, state: Mapping[str, Any], boundaries: Sequence[Boundary]) -> Decisions:
    """`state` has the edited texts, and `boundaries` led to it. The team is left as it was."""
    manager = actors_of(team).manager
    saved = SavedThread(state, actors_of(team).message_types)
    new = list(saved.messages)
    was = {message["id"]: message for each in boundaries for message in each.messages}
    old = [_as_it_was(message, was.get(message.id, {})) for message in new]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return Decisions(state)  # the manager never saw what was edited, or has been reset since
    start, legs = _legs(boundaries, new)
    own = thaw(await manager.snapshot())
    try:
        then = _Course(team, saved, old)
        with suppress(AgentError, ValueError):
            await then.follow(start, legs)
        if len(then.steps) < len(legs):
            return Decisions(state)  # this team could not have had the talk, edited or not
        now = _Course(team, saved, new)
        departure = await now.follow(start, legs, then)
    finally:
        await manager.load_state(own)
    stop = now.steps[-1].stop if departure and departure.kind == "ending" else None
    if departure and (departure.kind == "speakers" or departure.boundary is not legs[-1].boundary):
        return Decisions(state, departure, is_early=True, stop=stop)
    parts = TeamParts.split(state)
    # Only what differs is taken, since the record knows more, such as tokens that no message reports.
    differing = {key for key in {*then.fields, *now.fields} if then.fields.get(key) != now.fields.get(key)}
    fields = {key: value for key, value in parts.manager.items() if key not in differing}
    fields |= {key: value for key, value in now.fields.items() if key in differing}
    return Decisions(replace(parts, manager=fields).by_id(), departure, stop=stop)


def _as_it_was(message: AnyMessage, dump: Message) -> AnyMessage:
    text = dump.get("content")
    if isinstance(message, MultiModalMessage) and dump and message.dump()["content"] != text:
        return MultiModalMessage.load(dump)
    is_edited = isinstance(text, str) and getattr(message, "content", text) != text
    return message.model_copy(update={"content": text}) if is_edited else message


class _Leg(NamedTuple):
    boundary: Boundary
    places: list[int]
    """Of its messages in the thread. Not all that was shown is there."""


def _legs(
    boundaries: Sequence[Boundary], thread: Sequence[AnyMessage]
) -> tuple[Mapping[str, Any] | None, list[_Leg]]:
    """The boundaries since the thread began, and the state that they began from."""
    place = {message.id: at for at, message in enumerate(thread)}
    start, legs = None, list[_Leg]()
    for boundary in boundaries:
        if not legs:
            start = boundary.loaded or start
        if places := sorted({place[each["id"]] for each in boundary.messages if each["id"] in place}):
            legs.append(_Leg(boundary, places))
    return start, legs


class _Step(NamedTuple):
    is_possible: bool
    stop: Stop | None = None


class _Course:
    """One pass of a manager through a thread."""

    def __init__(self, team: BaseGroupChat, saved: SavedThread, thread: list[AnyMessage]) -> None:
        self._manager, self._saved, self._thread = actors_of(team).manager, saved, thread
        self.steps: list[_Step] = []
        self.fields: dict[str, Any] = {}
        """The manager's state at the end, without the thread."""

    async def follow(
        self, start: Mapping[str, Any] | None, legs: Sequence[_Leg], old: "_Course | None" = None
    ) -> Departure | None:
        """To the end, or to where it departs from the `old` one."""
        manager, departure = self._manager, None
        await (manager.load_state(TeamParts.split(start).manager) if start else manager.reset())
        for index, (boundary, places) in enumerate(legs):
            # Under a dry run, a condition or a selector_func that makes a call is stopped before it does.
            with in_context(*boundary.setting), DryRun("edit", TurnRecord(boundary.turn)).scope():
                is_possible, stop = True, None
                with suppress(Suspended):
                    is_possible = await manager.could_choose(boundary.speakers, self._thread[: places[0]])
                if old and old.steps[index].is_possible and not is_possible:
                    return Departure(boundary, "speakers")
                try:
                    stop = await manager.judge(list(self._contributions(boundary.speakers, places)))
                except Suspended:
                    await manager.end_run()
            self.steps.append(_Step(is_possible, stop))
            if old and bool(old.steps[index].stop) != bool(stop) != boundary.has_ended:
                departure = Departure(boundary, "ending")
            if stop or (boundary.has_ended and not departure):
                await manager.end_run()
            if departure:
                break
        self.fields = thaw({**await manager.snapshot(), "message_thread": None})
        return departure

    def _contributions(self, speakers: Sequence[str], places: list[int]) -> Iterator[Contribution]:
        said = [self._thread[at] for at in places]
        if not speakers:
            yield Contribution(None, said, [])
        said = [message for message in said if message.source != self._manager.name]
        for speaker in speakers:  # the thread has their messages one speaker after the other
            own = [at for at, message in enumerate(said, 1) if self._saved.owner(message) == speaker]
            end = max(own, default=0) if speaker != speakers[-1] else len(said)
            yield Contribution(speaker, said[:end], [])
            said = said[end:]
