"""An exchange's messages and tokens as AG-UI events."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ag_ui import core as ui

from greenroom.state import Ask
from greenroom.teams._internal import Token

from ._session import Message
from ._text import USER, Draft, Said, said_in

_INTERRUPTS = "greenroom.interrupts"  # in the metadata of the last message before them


def was_told_of(history: Sequence[ui.Message], asks: Iterable[Ask]) -> bool:
    """Whether the client stayed to the end of a run that these asks interrupted."""
    ids = [ask.id for ask in asks]
    return any((each.metadata or {}).get(_INTERRUPTS) == ids for each in history)


class Translator:
    """Ids come from the journal, so a client that asks again is not told what it has already."""

    def __init__(self, history: Sequence[ui.Message], earlier: Iterable[Message]) -> None:
        asked = max((n for n, each in enumerate(history, 1) if each.role == "user"), default=0)
        self._before, self._known = history[:asked], {message.id for message in history}
        # A stream starts before its message exists, so the client may have a text under another id.
        self._received = [each for each in history[asked:] if each.role in ("assistant", "reasoning")]
        self._messages: list[ui.Message] = []
        self._streams: dict[str, _Stream] = {}  # by speaker
        self._open_calls: list[tuple[str, str, ui.ToolCall]] = []  # each with its speaker and the model's id
        for message in earlier:
            self._keep(message)

    def hear(self, item: Token | Message) -> Iterator[ui.BaseEvent]:
        if isinstance(item, Token):
            yield from self._token(item)
            return
        if stream := self._streams.get(item["source"]):
            draft = stream.draft
            if (rest := draft.rest_of(item)) is not None:
                yield from stream.write(rest)
                if draft.is_preamble(item):
                    self._messages.append(
                        ui.AssistantMessage(id=draft.id, name=draft.source, content=stream.text)
                    )
            if item["type"] == "ThoughtEvent":  # the message that the draft is for comes next
                return
            yield from self._close(item["source"])
            if any(said_in(item)) and (rest is not None or draft.id == item["id"]):
                self._keep(item, draft.id)
                return
        for message in self._keep(item):
            if message.id not in self._known:
                yield from _events(message)

    def finish(self, asks: Sequence[Ask]) -> Iterator[ui.BaseEvent]:
        """The snapshot mends whatever a lost connection or a draft that came to nothing has left.

        The client keeps its reasoning messages where they are if a snapshot has none.
        """
        for source in list(self._streams):
            yield from self._close(source)
        by_id = {each.id: each for each in [*self._before, *self._messages] if each.role != "reasoning"}
        messages: list[ui.Message] = list(by_id.values())
        if asks and messages:
            metadata = {**(messages[-1].metadata or {}), _INTERRUPTS: [ask.id for ask in asks]}
            messages[-1] = messages[-1].model_copy(update={"metadata": metadata})
        yield ui.MessagesSnapshotEvent(messages=messages)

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
        stream = self._streams.get(token.source)
        if stream is None or stream.draft.key != token.draft:
            draft = Draft(token)
            if draft.id in self._known or _reasoning_id(draft.id) in self._known:
                return  # the client had its start before it lost the connection, and will get it whole
            yield from self._close(token.source)
            stream = self._streams[token.source] = _Stream(draft)
        yield from stream.write(stream.draft.add(token))

    def _close(self, source: str) -> Iterator[ui.BaseEvent]:
        if stream := self._streams.pop(source, None):
            yield from stream.close()

    def _keep(self, message: Message, streamed_as: str | None = None) -> list[ui.Message]:
        id, source = streamed_as or message["id"], message["source"]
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
        elif not (source == USER and self._open_calls):
            reasoning, text = said_in(message)
            if reasoning:
                thought = ui.ReasoningMessage(id=_reasoning_id(id), content=reasoning)
                made.append(self._as_received(thought, "assistant", "reasoning"))
            if text:
                answer = ui.AssistantMessage(id=id, name=source, content=text)
                made.append(answer if streamed_as else self._as_received(answer, "assistant"))
        self._messages += made
        return made

    def _as_received(self, message: ui.AssistantMessage | ui.ReasoningMessage, *roles: str) -> ui.Message:
        """The client's own copy of a text, if it has one. With another id it would show twice, or move."""
        for each in self._received:
            if each.role in roles and str(each.content).strip() == str(message.content).strip():
                self._received.remove(each)
                return message if each.id == message.id else each
        return message


class _Stream:
    """A draft as the client sees it: a reasoning message, and then a text message."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.text = draft, ""
        self._is_reasoning = False

    def write(self, said: Said) -> Iterator[ui.BaseEvent]:
        id = self.draft.id
        if said.reasoning:
            if not self._is_reasoning:
                yield from _start_reasoning(_reasoning_id(id))
            self._is_reasoning = True
            yield ui.ReasoningMessageContentEvent(message_id=_reasoning_id(id), delta=said.reasoning)
        if said.text:
            yield from self._end_reasoning()
            if not self.text:
                yield ui.TextMessageStartEvent(message_id=id, role="assistant", name=self.draft.source)
            self.text += said.text
            yield ui.TextMessageContentEvent(message_id=id, delta=said.text)

    def close(self) -> Iterator[ui.BaseEvent]:
        yield from self._end_reasoning()
        if self.text:
            yield ui.TextMessageEndEvent(message_id=self.draft.id)

    def _end_reasoning(self) -> Iterator[ui.BaseEvent]:
        if self._is_reasoning:
            self._is_reasoning = False
            yield from _end_reasoning(_reasoning_id(self.draft.id))


def _reasoning_id(id: str) -> str:
    return f"{id}.reasoning"


def _start_reasoning(id: str) -> Iterator[ui.BaseEvent]:
    yield ui.ReasoningStartEvent(message_id=id)
    yield ui.ReasoningMessageStartEvent(message_id=id, role="reasoning")


def _end_reasoning(id: str) -> Iterator[ui.BaseEvent]:
    yield ui.ReasoningMessageEndEvent(message_id=id)
    yield ui.ReasoningEndEvent(message_id=id)


def _events(message: ui.Message) -> Iterator[ui.BaseEvent]:
    if isinstance(message, ui.ToolMessage):
        yield ui.ToolCallResultEvent(
            message_id=message.id, tool_call_id=message.tool_call_id, content=message.content
        )
    elif isinstance(message, ui.ReasoningMessage):
        yield from _start_reasoning(message.id)
        yield ui.ReasoningMessageContentEvent(message_id=message.id, delta=message.content)
        yield from _end_reasoning(message.id)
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
