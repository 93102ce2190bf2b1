"""A durable actor's records as JSON."""

from dataclasses import fields, is_dataclass
from datetime import timedelta
from typing import Any

from greenroom.runtime import AgentId
from greenroom.state import RecordedStep, StoredValue


def shown(value: Any, may_inspect: bool) -> Any:
    """Unless `may_inspect`, an error is its class alone, and a step has no input and no result.

    The text of an error may quote a key, and the input of a model call is its prompt.
    """
    if isinstance(value, list):
        return [shown(each, may_inspect) for each in value]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, AgentId):
        return str(value)
    if isinstance(value, StoredValue):
        return {"type": value.type, "data": value.data}
    if not is_dataclass(value):
        return value
    record = {each.name: shown(getattr(value, each.name), may_inspect) for each in fields(value)}
    if "error" in record:
        error = record["error"]
        record["error"] = None if error is None else type(error).__name__
        record["error_text"] = _text_of(error) if may_inspect and error is not None else None
    if isinstance(value, RecordedStep) and not may_inspect:
        record["input"] = record["result"] = None
    return record


def _text_of(error: BaseException) -> str:
    """A group's own text says only how many it holds."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(f"{type(each).__name__}: {_text_of(each)}" for each in error.exceptions)
    return str(error)
