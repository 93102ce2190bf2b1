"""What a step changes in the state of its actor, or of its agent, is recorded with its result."""

from functools import partial
from typing import Any

from greenroom.runtime._internal import StateEdit

from ._log import Call, Record
from ._recorder import Policy
from ._scope import Scope


def owner_of(function: Any, args: tuple[Any, ...], scope: Scope) -> str | None:
    """Which of the scope's owners a function is a method of, or is given."""
    if isinstance(function, partial):
        function, args = function.func, (*function.args, *args)
    objects, found = (id(getattr(function, "__self__", None)), *map(id, args)), None
    for name, owner in scope.owners.items():
        if id(owner) in objects and StateEdit.applies_to(owner):
            found = name
    return found


async def changes_of(edit: StateEdit | None, owner: str | None, policy: Policy) -> Record:
    """The fields for the record of the step's end."""
    if not (edit and (changes := await edit.changes())):
        return {}
    basis = policy.basis()
    guard = {"basis": basis, "replaced": edit.replaced(changes)} if basis else {}
    return {"changes": {owner: changes}, **guard}


async def redo_changes(record: Record, call: Call, scope: Scope) -> None:
    for name, changes in record.get("changes", {}).items():
        if (owner := scope.owners.get(name)) is None or (recorder := scope.recorder) is None:
            continue
        if "basis" in record and record["basis"] != recorder.policy.basis():
            try:
                recorder.policy.check_upgrade(owner, changes, record["basis"])
                changes = await StateEdit.rebase(owner, changes, record["replaced"])
            except LookupError as field:
                problem = f"{call.title} changed {field}, which another message or an upgrade has changed"
                recorder.diverge(call.actor, f"{problem} since")
        await StateEdit.redo(owner, changes)
