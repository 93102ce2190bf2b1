"""For tests of your own actors and teams: a crash at every commit, a scripted model, and `watch`."""

import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import anyio

from .agents.models import (
    AssistantMessage,
    CreateResult,
    FunctionCall,
    LLMMessage,
    ReplayChatCompletionClient,
    RequestUsage,
)
from .runtime import LocalRuntime
from .runtime.durable._internal import crash_at
from .runtime.testing import SeenMessage, Watch, watch
from .state import Store, difference, open_store
from .state._internal import LEFT_OUT

__all__ = ["SeenMessage", "Watch", "crash_test", "scripted", "tool_call", "watch"]

_ID = re.compile(r"([0-9a-f]{32}){1,2}")  # of a call, an ask or an effect

Scenario = Callable[[LocalRuntime], Awaitable[Any]]


def tool_call(name: str, /, **arguments: Any) -> CreateResult:
    """A reply for `scripted` in which the model calls a tool."""
    call = FunctionCall(id=f"call-{name}", name=name, arguments=json.dumps(arguments, default=str))
    return CreateResult(
        finish_reason="function_calls", content=[call], usage=RequestUsage(0, 0), cached=False
    )


def scripted(*replies: str | CreateResult) -> ReplayChatCompletionClient:
    """A model that can call tools, and gives these replies in order.

    It keeps its place when a handler or a turn runs again. A prompt that it has answered before gets the same
    reply, and a new script whose first prompt stands in the middle of its replies goes on from there.
    """
    return _Script(replies)


class _Script(ReplayChatCompletionClient):
    """Chooses each reply as it is asked, and adds it to those that the base class gives in order."""

    def __init__(self, replies: Sequence[str | CreateResult]) -> None:
        super().__init__([])
        self.model_info["function_calling"] = True
        self._replies = replies
        self._places: dict[str, int] = {}  # for each prompt so far, the index of its reply

    async def create(self, messages: Sequence[LLMMessage], **options: Any) -> CreateResult:
        self._choose(messages)
        return await super().create(messages, **options)

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Any
    ) -> AsyncGenerator[str | CreateResult, None]:
        self._choose(messages)
        async for chunk in super().create_stream(messages, **options):
            yield chunk

    def reset(self) -> None:
        super().reset()
        self.chat_completions.clear()
        self._places.clear()

    def _choose(self, messages: Sequence[LLMMessage]) -> None:
        if (place := self._places.get(prompt := repr(messages))) is None:
            place = max(self._places.values()) + 1 if self._places else self._first_place(messages)
        if place >= len(self._replies):
            raise ValueError(f"The script has no more replies: all {len(self._replies)} have been used.")
        self._places[prompt] = place
        self.chat_completions.append(self._replies[place])

    def _first_place(self, messages: Sequence[LLMMessage]) -> int:
        """An actor that makes its own script makes a new one after a wait, and asks only what is left."""
        script = [each if isinstance(each, str) else each.content for each in self._replies]
        said = [each.content for each in messages if isinstance(each, AssistantMessage)]
        return max((n for n in range(1, len(script)) if said[-n:] == script[:n]), default=0)


@dataclass(slots=True)
class _Run:
    commits: list[str]
    """What each would have stored, in words."""
    facts: dict[str, Any]
    ids: dict[str, None]
    """Those in the actors' states, in order."""


async def crash_test(scenario: Scenario, *, timeout: float = 30.0) -> int:
    """Run a scenario undisturbed, and then once for each commit of an actor, with a crash in its place.

    The scenario gets a runtime on a new store. It registers its actors, calls them, and returns what it wants
    compared: their replies, and what its fakes of outside services have seen. The actors' final states, the
    steps on record and the dead letters are compared too. Raises `AssertionError` with the first commit and
    the difference. Gives the number of crashes that were tried.
    """
    expected = await _run(scenario, None, timeout)
    again = await _run(scenario, None, timeout)
    steady = expected.ids.keys() & again.ids.keys()
    if problem := _first_difference(expected, again, steady):
        raise AssertionError(
            "The scenario differs from one run to the next, with no crash. Keep times and random values "
            f"out of the state and the result, or fix them for the test: {problem}"
        )
    if not expected.commits:
        raise AssertionError("No durable actor committed anything, so there is nothing to crash")
    for number in range(1, len(expected.commits) + 1):
        commits: list[str] = []
        try:
            problem = _first_difference(expected, await _run(scenario, number, timeout, commits), steady)
        except Exception as error:
            raise AssertionError(f"{_place(number, commits)}, the scenario raised {error!r}") from error
        if problem:
            raise AssertionError(f"{_place(number, commits)}, {problem}")
    return len(expected.commits)


def _place(number: int, commits: list[str]) -> str:
    return f"After a crash at commit {number}" + "".join(
        f" ({each})" for each in commits[number - 1 : number]
    )


def _first_difference(expected: _Run, found: _Run, steady: Set[str]) -> str | None:
    for name in expected.facts | found.facts:
        old, new = (_with_numbered_ids(run.facts.get(name), run, steady) for run in (expected, found))
        if old != new:
            return difference(name, old, new)
    return None


def _with_numbered_ids(fact: Any, run: _Run, steady: Set[str]) -> Any:
    """A state may keep the id of a call, which each run draws afresh. It counts by where it first stands."""
    numbers = {id: f"<id {n}>" for n, id in enumerate(run.ids, 1) if id not in steady}
    return _map_texts(fact, lambda text: numbers.get(text, text))


def _map_texts(data: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(data, dict):
        return {_map_texts(key, change): _map_texts(value, change) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_map_texts(each, change) for each in data)
    return change(data) if isinstance(data, str) else data


async def _run(
    scenario: Scenario, crash: int | None, timeout: float, commits: list[str] | None = None
) -> _Run:
    run = _Run([] if commits is None else commits, {}, {})
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        crash_at(runtime, crash, run.commits.append)
        with anyio.move_on_after(timeout):
            run.facts["the scenario's result"] = await scenario(runtime)
            await runtime._until_idle()
            run.facts |= (stored := await _stored_facts(store))
            _map_texts(stored, lambda text: _ID.fullmatch(text) and run.ids.setdefault(text))
            return run
    raise TimeoutError(f"It did not end within {timeout:g} s")


async def _stored_facts(store: Store) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for summary in await store.actors.summaries():
        actor = await store.actors.read(summary.id, limit=1_000_000)
        steps = [
            step for message in actor.messages for step in message.steps if step.kind in ("step", "tool")
        ]
        effects = {step.key: f"{step.name} {step.input}" for step in steps if step.key}
        facts[f"the state of {actor.id}"] = _without_stamps(actor.state)
        facts[f"the effects of {actor.id}"] = sorted(effects.values())
        facts[f"the dead letters of {actor.id}"] = sorted(repr(each.error) for each in actor.dead_letters)
    return facts


def _without_stamps(state: Any) -> Any:
    """Less the id and the time of each chat message, and each team's id, which differ from run to run."""
    if isinstance(state, list):
        return list(map(_without_stamps, state))
    if not isinstance(state, dict):
        return state
    stamps = ["id", "created_at"] if {"source", "created_at"} <= state.keys() else [LEFT_OUT]
    if state.get("type") == "TeamState":
        suffix, stamps = f"/{state['team_id']}", ["team_id"]
        members = {name.removesuffix(suffix): each for name, each in state["agent_states"].items()}
        state = state | {"agent_states": members}
    return {key: _without_stamps(value) for key, value in state.items() if key not in stamps}
