"""The Responses API with hosted tools, as a model client for the assistant's loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..models import ModelUnavailableError, OpenAIResponsesClient
from ..models._errors import server_error
from ..models.http._endpoint import Endpoint
from ..models.http._exchange import redact
from ..models.http._request import Request
from ..tools import BaseTool

if TYPE_CHECKING:
    import openai

AnyTool = str | Mapping[str, Any] | BaseTool[Any, Any] | Callable[..., Any]

# The server only asks for these, and waits for its caller to carry them out.
_NOT_HOSTED = ("apply_patch", "computer", "computer_use_preview", "custom", "function", "local_shell")


class HostedModel(OpenAIResponsesClient):
    """Speaks through the user's own SDK client. `hosted_tools` gives the server's tools for each request."""

    def __init__(
        self,
        sdk: openai.AsyncOpenAI,
        model: str,
        hosted_tools: Callable[[], Sequence[Mapping[str, Any]]],
        **options: Any,
    ) -> None:
        import openai

        if not isinstance(sdk, openai.AsyncOpenAI):
            raise TypeError(f"client must be an AsyncOpenAI or AsyncAzureOpenAI, not {type(sdk).__name__}")
        super().__init__(model, base_url=str(sdk.base_url), api_key="", **options)
        self._greenroom_endpoint = Endpoint(lambda: sdk, str(sdk.base_url), owned=False)
        self.sdk, self._hosted_tools = sdk, hosted_tools

    def describe_model(self) -> dict[str, Any]:
        """`server_effects` is what a call may change outside, which a rerun must not."""
        has_mcp = any(tool["type"] == "mcp" for tool in self._hosted_tools())
        return {**super().describe_model(), "server_effects": ["mcp"] if has_mcp else []}

    def _greenroom_request(self, *args: Any, **kwargs: Any) -> Request:
        """The system message travels as `instructions`, which the server keeps out of a thread."""
        request = super()._greenroom_request(*args, **kwargs)
        first, *rest = request.messages
        return replace(request, messages=rest, options={**request.options, "instructions": first.content})

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        fields = super()._greenroom_fields(request)
        return {**fields, "tools": [*self._hosted_tools(), *fields.get("tools", ())] or None}


def split_tools(tools: Sequence[AnyTool] | None) -> tuple[list[dict[str, Any]], list[Any]]:
    """The tools that the server runs, in the API's form, and those that run here."""
    hosted, local = [], []
    for tool in tools or ():
        if not isinstance(tool, str | Mapping):
            local.append(tool)
            continue
        spec: dict[str, Any] = {"type": tool} if isinstance(tool, str) else dict(tool)
        if "type" not in spec:
            raise ValueError(f"A hosted tool needs a 'type', and this one has only {sorted(spec)}")
        if spec["type"] in _NOT_HOSTED:
            raise ValueError(
                f"The server does not run {spec['type']!r} tools. Pass a Python function instead."
            )
        if spec["type"] == "code_interpreter":
            spec.setdefault("container", {"type": "auto"})
        hosted.append(spec)
    return hosted, local


@contextmanager
def model_errors(sdk: openai.AsyncOpenAI) -> Iterator[None]:
    """The SDK's failures as `ModelError`s, like those of a model call."""
    import openai

    try:
        yield
    except openai.APIStatusError as error:
        raise redact(server_error(error.body, error.status_code), [sdk.api_key]) from None
    except openai.APIConnectionError as error:
        raise ModelUnavailableError(f"The connection to {sdk.base_url.host} failed: {error}") from None
