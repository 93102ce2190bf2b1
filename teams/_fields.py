"""Refuses an agent whose turn changes a field that no `save_state` has. A conversation would lose it."""

from contextlib import suppress
from typing import Any

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import StateEdit, to_data
from greenroom.state import ConversationError, Snapshotted, snapshot_of
from greenroom.state._internal import diff


async def unsaved_fields(agent: Any) -> dict[str, Any] | None:
    """What the fields of a user's agent hold now, if its class leaves `save_state` to a built-in one."""
    kind = type(agent)
    if _is_built_in(kind) or StateEdit.applies_to(agent) or not hasattr(agent, "__dict__"):
        return None
    snapshotter = getattr(kind, "_greenroom_snapshotter", None)
    if snapshotter is not None and not _is_built_in(snapshotter):
        return None
    built_in = tuple(f"_{base.__name__.lstrip('_')}__" for base in kind.__mro__ if _is_built_in(base))
    fields = {}
    for name, value in list(vars(agent).items()):
        if name.startswith((*built_in, "_greenroom")):
            continue
        if isinstance(value, Snapshotted):
            if snapshotter is None:  # or it is a part of the built-in class, which saves it
                fields[name] = await snapshot_of(value)
        else:
            with suppress(SerializationError):  # it is a client or the like, and no state
                fields[name] = to_data(value)
    return fields


async def refuse_changed_fields(agent: Any, before: dict[str, Any]) -> None:
    after = await unsaved_fields(agent) or {}
    # One that has become a client was only set up on first use.
    if changed := sorted({change[0][0] for change in diff(before, after)} & after.keys()):
        raise ConversationError(
            f"{agent.name} has changed {', '.join(changed)} in its turn, which the conversation would lose. "
            f"Give {type(agent).__name__} save_state and load_state."
        )


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("greenroom.")
