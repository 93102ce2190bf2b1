"""Tools: typed calls that a model may ask for. In a conversation, each call is a recorded step."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from datetime import timedelta
from functools import cache, partial
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel

from greenroom.runtime import CancellationToken, trace_tool_span
from greenroom.state import ComponentBase, Scope, Snapshotted, snapshot_of, thaw

from .._overrides import covering, is_covered, never_wrapped, wrap_overrides
from .._parts import Part
from ..models import ParametersSchema, ToolSchema
from ._approval import NeedsApproval
from ._result_text import result_text
from ._schema import parameters_schema
from ._tool_call import ToolCall, as_recorded, recorded_override

ArgsT = TypeVar("ArgsT", bound=BaseModel)
ReturnT = TypeVar("ReturnT")
StreamT = TypeVar("StreamT")
StateT = TypeVar("StateT", bound=BaseModel)


@runtime_checkable
class Tool(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def schema(self) -> ToolSchema: ...

    def args_type(self) -> type[BaseModel]: ...

    def return_type(self) -> type[Any]: ...

    def state_type(self) -> type[BaseModel] | None: ...

    def return_value_as_string(self, value: Any) -> str: ...

    async def run_json(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> Any: ...

    async def save_state_json(self) -> Mapping[str, Any]: ...

    async def load_state_json(self, state: Mapping[str, Any]) -> None: ...


@runtime_checkable
class StreamTool(Tool, Protocol):
    def run_json_stream(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> AsyncGenerator[Any, None]: ...


class BaseTool(ABC, ComponentBase[Any], Part, Generic[ArgsT, ReturnT]):
    """A tool whose arguments are a pydantic model. Subclasses write `run`.

    If you override `run_json`, your method is the recorded step, and any approval comes before it.
    """

    component_type = "tool"
    component_attributes: ClassVar[Sequence[str | tuple[str, str]]] = (
        "needs_approval",
        "approval_timeout",
        "at_most_once",
    )

    needs_approval: NeedsApproval = False
    """Whether a person must approve each call, or a function of its arguments, by keyword, that says so."""

    approval_timeout: float | timedelta | None = None
    """How long an ask for approval stays open, in seconds, before it is declined."""

    at_most_once = False
    """Whether a call that a crash cut off waits for a person's word, instead of running again."""

    __parameters: ParametersSchema | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(
            cls,
            return_value_as_string=as_recorded,
            run_json=partial(recorded_override, streams=False),
            run_json_stream=partial(recorded_override, streams=True),
        )

    def __init__(
        self,
        args_type: type[ArgsT],
        return_type: type[ReturnT],
        name: str,
        description: str,
        strict: bool = False,
    ) -> None:
        self._args_type, self._return_type = args_type, return_type
        self._name, self._description, self._strict = name, description, strict

    @property
    def name(self) -> str:
        return self._name

    @property
    def description(self) -> str:
        return self._description

    @property
    def schema(self) -> ToolSchema:
        parameters = self.__parameters = self.__parameters or self._greenroom_parameters()
        return {
            "name": self.name,
            "description": self.description,
            "parameters": parameters,
            "strict": self._strict,
        }

    def _greenroom_parameters(self) -> ParametersSchema:
        parameters = parameters_schema(self._args_type, self._strict)
        optional = set(parameters["properties"]) - set(parameters["required"])
        if self._strict and (optional or parameters["additionalProperties"]):
            raise ValueError(f"The strict tool {self.name!r} can't have default or additional arguments")
        return parameters

    def args_type(self) -> type[BaseModel]:
        return self._args_type

    def return_type(self) -> type[Any]:
        return self._return_type

    def state_type(self) -> type[BaseModel] | None:
        return None

    def return_value_as_string(self, value: Any) -> str:
        return result_text(value)

    @abstractmethod
    async def run(self, args: ArgsT, cancellation_token: CancellationToken) -> ReturnT: ...

    @never_wrapped
    async def run_json(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> Any:
        """Validate the arguments, get approval if the tool needs it, and run."""
        call, valid = self._greenroom_begin(args)

        async def run() -> ReturnT:  # a call that is read back or declined does not run, and has no span
            with trace_tool_span(self.name, tool_description=self.description, tool_call_id=call_id):
                return await self.run(valid(), cancellation_token)

        if call is not None:
            return await call.run(run, valid)
        with covering(but=self):  # so that a call which the tool makes to itself is a new one
            return await run()

    def _greenroom_begin(self, args: Mapping[str, Any]) -> tuple[ToolCall | None, Callable[[], ArgsT]]:
        """The arguments are checked late, since a finished call is read back even if they no longer fit."""
        if Scope.lacks("refusals"):
            self._args_type.model_validate(args)  # a call that is refused takes no position
        call = None if is_covered(self) else ToolCall(self, args)
        return call, cache(lambda: self._args_type.model_validate(call.arguments if call else args))

    def _greenroom_functions(self) -> list[Any]:
        """Those that do its work. One may be marked `@workflow`, or be a method of an actor."""
        return [getattr(self, name, None) for name in ("run", "run_stream", "run_json", "run_json_stream")]

    def _greenroom_arguments_title(self) -> str:
        """The `title` of a `ValidationError` that is about this tool's arguments."""
        return self._args_type.model_config.get("title") or self._args_type.__name__

    def _greenroom_state_holder(self) -> object:
        """Calls of tools that share a holder take turns."""
        return self

    def _greenroom_keeps_state(self) -> bool:
        """Its class says so, even while the state is empty."""
        return type(self).save_state_json is not BaseTool.save_state_json

    async def _greenroom_is_private(self) -> bool:
        return self._greenroom_keeps_state()

    async def _greenroom_state(self) -> Mapping[str, Any]:
        return (
            await snapshot_of(self) if isinstance(self, Snapshotted) else thaw(await self.save_state_json())
        )

    async def save_state_json(self) -> Mapping[str, Any]:
        return {}

    async def load_state_json(self, state: Mapping[str, Any]) -> None:
        """A tool keeps no state unless its class says so."""


class BaseStreamTool(BaseTool[ArgsT, ReturnT], Generic[ArgsT, StreamT, ReturnT]):
    """A tool that reports as it works. The last item of `run_stream` is its result."""

    @abstractmethod
    def run_stream(
        self, args: ArgsT, cancellation_token: CancellationToken
    ) -> AsyncGenerator[StreamT | ReturnT, None]: ...

    @never_wrapped
    async def run_json_stream(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> AsyncGenerator[Any, None]:
        call, valid = self._greenroom_begin(args)

        async def run() -> AsyncGenerator[Any, None]:
            with trace_tool_span(self.name, tool_description=self.description, tool_call_id=call_id):
                async with aclosing(self.run_stream(valid(), cancellation_token)) as stream:
                    async for item in stream:
                        yield item

        async with aclosing(run() if call is None else call.stream(run, valid)) as items:
            async for item in items:
                yield item


class BaseToolWithState(BaseTool[ArgsT, ReturnT], Generic[ArgsT, ReturnT, StateT]):
    """A tool whose state is saved with its assistant's."""

    def __init__(
        self,
        args_type: type[ArgsT],
        return_type: type[ReturnT],
        state_type: type[StateT],
        name: str,
        description: str,
    ) -> None:
        super().__init__(args_type, return_type, name, description)
        self._state_type = state_type

    def state_type(self) -> type[BaseModel] | None:
        return self._state_type

    @abstractmethod
    def save_state(self) -> StateT: ...

    @abstractmethod
    def load_state(self, state: StateT) -> None: ...

    async def save_state_json(self) -> Mapping[str, Any]:
        return self.save_state().model_dump(mode="json")

    async def load_state_json(self, state: Mapping[str, Any]) -> None:
        self.load_state(self._state_type.model_validate(state))
