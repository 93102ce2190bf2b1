"""One call of a tool or a workbench: its approval, and its record in a conversation."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal
from weakref import WeakKeyDictionary

import anyio

from greenroom.state import Step, Suspended, dump_value, load_value

from .._log_events import ToolCallEvent, log_event
from ..messages import AnyMessage, MessageFactory, ModelClientStreamingChunkEvent
from ._pictures import Content, pictured

Record = dict[str, Any]

_owners: ContextVar[tuple[object, ...]] = ContextVar("call_owners", default=())
_read_back: ContextVar[tuple[object, object, str]] = ContextVar("read_back", default=(None, None, ""))


class NotApprovedError(PermissionError):
    """A tool that needs approval did not get it, and was not run."""


class CallQueue:
    """Lets in one call at a time, in order, for calls that each start from what the last one left."""

    def __init__(self) -> None:
        self._queue = anyio.Semaphore(1, fast_acquire=True)
        self.suspensions = 0
        self.version = 0
        """Of the newest state that a call has recorded or read back."""

    def __deepcopy__(self, memo: dict[int, Any]) -> CallQueue:
        return CallQueue()  # a semaphore cannot be copied, and no call waits for the copy

    @asynccontextmanager
    async def take(self, known_suspensions: int = 0) -> AsyncIterator[None]:
        async with self._queue:
            if self.suspensions > known_suspensions:
                raise Suspended  # a call ahead waits for a person, and this one needs what it will leave
            try:
                yield
            except Suspended:
                self.suspensions += 1
                raise


class Call(ABC):
    """Its record holds the result, the built-in messages that came before it, and the state of `owner`."""

    def __init__(
        self, owner: object, kind: Literal["tool", "step"], name: str, args: Mapping[str, Any]
    ) -> None:
        self._owner, self._args = owner, args
        self._step = Step.begin(kind, name, lambda: json.loads(self._arguments(), parse_constant=str))
        self._had_state = False

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        async with self._turn():
            if settled := await self._settled():
                return settled[-1]
            value = await self._inside(call)
            await self._commit([value])
            return value

    async def stream(self, call: Callable[[], AsyncGenerator[Any, None]]) -> AsyncGenerator[Any, None]:
        async with self._turn():
            if settled := await self._settled():
                for item in settled:
                    yield item
                return
            items, end = [], object()
            async with aclosing(call()) as source:
                while (item := await self._inside(lambda: anext(source, end))) is not end:
                    items.append(item)
                    yield item
            if items:
                await self._commit(items)

    @abstractmethod
    def _dump(self, result: Any) -> Record: ...

    @abstractmethod
    def _load(self, record: Record) -> Any: ...

    @abstractmethod
    async def _save_state(self) -> Mapping[str, Any]: ...

    @abstractmethod
    async def _load_state(self, state: Mapping[str, Any]) -> None: ...

    async def _has_state(self) -> bool:
        return bool(await self._save_state())

    def _turns(self, step: Step) -> CallQueue:
        by_recorder = vars(self._owner).setdefault("_greenroom_turns_by_recorder", WeakKeyDictionary())
        turns: CallQueue = by_recorder.setdefault(step.recorder, CallQueue())
        return turns

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Records are read back in the order of the calls, so the states in them should be made in it."""
        if self._step is None or is_in_call(self._owner) or not await self._has_state():
            yield
            return
        self._had_state = True
        async with self._turns(self._step).take():
            yield

    async def _settled(self) -> list[Any] | None:
        """What the call gave, if that is known. None means that it may run now."""
        if self._step is None or not (recorded := self._step.recall()):
            return None
        record = recorded[0]
        if "state" in record:
            # Calls that began with no state to be seen did not take turns, so a later one may be staler.
            turns, version = self._turns(self._step), record.get("state_version", 0)
            if version >= turns.version:
                turns.version = version
                await self._load_state(record["state"])
        return [*map(MessageFactory().create, record.get("messages", ())), self._load(record)]

    async def _inside(self, call: Callable[[], Awaitable[Any]]) -> Any:
        with within_call(self._owner), Step.effect(self._step):
            return await (self._step.attempt(call) if self._step else call())

    async def _commit(self, items: list[Any]) -> None:
        if (step := self._step) is None:
            return

        async def record() -> Record:
            record, known = self._dump(items[-1]), MessageFactory()
            if messages := [item.dump() for item in items[:-1] if _is_kept(item, known)]:
                record["messages"] = messages
            if (state := await self._save_state()) or self._had_state:
                turns = self._turns(step)
                turns.version += 1
                record |= {"state": dict(state), "state_version": turns.version}
            return record

        # The call has had its effect, so a result that can't be put in words is recorded as its failure.
        await step.commit(await step.attempt(record))

    def _arguments(self) -> str:
        return json.dumps(dict(self._args), ensure_ascii=False, default=str)


