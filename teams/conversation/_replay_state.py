"""Replays a plain `TeamState`. Its thread gives the tasks and speakers, and its contexts the replies."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from greenroom.agents.messages import AnyMessage, BaseAgentEvent, HandoffMessage, StopMessage
from greenroom.agents.models import (
    AssistantMessage,
    FunctionExecutionResultMessage,
    LLMMessage,
)
from greenroom.runtime._internal import plain_error
from greenroom.state import (
    DivergenceError,
    History,
    ReplayError,
    Scope,
    TeamParts,
    difference,
    thaw,
)
from greenroom.state._internal import Call, Policy, Record, StepIndex, StepLog

from .._errors import SpeakerError
from .._policy import Floor, SpeakerPolicy
from .._run import Boundary, Choice, Run
from .._stop import Stop
from .._team import BaseGroupChat, actors_of
from ._result import ReplayResult
from ._saved_thread import ORCHESTRATOR, SavedThread, contexts, is_orchestrated, parse


async def replay_state(team: BaseGroupChat, state: Mapping[str, Any], until: int | None) -> ReplayResult:
    opening = await start_afresh(team)
    await team.load_state(state)  # checks it, and brings it up to date
    state = await team.save_state()
    unchecked = [ORCHESTRATOR] if is_orchestrated(state) else []
    while True:
        if unchecked and until is not None:
            raise ReplayError(
                f"A plain TeamState does not hold the calls of {unchecked[0]}, nor so its state after "
                f"turn {until}. To stop at a turn, record the team in a Conversation."
            )
        await team.load_state(opening)
        try:
            return await _play(team, _Source(team, opening, state, until, unchecked), state, until)
        except _Underived as lack:
            if lack.actor in unchecked:
                raise
            unchecked.append(lack.actor)


async def start_afresh(team: BaseGroupChat) -> Mapping[str, Any]:
    """A new team is left as it is, since a reset drops a context's initial messages."""
    if TeamParts.split(await team.save_state()).manager["message_thread"]:
        await team.reset()
    return await team.save_state()


class _Underived(ReplayError):
    """The state does not hold a call of this participant, or of the manager."""

    def __init__(self, actor: str) -> None:
        super().__init__(f"A plain TeamState does not hold the calls of {actor}")
        self.actor = actor


async def _play(
    team: BaseGroupChat, source: "_Source", state: Mapping[str, Any], until: int | None
) -> ReplayResult:
    messages: list[AnyMessage] = []
    reason = None
    while not source.done:
        before = len(source.thread)
        try:
            result = await actors_of(team).result(_DerivedRun(source))
        except Exception as error:
            source.recorder.check()
            if isinstance(error, SpeakerError) and source.thread:
                source.recorder.diverge(source.thread[0].source, f"the team finds no speaker: {error}")
            raise
        if len(source.thread) == before:
            source.recorder.diverge(
                source.thread[0].source, "the thread has this speaker, but the team does not"
            )
        messages += result.messages
        reason = result.stop_reason
    if until is None:
        await source.check_contexts(whole=True)
        await source.check_buffers(state)
        await team.load_state(state)  # what the thread does not show, such as a stop from outside
    elif source.turns != until:
        raise ReplayError(f"The state has turns 0 to {source.turns}, and no turn {until}")
    result = ReplayResult(
        messages=messages, stop_reason=reason, turns=source.turns, steps=source.recorder.read_back
    )
    result.unchecked = source.unchecked
    return result


