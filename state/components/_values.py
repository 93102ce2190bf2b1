"""One setting as JSON data and back, led by its annotation."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_args, get_origin

from pydantic import PydanticUserError, SecretStr, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from typing_extensions import is_protocol, is_typeddict

from ._code import read_class, read_function, write_class, write_function
from ._configurable import Configurable, Loadable
from ._model import ConfigError
from ._secrets import MASK, Masked, keep_secrets
from ._signature import Unknown, members
from ._trust import need_trust

_SCALARS = (str, int, float, bool, type(None))


class _Options:
    """What an annotation allows."""

    def __init__(self, hint: Any) -> None:
        self.components: list[type] = []
        self.classes: list[type] = []
        self.functions = self.any_scalar = False
        self.items: Any = None
        self.entries: tuple[Any, Any] | None = None
        self.leaves: list[Any] = []
        for member in members(hint):
            self._add(member, get_origin(member) or member, get_args(member))

    def _add(self, member: Any, origin: Any, args: tuple[Any, ...]) -> None:
        if member is Any or member is Unknown:
            self.any_scalar, self.items, self.entries = True, member, (Any, member)
        if origin in (list, Sequence, Collection, Iterable):
            self.items = args[0] if args else Unknown
        elif origin in (dict, Mapping) or is_typeddict(member):
            self.entries = (args[0], args[1]) if args else (Any, Any)
        elif origin is type:
            self.classes += [object if each is Any else each for each in members(args[0] if args else Any)]
        elif origin is Callable:
            self.functions = True
        elif member is Unknown or is_protocol(origin):
            self.components, self.functions = [Loadable], True
        elif isinstance(origin, type) and issubclass(origin, Configurable):
            self.components.append(origin)
        elif member is not Any:
            self.leaves.append(member)


def write(value: Any, hint: Any, write_component: Callable[[Any], Any]) -> Any:
    """Raises ConfigError unless `read` would give the value back."""
    options = _Options(hint)

    def write_at(place: str | int, item: Any, hint: Any) -> Any:
        with ConfigError.at(place):
            return write(item, hint, write_component)

    if isinstance(value, SecretStr):
        return Masked(value.get_secret_value())
    if isinstance(value, Configurable) and isinstance(value, tuple(options.components)):
        return write_component(value)
    if isinstance(value, type) and options.classes:
        return write_class(value)
    if options.items and isinstance(value, list | tuple):
        return [write_at(index, item, options.items) for index, item in enumerate(value)]
    if options.entries and isinstance(value, Mapping):
        key_hint, item_hint = options.entries
        return {_write_key(key, key_hint): write_at(str(key), item, item_hint) for key, item in value.items()}
    if isinstance(value, os.PathLike) and str in options.leaves:
        return os.fspath(value)
    if callable(value) and options.functions:
        return write_function(value)
    if isinstance(value, str) and value == MASK:
        raise ConfigError("this would load as a masked secret")
    with suppress(TypeError, ValueError):
        data = to_jsonable_python(value, by_alias=True)
        # A model that holds a secret cannot come back equal.
        masked = f'"{MASK}"' in json.dumps(data, allow_nan=False)
        loaded = _read_leaf(data, options)
        if loaded == value or (masked and type(loaded) is type(value)):
            return keep_secrets(data, value)
    raise ConfigError(f"this {type(value).__name__} cannot be written in a config and loaded back the same")


def _write_key(key: Any, hint: Any) -> str:
    if isinstance(key, str) or (type(key) is int and hint in (str, int)):
        return str(to_jsonable_python(key))
    raise ConfigError(f"the key {key!r} cannot be written in a config, where keys are text")


def read(data: Any, hint: Any, read_component: Callable[[Any, tuple[type, ...]], Any]) -> Any:
    options = _Options(hint)

    def read_at(place: str | int, item: Any, hint: Any) -> Any:
        with ConfigError.at(place):
            return read(item, hint, read_component)

    if isinstance(data, list) and options.items:
        return [read_at(index, item, options.items) for index, item in enumerate(data)]
    if isinstance(data, dict):
        if options.functions and data.keys() in ({"source_code"}, {"function"}):
            return read_function(data)
        if options.classes and data.keys() in ({"class"}, {"class", "of"}, {"json_schema"}):
            if object in options.classes:
                need_trust("this would let the config call any class")
            return read_class(data, tuple(options.classes))
        if options.components and (not options.entries or {"provider", "config"} <= data.keys()):
            return read_component(data, tuple(options.components))
        if options.entries:
            key_hint, item_hint = options.entries
            return {read_at(key, key, key_hint): read_at(key, item, item_hint) for key, item in data.items()}
    if not isinstance(data, (*_SCALARS, list, dict)):
        return data  # an object that the caller put in the config
    return _read_leaf(data, options)


def _read_leaf(data: Any, options: _Options) -> Any:
    kind = type(data)
    if kind in options.leaves or (kind is int and float in options.leaves):
        return data
    if options.any_scalar and kind in _SCALARS:
        return data
    faults = []
    for leaf in options.leaves:
        with suppress(PydanticUserError):  # a class that has no form as data
            try:
                return validate(data, leaf)
            except ValidationError as error:
                faults.append(error)
    # A fault inside a model says more than a list of what else was allowed.
    if inner := [fault for fault in faults if fault.errors()[0]["loc"]]:
        raise min(inner, key=ValidationError.error_count)
    expected = [f"the config of a {each.__name__}" for each in options.components]
    expected += ["a list"] * bool(options.items) + ["an object"] * bool(options.entries)
    expected += ["a function"] * options.functions + ["a class"] * bool(options.classes)
    expected += [each.__name__ if isinstance(each, type) else str(each) for each in options.leaves]
    raise ConfigError(f"expected {' or '.join(expected)}, found {kind.__name__}".replace("NoneType", "null"))


def validate(data: Any, kind: Any) -> Any:
    """An unknown field is a fault, unless the model says what to do with one."""
    extra = None if "extra" in getattr(kind, "model_config", ()) else "forbid"
    return _adapter(kind).validate_python(data, extra=extra, by_name=True)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
