"""Steps as earlier formats knew them. A turn or a message that began in one keeps to it until it ends."""

import hashlib
from collections import Counter
from typing import Any
from urllib.parse import quote

from greenroom.runtime._internal import plain_error

from ..steps._index import Feature, Place, StepIndex
from ..steps._log import FORMAT, Call, Entry, Record, StepLog
from ..steps._values import UNNAMED

_NOT_IN_2 = frozenset[Feature](
    [
        "mcp reads",
        "memory writes",
        "nested runs",
        "order",
        "saved fields",
        "tasks by effect",
        "whole values",
        "workflows",
    ]
)
_NOT_IN_1 = _NOT_IN_2 | frozenset[Feature](
    [
        "agent scopes",
        "choice",
        "hidden usage",
        "lookup",
        "message",
        "overrides",
        "refusals",
        "starts",
        "tool messages by call",
    ]
)


def index_for(format: int, log: StepLog, conversation: str) -> StepIndex:
    return PositionalIndex(log, conversation) if format == 1 else index_by_content(format, log)


def index_by_content(format: int, log: StepLog) -> StepIndex:
    """For code whose calls are to be compared with a record of this format."""
    return StepIndex(log) if format == FORMAT else StepIndex(log, _NOT_IN_2)


class PositionalIndex(StepIndex):
    """Release 0.1.0 knew a step by its position in its scope."""

    def __init__(self, log: StepLog, conversation: str) -> None:
        super().__init__(log, _NOT_IN_1)
        self._conversation = conversation
        self._taken = Counter[Place]()

    def place(self, call: Call, scope: Place, known_by: Any, *, is_call: bool) -> None:
        call.key = self.claim(self.next_position(scope))
        if call.kind == "model":
            call.name = UNNAMED

    def scope_key(self, parent: Place, of: Any) -> str:
        return self.next_position(parent)

    def task_key(self, parent: Place) -> str:
        return self.next_position(parent)

    def next_position(self, scope: Place) -> str:
        position = self._taken[scope]
        self._taken[scope] += 1
        if scope.task:
            # A task's first step has the key it would have had with no task, as in `wait_for(step(...))`.
            return f"{scope.task}~{position}" if position else scope.task
        return f"{scope.key}/{position}"

    def new_effect_key(self, call: Call) -> str:
        return positional_key(self._conversation, call.key)

    def request_id(self, call: Call) -> str:
        return hashlib.sha256(f"{call.key}#input".encode()).hexdigest()[:12]

    def difference(self, call: Call, entry: Entry) -> str | None:
        """A key that is a position says nothing of what stands there."""
        return call.difference(entry, input_too=call.kind != "model")

    def may_run_in_tasks(self, *calls: Call) -> bool:
        return True  # the record does not say


def positional_key(conversation: str, key: str) -> str:
    """The idempotency key that such a step had, which it must keep."""
    return f"{quote(conversation, safe='')}:{quote(key)}"


def upgrade_error(outcome: Record) -> Record:
    error = outcome.get("error")
    if error is None or "classes" in error:
        return outcome
    classes = [[error["module"], error["name"]], ["builtins", "Exception"]]
    return {**outcome, "error": plain_error(classes, error["text"])}
