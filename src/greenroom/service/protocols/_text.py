"""Messages and asks as a client's text, and the other way."""

import json
from collections.abc import Iterable, Sequence

from fastapi import HTTPException

from greenroom.agents.messages import BaseChatMessage, MultiModalMessage, TextMessage
from greenroom.agents.models import Image
from greenroom.state import Ask

from ._session import Message

USER = "user"
"""The source of a task, even of one that an agent gives to another that is its tool."""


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


class Replies:
    """Picks out what the team says to a person, which leaves out what the user says."""

    def __init__(self, earlier: Iterable[Message] = ()) -> None:
        self._people: set[str] = {USER}
        for message in earlier:
            self.text_of(message)

    def text_of(self, message: Message) -> str:
        if message["type"] == "UserInputRequestedEvent":
            self._people.add(message["source"])
        return "" if message["source"] in self._people else text_of(message)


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
