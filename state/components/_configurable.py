"""What dumping and loading need of a component."""

import inspect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from pydantic import BaseModel

from ._model import ComponentType
from ._trust import is_trusted, need_trust


class _Call(tuple[Any, ...]):
    """A constructor's arguments, with the keywords last. They may hold a key, so they do not print."""

    __slots__ = ()
    __repr__ = object.__repr__


class Configurable:
    """Remembers its constructor's arguments, which are its config unless the class writes `_to_config`."""

    component_type: ClassVar[ComponentType | None] = None
    component_version: ClassVar[int] = 1
    component_provider_override: ClassVar[str | None] = None
    component_description: ClassVar[str | None] = None
    component_label: ClassVar[str | None] = None

    component_attributes: ClassVar[Sequence[str | tuple[str, str]]] = ()
    """The attributes that hold settings which may change. A pair is a setting and its attribute."""

    component_risk: ClassVar[str | None] = None
    """What makes it unsafe to build from a stranger's config, as in "runs code"."""

    _component_call = _Call([{}])

    if not TYPE_CHECKING:  # or a checker would take this for the constructor's signature

        def __new__(cls, *args, **kwargs):
            if (args or kwargs) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes no arguments")
            # Checked here, so that it holds for what another constructor builds, too.
            if is_trusted.get() is False:
                for kind in (cls, *map(type, args), *map(type, kwargs.values())):
                    if risk := getattr(kind, "component_risk", None):
                        need_trust(f"{kind.__name__} {risk}")
            self = super().__new__(cls)
            if (args or kwargs) and not writes_own_config(cls):
                call = *map(_kept, args), {name: _kept(each) for name, each in kwargs.items()}
                object.__setattr__(self, "_component_call", _Call(call))
            return self

    def _to_config(self) -> BaseModel:
        raise NotImplementedError


class Loadable:
    """Marks the classes that a config may build."""


def can_be_named(cls: type) -> TypeGuard[type[Configurable]]:
    bases = getattr(cls, "__mro__", ())
    return Configurable in bases and Loadable in bases and not inspect.isabstract(cls)


def writes_own_config(cls: type[Configurable]) -> bool:
    return cls._to_config is not Configurable._to_config


class SpentIterator:
    """Stands for an argument that the constructor used up, and that could not be copied or pickled."""


def _kept(value: Any) -> Any:
    if type(value) in (list, dict, set):
        return value.copy()  # the caller may reuse it
    return SpentIterator() if hasattr(value, "__next__") and isinstance(value, Iterator) else value
