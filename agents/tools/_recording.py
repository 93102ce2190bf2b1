"""One call of a tool: its approval, and its record in a conversation."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

from greenroom.state import Step, dump_value, load_value

from .._log_events import ToolCallEvent, log_event
from ..messages import AnyMessage, MessageFactory, ModelClientStreamingChunkEvent
from ._pictures import Content, pictured

if TYPE_CHECKING:
    from ._base import BaseTool


class NotApprovedError(PermissionError):
    """A tool that needs approval did not get it, and was not run."""


class ToolCall:
    def __init__(self, tool: BaseTool[Any, Any], args: Mapping[str, Any]) -> None:
        self._tool, self._args = tool, args
        self._step = Step.begin("tool", tool.name, lambda: json.loads(self._arguments()))

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        if settled := await self._settled():
            return settled[-1]
        value = await self._inside(call)
        await self._commit([value])
        return value

    async def stream(self, call: Callable[[], AsyncGenerator[Any, None]]) -> AsyncGenerator[Any, None]:
        if settled := await self._settled():
            for item in settled:
                yield item
            return
        items, end = [], object()
        async with aclosing(call()) as source:
            while (item := await self._inside(lambda: anext(source, end))) is not end:
                items.append(item)
                yield item
        await self._commit(items)

    async def _settled(self) -> list[Any] | None:
        """What the call gave, if the record or a person can tell. None means that it may run now."""
        tool, step = self._tool, self._step
        if step is None:
            if tool.needs_approval:
                raise NotApprovedError(f"{tool.name} needs approval, which only a Conversation can ask for")
            return None
        if recorded := step.recall():
            return await self._load(recorded[0])
        if tool.needs_approval and not await step.ask("approval", f"Run {self._title()}?"):
            raise NotApprovedError(f"A person declined this call of {tool.name}, so it was not run.")
        if tool.at_most_once and (told := await step.claim(self._title())) is not None:
            await self._commit([told])
            return [told]
        return None

    async def _inside(self, call: Callable[[], Awaitable[Any]]) -> Any:
        with Step.effect(self._step):
            return await (self._step.attempt(call) if self._step else call())

    async def _commit(self, items: list[Any]) -> None:
        """Record the result, the built-in messages that came before it, and the tool's state."""
        if not items:
            return
        tool, text = self._tool, partial(self._tool.return_value_as_string, items[-1])
        log_event(lambda: ToolCallEvent(tool_name=tool.name, arguments=dict(self._args), result=text()))
        if self._step is None:
            return
        try:
            record = dump_value(items[-1], self._tool.return_type())
        except TypeError:  # then keep what the model saw
            seen = pictured(items[-1]) or text()
            record = {"seen": dump_value(seen, Content)}
        known = MessageFactory()
        if messages := [item.dump() for item in items[:-1] if _is_kept(item, known)]:
            record["messages"] = messages
        if state := await self._tool.save_state_json():
            record["state"] = dict(state)
        await self._step.commit(record)

    async def _load(self, record: dict[str, Any]) -> list[Any]:
        if "state" in record:
            await self._tool.load_state_json(record["state"])
        messages = map(MessageFactory().create, record.get("messages", ()))
        if "seen" in record:
            return [*messages, load_value(record["seen"], Content)]
        return [*messages, load_value(record, self._tool.return_type())]

    def _arguments(self) -> str:
        return json.dumps(dict(self._args), ensure_ascii=False, default=str)

    def _title(self) -> str:
        return f"{self._tool.name}({self._arguments()})"


def _is_kept(item: Any, known: MessageFactory) -> bool:
    is_chunk = isinstance(item, ModelClientStreamingChunkEvent)
    return isinstance(item, AnyMessage) and not is_chunk and known.is_registered(type(item))
