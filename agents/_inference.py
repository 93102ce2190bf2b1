"""Asking a model on an agent's behalf."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

from greenroom.state._internal import UNNAMED

from ._chat_agent import Emit
from .messages import ModelClientStreamingChunkEvent
from .models import ChatCompletionClient, CreateResult, LLMMessage, UserMessage
from .models._cut_short import marked_if_cut
from .models._recording import KeptPrompt, asker, read_stream


class Prompter:
    """Readies one prompt after another from messages that nobody edits, reading only those that are new."""

    __slots__ = ("_given", "_ready")

    def __init__(self) -> None:
        self._given: list[LLMMessage] = []
        self._ready: list[LLMMessage] = []

    def ready(self, messages: list[LLMMessage], client: ChatCompletionClient) -> KeptPrompt:
        new = messages[len(self._given) :]
        self._given += new  # lists of the same objects compare without reading them
        if self._given != messages:
            self._given, self._ready, new = messages, [], messages
        self._ready += new if client.model_info["vision"] else map(_without_images, new)
        return KeptPrompt(self._ready)


async def ask_model(
    client: ChatCompletionClient,
    messages: Sequence[LLMMessage],
    *,
    stream_to: Emit | None = None,
    source: str = "",
    message_id: str | None = None,
    **options: Any,
) -> CreateResult:
    """One reply. With `stream_to`, its text is also emitted in chunks, from `source`.

    A model that cannot see gets a placeholder for each image.
    """
    if not client.model_info["vision"] and type(messages) is not KeptPrompt:
        messages = list(map(_without_images, messages))
    outer = asker.set(source or UNNAMED)
    try:
        if stream_to is None:
            return marked_if_cut(await client.create(messages, **options))
        emit = partial(_emit_chunk, stream_to, source, message_id)
        return marked_if_cut(await read_stream(client, messages, options, emit))
    finally:
        asker.reset(outer)


def _emit_chunk(stream_to: Emit, source: str, message_id: str | None, text: str) -> Awaitable[None]:
    return stream_to(ModelClientStreamingChunkEvent(content=text, source=source, full_message_id=message_id))


def _without_images(message: LLMMessage) -> LLMMessage:
    if isinstance(message.content, str) or not isinstance(message, UserMessage):
        return message
    text = "\n".join(part if isinstance(part, str) else "<image>" for part in message.content)
    return UserMessage(content=text, source=message.source)
