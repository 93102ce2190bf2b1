"""The interface of a workbench: a set of tools that may change, or share a connection."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial, wraps
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase, ConversationError, Scope, snapshot_of
from greenroom.state._internal import Record, begin_lookup

from .._overrides import M, Method, covering, is_covered, wrap_overrides
from .._parts import Resource
from ..models import Image, ToolSchema
from ._approval import NeedsApproval
from ._call import Call, text_of
from ._errors import ToolError, report


class _Deferred(BaseModel):
    model_config = ConfigDict(defer_build=True)


class TextResultContent(_Deferred):
    type: Literal["TextResultContent"] = "TextResultContent"
    content: str


class ImageResultContent(_Deferred):
    type: Literal["ImageResultContent"] = "ImageResultContent"
    content: Image


class ToolResult(_Deferred):
    type: Literal["ToolResult"] = "ToolResult"
    name: str
    result: list[Annotated[TextResultContent | ImageResultContent, Field(discriminator="type")]]
    is_error: bool = False

    def to_text(self, replace_image: str | None = None) -> str:
        """The parts, a line each. An image appears as `replace_image`, or else in base64."""

        def show(content: str | Image) -> str:
            if isinstance(content, str):
                return content
            return f"[Image: {content.to_base64()}]" if replace_image is None else replace_image

        return "\n".join(show(part.content) for part in self.result)


def result_of(name: str, parts: Iterable[str | Image], is_error: bool = False) -> ToolResult:
    contents = [
        TextResultContent(content=part) if isinstance(part, str) else ImageResultContent(content=part)
        for part in parts
    ]
    return ToolResult(name=name, result=contents, is_error=is_error)


class ToolOverride(_Deferred):
    """Another name or description under which a workbench offers a tool."""

    name: str | None = None
    description: str | None = None


class Workbench(ABC, ComponentBase[Any], Resource):
    """In a conversation, every subclass's listings and calls are recorded, with no code of its own.

    A workbench counts as having state once its saved state is not empty, and its calls then run one at a
    time. Until then they overlap, so the state that one call records may hold part of another's work. Give
    your own workbench a state from the start if that matters.

    An exception from the workbench itself fails the turn, and the call is tried again when the conversation
    resumes. A workbench's `needs_approval` is a function of the tool's name and its arguments. Two tools of
    an agent may not share a name, so the built-in workbenches take a `prefix`.
    """

    component_type = "workbench"
    component_attributes: ClassVar[Sequence[str | tuple[str, str]]] = ("needs_approval", "approval_timeout")

    needs_approval: NeedsApproval = False
    """Whether a person must approve each call, or a function of its name and arguments that says so."""

    approval_timeout: float | timedelta | None = None
    """How long an ask for approval stays open, in seconds, before it is declined."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls, **{name: partial(_outermost, record=each) for name, each in _RECORDERS.items()})

    @abstractmethod
    async def list_tools(self) -> list[ToolSchema]: ...

    @abstractmethod
    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult: ...

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None: ...

    @abstractmethod
    async def reset(self) -> None: ...

    @abstractmethod
    async def save_state(self) -> Mapping[str, Any]: ...

    @abstractmethod
    async def load_state(self, state: Mapping[str, Any]) -> None: ...

    async def _greenroom_state(self) -> Mapping[str, Any]:
        return await snapshot_of(self)

    def _greenroom_tool_named(self, name: str) -> object:
        """The tool behind a name, if the workbench is made of tools."""
        return NotImplemented

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


