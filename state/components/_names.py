"""The names by which a config refers to classes and functions."""

import inspect
import sys
from collections.abc import Iterator
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from ._configurable import Configurable, can_be_named
from ._model import ConfigError
from ._trust import need_trust

# Named, not imported: they are in the layers above this one.
_MODULES = [
    f"greenroom.{name}"
    for name in (
        *("agents", "agents.messages", "agents.models", "agents.context", "agents.tools", "agents.memory"),
        *("teams", "teams.conditions", "runtime", "state"),
        *("agents.executors", "agents.tools.mcp", "agents.surfers"),
    )
]


def built_in(name: str) -> str | None:
    """The full name of one of the library's public names."""
    return next((f"{each}.{name}" for each in _MODULES if name in import_module(each).__all__), None)


def name_of(value: Any) -> str | None:
    """A name under which `find` gives this very class or function, if there is one."""
    name = getattr(value, "__qualname__", "")
    module = getattr(value, "__module__", None) or ""
    full = built_in(name) if module.startswith("greenroom.") else f"{module}.{name}"
    return full if full and _already_defined(full) is value else None


def find(name: str) -> Any:
    if (found := _already_defined(name)) is not None:
        return found
    if name.startswith("greenroom."):
        meant = built_in(name.rpartition(".")[2])
        raise ConfigError(f"greenroom has no {name!r}" + (f". Did you mean {meant!r}?" if meant else ""))
    need_trust(f"{name!r} is not defined yet, and importing it would run code: import it first")
    try:
        return resolve_name(name)
    except Exception as error:
        raise ConfigError(f"{name!r} cannot be imported: {type(error).__name__}: {error}") from error


def provider_of(cls: type[Configurable]) -> str:
    # An override is not inherited, or a subclass would load as its base.
    if provider := vars(cls).get("component_provider_override") or name_of(cls):
        return str(provider)
    raise ConfigError(
        f"a config cannot name {cls.__qualname__}: "
        "define it at the top of a module, or set its component_provider_override"
    )


def overrider_of(provider: str) -> type | None:
    """The newest class whose `component_provider_override` this is, which no module need hold."""
    found = [
        cls
        for cls in _descendants(Configurable)
        if vars(cls).get("component_provider_override") == provider and can_be_named(cls)
    ]
    return found[-1] if found else None


def _descendants(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


def _already_defined(name: str) -> Any:
    """Imports only the library's own modules, and runs nobody else's `__getattr__`."""
    module, _, attribute = name.rpartition(".")
    if name.startswith("greenroom."):
        public = module in _MODULES and attribute in import_module(module).__all__
        return getattr(sys.modules[module], attribute) if public else None
    path = [attribute]
    while module and module not in sys.modules:
        module, _, attribute = module.rpartition(".")
        path.insert(0, attribute)
    found: Any = sys.modules.get(module)
    for attribute in path:
        found = None if found is None else inspect.getattr_static(found, attribute, None)
    # Otherwise another module's imports would lead to the library's private classes.
    private = getattr(found, "__module__", None) or ""
    return None if isinstance(found, type) and private.startswith("greenroom.") else found
