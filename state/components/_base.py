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
    """The base of an interface whose implementations can be dumped and loaded.

    A subclass may set these class attributes:

    - `component_provider_override` is its provider, in place of `module.Class`. It is not inherited.
    - `component_version` is 1 by default. An older config goes to the class method
      `_from_config_past_version(config, version)`.
    - `component_attributes` names the settings that may change after construction, which a dump reads from
      attributes. An entry is a name, or a pair of an argument's name and an attribute's.
    - `component_risk` makes the class need trust, and says why, as in "sends email".
    - `component_type`, `component_label` and `component_description` are written in a dump for readers.
    """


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
    """For a config of your own design: write `component_config_schema`, `_to_config` and `_from_config`.

    The schema is a pydantic model. A load inside `_from_config` has the trust of the load around it.
    """


def is_component_class(cls: type) -> TypeGuard[type[ComponentBase[Any]]]:
    """Whether a config can name the class."""
    return can_be_named(cls)


def is_component_instance(cls: Any) -> TypeGuard[ComponentBase[Any]]:
    return is_component_class(type(cls))