class _Source(Policy):
    """Answers the team's steps from the saved state."""

    is_live = is_real = False

    def __init__(
        self,
        team: BaseGroupChat,
        opening: Mapping[str, Any],
        state: Mapping[str, Any],
        until: int | None,
        unchecked: list[str],
    ) -> None:
        super().__init__("replay", StepIndex(StepLog(), frozenset(["memory writes"])))
        self.saved = SavedThread(state, actors_of(team).message_types)
        self.thread, self.owner = self.saved.messages, self.saved.owner
        self.turns, self.started = 0, False
        self.unchecked = unchecked
        self._team, self._until = team, until
        self._saved = self.saved.contexts
        self._unread = {path: deque(self._saved[path][len(parse(own)) :]) for path, own in contexts(opening)}
        self._checked = dict.fromkeys(self._saved, (0, 0))
        self._results: dict[str, list[tuple[Any, Any]]] = {}

    @property
    def done(self) -> bool:
        return not self.thread or (self.started and self._until is not None and self.turns >= self._until)

    def take(self, message: AnyMessage, *, required: bool) -> None:
        """Cross off the saved message that this one repeats, and give it that one's id and time."""
        saved = next((each for each in self.thread if each.source == message.source), None)
        if saved is not None and _essence(saved) == _essence(message):
            self.thread.remove(saved)
            vars(message).update(vars(saved))
        elif required or (type(saved) is type(message) and isinstance(saved, BaseAgentEvent)):
            self.recorder.diverge(
                message.source, difference("the message", saved and _essence(saved), _essence(message))
            )

    async def check_contexts(self, *, whole: bool = False) -> None:
        for path, messages in contexts(await actors_of(self._team).snapshot()):
            if path.partition("/")[0] in self.unchecked:
                continue
            seen, matched = self._checked[path]
            new = thaw(History(messages.since(seen))) if isinstance(messages, History) else messages[seen:]
            today = _dumps(parse(new))
            saved = _dumps(self._saved[path][matched : None if whole else matched + len(today)])
            if today != saved:
                self.recorder.diverge(
                    path, difference(f"the context from message {matched} on", saved, today)
                )
            self._checked[path] = seen + len(new), matched + len(today)

    async def check_buffers(self, state: Mapping[str, Any]) -> None:
        """What nobody has heard yet is in no context."""
        saved = TeamParts.split(state).participants
        for name, container in TeamParts.split(await self._team.save_state()).participants.items():
            then, today = _unheard(saved[name]), _unheard(container)
            if then != today:
                self.recorder.diverge(
                    name, difference("the list of those whom it has yet to hear", then, today)
                )

    def on_new(self, step: Call) -> Record | None:
        if step.kind == "lookup" and step.name in ("query", "update_context"):
            return None  # a memory is not saved, and is asked again
        self.recorder.read_back += 1
        actor = step.actor
        if (result := self._result(step)) and (step.kind == "tool" or not result.is_error):
            error = plain_error([["builtins", "Exception"]], result.content)
            return {"error": error} if result.is_error else {"value": {"plain": result.content}}
        value = self._derive(step)
        if value is None:
            self.lack(actor)
        return {"value": value}

    def write(self, record: Record, call: Call | None) -> None:
        """No effect runs."""

    def on_unanswered(self, call: Call, kind: str, prompt: str) -> NoReturn:
        self.lack(call.actor)

    def divergence(self, actor: str, problem: str) -> DivergenceError:
        return DivergenceError(self.turns + 1, actor, problem)

    def on_start(self, call: Call) -> None:
        if call.kind != "input":
            self.lack(call.actor)

    def on_unrecorded(self, call: Call) -> None:
        self.lack(call.actor)

    def lack(self, actor: str) -> NoReturn:
        self.recorder.fail(_Underived(actor.partition("/")[0]))

    def _derive(self, step: Call) -> Any:
        actor = step.actor
        if step.kind == "model":
            # Any other call, as of an agent used as a tool, has left no trace.
            return self._reply(actor) if step.name == self.saved.voices.get(actor, step.name) else None
        # Not always the first in the thread, where several speak at once.
        said = next((each for each in self.thread if each.source == actor.rpartition("/")[2]), None)
        if said and step.kind == "input":
            return said.to_text()
        if said and (self.saved.kinds.get(actor), step.name) == (
            "CodeExecutorAgentState",
            "execute_code_blocks",
        ):
            return {"exit_code": 0, "output": said.to_text()}  # its reply has any failure worded already
        return None

    def _reply(self, actor: str) -> dict[str, Any] | None:
        within, _, name = actor.rpartition("/")
        reply: dict[str, Any] = {"finish_reason": "stop", "cached": False}
        reply["usage"] = {"prompt_tokens": 0, "completion_tokens": 0}  # `take` restores the saved counts
        if name == "SelectorGroupChatManager":
            speaker = self.owner(self.thread[0], within and f"{within}/") if self.thread else None
            return {**reply, "content": speaker or ""}
        unread = self._unread.get(actor, deque())
        while unread:
            message = unread.popleft()
            if isinstance(message, AssistantMessage) and message.source == self.saved.voices[actor]:
                if isinstance(message.content, list) and unread:
                    after = unread[0]
                    results = after.content if isinstance(after, FunctionExecutionResultMessage) else []
                    by_id = {result.call_id: result for result in results}
                    self._results[actor] = [(call, by_id.get(call.id)) for call in message.content]
                return reply | message.model_dump(mode="json", include={"content", "thought"})
        return None

    def _result(self, step: Call) -> Any:
        pending = self._results.get(step.actor, [])
        for index, (call, _) in enumerate(pending):
            if call.name == step.name and arguments_of(call.arguments) == step.input:
                return pending.pop(index)[1]
        return None


