"""Replays a plain `TeamState`. Its thread gives the tasks and speakers, and its contexts the replies."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from greenroom.agents.context import ChatCompletionContextState
from greenroom.agents.messages import AnyMessage, BaseAgentEvent, BaseChatMessage, HandoffMessage
from greenroom.agents.models import (
    AssistantMessage,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
)
from greenroom.runtime._internal import plain_error
from greenroom.state import (
    DivergenceError,
    History,
    Recorder,
    ReplayError,
    Scope,
    TeamParts,
    difference,
    thaw,
    upgrade_messages,
)
from greenroom.state._internal import Call, Record, StepLog

from .._run import Boundary, Choice, Run
from .._stop import Stop
from .._team import BaseGroupChat, engine_of
from ._result import ReplayResult


async def replay_state(team: BaseGroupChat, state: Mapping[str, Any], until: int | None) -> ReplayResult:
    if TeamParts.split(await team.save_state()).manager["message_thread"]:
        await team.reset()  # a new team is left as it is, since a reset drops a context's initial messages
    opening = await team.save_state()
    await team.load_state(state)  # checks it, and brings it up to date
    state = await team.save_state()
    source = _Source(team, opening, state, until)
    if TeamParts.split(state).manager["type"] == "MagenticOneOrchestratorState":
        source.lack("MagenticOneOrchestrator", "the orchestrator's plans and ledgers")
    await team.load_state(opening)
    messages: list[AnyMessage] = []
    reason = None
    while not source.done:
        before = len(source.thread)
        try:
            result = await engine_of(team).result(_DerivedRun(source))
        except Exception:
            source.check()
            raise
        if len(source.thread) == before:
            source.diverge(source.thread[0].source, "the thread has this speaker, but the team does not")
        messages += result.messages
        reason = result.stop_reason
    if until is None:
        await source.check_contexts(whole=True)
        await team.load_state(state)  # what the thread does not show, such as a stop from outside
    elif source.turns != until:
        raise ReplayError(f"The state has turns 0 to {source.turns}, and no turn {until}")
    return ReplayResult(messages=messages, stop_reason=reason, turns=source.turns, steps=source.read_back)


def _members(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The path and state of each participant, and of those in teams within the team."""
    for name, container in TeamParts.split(state).participants.items():
        yield prefix + name, (inner := container["agent_state"])
        if inner.get("type") == "TeamState":
            yield from _members(inner, f"{prefix}{name}/")


