"""From a component to its config."""

import inspect
from typing import Any

from ._configurable import Configurable, writes_own_config
from ._model import ComponentModel, ConfigError
from ._names import provider_of
from ._secrets import MASK, Unmasker, keep_secrets, mask
from ._signature import Constructor
from ._values import write


def dump(component: Configurable) -> ComponentModel:
    try:
        data = mask(_Writer().write(component))
    except RecursionError:
        raise ConfigError("the component holds itself, or is nested too deeply") from None
    Unmasker().copy(data)  # what is past a load's limits is refused now
    return ComponentModel(**data)


class _Writer:
    def __init__(self) -> None:
        self._written: dict[int, dict[str, Any]] = {}
        self._shared = 0

    def write(self, component: Configurable) -> dict[str, Any]:
        if data := self._written.get(id(component)):
            if "shared" not in data:
                data["shared"] = self._shared = self._shared + 1
            return data
        cls = type(component)
        provider = provider_of(cls)
        with ConfigError.at("config"):
            config = _own_config(component) if writes_own_config(cls) else self._arguments(component)
        summary = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0]
        data = self._written[id(component)] = ComponentModel(
            provider=provider,
            component_type=component.component_type,
            version=component.component_version,
            component_version=component.component_version,
            description=component.component_description or summary or None,
            label=component.component_label or cls.__name__,
            config={},
        ).model_dump(exclude_none=True) | {"config": config}
        return data

    def _arguments(self, component: Configurable) -> dict[str, Any]:
        constructor, config = Constructor(type(component)), {}
        for name, value in constructor.settings(component).items():
            with ConfigError.at(name):
                config[name] = write(value, constructor.hint(name), self.write)
        if getattr(component, "_component_lost_key", False):
            # Or the next load would take this for a config that never had a key.
            config.setdefault("api_key", MASK)
        return config


def _own_config(component: Configurable) -> dict[str, Any]:
    config = component._to_config()
    # Any other None is a setting, and must be written.
    unset = {name for name, field in type(config).model_fields.items() if field.default is None}
    data = keep_secrets(config.model_dump(mode="json"), config)
    return {name: value for name, value in data.items() if value is not None or name not in unset}
