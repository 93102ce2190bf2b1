"""What the surfers share: their options, and tools that move one viewer from place to place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypedDict, TypeVar

import anyio
from pydantic import BaseModel

from greenroom.runtime import CancellationToken
from greenroom.state import ConversationError, Snapshot

from .._handoff import Handoff
from ..context import ChatCompletionContext
from ..memory import Memory
from ..tools import FunctionTool, StaticWorkbench, ToolError

PlaceT = TypeVar("PlaceT", bound=BaseModel)


class LoopOptions(TypedDict, total=False):
    """The settings of `AssistantAgent` that a surfer passes on."""

    handoffs: Sequence[Handoff | str] | None
    max_tool_iterations: int
    memory: Sequence[Memory] | None
    model_client_stream: bool
    model_context: ChatCompletionContext | None
    reflect_on_tool_use: bool | None


class Viewer(StaticWorkbench, Generic[PlaceT]):
    """A workbench whose whole state is its `place`, which every recorded call carries along.

    So a call that is read back moves the viewer without opening anything. A call that fails is recorded
    with no state, and must leave the place as it was.
    """

    def __init__(self, start: PlaceT, actions: Sequence[Callable[..., Any]]) -> None:
        self.place = self._start = start
        self.queue = anyio.Lock(fast_acquire=True)
        super().__init__([_Action(action, self) for action in actions])

    def move(self, **changes: Any) -> None:
        self.place = self.place.model_copy(update=changes)

    async def reset(self) -> None:
        self.place = self._start

    async def snapshot(self) -> Snapshot:
        return self.place.model_dump(mode="json")

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self.place = self._start.model_validate(state)


@contextmanager
def worded_for_the_model() -> Iterator[None]:
    """A surfer's own refusals, such as "There is no such file", are what the model needs to go on."""
    try:
        yield
    except (ValueError, LookupError, OSError) as error:
        # An error that has a number is the system's, and may name a path outside the surfer's folder.
        if isinstance(error, ConversationError) or getattr(error, "errno", None) is not None:
            raise
        raise ToolError(str(error) or type(error).__name__) from error


class _Action(FunctionTool):
    def __init__(self, action: Callable[..., Any], viewer: Viewer[Any]) -> None:
        super().__init__(action, action.__doc__ or "")
        self._viewer = viewer

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> Any:
        with worded_for_the_model():
            return await super().run(args, cancellation_token)

    async def run_json(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> Any:
        # Each call starts where the last one ended, so calls made together run in the order given.
        async with self._viewer.queue:
            return await super().run_json(args, cancellation_token, call_id)

    def _greenroom_state_holder(self) -> object:
        return self._viewer

    async def save_state_json(self) -> Mapping[str, Any]:
        return await self._viewer.snapshot()

    async def load_state_json(self, state: Mapping[str, Any]) -> None:
        await self._viewer.load_state(state)
