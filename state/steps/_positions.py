"""Steps as release 0.1.0 recorded them, by position."""

from urllib.parse import quote

from greenroom.runtime._internal import plain_error

from ._log import Record


def positional_key(conversation: str, key: str) -> str:
    """The idempotency key that such a step had, which it must keep."""
    return f"{quote(conversation, safe='')}:{quote(key)}"


def upgrade_error(outcome: Record) -> Record:
    error = outcome.get("error")
    if error is None or "classes" in error:
        return outcome
    classes = [[error["module"], error["name"]], ["builtins", "Exception"]]
    return {**outcome, "error": plain_error(classes, error["text"])}
