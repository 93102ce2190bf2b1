"""Colour and short lines, for a person at a terminal."""

import os
import zlib

from rich.console import Console
from rich.text import Text

from greenroom.agents import Response, TaskResult
from greenroom.agents.messages import (
    AnyMessage,
    BaseChatMessage,
    HandoffMessage,
    MultiModalMessage,
    SelectSpeakerEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)

from .._printable import printable
from ._view import Totals, View

# Mid tones of the 256-colour palette, which can be read on dark and on light backgrounds.
_COLOURS = (33, 166, 35, 200, 136, 69, 203, 37, 133, 70, 172, 99, 168)


class TerminalView(View):
    """Only ever appends lines, so that nothing redraws over a prompt."""

    def __init__(self, inline_images: bool) -> None:
        super().__init__()
        self._console = Console()
        self._inline_images = inline_images and os.environ.get("TERM_PROGRAM") == "iTerm.app"
        self._speaker: str | None = None
        self._colours: dict[str, int] = {}

    def heading(self, message: AnyMessage) -> None:
        if message.source != self._speaker:
            self._speaker = message.source
            self._console.line()
            self._brief(f"● {message.source}", f"bold color({self._colour(message.source)})", indent=0)

    def body(self, message: AnyMessage) -> None:
        match message:
            case ToolCallRequestEvent():
                for call in message.content:
                    self._brief(f"→ {call.name} {call.arguments}", "cyan")
            case ToolCallExecutionEvent():
                for result in message.content:
                    mark, style = ("✗", "red") if result.is_error else ("←", "dim")
                    self._brief(f"{mark} {result.name} {result.content}", style)
            case SelectSpeakerEvent():
                self._brief(f"next: {', '.join(message.content)}", "dim")
            case HandoffMessage():
                self._whole(message.content)
                self._brief(f"next: {message.target}", "dim")
            case MultiModalMessage() if self._inline_images:
                for part in message.content:
                    if isinstance(part, str):
                        self._whole(part)
                    else:
                        print(f"\x1b]1337;File=inline=1:{part.to_base64()}\a", flush=True)
            case BaseChatMessage():
                self._whole(message.to_text())
            case _:
                self._whole(message.to_text(), "dim italic")

    def usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        """A terminal shows only the totals."""

    def summary(self, result: TaskResult | Response, totals: Totals) -> None:
        facts = [
            f"{totals.prompt_tokens:,} tokens in, {totals.completion_tokens:,} out",
            f"{totals.seconds:.1f} s",
        ]
        if isinstance(result, TaskResult) and result.stop_reason:
            facts.append(result.stop_reason)
        self._console.line()
        self._whole(" · ".join(facts), "dim")

    def _colour(self, speaker: str) -> int:
        """The name picks the colour, so it holds across runs. If that one is taken, the next free one."""
        if speaker not in self._colours:
            start = zlib.adler32(printable(speaker).encode()) % len(_COLOURS)
            taken = list(self._colours.values())
            self._colours[speaker] = min(_COLOURS[start:] + _COLOURS[:start], key=taken.count)
        return self._colours[speaker]

    def _whole(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def _brief(self, text: str, style: str, indent: int = 2) -> None:
        line = Text(printable(" " * indent + " ".join(text.split())), style)
        line.truncate(
            self._console.width, overflow="crop" if self._console.options.ascii_only else "ellipsis"
        )
        self._console.print(line, soft_wrap=True)
