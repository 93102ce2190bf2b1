"""The message and reply types that a handler's annotations name."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import FrameType, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict


class Signature:
    """Of a function `(self, message, ctx)`. `object` among its types stands for any type."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        function = inspect.unwrap(function)
        self.name = getattr(function, "__qualname__", repr(function))
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        if len(parameters) < 3 or parameters[1].annotation is signature.empty:
            raise TypeError(f"The handler {self.name} must take (self, message: SomeType, ctx)")
        reply = Any if signature.return_annotation is signature.empty else signature.return_annotation
        self._annotations = {"message": parameters[1].annotation, "return": reply}
        self._globals = getattr(function, "__globals__", {})
        self._locals = enclosing_locals(self.name)
        with suppress(TypeError):  # it may name a class that is defined further down
            _ = self.types

    @cached_property
    def types(self) -> tuple[tuple[type, ...], tuple[type, ...]]:
        """The classes that it takes, and those that it returns."""
        annotated = SimpleNamespace(__annotations__=self._annotations)
        try:
            hints = get_type_hints(annotated, self._globals, self._locals)
        except NameError as error:
            raise TypeError(f"Cannot resolve the annotations of the handler {self.name}: {error}") from error
        types = _classes(hints["message"]), _classes(hints["return"])
        self._locals = {}
        return types


def enclosing_locals(qualname: str) -> dict[str, Any]:
    """The names in the functions and classes around a definition, which string annotations may use."""
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if qualname.startswith(f"{frame.f_code.co_qualname}."):
            names = {**frame.f_locals, **names}
    return names


def _classes(hint: Any) -> tuple[type, ...]:
    origin = get_origin(hint)
    if origin is Union or origin is UnionType:
        return tuple(cls for member in get_args(hint) for cls in _classes(member))
    if origin is Literal:
        return tuple(type(value) for value in get_args(hint))
    if hint is None:
        return (NoneType,)
    if is_typeddict(hint):
        return (dict,)
    if isinstance(hint, TypeVar):
        return _classes(hint.__bound__ or Any)
    if isinstance(cls := origin or hint, type) and cls is not Any and not getattr(cls, "_is_protocol", False):
        return (cls,)
    for alias in ("__supertype__", "__value__"):  # NewType, and the `type` statement
        if hasattr(hint, alias):
            return _classes(getattr(hint, alias))
    return (object,)
