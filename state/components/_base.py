"""The classes that make something a component."""

from collections.abc import Mapping
from typing import Any, Generic, Self, TypeGuard, TypeVar, overload

from pydantic import BaseModel

from ._configurable import Configurable, Loadable, can_be_named
from ._model import ComponentModel

ConfigT = TypeVar("ConfigT", bound=BaseModel)
T = TypeVar("T")


class ComponentToConfig(Configurable):
    """Something whose settings can be dumped as a config."""

    def dump_component(self) -> ComponentModel:
        """Every setting as JSON data, with secrets masked, or a `ConfigError` that names what has none."""
        from ._dump import dump

        return dump(self)


class ComponentLoader(Loadable):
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
    return can_be_named(cls)


def is_component_instance(cls: Any) -> TypeGuard[ComponentBase[Any]]:
    return is_component_class(type(cls))