class _WorkbenchCall(Call):
    def __init__(self, workbench: Workbench, name: str, arguments: Mapping[str, Any] | None) -> None:
        # Not of the kind "tool": what a workbench raises fails the turn, so it has to be tried again.
        super().__init__(
            workbench,
            "step",
            name,
            arguments or {},
            workbench._greenroom_tool_named(name),
            covers=True,
            workbench=workbench,
        )
        self._workbench = workbench

    def _dump(self, result: Any) -> Record:
        return self._whole(result).model_dump(mode="json")

    def _load(self, record: Record) -> ToolResult:
        return _load_result(self._name, record)

    def _text(self, result: Any) -> str:
        return self._whole(result).to_text("<image>")

    def _whole(self, result: Any) -> ToolResult:
        if result is None:
            return result_of(self._name, [f"Error: tool '{self._name}' gave no result"], is_error=True)
        return ToolResult.model_validate(result)

    def _result_of(self, error: Exception) -> ToolResult:
        return result_of(self._name, [report(self._name, error, self._tool)], is_error=True)

    async def _save_state(self) -> Mapping[str, Any]:
        return await self._workbench.save_state()

    async def _load_state(self, state: Mapping[str, Any]) -> None:
        await self._workbench.load_state(state)


class _Refusal(Call):
    """A call that no tool can take today. One may have taken it before a deploy."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__(self, "tool", name, arguments)

    async def settle(self, problem: str) -> ToolResult:
        def refuse() -> None:
            raise ToolError(problem)

        step = self._step
        if step and Scope.lacks("refusals") and step.entry is None:
            self._step = None  # refusals went unrecorded
        elif step and step.entry and step.entry.effect_key:
            step.recorder.orphans += (step.entry,)
        try:
            result: ToolResult = await self.run(self._save_state, refuse)
        except Exception as error:
            if isinstance(error, ConversationError):
                raise
            return self._result_of(error)
        return result

    def _dump(self, result: ToolResult) -> Record:
        return result.model_dump(mode="json")

    def _load(self, record: Record) -> ToolResult:
        return _load_result(self._name, record)

    def _text(self, result: ToolResult) -> str:
        return result.to_text("<image>")

    def _result_of(self, error: Exception) -> ToolResult:
        return result_of(self._name, [report(self._name, error, self._tool)], is_error=True)

    async def _save_state(self) -> Mapping[str, Any]:
        return {}

    async def _load_state(self, state: Mapping[str, Any]) -> None:
        """Its tool is gone."""


async def refuse_call(name: str, arguments: object, problem: str) -> ToolResult:
    """The recorded result of a model's call that can't be made or, if there is none, `problem`."""
    return await _Refusal(name, arguments if isinstance(arguments, dict) else {}).settle(problem)


def _load_result(name: str, record: Record) -> ToolResult:
    return ToolResult.model_validate(record) if "result" in record else result_of(name, [text_of(record)])


def left_to_tools(method: M) -> M:
    """For a method that only passes a call on to a tool, which records it."""
    vars(method)["_greenroom_passes_on"] = method
    return method


async def _record_listing(method: Method, workbench: Workbench, *args: Any, **kwargs: Any) -> Any:
    call = partial(method, workbench, *args, **kwargs)
    step = begin_lookup("list_tools")
    with covering(workbench):
        return await (step.run(call, to_jsonable_python, list) if step else call())


def _record_call(
    streams: bool,
    method: Method,
    workbench: Workbench,
    name: str,
    arguments: Any = None,
    *rest: Any,
    **named: Any,
) -> Any:
    recorded = _WorkbenchCall(workbench, name, arguments)
    call = partial(method, workbench, name, recorded.arguments, *rest, **named)
    return recorded.stream(call) if streams else recorded.run(call)


_RECORDERS: dict[str, Method] = {
    "list_tools": _record_listing,
    "call_tool": partial(_record_call, False),
    "call_tool_stream": partial(_record_call, True),
}


def _outermost(method: Method, record: Method) -> Method:
    """A workbench's calls to itself, through `super()` say, belong to the call that made them."""
    passes_on = getattr(method, "_greenroom_passes_on", None) is method

    @wraps(method)
    def wrapper(workbench: Workbench, *args: Any, **kwargs: Any) -> Any:
        # Release 0.1.0 recorded only the tools of a static workbench, whatever its methods did.
        as_released = Scope.lacks("overrides") and workbench._greenroom_tool_named("") is not NotImplemented
        if is_covered(workbench) or ((passes_on or as_released) and not workbench.needs_approval):
            return method(workbench, *args, **kwargs)
        return record(method, workbench, *args, **kwargs)

    return wrapper
