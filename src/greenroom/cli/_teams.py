"""Builds the team that a command line names."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from greenroom.agents import ChatAgent, SharedStateError
from greenroom.state import ComponentLoader, StateError, read_file
from greenroom.teams import BaseGroupChat, RoundRobinGroupChat
from greenroom.teams._internal import Upgrade, call_factory, needs_context

from ._exits import TeamCodeError
from ._options import is_config
from ._sources import faults_in


async def load_team(name: str, trusted: bool, context: Mapping[str, Any] | None = None) -> BaseGroupChat:
    """Load `config.json`, or call `module:factory` or `path/to/file.py:factory`, which may be async."""
    return await team_maker(name, trusted)(context)


def load_upgrade(name: str | None) -> Upgrade | None:
    return None if name is None else find_function(name)


async def load_factories(names: list[str]) -> dict[str, Callable[..., Any]]:
    """Each that needs no context is tried, so that one that is broken stops a server from starting."""
    factories = _find_factories(names)
    for name, factory in zip(names, factories.values(), strict=True):
        for _ in range(0 if needs_context(factory) else 2):  # the second call shows what it shares
            await (await _build(name, factory, None)).close()
    return factories


def _find_factories(names: list[str]) -> dict[str, Callable[..., Any]]:
    """The functions that the names lead to, under their own names."""
    sys.path.insert(0, os.getcwd())
    factories, modules = {}, {}
    for name in names:
        where, _, attribute = name.rpartition(":")
        is_file = where.endswith(".py")
        if not attribute.isidentifier() or not (is_file or all(map(str.isidentifier, where.split(".")))):
            raise ValueError(f"A team is module:factory or path/to/file.py:factory, not {name!r}")
        if attribute in factories:
            raise ValueError(f"Two teams would be named {attribute!r}")
        if where not in modules:
            modules[where] = _import_file(Path(where)) if is_file else _import_module(where)
        if not callable(factory := getattr(modules[where], attribute, None)):
            raise ValueError(f"{where} has no function {attribute!r}: name one that returns the team")
        factories[attribute] = factory
    return factories


async def _build(name: str, factory: Callable[..., Any], context: Mapping[str, Any] | None) -> BaseGroupChat:
    with _blaming(name):
        team = await call_factory(factory, context)
    if not isinstance(team, BaseGroupChat):
        raise ValueError(
            f"{name} returned {type(team).__name__}, not a team. "
            "For one agent, return RoundRobinGroupChat([agent], max_turns=1)."
        )
    return team


def _load_config(path: str, trusted: bool) -> BaseGroupChat:
    """An agent's config gives a team of one, which replies once to each task."""
    config = read_file(path)
    if trusted:
        sys.path.insert(0, os.getcwd())  # for the config's own classes and functions
    with faults_in(path):
        if not isinstance(config, dict) or "provider" not in config:
            raise StateError("this is not a component config, which has a top-level 'provider'")
        loaded = ComponentLoader.load_component(config, trusted=trusted)
        if isinstance(loaded, ChatAgent):
            return RoundRobinGroupChat([loaded], max_turns=1)
        if not isinstance(loaded, BaseGroupChat):
            raise StateError(f"expected the config of a team or an agent, found {type(loaded).__name__}")
    return loaded


def _import_module(name: str) -> ModuleType:
    try:
        with _blaming(name):
            return import_module(name)
    except TeamCodeError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}."):
            raise ValueError(f"There is no module {name!r} in this folder or installed") from None
        raise


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ValueError(f"There is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # as for a script, so that it finds its neighbours
    name = f"_{path.stem}_team" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    with _blaming(str(path)):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except SharedStateError as error:
        raise TeamCodeError(f"{name}: {error}") from None
    except (Exception, SystemExit) as error:
        raise TeamCodeError(f"{name} raised {type(error).__name__}: {error}") from error


TeamMaker = Callable[[Any], Awaitable[BaseGroupChat]]


def team_maker(name: str, trusted: bool) -> TeamMaker:
    """For many teams, each of a conversation's context. The module is imported once."""
    factory = None if is_config(name) else find_function(name)

    async def make(context: Any) -> BaseGroupChat:
        if factory is None:
            return _load_config(name, trusted)
        return await _build(name, factory, context)

    return make


def find_function(name: str) -> Callable[..., Any]:
    [function] = _find_factories([name]).values()
    return function


def actors_of(name: str) -> Callable[[Any], Awaitable[None]]:
    """A function that registers actors, as the `actors` of `create_app` does."""
    function = find_function(name)

    async def register(runtime: Any) -> None:
        with _blaming(name):
            await function(runtime)

    return register
