"""What the codec knows of a class: its fields, and how to find it again by name without importing it."""

import dataclasses
import hashlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints
from weakref import WeakValueDictionary

Hints = tuple[type, ...]
"""The enums and record classes that an annotation names, at any depth."""

# What differs between two processes that run the same code: `__main__.Order` and `shop.Order`, or an address.
_INCIDENTAL = re.compile(r"[A-Za-z_<][\w<>]*\.| at 0x\w+")

_found: WeakValueDictionary[str, type] = WeakValueDictionary()


class Field(NamedTuple):
    annotation: Any
    hints: Hints
    default: Any = dataclasses.MISSING
    factory: Callable[[], Any] | None = None

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING and self.factory is None

    def is_default(self, value: Any) -> bool:
        """Only an empty container's factory is called, since any other may draw an id or a number."""
        default = self.factory() if self.factory in (list, dict, set) and self.factory else self.default
        try:
            return type(value) is type(default) and bool(value == default)
        except (TypeError, ValueError):  # as an array raises
            return False


class Layout(NamedTuple):
    """A record class: a dataclass, a pydantic model or a named tuple."""

    fields: Mapping[str, Field]
    shape: str
    """A digest of its fields and their rules. It tells whether a value was stored by the same version."""
    slots: Mapping[str, Any]
    caches: frozenset[str]
    """Attributes that are computed on demand, and so are no part of the value."""
    optional: tuple[tuple[str, Field], ...]
    """The fields that have a default."""
    is_dataclass: bool
    hints: Mapping[str, Hints]
    """For each field."""


def is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_root_model__")


def is_record(cls: type) -> bool:
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    return is_model(cls) or (dataclasses.is_dataclass(cls) and not issubclass(cls, BaseException))


def hints_of(annotation: Any) -> Hints:
    try:
        return _hints_of(annotation)
    except TypeError:  # it can't be hashed, as with a list in `Annotated`
        return _hints_of.__wrapped__(annotation)


@lru_cache(maxsize=4096)
def _hints_of(annotation: Any) -> Hints:
    origin = get_origin(annotation) or annotation
    found = [origin] if isinstance(origin, type) and (issubclass(origin, Enum) or is_record(origin)) else []
    return tuple(dict.fromkeys([*found, *(cls for each in get_args(annotation) for cls in hints_of(each))]))


@lru_cache(maxsize=4096)
def layout_of(cls: Any) -> Layout:
    rules: list[Any] = []
    if is_model(cls):
        cls.model_rebuild(raise_errors=False)
        fields = {name: _model_field(info) for name, info in cls.model_fields.items()}
        validators = cls.__pydantic_decorators__
        rules = [info.metadata for info in cls.model_fields.values()]
        rules += [*validators.field_validators, *validators.model_validators]
    else:
        fields = dict(_declared_fields(cls))
    text = _INCIDENTAL.sub("", repr([[(name, each.annotation) for name, each in fields.items()], rules]))
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    caches = frozenset(name for name, member in members.items() if isinstance(member, cached_property))
    shape = hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
    optional = tuple((name, each) for name, each in fields.items() if not each.is_required)
    is_dataclass = not (is_model(cls) or issubclass(cls, tuple))
    hints = {name: each.hints for name, each in fields.items()}
    return Layout(fields, shape, slots_of(cls), caches, optional, is_dataclass, hints)


def _model_field(info: Any) -> Field:
    factory = None if info.default_factory_takes_validated_data else info.default_factory
    default = dataclasses.MISSING if info.is_required() or info.default_factory else info.default
    return Field(info.annotation, hints_of(info.annotation), default, factory)


def _declared_fields(cls: Any) -> Iterator[tuple[str, Field]]:
    try:
        annotations = get_type_hints(cls, include_extras=True)
    except (NameError, TypeError):  # it names a class that is local to a function, which is found by name
        annotations = {}
    if issubclass(cls, tuple):
        named: Any = cls
        for name in named._fields:
            default = named._field_defaults.get(name, dataclasses.MISSING)
            yield name, Field(annotations.get(name), hints_of(annotations.get(name)), default)
        return
    for each in dataclasses.fields(cls):
        annotation = annotations.get(each.name, each.type)
        factory = None if each.default_factory is dataclasses.MISSING else each.default_factory
        yield each.name, Field(annotation, hints_of(annotation), each.default, factory)


def slots_of(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType}


def attributes_of(value: Any, slots: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)} if slots else {}
    return found | getattr(value, "__dict__", {})


def set_attributes(target: Any, attributes: Mapping[str, Any], slots: Mapping[str, Any]) -> None:
    """Past any property or `__setattr__` of the class."""
    if not slots and type(own := getattr(target, "__dict__", None)) is dict:
        own.update(attributes)
        return
    for name, value in attributes.items():
        with suppress(AttributeError):  # it is read-only
            if name in slots:
                slots[name].__set__(target, value)
            else:
                vars(target)[name] = value


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def short_name(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


def remember(cls: type) -> str:
    """The name of a class, which this process takes to mean this one unless its module has another."""
    name = name_of(cls)
    if _found.get(name) is not cls:
        _found[name] = cls
    return name


def find_class(name: str, is_fit: Callable[[type], bool]) -> Any:
    """The loaded class of this name, or None. One that is local to a function, or has moved, is found too."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    for cls in found, _found.get(name):
        if isinstance(cls, type) and is_fit(cls):
            return cls
    alike = [cls for cls in _all_classes() if cls.__qualname__ == qualname and is_fit(cls)]
    alike = [cls for cls in alike if cls.__module__ == module][-1:] or alike
    if len(alike) != 1 or alike[0].__module__ == "builtins":
        return None
    _found[name] = alike[0]
    return alike[0]


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen: set[int] = set()  # by id, since a metaclass may make its classes unhashable
    for cls in found:
        children: list[type] = type.__subclasses__(cls)
        found += [each for each in children if id(each) not in seen]
        seen.update(map(id, children))
    return found
