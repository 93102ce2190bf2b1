"""Token accounting, shared by the built-in clients."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from ._client import ChatCompletionClient
from ._info import ModelInfo, checked
from ._types import LLMMessage, RequestUsage, Tools


class MeteredClient(ChatCompletionClient):
    """A client that knows its model and adds up what it has used."""

    def __init__(self, model_info: ModelInfo) -> None:
        self._model_info = checked(model_info)
        self._greenroom_last = self._greenroom_total = RequestUsage(0, 0)

    @property
    def model_info(self) -> ModelInfo:
        return self._model_info

    @property
    @abstractmethod
    def _greenroom_window(self) -> int:
        """The tokens that fit in the model's context."""

    def actual_usage(self) -> RequestUsage:
        return replace(self._greenroom_last)

    def total_usage(self) -> RequestUsage:
        return replace(self._greenroom_total)

    def remaining_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return self._greenroom_window - self.count_tokens(messages, tools=tools)

    def _greenroom_spend(self, usage: RequestUsage) -> None:
        self._greenroom_last = usage
        self._greenroom_total += usage
