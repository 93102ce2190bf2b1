"""The interface of a workbench: a set of tools that may change, or share a connection."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase, Step

from ..models import Image, ToolSchema

_in_call: ContextVar[object] = ContextVar("in_workbench", default=None)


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


class ToolOverride(_Deferred):
    """Another name or description under which a workbench offers a tool."""

    name: str | None = None
    description: str | None = None


class Workbench(ABC, ComponentBase[Any]):
    """In a conversation, every subclass's listings and calls are recorded, with no code of its own."""

    component_type = "workbench"

    _records_itself: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, record in (("list_tools", _record_listing), ("call_tool", _record_call)):
            if name in vars(cls) and not cls._records_itself:
                setattr(cls, name, _outermost(vars(cls)[name], record))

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

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


def _outermost(method: Callable[..., Any], record: Callable[..., Any]) -> Callable[..., Any]:
    """A workbench's calls to itself, through `super()` say, belong to the call that made them."""

    @wraps(method)
    async def wrapper(workbench: Workbench, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, workbench, *args, **kwargs)
        if _in_call.get() is workbench:
            return await call()
        token = _in_call.set(workbench)
        try:
            return await record(call, *args, **kwargs)
        finally:
            _in_call.reset(token)

    return wrapper


async def _record_listing(call: Callable[[], Awaitable[list[ToolSchema]]]) -> list[ToolSchema]:
    step = Step.begin("step", "list_tools", list)
    return await (step.run(call, to_jsonable_python, list) if step else call())


async def _record_call(
    call: Callable[[], Awaitable[ToolResult]],
    name: str,
    arguments: Mapping[str, Any] | None = None,
    *_: Any,
    **__: Any,
) -> ToolResult:
    step = Step.begin("tool", name, lambda: to_jsonable_python(arguments or {}, fallback=str))
    with Step.effect(step):
        return await (step.run(call, to_jsonable_python, ToolResult.model_validate) if step else call())
