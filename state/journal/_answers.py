"""What an ask takes as its answer."""

from typing import Any

from .._snapshot import thaw
from ..steps._ask import Approval, Ask, moment
from ..steps._log import Record

_FORMS: dict[str, tuple[Any, str]] = {
    "input": (str, "An input ask takes text"),
    "approval": (bool | Approval, "An approval ask takes True or False, or an Approval"),
    "outcome": (
        str | bool,
        "An outcome ask takes the call's result as text, True if it took effect, or False to run it again",
    ),
    "signal": ((), "This ask takes its signal"),
    "reply": ((), "This ask takes the reply of another actor"),
}


def answer_fields(ask: Record, value: object) -> Record:
    """What the answer's record holds. Raise `ValueError` if it does not fit the ask."""
    allowed, wording = _FORMS[ask["ask"]]
    if not isinstance(value, allowed):
        raise ValueError(f"{wording}, not {value!r}")
    if not isinstance(value, Approval):
        return {"value": value}
    arguments = None if value.arguments is None or not value.approved else thaw(dict(value.arguments))
    if arguments is not None and ask_of(ask).tool is None:
        raise ValueError("This ask is about no call of a tool, so it has no arguments to edit")
    if arguments is not None:
        _check_arguments(arguments, ask.get("schema") or {})
    details = {"by": value.by, "reason": value.reason, "arguments": arguments}
    return {"value": value.approved, "approval": {k: v for k, v in details.items() if v is not None}}


def ask_of(record: Record) -> Ask:
    """From a record in a `StepLog`."""
    is_call = record["ask"] in ("approval", "outcome") and isinstance(record["input"], dict)
    return Ask(
        record["id"],
        record["ask"],
        record["prompt"],
        record["actor"],
        tool=record["name"] if is_call else None,
        arguments=thaw(record["input"]) if is_call else None,
        signal=record.get("signal"),
        expires=record.get("expires") and moment(record["expires"]),
    )


def _check_arguments(arguments: Record, schema: Record) -> None:
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = Draft202012Validator(schema, registry=Registry())  # empty, so that no reference is fetched
    try:
        problem = best_match(validator.iter_errors(arguments))
    except Unresolvable as error:
        raise ValueError(
            f"The arguments can't be edited, as the tool's schema is not whole: {error}"
        ) from None
    if problem is not None:
        place = ".".join(map(str, problem.absolute_path))
        raise ValueError(
            f"The edited arguments do not fit the tool: {place and f'{place}: '}{problem.message}"
        )
