"""An assistant's workbenches, and how it runs a model's calls on them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from greenroom.runtime import CancellationToken
from greenroom.state import Scope, Snapshot, StateError, snapshot_of

from ._call_log import CallNote
from ._chat_agent import Emit
from ._parallel import run_parallel
from .messages import AnyMessage, ModelClientStreamingChunkEvent
from .models import FunctionCall, Image, ToolSchema, UserMessage
from .tools import StaticWorkbench, ToolResult, Workbench
from .tools._workbench import refuse_call, result_of

Offer = dict[str, tuple[Workbench, ToolSchema]]

TOOL_SOURCE = "tool"


class Toolbox:
    __slots__ = ("_workbenches",)

    def __init__(self, workbenches: Sequence[Workbench]) -> None:
        self._workbenches = workbenches

    def __bool__(self) -> bool:
        return bool(self._workbenches)

    async def offer(self) -> Offer:
        """The tools on offer now, by name."""
        offer: Offer = {}
        for workbench in self._workbenches:
            for schema in await workbench.list_tools():
                if (name := schema["name"]) in offer:
                    first, second = self._title(offer[name][0]), self._title(workbench)
                    raise ValueError(
                        f"Both {first} and {second} have a tool named {name!r}. Give one of them a prefix."
                    )
                offer[name] = workbench, schema
        return offer

    def _title(self, workbench: Workbench) -> str:
        number = next(number for number, each in enumerate(self._workbenches, 1) if each is workbench)
        return f"workbench {number} ({type(workbench).__name__})"

    async def run(
        self,
        offer: Offer,
        calls: Sequence[FunctionCall],
        notes: Sequence[CallNote],
        token: CancellationToken,
        emit: Emit,
    ) -> UserMessage | None:
        """Run the calls at once, and end each one's note. What a model got wrong is an error result.

        Servers take only text as a result, so any pictures come back in a message of their own.
        """
        pictures: list[list[str | Image]] = [[] for _ in calls]

        async def run(index: int) -> None:
            call, note = calls[index], notes[index]
            note.started = True
            note.schema = offer[call.name][1].get("parameters") if call.name in offer else None

            async def tell(message: AnyMessage) -> None:
                if not isinstance(message, ModelClientStreamingChunkEvent):
                    note.said.append(message)
                await emit(message)

            with note.around():
                outcome = await _run_call(offer, call, token, tell)
            note.end(outcome.to_text("<image>"), failed=outcome.is_error)
            if images := [part.content for part in outcome.result if isinstance(part.content, Image)]:
                pictures[index] = [f"The images in the result of {call.name}, in order:", *images]

        scopes = [Scope.of_call(call.name, call.arguments) for call in calls]
        jobs = [(scope, partial(run, index)) for index, scope in enumerate(scopes)]
        # With no order on record, finished calls go first, lest the states in them undo what others change.
        finished = [job for job in jobs if job[0].has_result] if Scope.lacks("order") else []
        for job in finished:
            await run_parallel([job])
        await run_parallel([job for job in jobs if job not in finished])
        shown = [part for parts in pictures for part in parts]
        return UserMessage(content=shown, source=TOOL_SOURCE) if shown else None

    async def snapshot(self) -> Snapshot:
        """The state of each workbench, by its position. Only a static one's is left out while it is empty."""
        states = {}
        for position, workbench in enumerate(self._workbenches):
            if (state := await snapshot_of(workbench)) or not isinstance(workbench, StaticWorkbench):
                states[str(position)] = state
        return states

    async def load_state(self, states: Mapping[str, Any]) -> None:
        if not isinstance(states, Mapping):
            raise StateError(f"expected a mapping, found {type(states).__name__}")
        await self.forget()
        for position, workbench in enumerate(self._workbenches):
            if str(position) in states:
                with StateError.at(position):
                    await workbench.load_state(states[str(position)])

    async def forget(self) -> None:
        """Clear the talk that agents and teams used as tools hold. Other workbenches are their owner's."""
        for workbench in self._workbenches:
            if isinstance(workbench, StaticWorkbench):
                await workbench.reset()


async def _run_call(offer: Offer, call: FunctionCall, token: CancellationToken, emit: Emit) -> ToolResult:
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        return _error(call, str(error))
    if call.name not in offer:
        return await refuse_call(
            call.name, arguments, f"Error: tool '{call.name}' not found in any workbench"
        )
    if not isinstance(arguments, dict | None):
        return _error(call, "the arguments must be a JSON object")
    workbench = offer[call.name][0]
    request = {"name": call.name, "arguments": arguments, "cancellation_token": token, "call_id": call.id}
    result = None
    if hasattr(workbench, "call_tool_stream"):
        async with aclosing(workbench.call_tool_stream(**request)) as stream:
            async for item in stream:
                if isinstance(item, ToolResult):
                    result = item
                elif isinstance(item, AnyMessage):
                    await emit(item)
    else:
        result = await workbench.call_tool(**request)  # type: ignore[arg-type]
    if result is None:
        return _error(call, f"tool '{call.name}' gave no result")
    return result


def _error(call: FunctionCall, text: str) -> ToolResult:
    return result_of(call.name, [f"Error: {text}"], is_error=True)
