"""A chat client's request, sent through the Responses API because its model takes it nowhere else."""

import re
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from .._errors import ModelRequestError
from .._types import CreateResult, RequestUsage
from ..http._request import Request
from ..http._served import ServedClient
from ..http._target import Target
from ._options import RequestOptions
from ._responses import OpenAIResponsesClient, _ResponsesDialect

WANTS_RESPONSES = re.compile(r"v1/responses|use the responses api", re.IGNORECASE)

_SAME = {*RequestOptions.__annotations__, "model", "timeout"}


class Rerouted(OpenAIResponsesClient):
    """It uses the connection of `owner`, and what it spends is counted there."""

    def __init__(self, owner: ServedClient, target: Target) -> None:
        dialect = _ResponsesDialect(target.name_prefixes is not False)
        ServedClient.__init__(self, owner._greenroom_endpoint, dialect, target, {})
        self._owner = owner

    def send(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        return self._greenroom_call(_translated(request))

    def _greenroom_spend(self, usage: RequestUsage) -> None:
        self._owner._greenroom_spend(usage)

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        fields = super()._greenroom_fields(request)
        # Azure's chat API has the deployment in its address, and its Responses API takes it as the model.
        if deployment := re.search(r"/deployments/([^/]+)", self._greenroom_endpoint.address or ""):
            fields["model"] = deployment[1]
        return fields


def _translated(request: Request) -> Request:
    chat = {name: value for name, value in request.options.items() if value is not None or name == "timeout"}
    options = {name: chat.pop(name) for name in _SAME & chat.keys()}
    chat.pop("stream_options", None)  # usage always comes
    limits = chat.pop("max_completion_tokens", None), chat.pop("max_tokens", None)
    options["max_output_tokens"] = limits[0] or limits[1]
    if effort := chat.pop("reasoning_effort", None):
        options["reasoning"] = {"effort": effort}
    if chat.pop("logprobs", None):
        options["include"] = ["message.output_text.logprobs"]
    text = {"verbosity": chat.pop("verbosity")} if "verbosity" in chat else {}
    format, output = chat.pop("response_format", None), request.json_output
    if isinstance(format, type):
        output = format if output is None else output
    elif format:
        text["format"] = {"type": format["type"], **format.get("json_schema", {})}
    if chat:
        raise ModelRequestError(
            f"{options['model']} takes this request only through the Responses API, which has no "
            f"{' or '.join(sorted(chat))}. Leave that out of the client's settings."
        )
    return replace(request, json_output=output, options={**options, "text": text or None})