class ToolCall(Call):
    def __init__(self, tool: Any, args: Mapping[str, Any]) -> None:
        super().__init__(tool, "tool", tool.name, args)
        self._tool = tool

    async def get_approval(self) -> None:
        name = self._tool.name
        if self._step is None:
            raise NotApprovedError(f"{name} needs approval, which only a Conversation can ask for")
        if not await self._step.ask("approval", f"Run {self._title()}?"):
            raise NotApprovedError(f"A person declined this call of {name}, so it was not run.")

    async def _settled(self) -> list[Any] | None:
        tool, step = self._tool, self._step
        if recorded := await super()._settled():
            return recorded
        if tool.needs_approval:
            await self.get_approval()
        if step and tool.at_most_once and (told := await step.claim(self._title())) is not None:
            await step.commit(record := dump_value(told, str))
            return [self._load(record)]
        return None

    async def _commit(self, items: list[Any]) -> None:
        await super()._commit(items)
        tool = self._tool
        log_event(
            lambda: ToolCallEvent(
                tool_name=tool.name, arguments=dict(self._args), result=tool.return_value_as_string(items[-1])
            )
        )

    def _dump(self, result: Any) -> Record:
        text = self._tool.return_value_as_string(result)
        try:
            record = dump_value(result, self._tool.return_type())
        except TypeError:  # then keep what the model saw
            return {"seen": dump_value(pictured(result) or text, Content)}
        # An equal value may read differently, as a set does in another process.
        return record if text is result else {**record, "text": text}

    def _load(self, record: Record) -> Any:
        if "seen" in record:
            value = load_value(record["seen"], Content)
        else:
            value = load_value(record, self._tool.return_type())
        if isinstance(text := record.get("text", value), str):
            _read_back.set((self._tool, value, text))
        return value

    async def _has_state(self) -> bool:
        return bool(self._tool._greenroom_keeps_state())

    async def _save_state(self) -> Mapping[str, Any]:
        return dict(await self._tool.save_state_json())

    async def _load_state(self, state: Mapping[str, Any]) -> None:
        await self._tool.load_state_json(state)

    def _title(self) -> str:
        return f"{self._tool.name}({self._arguments()})"


@contextmanager
def within_call(owner: object) -> Iterator[None]:
    token = _owners.set((*_owners.get(), owner))
    try:
        yield
    finally:
        _owners.reset(token)


def is_in_call(owner: object) -> bool:
    return any(each is owner for each in _owners.get())


def as_recorded(to_text: Callable[[Any, Any], str]) -> Callable[[Any, Any], str]:
    """Make a tool's `return_value_as_string` give, for a result just read back, its recorded text."""

    @wraps(to_text)
    def wrapper(tool: Any, value: Any) -> str:
        known_tool, known_value, text = _read_back.get()
        return text if known_tool is tool and known_value is value else to_text(tool, value)

    return wrapper


def _is_kept(item: Any, known: MessageFactory) -> bool:
    is_chunk = isinstance(item, ModelClientStreamingChunkEvent)
    return isinstance(item, AnyMessage) and not is_chunk and known.is_registered(type(item))
