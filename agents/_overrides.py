"""Lets a base class record its subclasses' methods, with no code of theirs."""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any

Method = Callable[..., Any]


def wrap_overrides(cls: type, **wrappers: Callable[[Method], Method]) -> None:
    """Wrap each named method that `cls` implements, itself or through a mixin, unless it is wrapped."""
    for name, wrap in wrappers.items():
        method = getattr_static(cls, name, None)
        if not callable(method) or isinstance(method, staticmethod):
            continue
        # By identity, since `functools.wraps` copies the mark to whatever decorates a wrapped method.
        is_wrapped = getattr(method, "_greenroom_wrapper", None) is method
        if not is_wrapped and not getattr(method, "__isabstractmethod__", False):
            wrapper = wrap(method)
            vars(wrapper)["_greenroom_wrapper"] = wrapper
            setattr(cls, name, wrapper)
