"""One call of a tool or a workbench: its approval, and its record in a conversation."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Literal

from greenroom.runtime._internal import exit_as_error, load_error, without_classes
from greenroom.state import ConversationError, Step, dump_value, thaw
from greenroom.state._internal import Entry, Record, as_effect, ask_outcome, digest, note_outcome

from .._call_log import CallNote, note_call
from .._overrides import covering
from ..messages import AnyMessage, MessageFactory, ModelClientStreamingChunkEvent
from ._approval import Gate, NotApprovedError
from ._errors import YIELDED, explain
from ._result_text import result_text

_END = object()


class Call(ABC):
    """Its record holds the result, the built-in messages that came before it, and the state of `owner`.

    The rules of `tool` and `workbench`, such as `needs_approval`, apply. If the call `covers`, the calls
    that the owner and the tool then make to themselves, through `super()` say, are parts of this one.
    """

    def __init__(
        self,
        owner: object,
        kind: Literal["tool", "step"],
        name: str,
        args: Mapping[str, Any],
        tool: Any = None,
        *,
        covers: bool = False,
        workbench: object = None,
    ) -> None:
        self._owner, self._name, self._tool = owner, name, tool
        self._covers = (owner, tool) if covers else ()
        self._arguments = json.dumps(dict(args), ensure_ascii=False, default=str)
        input = partial(json.loads, self._arguments, parse_constant=str)
        self._step = Step.begin(kind, name, input, is_call=True)
        if self._step:
            own = [getattr(workbench, name, None) for name in ("call_tool", "call_tool_stream")]
            for function in (*getattr(tool, "_greenroom_functions", list)(), *own):
                self._step.calls(function)
        self._scope = None if self._step else as_effect(None)
        self._note = note_call(name, self._arguments)
        self._note.started = bool(self._step and self._step.may_have_started)
        if self._step and self._step.entry:  # the turn may be given up before this is read back
            note_ending(self._note, self._step.entry, tool)
        self._had_state = False
        self._gate = Gate(self._step, name, tool, workbench, self._note.schema)
        answer, self._note.remark = self._gate.answer, self._gate.remark
        self.arguments = answer.arguments if answer and answer.arguments is not None else args
        """What is to run: a person who approves a call may edit it."""
        self._state_before = ""  # its digest

    async def run(self, call: Callable[[], Awaitable[Any]], check: Callable[[], Any] | None = None) -> Any:
        """`check` raises if the call can't be made, as with arguments that are not valid."""
        async with self._turn():
            if settled := await self._settle(check):
                return settled[-1]
            value = await self._inside(call)
            await self._commit([value])
            return value

    async def stream(
        self, call: Callable[[], AsyncGenerator[Any, None]], check: Callable[[], Any] | None = None
    ) -> AsyncGenerator[Any, None]:
        async with self._turn():
            try:
                settled = await self._settle(check)
            except Exception as error:
                for dump in getattr(error, YIELDED, {}).get("messages", ()):
                    yield MessageFactory().create(dump)
                raise
            if settled:
                for item in settled:
                    yield item
                return
            items: list[Any] = []
            async with aclosing(call()) as source:
                while (item := await self._inside(partial(self._next, source, items))) is not _END:
                    items.append(item)
                    yield item
            await self._commit(items or [None])

    async def _next(self, source: AsyncGenerator[Any, None], items: list[Any]) -> Any:
        try:
            return await anext(source, _END)
        except Exception as error:
            if items:  # on the error, so that they are recorded with it
                texts = [result_text(item) for item in items if not isinstance(item, AnyMessage)]
                vars(error)[YIELDED] = {"texts": texts, "messages": _messages_among(items)}
            raise

    @abstractmethod
    def _dump(self, result: Any) -> Record: ...

    @abstractmethod
    def _load(self, record: Record) -> Any:
        """From a record of either kind of call, since a deploy may move a tool into or out of a workbench."""

    @abstractmethod
    def _text(self, result: Any) -> str: ...

    @abstractmethod
    async def _save_state(self) -> Mapping[str, Any]: ...

    @abstractmethod
    async def _load_state(self, state: Mapping[str, Any]) -> None: ...

    async def _has_state(self) -> bool:
        return bool(await self._save_state())

    def _result_of(self, error: Exception) -> Any:
        """What the caller gets of a refusal, or of a tool's recorded failure."""
        raise error

    @property
    def _title(self) -> str:
        return f"{self._name}({self._arguments})"

    @property
    def _is_own_kind(self) -> bool:
        step = self._step
        return step is None or step.entry is None or step.entry.kind == step.kind

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A record holds the state that its call left, so calls that have one are made one at a time."""
        try:
            if self._step is None:
                yield
                return
            self._had_state = await self._has_state()
            async with self._step.turn(self._owner if self._had_state else None):
                yield
        except Exception as error:
            if not isinstance(error, ConversationError):
                self._note.end(explain(error, self._tool), failed=True)
            raise

    async def _settle(self, check: Callable[[], Any] | None) -> list[Any] | None:
        """What the call gave, if that is known. None means that it has started."""
        step = self._step
        try:
            items = await self._read_back(step) if step else None
        except Exception as error:
            if isinstance(error, ConversationError) or self._is_own_kind:
                raise
            items = [self._result_of(error)]
        if items is None:
            items = await self._refusal(check)
        if items is None and step is not None:
            told = await ask_outcome(step, self._title, if_cut_off=getattr(self._tool, "at_most_once", False))
            if told is None:
                self._state_before = digest(await self._save_state() if self._had_state else {})
                await step.start()
            else:
                await step.commit(record := dump_value(told, str))
                items = [self._load(record)]
        self._note.started = True
        if items is not None:
            self._note.result = partial(self._text, items[-1])
        return items

    async def _read_back(self, step: Step) -> list[Any] | None:
        try:
            recorded = await step.recall()
        except Exception:
            if step.entry and step.entry.outcome:  # a call that failed may have changed its owner too
                await self._restore(step, thaw(step.entry.outcome.get("value", {})))
            raise
        if not recorded:
            return None
        await self._restore(step, record := recorded[0])
        return [*map(MessageFactory().create, record.get("messages", ())), self._load(record)]

    async def _restore(self, step: Step, record: Record) -> None:
        if "given_up" in record:
            # An assistant has kept that state, and may have moved on. Any other agent went back.
            if record.get("state_before") == digest(await self._save_state()):
                await self._load_state(record["state"])
        elif "state" in record and self._is_own_kind:
            # Calls that began with no state to be seen did not take turns, so a later one may be staler.
            turns, version = step.recorder.queue_of(self._owner), record.get("state_version", 0)
            if version >= turns.version:
                turns.version = version
                await self._load_state(record["state"])

    async def _state_left(self, step: Step) -> Record:
        if not ((state := await self._save_state()) or self._had_state):
            return {}
        turns = step.recorder.queue_of(self._owner)
        turns.version += 1
        return {"state": dict(state), "state_version": turns.version, "state_before": self._state_before}

    async def _refusal(self, check: Callable[[], Any] | None) -> list[Any] | None:
        step, entry, answer = self._step, self._step and self._step.entry, self._gate.answer
        try:
            if check is not None and (answer is None or answer.approved):
                check()
            is_gated = await self._gate.is_needed(self.arguments)
        except Exception as error:
            if step and entry and answer and answer.arguments is not None and not entry.effect_key:
                await self._gate.ask_again(self._title, error)
            if step and entry and (answer or entry.in_doubt):
                fate = "was cut off" if entry.in_doubt else "was approved"
                step.recorder.diverge(step.actor, f"{self._title} {fate}, and can no longer run: {error}")
            if step:
                await step.fail(error)  # so that no later deploy makes it run after all
            return [self._result_of(error)]
        try:
            if is_gated:
                await self._gate.pass_through(self._title)
        except NotApprovedError as error:
            return [self._result_of(error)]
        return None

    async def _inside(self, call: Callable[[], Awaitable[Any]]) -> Any:
        call = partial(_noting_timeouts, call)
        with covering(*self._covers), self._note.around():
            if self._step is not None:
                return await self._step.attempt(call, partial(self._state_left, self._step))
            assert self._scope is not None
            with self._scope, exit_as_error():
                return await call()

    async def _commit(self, items: list[Any]) -> None:
        self._note.result = partial(self._text, items[-1])
        if (step := self._step) is None:
            return

        async def record() -> Record:
            record = self._dump(items[-1])
            if messages := _messages_among(items[:-1]):
                record["messages"] = messages
            return record | await self._state_left(step)

        try:
            data = await record()
        except Exception as error:
            # The call has had its effect. A tool's result that can't be put in words is its failure.
            await (step.fail(error) if step.kind == "tool" else step.lose(error))
            raise
        await step.commit(data)


async def _noting_timeouts(call: Callable[[], Awaitable[Any]]) -> Any:
    """On the error, so that one which an older release recorded is still told in the words it had then."""
    try:
        return await call()
    except TimeoutError as error:
        note_outcome(error, is_unknown=True)
        raise


def note_ending(note: CallNote, entry: Entry, tool: Any = None) -> None:
    """Note how a call ended, if that is on record."""
    match entry.outcome:
        case {"error": error}:
            note.end(explain(load_error(error), tool), failed=True)
        case {"value": {"output": str(output)}}:
            note.end(output)
        case {"value": value}:
            note.result = partial(text_of, value)


def text_of(record: Record) -> str:
    """A recorded result as text, with no help from the tool that gave it."""
    if "text" in record:
        return str(record["text"])
    record = without_classes(record) if "data" in record or "seen" in record else record
    value = record["result"] if "result" in record else next(iter(record.get("seen", record).values()))
    if "plain" in record or not isinstance(value, list):
        return str(value)
    parts = (part.get("content") if isinstance(part, dict) else part for part in value)
    return "\n".join(part if isinstance(part, str) else "<image>" for part in parts)


def _messages_among(items: list[Any]) -> list[Any]:
    """The dumps of those that can be read back."""
    messages = [item for item in items if isinstance(item, AnyMessage)]
    known = MessageFactory() if messages else None
    kept = (each for each in messages if not isinstance(each, ModelClientStreamingChunkEvent))
    return [each.dump() for each in kept if known and known.is_registered(type(each))]
