"""Plain text, in AutoGen's format, for pipes and logs."""

from greenroom.agents import Response, TaskResult
from greenroom.agents.messages import AnyMessage

from .._printable import printable
from ._view import Totals, View


class PlainView(View):
    def heading(self, message: AnyMessage) -> None:
        _rule(f"{type(message).__name__} ({message.source})")

    def body(self, message: AnyMessage) -> None:
        _line(message.to_text())

    def response(self, response: Response) -> None:
        self.end_line()
        _rule(response.chat_message.source)
        self.body(response.chat_message)

    def usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        _line(f"[Prompt tokens: {prompt_tokens}, Completion tokens: {completion_tokens}]")

    def summary(self, result: TaskResult | Response, totals: Totals) -> None:
        _rule("Summary")
        if isinstance(result, TaskResult):
            _line(f"Number of messages: {len(result.messages)}")
            _line(f"Finish reason: {result.stop_reason}")
        else:
            _line(f"Number of inner messages: {len(result.inner_messages or ())}")
        _line(f"Total prompt tokens: {totals.prompt_tokens}")
        _line(f"Total completion tokens: {totals.completion_tokens}")
        _line(f"Duration: {totals.seconds:.2f} seconds")


def _rule(title: str) -> None:
    _line(f"---------- {title} ----------")


def _line(text: str) -> None:
    print(printable(text), flush=True)
