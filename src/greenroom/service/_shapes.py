"""The bodies of requests and replies."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Response
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python
from typing_extensions import TypedDict

from greenroom.state import Ask, Overview, Status
from greenroom.teams import Ticket
from greenroom.teams._internal import IfBusy

from ._errors import plain_cause

_ANY_VALUE: dict[str, Any] = {"bytes_mode": "base64", "inf_nan_mode": "null", "fallback": repr}


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
LabelName = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable)]
Text = Annotated[str, Field(min_length=0)]  # with a constraint, pydantic refuses a lone surrogate
Turn = Annotated[int, Field(ge=0)]
AsOf = Annotated[
    str | None,
    Field(max_length=100, description="That of the summary that you saw. If it has passed, you get 409."),
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Picture(_Body):
    image: Text = Field(description="A PNG, JPEG, GIF or WebP file, in base64.")


class RunBody(_Body):
    team: Name | None = Field(None, description="By default the conversation's, or the only one served.")
    task: (
        Annotated[Text, Field(min_length=1)] | Annotated[list[Text | Picture], Field(min_length=1)] | None
    ) = Field(
        None, description="Text, or a list of texts and pictures. With none, the conversation carries on."
    )
    if_busy: IfBusy = "reject"
    new: bool = Field(False, description="Refuse the task if the conversation exists.")
    labels: dict[LabelName, Name] | None = Field(
        None, max_length=50, description="They are set with the task."
    )
    as_of: AsOf = None


class CancelBody(_Body):
    as_of: AsOf = None


class AnswerBody(_Body):
    answer: Text | bool
    reason: Text | None = Field(None, description="For an approval. The model hears it.")
    arguments: dict[str, Any] | None = Field(None, description="For an approval: what is to run instead.")
    by: Name | None = Field(None, description="Who approves, unless the app knows that itself.")


class SignalBody(_Body):
    value: Any = None
    ask: Name | None = Field(None, description="The id of the wait that you saw. It is then for no other.")


class ActorSignalBody(SignalBody):
    name: Name


class ActBody(_Body):
    action: Literal["retry", "give_up", "cancel", "signal", "approve", "deny"]
    as_of: AwareDatetime | None = Field(None, strict=False, description="That of the count that you saw.")
    name: Name | None = Field(None, description="Of a signal. Only those that wait for it get it.")
    value: Any = None
    reason: Text | None = None
    by: Name | None = None


class ForkBody(_Body):
    to: Name
    turn: Turn | None = Field(None, description="By default, the last.")
    as_of: AsOf = None


class ReplayBody(_Body):
    until: Turn | None = None


class RerunBody(_Body):
    from_turn: Annotated[int, Field(ge=1)] = 1
    edit: dict[Name, Text] = Field({}, description="New texts, by the id of their message.")


class Problem(TypedDict):
    detail: str


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int


class Parent(TypedDict):
    id: str
    turn: int


class Summary(TypedDict):
    id: str
    team: str
    status: Status
    reason: str | None
    turns: int
    messages: int
    waiting: list[Ask]
    usage: Usage
    parent: Parent | None
    owner: str | None
    cost_usd: float | None
    queued: int
    due: datetime | None
    as_of: str


class Entry(TypedDict):
    id: str
    team: str
    status: Status
    turns: int
    updated: str
    owner: str | None
    parent: str | None
    labels: dict[str, str]
    reason: str | None


class Listing(TypedDict):
    conversations: list[Entry]
    next: str | None


class Accepted(TypedDict):
    id: str


class Checked(TypedDict):
    turns: int
    steps: int
    open_turn: bool
    model_changes: list[str]


class Verdict(TypedDict):
    same: bool
    turn: int | None
    actor: str | None
    difference: str | None
    checked: NotRequired[Checked]


class Forks(TypedDict):
    forks: list[str]
    others: int


class Deleted(TypedDict):
    deleted: list[str]


class Acted(TypedDict):
    done: int
    skipped: int
    next: str | None


def reason_of(overview: Overview) -> str | None:
    if overview.status in ("failed", "retrying"):
        return plain_cause(overview.ending, overview.failed_in, overview.reason)
    return overview.reason


def summary_of(ticket: Ticket) -> Summary:
    usage = ticket.usage
    return Summary(
        id=ticket.id,
        team=ticket.label,
        status=ticket.status,
        reason=reason_of(ticket),
        turns=ticket.turns,
        messages=ticket.messages,
        waiting=ticket.waiting,
        usage=Usage(prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens),
        parent=ticket.parent and {"id": ticket.parent[0], "turn": ticket.parent[1]},
        owner=ticket.owner,
        cost_usd=usage.cost_usd,
        queued=ticket.queued,
        due=ticket.due,
        as_of=ticket.as_of,
    )


def as_json(value: Any) -> str:
    """One line of ASCII. An agent's state may hold bytes, dates and sets."""
    try:
        return to_json(value, ensure_ascii=True, **_ANY_VALUE).decode()
    except PydanticSerializationError:  # it refuses half of a surrogate pair, which a model's text may hold
        return json.dumps(to_jsonable_python(value, **_ANY_VALUE), separators=(",", ":"))


class Reply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return as_json(content).encode()
