"""Lets a base class record its subclasses' methods, with no code of theirs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import getattr_static
from typing import Any, TypeVar

from greenroom.runtime._internal import turn_local

Method = Callable[..., Any]
M = TypeVar("M", bound=Method)

_covered: ContextVar[tuple[object, ...]] = turn_local("greenroom.covered", ())


def never_wrapped(method: M) -> M:
    """For a method that records itself, or passes the call on to something that does."""
    vars(method)["_greenroom_wrapper"] = method
    return method


def wrap_overrides(cls: type, **wrappers: Callable[[Method], Method]) -> None:
    """Wrap each named method that `cls` implements, itself or through a mixin, unless it is wrapped."""
    for name, wrap in wrappers.items():
        method = getattr_static(cls, name, None)
        if not callable(method) or isinstance(method, staticmethod):
            continue
        # By identity, since `functools.wraps` copies the mark to whatever decorates a wrapped method.
        is_wrapped = getattr(method, "_greenroom_wrapper", None) is method
        if not is_wrapped and not getattr(method, "__isabstractmethod__", False):
            setattr(cls, name, never_wrapped(wrap(method)))


def is_covered(owner: object) -> bool:
    """Whether a recorded call of the owner's is under way, of which a call through `super()` is a part."""
    return any(each is owner for each in _covered.get())


@contextmanager
def covering(*owners: object, but: object = None) -> Iterator[None]:
    token = _covered.set(tuple(each for each in (*_covered.get(), *owners) if each is not but))
    try:
        yield
    finally:
        _covered.reset(token)
