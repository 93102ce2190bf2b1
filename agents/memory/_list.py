from typing import Any

from greenroom.runtime import CancellationToken

from .._overrides import is_covered
from ..context import ChatCompletionContext
from ..models import SystemMessage
from ._base import Memory, MemoryContent, MemoryQueryResult, UpdateContextResult


class ListMemory(Memory):
    """Shows the model all that it holds, oldest first, on every turn."""

    component_attributes = ("name", ("memory_contents", "content"))

    def __init__(self, name: str | None = None, memory_contents: list[MemoryContent] | None = None) -> None:
        self.name = name or "default_list_memory"
        self.content = [] if memory_contents is None else memory_contents

    @property
    def content(self) -> list[MemoryContent]:
        return self._content

    @content.setter
    def content(self, content: list[MemoryContent]) -> None:
        self._content, self.__writes = content, set[str]()

    def _greenroom_note_write(self, key: str) -> None:
        self.__writes.add(key)

    def _greenroom_has_lost(self, key: str) -> bool:
        return key not in self.__writes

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
        if is_covered(self):  # it is a step, which may be read back along with the writes before it
            self._content = []
        else:
            self.content = []

    async def close(self) -> None:
        """There is nothing to release."""
