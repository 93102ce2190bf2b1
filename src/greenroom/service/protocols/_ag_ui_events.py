"""An exchange's messages and tokens as AG-UI events."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ag_ui import core as ui

from greenroom.state import Ask
from greenroom.teams._internal import Token

from ._session import Message
from ._text import USER, text_of


@dataclass(slots=True)
class _Draft:
    key: str
    message_id: str
    text: str = ""


class Translator:
    """Ids come from the journal, so a client that asks again is not told what it has already."""

    def __init__(self, history: Sequence[ui.Message], earlier: Iterable[Message]) -> None:
        self._history, self._known = history, {message.id for message in history}
        self._messages: list[ui.Message] = []
        self._drafts: dict[str, _Draft] = {}  # by speaker
        self._open_calls: list[tuple[str, str, ui.ToolCall]] = []  # each with its speaker and the model's id
        for message in earlier:
            self._keep(message)

    def hear(self, item: Token | Message) -> Iterator[ui.BaseEvent]:
        if isinstance(item, Token):
            yield from self._token(item)
            return
        messages = [each for each in self._keep(item) if each.id not in self._known]
        if draft := self._drafts.get(item["source"]):
            text = _shown_text(item)
            is_its_start = bool(text) and text.startswith(draft.text)
            if is_its_start and (rest := text.removeprefix(draft.text)):
                yield ui.TextMessageContentEvent(message_id=draft.message_id, delta=rest)
            yield from self._close(item["source"])
            if is_its_start or draft.message_id == item["id"]:
                return
        for message in messages:
            yield from _events(message)

    def finish(self) -> Iterator[ui.BaseEvent]:
        """The snapshot mends whatever a lost connection or a draft that came to nothing has left."""
        for source in list(self._drafts):
            yield from self._close(source)
        last = max((n for n, each in enumerate(self._history) if each.role == "user"), default=-1)
        by_id = {message.id: message for message in [*self._history[: last + 1], *self._messages]}
        yield ui.MessagesSnapshotEvent(messages=list(by_id.values()))

    def claim_call(self, ask: Ask) -> str | None:
        """The id of the call that an ask is about. Two asks never get the same one."""
        for entry in self._open_calls:
            function = entry[2].function
            with suppress(ValueError):  # a model's arguments may not be JSON
                if function.name == ask.tool and json.loads(function.arguments) == ask.arguments:
                    self._open_calls.remove(entry)
                    return entry[2].id
        return None

    def _token(self, token: Token) -> Iterator[ui.BaseEvent]:
        if token.message_id in self._known:
            return
        draft = self._drafts.get(token.source)
        if draft is None or draft.key != token.draft:
            yield from self._close(token.source)
            draft = self._drafts[token.source] = _Draft(token.draft, token.message_id or token.draft)
            yield ui.TextMessageStartEvent(message_id=draft.message_id, role="assistant", name=token.source)
        draft.text += token.text
        yield ui.TextMessageContentEvent(message_id=draft.message_id, delta=token.text)

    def _close(self, source: str) -> Iterator[ui.BaseEvent]:
        if draft := self._drafts.pop(source, None):
            yield ui.TextMessageEndEvent(message_id=draft.message_id)

    def _keep(self, message: Message) -> list[ui.Message]:
        id, source = message["id"], message["source"]
        made: list[ui.Message] = []
        if message["type"] == "ToolCallRequestEvent":
            calls = []
            for number, call in enumerate(message["content"]):  # a model may use one id in many messages
                function = ui.FunctionCall(name=call["name"], arguments=call["arguments"])
                calls.append(ui.ToolCall(id=f"{id}.{number}", function=function))
                self._open_calls.append((source, call["id"], calls[-1]))
            made.append(ui.AssistantMessage(id=id, name=source, tool_calls=calls))
        elif message["type"] == "ToolCallExecutionEvent":
            for number, result in enumerate(message["content"]):
                if entry := next((e for e in self._open_calls if e[:2] == (source, result["call_id"])), None):
                    self._open_calls.remove(entry)
                    made.append(
                        ui.ToolMessage(
                            id=f"{id}.{number}", tool_call_id=entry[2].id, content=result["content"]
                        )
                    )
        elif (text := _shown_text(message)) and not (source == USER and self._open_calls):
            made.append(ui.AssistantMessage(id=id, name=source, content=text))
        self._messages += made
        return made


def _shown_text(message: Message) -> str:
    """What a model writes before its calls has been streamed as text, so it stays as text."""
    return str(message["content"]) if message["type"] == "ThoughtEvent" else text_of(message)


def _events(message: ui.Message) -> Iterator[ui.BaseEvent]:
    if isinstance(message, ui.ToolMessage):
        yield ui.ToolCallResultEvent(
            message_id=message.id, tool_call_id=message.tool_call_id, content=message.content
        )
    elif isinstance(message, ui.AssistantMessage):
        if message.content:
            yield ui.TextMessageStartEvent(message_id=message.id, role="assistant", name=message.name)
            yield ui.TextMessageContentEvent(message_id=message.id, delta=message.content)
            yield ui.TextMessageEndEvent(message_id=message.id)
        for call in message.tool_calls or ():
            yield ui.ToolCallStartEvent(
                tool_call_id=call.id, tool_call_name=call.function.name, parent_message_id=message.id
            )
            yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
            yield ui.ToolCallEndEvent(tool_call_id=call.id)
