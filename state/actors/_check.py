"""Rehearses a deploy on a store's actors."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import anyio

from greenroom.runtime import Agent, AgentId, AgentRuntime, LocalRuntime
from greenroom.runtime._internal import is_cancellation
from greenroom.runtime.durable._internal import (
    MARKER,
    Attempt,
    Delivery,
    Engine,
    Handler,
    MessageHistory,
    Stored,
    address_of,
    decode_value,
)

from ..legacy._handler import handler_steps, is_positional
from ..steps._rehearsal import Rehearsal
from ..stores._storage import DatabaseStorage
from ..stores._store import Store, open_store
from ._actor import Actor, _engine_of
from ._calls import MethodCall

_PAGE = 500
_ALL = 2**62


@dataclass(slots=True)
class ActorCheck:
    checked: int = 0
    problems: dict[AgentId, str] = field(default_factory=dict)
    """For each actor that would not carry on, the first reason."""
    unsure: dict[AgentId, str] = field(default_factory=dict)
    """Those that would make a new model call or query, and must then still come by their recorded effects."""
    other_types: set[str] = field(default_factory=set)
    """Of the stored actors that this code does not register, and that were not checked."""


async def check_actors(store: Store, register: Callable[[AgentRuntime], Awaitable[object]]) -> ActorCheck:
    """Load each actor's state, decode its mail, and follow its open handler, with no step made.

    `register` is given a runtime that never starts and has a store of its own, so this one is only read.
    """
    result = ActorCheck()
    async with open_store(":memory:") as scratch:
        runtime = LocalRuntime(store=scratch)
        try:
            await register(runtime)
            engine = _engine_of(runtime, Actor)
            async for id in _ids(store):
                if id.type not in engine.actors.types:
                    result.other_types.add(id.type)
                    continue
                result.checked += 1
                await _check(engine, store.actors._storage, id, result)
        finally:
            await runtime.close()
    return result


async def _ids(store: Store) -> AsyncIterator[AgentId]:
    last = None
    while page := await store.actors.summaries(after=last, limit=_PAGE):
        last = page[-1].id
        for each in page:
            yield each.id


async def _check(engine: Engine, storage: DatabaseStorage, id: AgentId, result: ActorCheck) -> None:
    address = address_of(id)
    mail = [
        Stored.load(each)
        for timers in (False, True)
        for each in await storage.mail(address, _ALL, timers=timers)
    ]
    state = await storage.state(address)
    deliveries = [Delivery.of(each) for each in mail if each.letter.verb == "handle"]
    head = await _open_message(storage, address, deliveries)
    before = head.history.start_from(state) if head else state
    doing = "Its state does not load"
    try:
        agent = await _built(engine, id, state)
        if isinstance(agent, Actor) and state is not None:
            agent._refuse_rename(state)
        for delivery in deliveries:
            doing = f"It can't take {delivery.letter.title}"
            message = decode_value(engine.codec, delivery.letter.body, whole=True)
            if isinstance(agent, Actor) and type(message) is MethodCall:
                agent._handler_for(message)
        if head and not is_positional(head.letter, head.history):
            doing = "The state from before its open message does not load"
            agent = await _built(engine, id, before)
            doing = "Its open handler would not carry on"
            if doubt := await _follow(engine, agent, state, head):
                result.unsure[id] = doubt
    except Exception as error:
        result.problems[id] = f"{doing}. {type(error).__name__}: {error}"
    finally:
        if actor := engine.actors.place(id):
            await engine.actors.discard(actor)
            actor.drop_if_unused()


async def _open_message(
    storage: DatabaseStorage, address: str, deliveries: list[Delivery]
) -> Delivery | None:
    marker = await storage.named(address, MARKER)
    for delivery in deliveries:
        if delivery.is_started or (marker and marker.letter == delivery.letter.id):
            delivery.history = MessageHistory(await storage.history(address, delivery.letter.id))
            return None if delivery.history.settled(delivery.letter) else delivery
    return None


async def _built(engine: Engine, id: AgentId, state: bytes | None) -> Agent:
    async def committed_state(_: object) -> bytes | None:
        return state

    actors = engine.actors
    actors.committed_state, actor = committed_state, actors.find(id.type, id.key)
    await actors.discard(actor)
    return await actors.activate(actor)


async def _follow(engine: Engine, agent: Agent, state: bytes | None, delivery: Delivery) -> str | None:
    """Raises what would park the actor or fail the message, and gives any doubt that is left."""
    rehearsal = Rehearsal(handler_steps)
    failures: list[Exception] = []

    async def run(message: Any) -> None:
        try:
            await handler.run(message)
        except BaseException as error:
            if not (isinstance(error, Exception) or is_cancellation(error)):
                raise
            if (
                isinstance(error, Exception)
                and not rehearsal.is_over
                and handler.fate_of(error) != "cancelled"
            ):
                failures.append(error)
        finally:
            rehearsal.is_over = True

    attempt = Attempt(engine, delivery)
    attempt.agent, attempt.steps = agent, rehearsal.policy_for  # type: ignore[method-assign]
    attempt.starts_from, attempt.committed = delivery.history.start_from(state), state
    handler = Handler(attempt, delivery.letter)
    message = decode_value(engine.codec, delivery.letter.body, whole=True)
    async with anyio.create_task_group() as group:
        group.start_soon(run, message)
        try:
            await rehearsal.watch()
        except Exception as error:
            failures.insert(0, error)
        finally:
            rehearsal.seal()
            attempt.close()
            group.cancel_scope.cancel()
    if failures:
        raise failures[0]
    return rehearsal.doubt
