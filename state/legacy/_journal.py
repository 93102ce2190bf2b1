"""Brings the records of earlier formats up to date as they are read. Their rows are never rewritten."""

from .._requests import request_of
from ..steps._log import EFFECTS, Record
from ._steps import positional_key, upgrade_error


def upgrade(record: Record, format: int, conversation: str) -> Record:
    """Each keeps its `format`, by which its turn is taken."""
    return {**(_from_format_1(record, conversation) if format == 1 else record), "format": format}


def _from_format_1(record: Record, conversation: str) -> Record:
    record = {**upgrade_error(record)}
    match record["kind"]:
        case "step" if "#" in record["key"]:  # the start of an at-most-once call
            key = record["key"].partition("#")[0]
            record |= {"kind": "start", "key": key, "step": "tool"}
            record["effect_key"] = positional_key(conversation, key)
        case "step" if record["step"] in EFFECTS:
            record["effect_key"] = positional_key(conversation, record["key"])
        case "task" | "turn" | "stop" if record["stop"] is not None:
            record["stop_kind"] = _stop_kind(record["stop"])
        case "end" if record["reason"] == "Cancelled":
            record["ending"] = "cancelled"
    if record["kind"] == "task":
        record |= request_of(record["messages"])
    return record


def _stop_kind(reason: str) -> str:
    """Format 1 has only the text."""
    if "External termination requested" in reason:
        return "external"
    return "timeout" if "Timeout of " in reason else "condition"
