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
        """Every setting as JSON data, with secrets masked, or a `ConfigError` that names what has none.

        Each argument of the constructor is written in one of these forms:

        - Another component is its config, with a `shared` number if it is used in several places.
        - Plain data, a path, a pydantic model or a dataclass is JSON.
        - A function that needs nothing but imports is `{"source_code": "..."}`.
        - Any other function at the top of a module is `{"function": "module.name"}`.
        - A class is `{"class": "module.Name"}`. A load also takes `{"json_schema": {...}}`.

        A secret is any `SecretStr`, every value of an `env`, and settings, headers and query parameters with
        names such as `api_key`, `password` or `cookie`. A URL or an `args` list that holds a secret is
        refused.
        """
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

        It refuses an unknown field below the top level, a wrong type, a newer `version` or
        `component_version`, and more than 100 levels or a million values.

        A trusted load takes the values of an `env` from the environment. A model client gets the
        environment's key for an address in the config in only two cases:

        - The environment names the same address, in `OPENAI_BASE_URL`, `AZURE_OPENAI_ENDPOINT`,
          `ANTHROPIC_BASE_URL` or `OLLAMA_HOST`. If that variable is not set, the provider's own address
          counts.
        - The load is trusted, and the client's config has no masked secret.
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
