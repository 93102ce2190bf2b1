"""Makes the outermost call to a model client a recorded step."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from greenroom.runtime import CancellationToken
from greenroom.runtime._internal import current_task, turn_local
from greenroom.state import History, Scope, Step, thaw
from greenroom.state._internal import UNNAMED, digest, prompt_summary

from .._log_events import LLMCallEvent, LLMStreamEndEvent, LLMStreamStartEvent, log_event
from ._errors import ModelUnavailableError
from ._meter import count_call
from ._telemetry import Stream, observed_create, observed_stream
from ._types import CreateResult, LLMMessage, schema_of

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Stream])
OnText = Callable[[str], Awaitable[object]]

_ENDS_WITH_RESULT = "_greenroom_ends_with_result"
_read_under: ContextVar[object] = turn_local("greenroom.read_under", None)
_in_call = turn_local("greenroom.in_model_call", False)
asker = turn_local("greenroom.asker", UNNAMED)
"""Calls are known by this name and their order, so a reply stands whatever the prompt."""


class KeptPrompt(list[LLMMessage]):
    """A copy of a list that only grows, of messages that nobody edits. A journal reads just the new ones."""

    __slots__ = ("history",)

    def __init__(self, messages: Sequence[LLMMessage]) -> None:
        super().__init__(messages)
        self.history = History(messages)


def _with_own_tools(method: Callable[..., T]) -> Callable[..., T]:
    """A user's client may edit the schemas that it is given, and a tool may serve many conversations."""

    @wraps(method)
    def call(*args: Any, **options: Any) -> T:
        if tools := options.get("tools"):
            options["tools"] = [thaw(tool) if type(tool) is dict else tool for tool in tools]
        return method(*args, **options)

    return method if method.__module__.startswith("greenroom.") else call


def recorded_create(create: Callable[..., Awaitable[CreateResult]]) -> Callable[..., Any]:
    create = _with_own_tools(create)

    @wraps(create)
    async def wrapper(client: Any, *args: Any, **options: Any) -> CreateResult:
        if _in_call.get():
            return await observed_create(create, client, args, options)
        return await _recorded(client, args, options, partial(_logged, create, client, args, options))

    return wrapper


async def _logged(
    create: Callable[..., Awaitable[CreateResult]], client: Any, args: Any, options: Mapping[str, Any]
) -> CreateResult:
    result = await observed_create(create, client, args, options)
    log_event(partial(_call_end, args, options, result))
    return result


async def _recorded(
    client: Any,
    args: tuple[Any, ...],
    options: Mapping[str, Any],
    call: Callable[[], Awaitable[CreateResult]],
) -> CreateResult:
    step, outer = _begin(client, args, options), _in_call.set(True)
    try:
        result = await (step.run(call, _dump, CreateResult.model_validate) if step else call())
    finally:
        _in_call.reset(outer)
    count_call(result.usage)
    return result


async def read_stream(
    client: Any, messages: Sequence[LLMMessage], options: Mapping[str, Any], on_text: OnText
) -> CreateResult:
    """Read a streamed reply to its end. The scopes around the call are entered once, not for each token."""

    async def read() -> CreateResult:
        result: CreateResult | None = None
        token = options.get("cancellation_token")
        async with aclosing(client.create_stream(messages, **options)) as stream:
            mark = _read_under.set((token, current_task()))
            try:
                with token.scope() if token else nullcontext():
                    async for item in stream:
                        if isinstance(item, str):
                            await on_text(item)
                        else:
                            result = item
            finally:
                _read_under.reset(mark)
        if result is None:
            raise ModelUnavailableError("The model's stream ended with no result")
        return result

    async def call() -> CreateResult:
        log_event(lambda: LLMStreamStartEvent(messages=list(messages)))
        log_event(partial(_stream_end, result := await read()))
        return result

    # Any other stream is recorded as it is read. Its chunks may be kept, or it may act after its result.
    if _in_call.get() or _keeps_chunks() or not hasattr(client.create_stream, _ENDS_WITH_RESULT):
        return await read()
    return await _recorded(client, (messages,), options, call)


def ends_with_result(create_stream: F) -> F:
    """Marks a stream that does nothing after its result, so that can be committed once it has ended."""
    setattr(create_stream, _ENDS_WITH_RESULT, True)
    return create_stream


def is_read_under(token: CancellationToken) -> bool:
    """Whether a stream's reader stays in this token's scope, so that no read needs one of its own."""
    return _read_under.get() == (token, current_task())


