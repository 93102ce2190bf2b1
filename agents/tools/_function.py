from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from greenroom.runtime import CancellationToken, RetryPolicy, call_function
from greenroom.state import Limit
from greenroom.state._internal import StepOptions, as_step

from .._requirements import Import
from ..models import ParametersSchema
from ._approval import NeedsApproval
from ._base import BaseTool
from ._result_text import drained
from ._schema import bind_arguments, unwrap
from ._signatures import signature_of


class FunctionTool(BaseTool[BaseModel, Any]):
    """A function as a tool. Its annotations are the schema; one that is not async runs in a thread.

    A parameter named `cancellation_token` receives the run's token. `global_imports` is only kept in
    a config: a dump finds the imports that the function's source needs. `retry`, `timeout`, `key`,
    `reconcile` and `limit` are those of a `step`.

    The model reads a result whole: an array as a list, a data frame as CSV, and a generator's first 10,000
    items, with a mark if there are more.

    A name that is not ASCII goes to the model's server under an ASCII alias. The model sees neither
    `cancellation_token` nor the arguments that a `functools.partial` has bound.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        description: str,
        name: str | None = None,
        global_imports: Sequence[Import] = (),
        strict: bool = False,
        *,
        needs_approval: NeedsApproval = False,
        approval_timeout: float | timedelta | None = None,
        at_most_once: bool = False,
        retry: RetryPolicy | None = None,
        timeout: float | timedelta | None = None,
        key: Callable[..., str] | None = None,
        reconcile: Callable[[str], Any] | None = None,
        limit: Limit | None = None,
    ) -> None:
        name = name or getattr(unwrap(func), "__name__", type(func).__name__)
        signature = self.__signature = signature_of(name, func)
        super().__init__(signature.arguments, signature.returns, name, description, strict)
        self._func, self._global_imports = func, global_imports
        self.needs_approval, self.at_most_once, self.__function = needs_approval, at_most_once, func
        if (retry, timeout, key, reconcile, limit) != (None,) * 5:
            options = StepOptions(retry, timeout, key, reconcile, at_most_once, limit)
            # The tool is then a workflow around that step, which settles its own outcome.
            self.__function, self.at_most_once = as_step(func, name, options, is_tool=True), False
        self.approval_timeout = approval_timeout

    def _greenroom_parameters(self) -> ParametersSchema:
        if self._args_type is not self.__signature.arguments:  # a subclass has replaced it
            return super()._greenroom_parameters()
        schemas = self.__signature.schemas
        if self._strict not in schemas:
            schemas[self._strict] = to_json(super()._greenroom_parameters())
        copy: ParametersSchema = from_json(schemas[self._strict])
        return copy

    def _greenroom_functions(self) -> list[Any]:
        return [*super()._greenroom_functions(), self.__function]

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> Any:
        with cancellation_token.scope():
            return await drained(
                await call_function(bind_arguments(self.__function, args, cancellation_token))
            )


def as_tool(tool: BaseTool[Any, Any] | Callable[..., Any]) -> BaseTool[Any, Any]:
    if isinstance(tool, BaseTool):
        return tool
    if not callable(tool):
        raise ValueError(f"Unsupported tool type: {type(tool)}")
    return FunctionTool(tool, unwrap(tool).__doc__ or "")
