"""What every way of showing a run has in common."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass

from greenroom.agents import Response, TaskResult
from greenroom.agents.messages import AnyMessage, ModelClientStreamingChunkEvent, ThoughtEvent

from .._printable import printable


@dataclass
class Totals:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0


class View(ABC):
    """Writes to stdout, and shows a streamed message only once."""

    def __init__(self) -> None:
        self._chunks: defaultdict[str, list[ModelClientStreamingChunkEvent]] = defaultdict(list)
        self._streaming: str | None = None  # whose chunks are on the unfinished line

    def show(self, message: AnyMessage) -> None:
        if isinstance(message, ModelClientStreamingChunkEvent):
            if self._streaming != message.source:
                self.end_line()
                self.heading(message)
                self._streaming = message.source
            self._chunks[message.source].append(message)
            print(printable(message.content), end="", flush=True)
            return
        self.end_line()
        if not self._was_streamed(message):
            self.heading(message)
            self.body(message)
        if not isinstance(message, ThoughtEvent):  # a thought comes between a message and its chunks
            self._chunks.pop(message.source, None)

    def end_line(self) -> None:
        if self._streaming is not None:
            self._streaming = None
            print(flush=True)

    def response(self, response: Response) -> None:
        self.show(response.chat_message)

    @abstractmethod
    def heading(self, message: AnyMessage) -> None: ...

    @abstractmethod
    def body(self, message: AnyMessage) -> None: ...

    @abstractmethod
    def usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        """What the last message cost."""

    @abstractmethod
    def summary(self, result: TaskResult | Response, totals: Totals) -> None: ...

    def _was_streamed(self, message: AnyMessage) -> bool:
        if not (chunks := self._chunks.get(message.source)):
            return False
        streamed, text = "".join(chunk.content for chunk in chunks).strip(), message.to_text().strip()
        if isinstance(message, ThoughtEvent):
            return text in streamed
        return text == streamed or (chunks[-1].full_message_id == message.id and text in streamed)
