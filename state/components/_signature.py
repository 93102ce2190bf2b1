"""The settings that a class takes, and their types, read from its constructor."""

import inspect
from collections.abc import Iterator, Mapping
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, Union, Unpack, get_args, get_origin, get_type_hints

from ._configurable import Configurable
from ._model import ConfigError


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return cls


class Unknown(metaclass=_Anything):
    """The type of a parameter that has no annotation, or one that only a type checker imports."""


def members(hint: Any) -> list[Any]:
    """The alternatives of a union, or else the one type."""
    if get_origin(hint) is Annotated:
        return members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [member for each in get_args(hint) for member in members(each)]
    return [Any if hint is object else hint]


class Constructor:
    """Turns a call into settings by name, and back."""

    def __init__(self, cls: type[Configurable]) -> None:
        self._cls = cls
        self._attributes = dict(
            (each, each) if isinstance(each, str) else each for each in cls.component_attributes
        )
        inits = [vars(base)["__init__"] for base in cls.__mro__ if _has_init(base)] or [lambda self: None]
        self._signature = inspect.Signature(list(inspect.signature(inits[0]).parameters.values())[1:])
        self._parameters = self._signature.parameters
        self._hints: dict[str, Any] = {}
        for init in reversed(inits):  # a subclass may pass on its base's arguments with no annotations
            self._hints |= _keywords(init)
        self._names = {name for name in self._parameters if name != self._named(Parameter.VAR_KEYWORD)}
        self._names |= _keywords(inits[0]).keys()
        rest = _hints(inits[0]).get(self._named(Parameter.VAR_KEYWORD))
        self._takes_any = bool(self._named(Parameter.VAR_KEYWORD)) and get_origin(rest) is not Unpack

    def hint(self, name: str) -> Any:
        known = self._names | self._attributes.keys()
        if name not in known and not self._takes_any:
            takes = ", ".join(sorted(known)) or "none"
            raise ConfigError(f"{self._cls.__name__} has no such setting. It takes: {takes}")
        return self._hints.get(name, Unknown)

    def names(self, setting: str) -> bool:
        return setting in self._names

    def settings(self, component: Configurable) -> dict[str, Any]:
        """What the component was given. Defaults are left out."""
        *args, kwargs = component._component_call
        settings = self._signature.bind(*args, **kwargs).arguments
        settings |= settings.pop(self._named(Parameter.VAR_KEYWORD), {})
        for name, attribute in self._attributes.items():
            value = getattr(component, attribute)
            if name in settings or (value or None) != (getattr(self._cls, attribute, None) or None):
                settings[name] = value
        return settings

    def build(self, settings: Mapping[str, Any]) -> Any:
        later = settings.keys() & self._attributes.keys() - self._names
        kwargs = {name: value for name, value in settings.items() if name not in later}
        for name, each in self._parameters.items():
            variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if each.default is each.empty and not variadic and name not in kwargs:
                raise ConfigError(f"{self._cls.__name__} needs this setting", name)
        args = list(self._take_positional(kwargs))
        component = self._cls(*args, **kwargs)
        for name in later:
            setattr(component, self._attributes[name], settings[name])
        return component

    def _take_positional(self, kwargs: dict[str, Any]) -> Iterator[Any]:
        has_rest = self._named(Parameter.VAR_POSITIONAL) in kwargs
        for name, each in self._parameters.items():
            if each.kind is each.VAR_POSITIONAL:
                yield from kwargs.pop(name, ())
            elif each.kind is each.POSITIONAL_ONLY or (has_rest and each.kind is each.POSITIONAL_OR_KEYWORD):
                yield kwargs.pop(name, each.default)

    def _named(self, kind: object) -> str:
        return next((name for name, each in self._parameters.items() if each.kind is kind), "")


def _has_init(cls: type) -> bool:
    init = vars(cls).get("__init__")
    return inspect.isfunction(init) and init.__module__ != "typing"  # a protocol has a placeholder


def _keywords(init: Any) -> dict[str, Any]:
    """The annotated parameters, with `*rest` as a list and `**options: Unpack[...]` spelled out."""
    hints, found = _hints(init), {}
    for name, each in inspect.signature(init).parameters.items():
        if name not in hints:
            continue
        if each.kind is not each.VAR_KEYWORD:
            found[name] = list[hints[name]] if each.kind is each.VAR_POSITIONAL else hints[name]  # type: ignore[valid-type]
        elif get_origin(hints[name]) is Unpack:
            found |= _hints(get_args(hints[name])[0])
    return found


def _hints(owner: Any) -> dict[str, Any]:
    missing: dict[str, Any] = {}
    while True:
        try:
            return get_type_hints(owner, localns=missing)
        except NameError as error:
            if error.name is None or error.name in missing:
                raise
            missing[error.name] = Unknown
