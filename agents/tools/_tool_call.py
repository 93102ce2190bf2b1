"""How a tool's calls are recorded, whichever of its methods a subclass has replaced."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from greenroom.runtime import SerializationError
from greenroom.state import Scope, dump_value, load_value
from greenroom.state._internal import Record

from .._log_events import ToolCallEvent, log_event
from .._overrides import is_covered
from ._call import Call, text_of
from ._errors import ToolError
from ._pictures import Content, pictured

_read_back: ContextVar[tuple[object, object, str]] = ContextVar("read_back", default=(None, None, ""))


class ToolCall(Call):
    def __init__(self, tool: Any, args: Mapping[str, Any], *, covers: bool = False) -> None:
        super().__init__(tool._greenroom_state_holder(), "tool", tool.name, args, tool, covers=covers)

    async def start_scope(self) -> None:
        """For a call that is no step, since the calls inside it are."""
        if self._step:
            self._step.pass_by()
        if await self._gate.is_needed(self.arguments):
            await self._gate.pass_through(self._title)
        self._note.started = True

    async def _commit(self, items: list[Any]) -> None:
        await super()._commit(items)
        log_event(
            lambda: ToolCallEvent(
                tool_name=self._name, arguments=dict(self.arguments), result=self._text(items[-1])
            )
        )

    def _dump(self, result: Any) -> Record:
        text = self._text(result)
        try:
            record = dump_value(result, self._tool.return_type())
        except SerializationError:  # then keep what the model saw
            return {"seen": dump_value(pictured(result) or text, Content)}
        # An equal value may read differently, as a set does in another process.
        return record if text is result else {**record, "text": text}

    def _load(self, record: Record) -> Any:
        if record.get("is_error"):
            raise ToolError(text_of(record))
        try:
            seen = "seen" in record
            value = (
                load_value(record["seen"], Content) if seen else load_value(record, self._tool.return_type())
            )
        except (KeyError, ValueError):  # a workbench gave it, or the tool now returns another type
            value = text_of(record)
        if isinstance(text := record.get("text", value), str):
            _read_back.set((self._tool, value, text))
        return value

    def _text(self, result: Any) -> str:
        return str(self._tool.return_value_as_string(result))

    async def _has_state(self) -> bool:
        return bool(self._tool._greenroom_keeps_state())

    async def _save_state(self) -> Mapping[str, Any]:
        return dict(await self._tool.save_state_json())

    async def _load_state(self, state: Mapping[str, Any]) -> None:
        await self._tool.load_state_json(state)


def recorded_override(method: Callable[..., Any], *, streams: bool) -> Callable[..., Any]:
    """Make a subclass's own `run_json` or `run_json_stream` the step, with the approval before it."""

    @wraps(method)
    def wrapper(tool: Any, *given: Any, **options: Any) -> Any:
        if is_covered(tool) or Scope.lacks("overrides"):
            return method(tool, *given, **options)
        recorded = ToolCall(tool, given[0] if given else options.pop("args"), covers=True)
        call = partial(method, tool, recorded.arguments, *given[1:], **options)
        return recorded.stream(call) if streams else recorded.run(call)

    return wrapper


def as_recorded(to_text: Callable[[Any, Any], str]) -> Callable[[Any, Any], str]:
    """Make a tool's `return_value_as_string` give, for a result just read back, its recorded text."""

    @wraps(to_text)
    def wrapper(tool: Any, value: Any) -> str:
        known_tool, known_value, text = _read_back.get()
        return text if known_tool is tool and known_value is value else to_text(tool, value)

    return wrapper
