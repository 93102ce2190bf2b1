"""What a plain `TeamState` holds for a rerun."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from greenroom.agents.messages import (
    AnyMessage,
    BaseChatMessage,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from greenroom.runtime._internal import plain_error
from greenroom.state import ReplayError, TeamParts
from greenroom.state._internal import Entry

from ..._stop import Stop
from ..._team import BaseGroupChat, actors_of
from .._replay_state import arguments_of, replay_state
from .._saved_thread import SavedThread, is_orchestrated
from ._past import Past, Round, Turn

_STOPPED = Stop("policy", "the state does not say why")
_COUNTED = Stop("external", "the state lacks the turns that a condition has counted")


async def past_of_state(
    team: BaseGroupChat, state: Mapping[str, Any], from_turn: int, *, in_same_run: bool = False
) -> Past:
    """A state holds no earlier one, so the turns before `from_turn` are replayed on `team`."""
    manager, thread = TeamParts.split(state).read_manager(), SavedThread(state, actors_of(team).message_types)
    reader, start, settled = _Reader(thread, is_orchestrated(state)), None, []
    if replanned_in := from_turn == 1 and manager.get("replanned_in"):
        start = _at_plan(await team.save_state(), manager, replanned_in, thread.messages.popleft())
    if from_turn > 1:
        await replay_state(team, state, from_turn - 1)
        start = await team.save_state()
        settled = reader.rounds(len(TeamParts.split(start).manager["message_thread"]))
        settled[-1].stop = None
    live = reader.rounds(len(thread.messages))
    if in_same_run and (not live or live[0].task):
        live.insert(0, Round(stop=_STOPPED, is_plain=True))
    elif not any(round.turns for round in live):
        raise ReplayError(f"The state has no turn {from_turn} to rerun")
    live[0].state = start
    if replanned_in and not live[-1].last_words:
        live[-1].stop = _COUNTED
    if reader.is_orchestrated and not replanned_in:  # its thread begins anew with each plan
        live[0].task = [TextMessage(content=manager["task"], source="user").dump()]
    if manager.get("current_turn") or "termination" in manager:
        live[-1].stop = None
    return Past(settled, live)


def _at_plan(
    new: Mapping[str, Any], manager: Mapping[str, Any], round: int, brief: AnyMessage
) -> Mapping[str, Any]:
    """A `new` team's state, as of when its orchestrator had made its last plan and told everyone."""
    parts, told = TeamParts.split(new), [brief.dump()]
    plan = {field: manager[field] for field in ("task", "facts", "plan")}
    members = {name: {**each, "message_buffer": told} for name, each in parts.participants.items()}
    leader = {**parts.manager, **plan, "n_rounds": round, "message_thread": told}
    return TeamParts(parts.team_id, leader, members).by_id()


class _SomeCode:
    """Stands for the blocks of a run of code, of which a state holds only the messages that had them."""

    def __init__(self, messages: Sequence[AnyMessage]) -> None:
        self._words = " ".join(word for message in messages for word in message.to_text().split())

    def __eq__(self, blocks: Any) -> bool:
        return all(f" {' '.join(block['code'].split())} ```" in self._words for block in blocks)

    def __str__(self) -> str:
        return "the code in the thread"


class _Reader:
    def __init__(self, thread: SavedThread, is_orchestrated: bool) -> None:
        self._thread, self.is_orchestrated = thread, is_orchestrated
        self._read: list[AnyMessage] = []
        self._keys = map(str, count())

    def rounds(self, length: int) -> list[Round]:
        """Those of the next so many messages."""
        thread, rounds = self._thread, list[Round]()
        end, asides = len(self._read) + length, list[Mapping[str, Any]]()
        while len(self._read) < end:
            task = [] if self.is_orchestrated else thread.next_task(opens=not self._read)
            if task or not rounds:
                opening = self._pass(task[: end - len(self._read)])
                rounds.append(Round(opening, stop=_STOPPED, is_plain=True, hidden=thread.hidden))
            if task:
                continue
            name = thread.owner(thread.messages[0])
            if name is None or not (said := thread.next_turn_of(name)):
                asides += self._pass([thread.messages[0]])
                continue
            effects = list(self._effects(name, said))
            calls = [entry for entry in effects if entry.kind == "tool"]  # the others may not have been made
            rounds[-1].turns.append(Turn([name], [*asides, *self._pass(said)], calls, said={name: said}))
            rounds[-1].held += effects
            asides = []
        if rounds:
            rounds[-1].last_words = asides
        return rounds

    def _pass(self, messages: Sequence[AnyMessage]) -> list[Mapping[str, Any]]:
        self._read += [self._thread.messages.popleft() for _ in messages]
        return [message.dump() for message in messages]

    def _effects(self, actor: str, said: Sequence[AnyMessage]) -> Iterator[Entry]:
        requests: dict[tuple[str, str], tuple[int, Any]] = {}
        for index, message in enumerate(said):
            path = self._thread.path_of(message)
            actor = path or actor  # an agent that is used as a tool works under its caller's name
            if isinstance(message, ToolCallRequestEvent):
                requests |= {(message.source, call.id): (index, call) for call in message.content}
            elif isinstance(message, ToolCallExecutionEvent):
                for result in message.content:
                    asked, call = requests.get((message.source, result.call_id), (index, None))
                    arguments = call and arguments_of(call.arguments)
                    is_agent = (
                        asked < index - 1 and isinstance(arguments, dict) and list(arguments) == ["task"]
                    )
                    if isinstance(arguments, dict) and not is_agent:
                        failure = {"error": plain_error([["builtins", "Exception"]], result.content)}
                        outcome = failure if result.is_error else {"value": {"plain": result.content}}
                        yield self._entry(actor, "tool", call.name, arguments, outcome)
            elif path and isinstance(message, BaseChatMessage):
                text = message.to_text()
                yield self._entry(actor, "input", message.source, None, {"value": text})
                if self._thread.kinds.get(path) != "AssistantAgentState" and (
                    code := self._code(message, said)
                ):
                    output = {"value": {"exit_code": 0, "output": text}}  # any failure is worded already
                    yield self._entry(actor, "step", "execute_code_blocks", code, output)

    def _code(self, reply: AnyMessage, said: Sequence[AnyMessage]) -> _SomeCode | None:
        heard: list[AnyMessage] = []
        for message in (*self._read, *said):
            if message is reply:
                break
            heard = [] if message.source == reply.source else [*heard, message]
        return _SomeCode(heard) if any("```" in message.to_text() for message in heard) else None

    def _entry(self, actor: str, kind: str, name: str, input: Any, outcome: dict[str, Any]) -> Entry:
        return Entry(next(self._keys), actor, kind, name, input, outcome=outcome)
