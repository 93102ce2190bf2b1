"""Fitting a saved state to a team that has changed since."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from inspect import isawaitable
from typing import Any

from greenroom.agents.messages import BaseChatMessage
from greenroom.state import StateError, TeamParts, thaw
from greenroom.state._internal import load_snapshot

from .._message_types import MessageTypes
from .._team import BaseGroupChat, actors_of

Upgrade = Callable[[dict[str, Any]], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
"""Takes a `TeamState` that today's team can't load, and gives one that it can."""


async def load_into(team: BaseGroupChat, state: Mapping[str, Any], upgrade: Upgrade | None = None) -> bool:
    """Load `state` into a new team. True if it first had to be changed."""
    try:
        await load_snapshot(team, state)
        return False
    except StateError:
        fresh, types = await team.save_state(), actors_of(team).message_types
    try:
        await team.load_state(_joined(thaw(state), fresh, types))
    except StateError:
        if upgrade is None:
            raise
        await team.load_state(_joined(await _upgraded(upgrade, thaw(state)), fresh, types))
    return True


async def _upgraded(upgrade: Upgrade, state: dict[str, Any]) -> Any:
    try:
        result = upgrade(state)
        result = await result if isawaitable(result) else result
    except Exception as error:
        raise StateError(f"the upgrade function raised {type(error).__name__}: {error}") from error
    if not isinstance(result, Mapping):
        raise StateError(f"the upgrade function must return the state, not {type(result).__name__}")
    return dict(result)


def _joined(saved: Any, fresh: Any, types: MessageTypes) -> Any:
    """`saved`, with the members that only `fresh` has, in the team and in any team within it."""
    if not (isinstance(saved, dict) and isinstance(fresh, dict)):
        return saved
    if not saved.get("type") == fresh.get("type") == "TeamState":
        return {key: _joined(value, fresh.get(key), types) for key, value in saved.items()}
    old, new = TeamParts.split(saved), TeamParts.split(fresh)
    members = {
        name: _joined(state, new.participants.get(name), types) for name, state in old.participants.items()
    }
    manager = old.read_manager()
    if newcomers := [name for name in new.participants if name not in members]:
        with StateError.at("message_thread"):
            heard = [
                each.dump()
                for each in types.load(manager["message_thread"])
                if isinstance(each, BaseChatMessage)
            ]
        members |= {name: {**new.participants[name], "message_buffer": heard} for name in newcomers}
        due = list(old.participants)[manager.get("next_speaker_index", len(members)) :][:1]
        if due and due[0] in new.participants:  # a newcomer ahead of it must not shift whose turn it is
            manager["next_speaker_index"] = list(new.participants).index(due[0])
    return replace(old, manager=manager, participants=members).by_id()
