"""A conversation on the server that mirrors an agent's history.

The agent's own history is the truth. A team rolls back, loads and forks, and the server knows nothing of
that, so a thread is used only while it ends exactly where the agent does. Otherwise a new one is filled.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from ..models import AssistantMessage, CreateResult, LLMMessage, UserMessage
from ..models.http._request import Request
from ._model import HostedModel, model_errors


class Thread(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)

    id: str
    last_item: str | None = None
    held: int = Field(default=0, ge=0)
    """How many of the agent's messages are in it."""
    own: bool = True
    """Whether an agent made it, and so may delete it."""


class ThreadedModel(HostedModel):
    """Sends only what `thread` lacks. `made` has every thread that it started, whatever was rolled back."""

    def __init__(self, speaker: str, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._speaker = speaker
        self.thread: Thread | None = None
        self.made: set[str] = set()

    def describe_model(self) -> dict[str, Any]:
        description = super().describe_model()
        if self.thread and not self.thread.own:
            description["server_effects"].append("thread")
        return description

    async def adopt(self, id: str) -> tuple[Thread, list[LLMMessage]]:
        """Someone else's thread, and the text of its messages."""
        messages: list[LLMMessage] = []
        last = None
        with model_errors(self.sdk):
            async for item in self.sdk.conversations.items.list(id, order="asc", limit=100):
                last = item.id
                if item.type == "message":
                    text = "\n".join(getattr(part, "text", "<attachment>") for part in item.content)
                    if item.role == "assistant":
                        messages.append(AssistantMessage(content=text, source=self._speaker))
                    else:
                        messages.append(UserMessage(content=text, source=item.role))
        return Thread(id=id, last_item=last, held=len(messages), own=False), messages

    async def _greenroom_call(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        with model_errors(self.sdk):
            thread = await self._thread_for(request)
        options = {**request.options, "conversation": thread.id}
        news = replace(request, messages=request.messages[thread.held :], options=options)
        async with aclosing(super()._greenroom_call(news)) as items:
            async for item in items:
                if isinstance(item, CreateResult):
                    await self._advance(thread, len(request.messages) + 1)
                yield item

    def go_on_in(self, thread: Thread | None) -> None:
        self.thread = thread
        if thread and thread.own:
            self.made.add(thread.id)

    def forget_reply(self, kept: int) -> None:
        """Give up the thread if it holds more than the `kept` messages, such as a call with no result."""
        if self.thread and self.thread.held > kept:
            self.thread = None

    async def _thread_for(self, request: Request) -> Thread:
        import openai

        with suppress(openai.NotFoundError):
            if self.thread and await self._last_item(self.thread.id) == self.thread.last_item:
                return self.thread
        created = await self.sdk.conversations.create(metadata=request.options.get("metadata") or openai.omit)
        self.made.add(created.id)
        self.thread = Thread(id=created.id)
        return self.thread

    async def _advance(self, thread: Thread, held: int) -> None:
        import openai

        # The reply is paid for. If this fails, the next call finds the thread ahead, and starts another.
        with suppress(openai.APIError):
            last = await self._last_item(thread.id)
            self.thread = thread.model_copy(update={"last_item": last, "held": held})

    async def _last_item(self, id: str) -> str | None:
        page = await self.sdk.conversations.items.list(id, order="desc", limit=1)
        return page.data[0].id if page.data else None
