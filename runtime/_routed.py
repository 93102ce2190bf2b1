"""Actors whose handlers are chosen by the type of the message."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar, overload

from ._agent import BaseAgent
from ._context import MessageContext
from ._errors import CantHandleException
from ._signatures import Signature
from ._traffic import note_unhandled
from .serialization._codec import MessageSerializer, msgpack_serializers

HandlerT = TypeVar("HandlerT", bound=Callable[[Any, Any, MessageContext], Awaitable[Any]])
Match = Callable[[Any, MessageContext], bool]


@dataclass(frozen=True, slots=True)
class _Rule:
    signature: Signature
    is_rpc: bool | None  # None takes both requests and publishes
    strict: bool
    match: Match | None


class _Decorator(Protocol):
    @overload
    def __call__(self, func: HandlerT, /) -> HandlerT: ...
    @overload
    def __call__(
        self, *, strict: bool = True, match: Match | None = None
    ) -> Callable[[HandlerT], HandlerT]: ...


def _decorator(is_rpc: bool | None, what: str) -> _Decorator:
    def decorator(func: Any = None, *, strict: bool = True, match: Match | None = None) -> Any:
        def mark(func: Any) -> Any:
            if not inspect.iscoroutinefunction(func) and not hasattr(func, "__wrapped__"):
                raise TypeError(f"The handler {func!r} must be an `async def`")
            func._greenroom_rule = _Rule(Signature(func), is_rpc, strict, match)
            return func

        return mark if func is None else mark(func)

    decorator.__doc__ = f"""Mark a method of a `RoutedAgent` as the handler of {what} of its message's type.

    `match` narrows that further. With `strict`, a reply that the annotation rules out is a ValueError.
    """
    return decorator


message_handler = _decorator(None, "requests and publishes")
rpc = _decorator(True, "requests")
event = _decorator(False, "publishes")

_Route = tuple[Callable[[Any, Any, MessageContext], Awaitable[Any]], _Rule, tuple[type, ...]]


class _Routes:
    """A class's handlers by message type, each list in the alphabetical order of their names."""

    def __init__(self, cls: type) -> None:
        self.by_type: dict[type, list[_Route]] = {}
        named: list[type] = []
        for name in dir(cls):
            handler = inspect.getattr_static(cls, name, None)
            if isinstance(rule := getattr(handler, "_greenroom_rule", None), _Rule):
                takes, returns = rule.signature.types
                named += takes + returns
                for message_type in takes:
                    self.by_type.setdefault(message_type, []).append((handler, rule, returns))
        self.for_any_type = self.by_type.pop(object, [])
        for routes in self.by_type.values():
            routes += self.for_any_type
        self.serializers = msgpack_serializers(*dict.fromkeys(named))


class RoutedAgent(BaseAgent):
    """Gives each message to the first handler that is annotated with exactly its type, and matches it.

    To split one class between handlers, give each a `match=lambda message, ctx: ...`. They are tried in the
    alphabetical order of their names.
    """

    _class_routes: ClassVar[_Routes | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._class_routes = None

    @classmethod
    def _find_routes(cls) -> _Routes:
        # Not at class creation: an annotation may name a class that is defined later.
        if cls._class_routes is None:
            cls._class_routes = _Routes(cls)
        return cls._class_routes

    @classmethod
    def _message_serializers(cls) -> Sequence[MessageSerializer[Any]]:
        return cls._find_routes().serializers

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> Any:
        routes = type(self)._class_routes or self._find_routes()
        for handler, rule, returns in routes.by_type.get(type(message), routes.for_any_type):
            is_its_kind = rule.is_rpc is None or rule.is_rpc == ctx.is_rpc
            if is_its_kind and (rule.match is None or rule.match(message, ctx)):
                reply = await handler(self, message, ctx)
                if not isinstance(reply, returns) and rule.strict:
                    expected = " | ".join(cls.__name__ for cls in returns)
                    raise ValueError(f"{rule.signature.name} returned {type(reply).__name__}, not {expected}")
                return reply
        return await self.on_unhandled_message(message, ctx)

    async def on_unhandled_message(self, message: Any, ctx: MessageContext) -> Any:
        """Called when no handler takes a message. By default that is reported, and a request gets None.

        A durable actor raises instead, or the request would get a receipt as though it had been handled.
        """
        note_unhandled(self, message, ctx)
        if ctx.is_rpc and self.durable:
            raise CantHandleException(f"{self.id} has no handler that takes this {type(message).__name__}")