def recorded_stream(create_stream: Callable[..., Stream]) -> Callable[..., Any]:
    create_stream = _with_own_tools(create_stream)

    @wraps(create_stream)
    async def wrapper(client: Any, *args: Any, **options: Any) -> Stream:
        if _in_call.get():
            async with aclosing(observed_stream(create_stream, client, args, options)) as stream:
                async for part in stream:
                    yield part
            return
        step = _begin(client, args, options)
        # The chunks come before the step's end, as they did at first: their reader may have made steps.
        ending = (step and step.entry and step.entry.ending) or {}
        early = ending.get("value", ending).get("chunks", ())
        if step and early:
            step.recorder.note_repeating(step, True)
        try:
            for chunk in early:
                yield chunk
        except GeneratorExit:
            if step:
                step.pass_by()
            raise
        if step and (recorded := await step.recall()):
            result = CreateResult.model_validate(recorded[0])
            count_call(result.usage)
            for chunk in () if early else recorded[0].get("chunks", ()):
                yield chunk
            yield result
            return
        log_event(lambda: LLMStreamStartEvent(messages=list(_messages(args, options))))
        chunks: list[str] = []
        keeps_chunks = _keeps_chunks()
        if step and keeps_chunks:
            step.so_far = {"chunks": chunks}
            step.recorder.streams += (step,)
        async with aclosing(observed_stream(create_stream, client, args, options)) as stream:
            while (item := await _next(stream, step)) is not None:
                if isinstance(item, CreateResult):
                    count_call(item.usage)
                    log_event(partial(_stream_end, item))
                    if step:
                        await step.commit(_dump(item) | {"chunks": chunks} if chunks else _dump(item))
                        step.recorder.streams = tuple(s for s in step.recorder.streams if s is not step)
                elif step and keeps_chunks and isinstance(item, str):
                    chunks.append(item)
                    step.recorder.note_repeating(step, False)
                try:
                    yield item
                except GeneratorExit:
                    if step and keeps_chunks and step.is_running:
                        await step.note_cancel()
                    raise

    return wrapper


def _keeps_chunks() -> bool:
    """A user's handler, agent or tool may build on them. Built-in participants only show them."""
    if (scope := Scope.current()) is None:
        return False
    is_in_handler = "" in scope.owners  # a participant is there under its name
    is_users = any(not type(owner).__module__.startswith("greenroom.") for owner in scope.owners.values())
    return asker.get() == UNNAMED or is_in_handler or is_users or bool(scope.in_step)


async def _next(stream: Stream, step: Step | None) -> str | CreateResult | None:
    """The stream runs in its reader's context, so it is inside the call only while it is being read."""
    outer = _in_call.set(True)
    try:
        return await (step.attempt(partial(anext, stream, None)) if step else anext(stream, None))
    finally:
        _in_call.reset(outer)


def _begin(client: Any, args: tuple[Any, ...], options: Mapping[str, Any]) -> Step | None:
    name, request = asker.get(), partial(_request, client, args, options)
    return Step.begin("model", name, request, known_by=_by_prompt if name == UNNAMED else _by_order)


def _request(client: Any, args: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
    choice, output = options.get("tool_choice", "auto"), options.get("json_output")
    prompt = _messages(args, options)
    fields = {
        "messages": prompt.history if type(prompt) is KeptPrompt else History([m.dump() for m in prompt]),
        "tools": list(map(schema_of, options.get("tools") or ())),
        "tool_choice": choice if isinstance(choice, str) else choice.schema["name"],
        "json_output": output if output is None or isinstance(output, bool) else output.model_json_schema(),
        "model": to_jsonable_python(client.describe_model(), fallback=_class_name),
    }
    if extra := options.get("extra_create_args"):
        # Headers may hold keys.
        settings = {name: value for name, value in extra.items() if name != "extra_headers"}
        fields["settings"] = to_jsonable_python(settings, fallback=_class_name)
    return fields


def _class_name(value: object) -> str:
    return type(value).__name__


def _by_order(request: Mapping[str, Any]) -> tuple[Any, str]:
    """A built-in agent's reply stands whatever the prompt, since asking again could order other effects."""
    return None, ""


def _by_prompt(request: dict[str, Any]) -> tuple[Any, str]:
    """The model, its settings and the tools on offer are no part of the prompt: a deploy may change them."""
    summary = prompt_summary(request)
    return (summary["shape"], summary["ends"]), digest(thaw(request["messages"]), request["json_output"])


def _messages(args: tuple[Any, ...], options: Mapping[str, Any]) -> Sequence[LLMMessage]:
    messages: Sequence[LLMMessage] = args[0] if args else options["messages"]
    return messages


def _outcome(result: CreateResult) -> dict[str, Any]:
    return {"response": result, **vars(result.usage)}


def _call_end(args: tuple[Any, ...], options: Mapping[str, Any], result: CreateResult) -> LLMCallEvent:
    return LLMCallEvent(messages=list(_messages(args, options)), **_outcome(result))


def _stream_end(result: CreateResult) -> LLMStreamEndEvent:
    return LLMStreamEndEvent(**_outcome(result))


def _dump(result: CreateResult) -> dict[str, Any]:
    return result.model_dump(mode="json", exclude_defaults=True)
