"""From a config to its component."""

import warnings
from collections.abc import Mapping
from typing import Any

from . import _autogen
from ._configurable import Configurable, can_be_named, writes_own_config
from ._model import ComponentModel, ConfigError
from ._names import find, overrider_of
from ._secrets import Unmasker
from ._signature import Constructor
from ._trust import is_trusted, lost_secret
from ._values import read, validate

# The model clients look for these in the environment.
_FROM_ENVIRONMENT = ("api_key", "azure_ad_token")


def load(model: ComponentModel | Mapping[str, Any], expected: type, trusted: bool) -> Any:
    if not isinstance(model, ComponentModel | Mapping):
        raise ConfigError(f"a config is a ComponentModel or a dict, not {type(model).__name__}")
    # An application may keep fields of its own beside these.
    model = {name: value for name, value in dict(model).items() if name in ComponentModel.model_fields}
    unmasker = Unmasker()
    token = is_trusted.set(trusted is True or bool(is_trusted.get()))
    try:
        with ConfigError.at():
            component = _Reader(unmasker).read(unmasker.copy(model), (expected,))
    except ConfigError as error:
        if error.path in unmasker.absent:
            raise ConfigError("this secret is masked: put its value in the config", *error.path) from None
        raise
    finally:
        is_trusted.reset(token)
    for path in unmasker.absent:
        if path[-1] not in _FROM_ENVIRONMENT:
            warnings.warn(str(ConfigError("this secret is masked, so it is left out", *path)), stacklevel=3)
    return component


class _Reader:
    def __init__(self, unmasker: Unmasker) -> None:
        self._unmasker = unmasker
        # A load inside `_from_config` is given a config whose masks are gone already.
        self._lost_already = lost_secret.get()
        self._shared: list[tuple[ComponentModel, Any]] = []

    def read(self, data: dict[str, Any], expected: tuple[type, ...]) -> Any:
        token = lost_secret.set(self._lost_already or self._unmasker.lost_secret(data))
        try:
            return self._read(data, expected)
        finally:
            lost_secret.reset(token)

    def _read(self, data: dict[str, Any], expected: tuple[type, ...]) -> Any:
        model = ComponentModel.model_validate(data)
        if not overrider_of(model.provider):
            model = _autogen.translate(model)
        with ConfigError.at("provider"):
            cls = _class(model.provider, expected)
        if model.shared is None:
            return self._build(cls, model)
        for earlier, component in self._shared:
            if earlier == model:
                return component
        component = self._build(cls, model)
        self._shared.append((model, component))
        return component

    def _build(self, cls: Any, model: ComponentModel) -> Any:
        current = cls.component_version
        version = model.component_version or model.version or current
        if (newest := max(version, model.version or 0)) > current:
            raise ConfigError(f"{newest} is newer than version {current} of {cls.__name__}", "version")
        with ConfigError.at("config"):
            try:
                if version < current:
                    if not hasattr(cls, "_from_config_past_version"):
                        raise ConfigError(f"{cls.__name__} cannot read version {version}")
                    return cls._from_config_past_version(model.config, version)
                if writes_own_config(cls):
                    return cls._from_config(validate(model.config, cls.component_config_schema))
            except NotImplementedError as error:
                raise ConfigError(str(error)) from error
            return self._call(Constructor(cls), model.config)

    def _call(self, constructor: Constructor, config: dict[str, Any]) -> Any:
        settings = {}
        for name, data in config.items():
            with ConfigError.at(name):
                settings[name] = read(data, constructor.hint(name), self.read)
        component = constructor.build(settings)
        if lost_secret.get() and constructor.names("api_key"):
            object.__setattr__(component, "_component_lost_key", True)
        return component


def _class(provider: str, expected: tuple[type, ...]) -> type[Configurable]:
    cls = overrider_of(provider) or find(provider)
    if not (isinstance(cls, type) and can_be_named(cls)):
        raise ConfigError(f"{provider!r} is not a component class that can be built")
    if not any(each in cls.__mro__ for each in expected):
        raise ConfigError(f"expected {' or '.join(each.__name__ for each in expected)}, found {cls.__name__}")
    return cls
