"""The classes that make something a component."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeGuard, TypeVar, overload

from pydantic import BaseModel

from ._model import ComponentModel, ComponentType
from ._trust import is_trusted, need_trust

ConfigT = TypeVar("ConfigT", bound=BaseModel)
T = TypeVar("T")


class _Call(tuple[list[Any], dict[str, Any]]):
    """A constructor's arguments. They may hold a key, so they do not print."""

    __slots__ = ()
    __repr__ = object.__repr__


class ComponentToConfig:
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

    _component_call: _Call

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
            if not writes_own_config(cls):
                call = [_kept(each) for each in args], {name: _kept(each) for name, each in kwargs.items()}
                object.__setattr__(self, "_component_call", _Call(call))
            return self

    def _to_config(self) -> BaseModel:
        raise NotImplementedError

    def dump_component(self) -> ComponentModel:
        """Every setting as JSON data, with secrets masked, or a `ConfigError` that names what has none."""
        from ._dump import dump

        return dump(self)


class ComponentLoader:
    @overload
    @classmethod
    def load_component(
        cls, model: ComponentModel | Mapping[str, Any], expected: None = None, *, trusted: bool = False
    ) -> Self: ...

    @overload
    @classmethod
    def load_component(
        cls, model: ComponentModel | Mapping[str, Any], expected: type[T], *, trusted: bool = False
    ) -> T: ...

    @classmethod
    def load_component(
        cls, model: ComponentModel | Mapping[str, Any], expected: type | None = None, *, trusted: bool = False
    ) -> Any:
        """Build what a config describes, which must be an instance of `expected`, or else of this class.

        Only a `trusted` config may hold code, import a module, or build something that has a
        `component_risk`. A `ConfigError` names the field at fault.
        """
        from ._load import load

        return load(model, expected or cls, trusted)


class ComponentBase(ComponentToConfig, ComponentLoader, Generic[ConfigT]):
    """The base of an interface whose implementations can be dumped and loaded."""


class ComponentFromConfig(Generic[ConfigT]):
    @classmethod
    def _from_config(cls, config: ConfigT) -> Self:
        raise NotImplementedError(f"{cls.__name__} writes _to_config, and needs a _from_config too")

    @classmethod
    def _from_config_past_version(cls, config: dict[str, Any], version: int) -> Self:
        raise NotImplementedError(f"{cls.__name__} has no _from_config_past_version for version {version}")


class ComponentSchemaType(Generic[ConfigT]):
    component_config_schema: type[ConfigT]


class Component(ComponentFromConfig[ConfigT], ComponentSchemaType[ConfigT]):
    """For a config of your own design: write `component_config_schema`, `_to_config` and `_from_config`."""


def is_component_class(cls: type) -> TypeGuard[type[ComponentBase[Any]]]:
    """Whether a config can name the class."""
    bases = getattr(cls, "__mro__", ())
    return ComponentToConfig in bases and ComponentLoader in bases and not inspect.isabstract(cls)


def is_component_instance(cls: Any) -> TypeGuard[ComponentBase[Any]]:
    return is_component_class(type(cls))


def writes_own_config(cls: type[ComponentToConfig]) -> bool:
    return cls._to_config is not ComponentToConfig._to_config


class SpentIterator:
    """Stands for an argument that the constructor used up, and that could not be copied or pickled."""


def _kept(value: Any) -> Any:
    if type(value) in (list, dict, set):
        return value.copy()  # the caller may reuse it
    return SpentIterator() if hasattr(value, "__next__") and isinstance(value, Iterator) else value
