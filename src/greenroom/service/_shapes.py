"""The bodies of requests and replies."""

import json
from typing import Annotated, Any

from fastapi import Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from greenroom.state import Ask, Status


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
Text = Annotated[str, Field(min_length=0)]  # with a constraint, pydantic refuses a lone surrogate
Turn = Annotated[int, Field(ge=0)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class RunBody(_Body):
    team: Name | None = Field(None, description="By default the conversation's, or the only one served.")
    task: Text | None = Field(None, min_length=1, description="With none, the conversation carries on.")


class AnswerBody(_Body):
    answer: Text | bool


class ForkBody(_Body):
    to: Name
    turn: Turn | None = Field(None, description="By default, the last.")


class ReplayBody(_Body):
    until: Turn | None = None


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


class Entry(TypedDict):
    id: str
    team: str
    status: Status
    turns: int
    updated: str


class Listing(TypedDict):
    conversations: list[Entry]
    next: str | None


class Accepted(TypedDict):
    id: str


class Verdict(TypedDict):
    same: bool
    turn: int | None
    actor: str | None
    difference: str | None


def as_json(value: Any) -> str:
    """One line of ASCII. An agent's state may hold bytes, dates and sets."""
    plain = to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=repr)
    return json.dumps(plain, separators=(",", ":"))


class Reply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return as_json(content).encode()
