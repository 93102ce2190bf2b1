"""Messages, tokens and asks as a client's text, and the other way."""

import json
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from fastapi import HTTPException

from greenroom.agents.messages import BaseChatMessage, MultiModalMessage, TextMessage
from greenroom.agents.models import Image
from greenroom.state import Ask
from greenroom.teams._internal import Token

from ._session import Message

USER = "user"
"""The source of a task, even of one that an agent gives to another that is its tool."""

_THINK, _THOUGHT = "<think>", "</think>"  # around a model's reasoning


def task_of(parts: Sequence[str | Image], source: str = USER) -> BaseChatMessage:
    if not any(not isinstance(part, str) or part.strip() for part in parts):
        raise HTTPException(422, "The message is empty")
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return TextMessage(source=source, content="\n".join(texts))
    return MultiModalMessage(source=source, content=list(parts))


def image_of(data: str | bytes) -> Image:
    """From a file's bytes, their base64, or a `data:` URI. Nothing is fetched."""
    try:
        if isinstance(data, bytes):
            return Image(data)
        return Image.from_uri(data) if ":" in data else Image.from_base64(data)
    except ValueError as error:
        raise HTTPException(422, f"The image can't be read: {error}") from None


def text_of(message: Message) -> str:
    """What a chat message says. An event says nothing."""
    content = message.get("content")
    if message["type"].endswith("Event") or content is None:
        return ""
    if isinstance(content, list):
        return "\n".join(part if isinstance(part, str) else "<image>" for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


class Said(NamedTuple):
    """What a speaker has said, with a model's reasoning apart from the text that is meant for a person."""

    reasoning: str = ""
    text: str = ""


def said_in(message: Message) -> Said:
    if message["type"] == "ThoughtEvent":
        return Said(reasoning="\n\n".join(filter(None, _untagged(message["content"]))))
    return _untagged(message["content"]) if message["type"] == "TextMessage" else Said(text=text_of(message))


def _untagged(text: str) -> Said:
    """Some servers leave a model's reasoning in tags at the start of its answer."""
    if not text.lstrip().startswith(_THINK):
        return Said(text=text)
    reasoning, _, answer = text.lstrip().removeprefix(_THINK).partition(_THOUGHT)
    return Said(reasoning.strip(), answer.lstrip())


class Draft:
    """A message that is being streamed. It tells reasoning from text, and knows what has been passed on.

    A model's reasoning comes first, in tags. Then comes a `ThoughtEvent`, if the model reasoned or wrote
    something before its tool calls, and then the message that ends the draft.
    """

    def __init__(self, first: Token) -> None:
        self.key, self.source, self.id = first.draft, first.source, first.message_id or first.draft
        self.reasoning = self.text = ""
        self._state: Literal["opening", "thinking", "answering", "paused"] = "opening"
        self._undecided = ""  # what may prove to be the start of a tag

    def add(self, token: Token) -> Said:
        """What can be passed on now."""
        rest, self._undecided = self._undecided + token.text, ""
        reasoning = text = ""
        while rest and self._state != "paused":
            if self._state == "answering":
                # Here a tag may be more reasoning or a part of the answer. The whole message will tell.
                text, tag, _ = rest.partition(_THINK)
                self._state, rest = "paused" if tag else "answering", ""
            elif self._state == "thinking":
                part, tag, rest = rest.partition(_THOUGHT)
                if tag:
                    self._state = "opening"
                elif (at := part.rfind("<")) >= 0 and _THOUGHT.startswith(part[at:]):
                    part, self._undecided = part[:at], part[at:]
                reasoning += part
            elif rest.lstrip().startswith(_THINK):
                self._state, rest = "thinking", rest.lstrip().removeprefix(_THINK)
            elif _THINK.startswith(rest.lstrip()):
                self._undecided, rest = rest, ""
            else:
                self._state, rest = "answering", rest.lstrip() if self.reasoning or reasoning else rest
        self.reasoning += reasoning
        self.text += text
        return Said(reasoning, text)

    def rest_of(self, message: Message) -> Said | None:
        """What the speaker's next message adds to its tokens. None if they were not its start."""
        if self.is_preamble(message):
            return Said()
        if isinstance(message.get("content"), dict) and is_json(self.text):
            return Said()  # a structured reply, which the model wrote with its own spacing
        said = said_in(message)
        text = _after(self.text, said.text) if said.text else ""
        reasoning = _after(self.reasoning, said.reasoning) if said.reasoning else ""
        return None if text is None else Said(said.reasoning if reasoning is None else reasoning, text)

    def is_preamble(self, message: Message) -> bool:
        """Whether it is a thought that holds what a model wrote before its calls, which went out as text."""
        if message["type"] != "ThoughtEvent" or not self.text.strip():
            return False
        return _untagged(message["content"]).text.strip() == self.text.strip() != self.reasoning.strip()


def _after(start: str, whole: str) -> str | None:
    """A model client may strip the space around a text that it has streamed."""
    start, whole = start.lstrip(), whole.lstrip() if start else whole
    if whole.startswith(start):
        return whole.removeprefix(start)
    return "" if whole == start.rstrip() else None


def is_json(text: str) -> bool:
    """Whether the text is one object or array."""
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


class Replies:
    """Picks out what the team says to a person, which leaves out what the user says."""

    def __init__(self, earlier: Iterable[Message] = ()) -> None:
        self._people: set[str] = {USER}
        for message in earlier:
            self.said_in(message)

    def said_in(self, message: Message) -> Said:
        if message["type"] == "UserInputRequestedEvent":
            self._people.add(message["source"])
        return Said() if message["source"] in self._people else said_in(message)


def question(ask: Ask, *, by_name: bool = False) -> str:
    yes, no = (f'"{word} {ask.id}"' if by_name else word for word in ("yes", "no"))
    how = {
        "approval": f"\n\nAnswer {yes} or {no}.",
        "outcome": f"\n\nAnswer {yes} if it took effect, or {no} to run it again.",
    }
    return ask.prompt.strip() + how.get(ask.kind, "")


def yes_or_no(text: str) -> bool | None:
    """Only the bare word counts, since "yes, but only half" approves nothing."""
    return {"yes": True, "no": False}.get(text.strip().rstrip(".!").lower())


def answer_of(ask: Ask, text: str) -> str | bool | None:
    return text if ask.kind == "input" else yes_or_no(text)
