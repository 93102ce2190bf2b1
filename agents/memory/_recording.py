"""Makes a memory's calls steps, so that a turn which runs again reads the same, and writes only once."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from pydantic import BaseModel

from greenroom.runtime import SerializationError
from greenroom.state import History, Scope, Snapshot, Step, dump_value, load_value, snapshot_of, thaw
from greenroom.state._internal import Record, describe, diff

from .._overrides import covering, is_covered
from ..context import ChatCompletionContext, ChatCompletionContextState

Method = Callable[..., Awaitable[Any]]


def recorded_query(query: Method, result: type[BaseModel]) -> Method:
    @wraps(query)
    async def wrapper(memory: object, *given: Any, **options: Any) -> Any:
        call = partial(query, memory, *given, **options)
        if is_covered(memory):
            return await call()
        asked = given[0] if given else options.get("query")
        step = Step.begin("lookup", "query", lambda: describe(asked), tag=type(memory).__name__)
        with covering(memory):
            return await (
                step.run(call, partial(dump_value, declared=result), partial(_load, result))
                if step
                else call()
            )

    return wrapper


def recorded_write(write: Method, verb: str) -> Method:
    @wraps(write)
    async def wrapper(memory: Any, *given: Any, **options: Any) -> Any:
        call, scope = partial(write, memory, *given, **options), Scope.current()
        if is_covered(memory) or scope is None or scope.recorder is None:
            return await call()
        is_real = scope.recorder.policy.is_real
        if Scope.lacks("memory writes"):
            return await call() if is_real else None
        content = [each for each in (*given, *options.values()) if isinstance(each, BaseModel)]
        step = Step.begin("step", f"{type(memory).__name__}.{verb}", lambda: describe(content))
        assert step is not None

        async def make() -> Any:
            result = await call()
            memory._greenroom_note_write(step.entry and step.entry.effect_key)
            return result

        with covering(memory):
            result = await step.run(
                make, partial(dump_value, declared=Any), partial(load_value, declared=Any)
            )
            if is_real and memory._greenroom_has_lost(step.entry and step.entry.effect_key):
                await make()
        return result

    return wrapper


def recorded_update(update_context: Method, result: type[BaseModel]) -> Method:
    @wraps(update_context)
    async def wrapper(memory: object, *given: Any, **options: Any) -> Any:
        call = partial(update_context, memory, *given, **options)
        step = (
            None
            if is_covered(memory)
            else Step.begin("lookup", "update_context", list, tag=type(memory).__name__)
        )
        if step is None:
            return await call()
        context = given[0] if given else next(iter(options.values()))
        step.is_optional = True
        if recorded := await step.recall():
            if recorded[0] is None:
                return None
            await _redo(context, recorded[0])
            return _load(result, recorded[0]["result"])
        before = await snapshot_of(context)
        with covering(memory):
            update = await step.attempt(call)
        try:
            data = dump_value(update, result)
        except SerializationError as error:
            await step.lose(error)
        await step.commit({"result": data, **_change(before, await snapshot_of(context))})
        return _load(result, thaw(data))

    return wrapper


def _change(before: Snapshot, after: Snapshot) -> Record:
    match diff(before, after):
        case []:
            return {}
        case [(("messages",), start, stop, added)] if start == stop == _length(before["messages"]):
            return {"added": thaw(added)}
    return {"state": thaw(after)}  # the memory has rewritten the context


async def _redo(context: ChatCompletionContext, change: Record) -> None:
    if "state" in change:
        await context.load_state(change["state"])
    for message in ChatCompletionContextState(messages=change.get("added", [])).messages:
        await context.add_message(message)


def _length(messages: Any) -> int:
    return messages.length if isinstance(messages, History) else len(messages)


def _load(kind: type[BaseModel], data: Record | None) -> Any:
    if data is not None and data.keys() & {"data", "plain"}:
        return load_value(data, kind)
    return data and kind.model_validate(data)  # release 0.2.0 recorded it as JSON
