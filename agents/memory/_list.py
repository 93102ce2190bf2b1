from typing import Any

from greenroom.runtime import CancellationToken

from ..context import ChatCompletionContext
from ..models import SystemMessage
from ._base import Memory, MemoryContent, MemoryQueryResult, UpdateContextResult


class ListMemory(Memory):
    """Shows the model all that it holds, oldest first, on every turn."""

    component_attributes = ("name", ("memory_contents", "content"))

    def __init__(self, name: str | None = None, memory_contents: list[MemoryContent] | None = None) -> None:
        self.name = name or "default_list_memory"
        self.content = [] if memory_contents is None else memory_contents

    async def update_context(self, model_context: ChatCompletionContext) -> UpdateContextResult:
        if self.content:
            lines = "\n".join(f"{n}. {memory.content!s}" for n, memory in enumerate(self.content, 1))
            await model_context.add_message(SystemMessage(content=f"You remember, oldest first:\n{lines}"))
        return UpdateContextResult(memories=await self.query())

    async def query(
        self,
        query: str | MemoryContent = "",
        cancellation_token: CancellationToken | None = None,
        **kwargs: Any,
    ) -> MemoryQueryResult:
        return MemoryQueryResult(results=self.content)

    async def add(self, content: MemoryContent, cancellation_token: CancellationToken | None = None) -> None:
        self.content.append(content)

    async def clear(self) -> None:
        self.content = []

    async def close(self) -> None:
        """There is nothing to release."""
