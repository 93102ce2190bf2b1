"""Gives a message another text in every part of a `TeamState` that holds it.

A thread or a buffer holds it under its id. A model's context or a custom state has only its text. Where
other messages have that text too, it is told from them by its place, counted from the newest.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._errors import UnknownConversationError
from ._snapshot import thaw

Message = Mapping[str, Any]

LEFT_OUT = "$left_out"
"""The key under which filters list the messages that they kept from an agent. No field can have it."""


def edit_message(message: Message, text: str) -> dict[str, Any]:
    if not isinstance(text, str):
        raise TypeError(f"An edit gives a message a text, not {type(text).__name__}")
    if message["type"] == "MultiModalMessage":
        return {**message, "content": _beside_images(message["content"], text)}
    if not isinstance(message.get("content"), str):
        raise ValueError(f"Only text can be edited, and {message['id']!r} is a {message['type']}")
    return {**message, "content": text}


def _beside_images(parts: Sequence[Any], text: str) -> list[Any]:
    """The text stands where the first text stood, in place of them all."""
    at = next((index for index, part in enumerate(parts) if isinstance(part, str)), 0)
    images = [part for part in parts if not isinstance(part, str)]
    return [*images[:at], text, *images[at:]]


def edit_state(state: Mapping[str, Any], said: Sequence[Message], edits: Mapping[str, str]) -> dict[str, Any]:
    """A copy of `state` with `edits`, by message id. `said` is the transcript that led to it."""
    edited: dict[str, Any] = thaw(state)
    said, in_tools = list(said), _said_in_tools(said)
    for id, text in edits.items():
        at = next((index for index, message in enumerate(said) if message["id"] == id), None)
        if at is None:
            raise UnknownConversationError(f"There is no message {id!r} up to that turn")
        message, said[at] = said[at], edit_message(said[at], text)
        earlier, later = (
            [m for m in part if m.get("content") == message["content"]]
            for part in (said[:at], said[at + 1 :])
        )
        is_unique, is_in_tool = not (earlier or later), id in in_tools
        beside = [each for each in later if (each["id"] in in_tools) == is_in_tool]
        edit = _Edit(message, said[at]["content"], beside, is_unique=is_unique, is_in_tool=is_in_tool)
        edit.walk(edited, frozenset(), in_tool=False)
    return edited


def _said_in_tools(said: Sequence[Message]) -> set[str]:
    """The ids of the messages of agents that are used as tools. Only they have heard those, and no others."""
    found, requests = set[str](), dict[str, int]()
    for index, message in enumerate(said):
        if message["type"] == "ToolCallRequestEvent":
            requests[message["source"]] = index
        elif message["type"] == "ToolCallExecutionEvent" and message["source"] in requests:
            found.update(each["id"] for each in said[requests.pop(message["source"]) + 1 : index])
    return found


class _Edit:
    def __init__(
        self, message: Message, text: Any, later: Sequence[Message], *, is_unique: bool, is_in_tool: bool
    ) -> None:
        self._message, self._text, self._later = message, text, later
        self._is_unique, self._is_in_tool = is_unique, is_in_tool

    def walk(self, node: Any, unheard: frozenset[str], *, in_tool: bool) -> None:
        """`unheard` are the ids that the agent at `node` has yet to get, or that a filter kept from it."""
        if isinstance(node, list):
            if self._is_unique or in_tool == self._is_in_tool:
                self._edit_list(node, unheard)
            for item in node:
                self.walk(item, unheard, in_tool=in_tool)
        elif isinstance(node, dict) and _is_message(node):
            if node.get("id") == self._message["id"]:
                node["content"] = self._text
            elif "id" not in node and not isinstance(node["content"], str):
                # The results of tools, or parts beside an image
                self.walk(node["content"], unheard, in_tool=in_tool)
        elif isinstance(node, dict):
            if node.get("type") == "ChatAgentContainerState":
                unheard |= {each.get("id") for each in node["message_buffer"]}
            if LEFT_OUT in node:
                unheard |= {each["id"] for ids in node[LEFT_OUT].values() for each in ids}
            if self._is_unique and self._message["id"] not in unheard:
                for key in node.keys() - _NAMES:
                    if node[key] == self._message["content"]:
                        node[key] = self._text
            for key, value in node.items():
                self.walk(value, unheard, in_tool=in_tool or key == "workbenches")

    def _edit_list(self, items: list[Any], unheard: frozenset[str]) -> None:
        if self._message["id"] in unheard or not (slots := list(self._slots(items))):
            return
        if not self._is_unique:
            has_sources = isinstance(slots[0][0], dict) and "source" in slots[0][0]
            later = [m for m in self._later if not has_sources or m["source"] == self._message["source"]]
            heard = sum(message["id"] not in unheard for message in later)
            slots = slots[::-1][heard : heard + 1]
        for holder, key in slots:
            holder[key] = self._text

    def _slots(self, items: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Each place that has the text: a list and an index, or a mapping and a key."""
        old, source = self._message["content"], self._message["source"]
        for index, item in enumerate(items):
            if item == old:
                yield items, index
            elif isinstance(item, dict) and _is_message(item):
                is_same = item["content"] == old and item.get("source", source) == source
                if is_same and "id" not in item:
                    yield item, "content"


_NAMES = {"type", "version", "team_id", "source", "name", "id", "call_id", "arguments"}
_NAMES |= {"current_speaker", "previous_speaker", "pending_speaker"}


def _is_message(node: Mapping[str, Any]) -> bool:
    return "content" in node and "type" in node