def _contexts(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, member in _members(state):
        if member.get("type") == "AssistantAgentState" and "messages" in member["llm_context"]:
            yield path, member["llm_context"]["messages"]


def _parse(messages: Sequence[Any]) -> list[LLMMessage]:
    """Without system messages: those come from a memory, which is not saved."""
    parsed = ChatCompletionContextState(messages=upgrade_messages(messages)).messages
    return [message for message in parsed if not isinstance(message, SystemMessage)]


class _Source(Recorder):
    """Answers the team's steps from the saved state."""

    positional = True

    def __init__(
        self, team: BaseGroupChat, opening: Mapping[str, Any], state: Mapping[str, Any], until: int | None
    ) -> None:
        super().__init__("replay", StepLog())
        self.thread = deque(
            engine_of(team).message_types.load(TeamParts.split(state).manager["message_thread"])
        )
        self.turns, self.started = 0, False
        self._team, self._until = team, until
        self._kinds = {path: member.get("type") for path, member in _members(state)}
        self._saved = {path: _parse(messages) for path, messages in _contexts(state)}
        # A wrapper such as `MessageFilterAgent` speaks under the name of the agent within.
        self._voices = {path: path.rpartition("/")[2] for path in self._kinds}
        spoken = {message.source for message in self.thread}
        for path, saved in self._saved.items():
            own = [message.source for message in saved if isinstance(message, AssistantMessage)]
            if own and own[-1] not in self._voices.values() and self._voices[path] not in spoken:
                self._voices[path] = own[-1]
        self._unread = {
            path: deque(self._saved[path][len(_parse(own)) :]) for path, own in _contexts(opening)
        }
        self._checked = dict.fromkeys(self._saved, (0, 0))
        self._results: dict[str, list[tuple[Any, Any]]] = {}

    @property
    def done(self) -> bool:
        return not self.thread or (self.started and self._until is not None and self.turns >= self._until)

    def owner(self, message: AnyMessage, within: str = "") -> str | None:
        """The participant, of the team at the path `within`, from which a message came."""
        paths = (path for path in self._kinds if path.startswith(within))
        path = next((path for path in paths if self._voices[path] == message.source), None)
        return path and path.removeprefix(within).partition("/")[0]

    def next_task(self) -> list[BaseChatMessage]:
        """A participant's name is on a task if it is "user", or opens the thread and used no tokens."""
        task: list[BaseChatMessage] = []
        for message in self.thread:
            first = not task and (message.source == "user" or not (self.started or message.models_usage))
            if not isinstance(message, BaseChatMessage) or not (first or self.owner(message) is None):
                break
            task.append(message)
        return task

    def take(self, message: AnyMessage, *, required: bool) -> None:
        """Cross off the saved message that this one repeats, and give it that one's id and time."""
        saved = next((each for each in self.thread if each.source == message.source), None)
        if saved is not None and _essence(saved) == _essence(message):
            self.thread.remove(saved)
            vars(message).update(vars(saved))
        elif required or (type(saved) is type(message) and isinstance(saved, BaseAgentEvent)):
            self.diverge(
                message.source, difference("the message", saved and _essence(saved), _essence(message))
            )

    async def check_contexts(self, *, whole: bool = False) -> None:
        for path, messages in _contexts(await engine_of(self._team).snapshot()):
            seen, matched = self._checked[path]
            new = thaw(History(messages.since(seen))) if isinstance(messages, History) else messages[seen:]
            today = _dumps(_parse(new))
            saved = _dumps(self._saved[path][matched : None if whole else matched + len(today)])
            if today != saved:
                self.diverge(path, difference(f"the context from message {matched} on", saved, today))
            self._checked[path] = seen + len(new), matched + len(today)

    async def recall(self, step: Call) -> Record:
        self.check()
        self.read_back += 1
        actor = step.actor
        if step.kind == "tool" and (result := self._result(step)):
            error = plain_error([["builtins", "Exception"]], result.content)
            return {"error": error} if result.is_error else {"value": {"plain": result.content}}
        # A step further in, as of an agent used as a tool, has left no trace.
        is_own = step.key.rpartition("/")[0].endswith(f"/{actor.rpartition('/')[2]}")
        value = self._derive(step) if is_own else None
        if value is None:
            missing = {"model": "the reply to this model call", "input": "what this person typed"}
            self.lack(actor, missing.get(step.kind, f"the result of this call to {step.name}"))
        return {"value": value}

    def note(self, record: Record) -> None:
        """No step runs."""

    async def flush(self) -> None:
        """No step runs."""

    async def answer(self, call: Call, kind: str, prompt: str, id: str | None) -> NoReturn:
        self.lack(call.actor, "the answer to this ask")

    def diverge(self, actor: str, problem: str) -> NoReturn:
        self.fail(DivergenceError(self.turns + 1, actor, problem))

    def lack(self, actor: str, missing: str) -> NoReturn:
        problem = f"Turn {self.turns + 1}, {actor}: a plain TeamState does not hold {missing}."
        self.fail(ReplayError(f"{problem} To replay this team, record it in a Conversation."))

    def _derive(self, step: Call) -> Any:
        actor = step.actor
        if step.kind == "model":
            return self._reply(actor)
        # Not always the first in the thread, where several speak at once.
        said = next((each for each in self.thread if each.source == actor.rpartition("/")[2]), None)
        if said and step.kind == "input":
            return said.to_text()
        if said and (self._kinds.get(actor), step.name) == ("CodeExecutorAgentState", "execute_code_blocks"):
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
            if isinstance(message, AssistantMessage) and message.source == self._voices[actor]:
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
            if call.name == step.name and _arguments(call.arguments) == step.input:
                return pending.pop(index)[1]
        return None


class _DerivedRun(Run):
    resumes = True

    def __init__(self, source: _Source) -> None:
        super().__init__(source.next_task(), None, streaming=False, echo_task=True)
        self._source = source

    async def proceed(self) -> bool:
        source = self._source
        return not source.done and source.owner(source.thread[0]) is not None

    def scope(self) -> AbstractContextManager[None]:
        return Scope(self._source, str(self._source.turns + 1))

    def chosen(self) -> Choice:
        return Choice(None, self._check_speakers)

    def _check_speakers(self, speakers: Sequence[str]) -> Sequence[str]:
        saved = self._source.owner(self._source.thread[0])
        if saved not in speakers:
            self._source.diverge(", ".join(speakers), f"the speaker differs: in the record it is {saved}")
        return speakers

    async def show(self, message: AnyMessage) -> None:
        self._source.take(message, required=False)  # not all that is streamed is in the thread
        self.deliver(message)

    async def commit(self, boundary: Boundary, messages: Sequence[AnyMessage], stop: Stop | None) -> None:
        source = self._source
        source.check()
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


def _dumps(messages: Sequence[LLMMessage]) -> list[Any]:
    return [{**(d := message.dump()), "content": _without_flags(d["content"])} for message in messages]


def _without_flags(content: Any) -> Any:
    """Old releases did not save whether a tool failed."""
    if not isinstance(content, list):
        return content
    return [{**part, "is_error": None} if isinstance(part, dict) else part for part in content]


def _arguments(text: str) -> Any:
    try:
        return json.loads(text.strip() or "{}") or {}
    except ValueError:
        return None
