"""`@handler` and `@query`, and the calls that a reference makes of them."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from greenroom.runtime import AgentId
from greenroom.runtime._internal import enclosing_locals

from ..steps._ask import seconds
from ._queries import reads_only_state
from ._types import Parameters

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import Calls

    from ._actor import Actor

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class MethodCall:
    """The message that a call of a handler is. Its name and fields are stored with mail."""

    method: str
    arguments: dict[str, Any]

    @property
    def _method_name(self) -> str:
        """The engine notes this in a receipt."""
        return self.method


class Call(Generic[R]):
    """A message that has been stored. Its `id` finds it again, in any process."""

    def __init__(self, calls: Calls, actor: AgentId, id: str) -> None:
        calls.letter_of(actor, id)
        self._calls, self._actor, self.id = calls, actor, id

    async def result(self) -> R:
        """Wait for what the handler returns or raises. Giving up this wait does not cancel the call."""
        reply: R = await self._calls.result(self._actor, self.id)
        return reply

    async def cancel(self) -> None:
        """Have it raise `Cancelled`. One that has not begun never does, and one that has ended stays so."""
        await self._calls.cancel_call(self._actor, self.id)

    def __repr__(self) -> str:
        return f"Call({self._actor}, {self.id!r})"


class Method:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"{function.__qualname__} must be an `async def`")
        self.function, self.name, self.__doc__ = function, function.__name__, function.__doc__
        self._names = enclosing_locals(function.__qualname__)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @cached_property
    def parameters(self) -> Parameters:
        """Not read as the class is made, since an annotation may name a class that comes later."""
        parameters, self._names = Parameters(self.function, self._names), {}
        return parameters


class BoundHandler(Generic[P, R]):
    """A handler of one actor."""

    def __init__(
        self, method: Method, actor: Actor[Any], message_id: str | None = None, after: float = 0
    ) -> None:
        self._method, self.__self__, self._message_id, self._after = method, actor, message_id, after

    async def __call__(self, *args: P.args, **keywords: P.kwargs) -> R:
        """Wait for the reply. On `self` it is a plain call."""
        actor = self.__self__
        if self._after:
            reply = await (await self.send(*args, **keywords)).result()
        elif actor._is_ref or self._message_id is not None:
            reply = await actor.runtime.send_message(
                self._message(args, keywords), actor.id, sender=actor._caller, message_id=self._message_id
            )
        else:
            reply = await self._method.function(actor, *args, **keywords)
        return reply

    async def send(self, *args: P.args, **keywords: P.kwargs) -> Call[R]:
        """Return once the message is stored."""
        actor, message = self.__self__, self._message(args, keywords)
        sender = actor._caller if actor._is_ref else actor.id
        return self.attach(await actor._calls.send(message, actor.id, sender, self._message_id, self._after))

    def attach(self, id: str) -> Call[R]:
        """The call that has this id, within the retention time of its end."""
        return Call(self.__self__._calls, self.__self__.id, id)

    def options(self, *, message_id: str | None = None, after: float | timedelta | None = None) -> Self:
        """The same handler, with an id that makes a retry safe, or a delay."""
        if not isinstance(message_id, str | None):
            raise TypeError(f"A message_id is text, not {message_id!r}")
        delay = self._after if after is None else seconds(after, "after") or 0
        return type(self)(
            self._method, self.__self__, self._message_id if message_id is None else message_id, delay
        )

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """So that it can be a tool, with its method's name, text and signature."""
        return self._method.function.__get__(self.__self__)  # type: ignore[no-any-return]

    def _message(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> MethodCall:
        return MethodCall(self._method.name, self._method.parameters.checked(args, keywords))


class handler(Method, Generic[P, R]):
    """Mark a method of an `Actor` as one that others can call, through a reference."""

    def __init__(self, function: Callable[Concatenate[Any, P], Awaitable[R]]) -> None:
        super().__init__(function)

    @overload
    def __get__(self, actor: None, owner: type) -> Self: ...
    @overload
    def __get__(self, actor: object, owner: type | None = None) -> BoundHandler[P, R]: ...
    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        return self if actor is None else BoundHandler(self, actor)


class query(Method, Generic[P, R]):
    """Mark a method of an `Actor` that only reads. A reference answers it at once, from what is committed."""

    def __init__(self, function: Callable[Concatenate[Any, P], Awaitable[R]]) -> None:
        super().__init__(function)

    @cached_property
    def reads_only_state(self) -> bool:
        return reads_only_state(self.function)

    @overload
    def __get__(self, actor: None, owner: type) -> Self: ...
    @overload
    def __get__(self, actor: object, owner: type | None = None) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        if actor is None:
            return self
        if not actor._is_ref:
            return self.function.__get__(actor)

        @wraps(self.function.__get__(actor))
        async def ask(*args: Any, **keywords: Any) -> Any:
            return await actor._query(self, self.parameters.checked(args, keywords))

        return ask