class _DerivedRun(Run):
    resumes = True

    def __init__(self, source: _Source) -> None:
        super().__init__(
            source.saved.next_task(opens=not source.started), None, streaming=False, echo_task=True
        )
        self._source = source

    async def proceed(self) -> bool:
        source = self._source
        return not source.done and source.owner(source.thread[0]) is not None

    def scope(self) -> AbstractContextManager[None]:
        return Scope(self._source.recorder, str(self._source.turns + 1))

    def chosen(self) -> Choice:
        return Choice(None, self._check_speakers)

    async def select(self, policy: SpeakerPolicy[Any], floor: Floor) -> Sequence[str] | StopMessage:
        source = self._source
        if policy.manager_name in source.unchecked:  # what it said is given as tasks
            return [source.owner(source.thread[0]) or ""]
        return await policy.select(floor)

    def stand_in(self, name: str) -> list[Any] | None:
        source = self._source
        if name not in source.unchecked:
            return None
        return source.saved.next_turn_of(name) or source.recorder.diverge(
            name, "the thread has no reply of it here"
        )

    def _check_speakers(self, speakers: Sequence[str]) -> Sequence[str]:
        saved = self._source.owner(self._source.thread[0])
        if saved not in speakers:
            self._source.recorder.diverge(
                ", ".join(speakers), f"the speaker differs: in the record it is {saved}"
            )
        return speakers

    async def show(self, message: AnyMessage) -> None:
        self._source.take(message, required=False)  # not all that is streamed is in the thread
        self.deliver(message)

    async def commit(self, boundary: Boundary, messages: Sequence[AnyMessage], stop: Stop | None) -> None:
        source = self._source
        source.recorder.check()
        for message in messages:
            source.take(message, required=True)
        await source.check_contexts()
        source.started, source.turns = True, source.turns + (boundary == "turn")
        await super().commit(boundary, messages, stop)


def _essence(message: AnyMessage) -> dict[str, Any]:
    """What must be the same, whichever release wrote it. A handoff's default wording is not."""
    if isinstance(message, HandoffMessage):
        return {"type": message.type, "target": message.target}
    dump = message.dump()
    return {"type": dump["type"], "content": _without_flags(dump.get("content"))}


def _unheard(container: Mapping[str, Any]) -> list[str]:
    """Less any reminder of a turn that was given up, which is in no thread."""
    return [message["source"] for message in container["message_buffer"] if message["source"] != "tool"]


def _dumps(messages: Sequence[LLMMessage]) -> list[Any]:
    return [{**(d := message.dump()), "content": _without_flags(d["content"])} for message in messages]


def _without_flags(content: Any) -> Any:
    """Old releases did not save whether a tool failed."""
    if not isinstance(content, list):
        return content
    return [{**part, "is_error": None} if isinstance(part, dict) else part for part in content]


def arguments_of(text: str) -> Any:
    try:
        return json.loads(text.strip() or "{}") or {}
    except ValueError:
        return None
