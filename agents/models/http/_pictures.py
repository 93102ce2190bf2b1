"""A picture reaches its model, or the call fails. An answer about one that the model never saw is made up."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._encoding import to_json
from .._errors import ModelRequestError
from .._transcript import Transcript
from .._types import CreateResult
from ._endpoint import Endpoint
from ._exchange import exchange
from ._request import Request, has_image

_ADVICE = (
    "Use a model that can see. Or give the client a model_info with vision=False, and its agents will send "
    "the text <image> in place of each picture."
)
_ABOUT_PICTURES = re.compile(r"image|picture|vision|multi-?modal", re.IGNORECASE)


def has_pictures(request: Request) -> bool:
    return any(map(has_image, request.messages))


def with_advice(error: ModelRequestError, request: Request) -> ModelRequestError | None:
    """If the server complains of the request's pictures."""
    if has_pictures(request) and _ABOUT_PICTURES.search(str(error)):
        return ModelRequestError(f"{error}\nThe model may be unable to see pictures. {_ADVICE}")
    return None


class _Description(Transcript):
    capabilities: list[str] | None = None

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        self.capabilities, self.complete = event.get("capabilities"), True
        return iter(())

    def result(self) -> CreateResult:
        return self.conclude([])


async def require_sight(endpoint: Endpoint, request: Request) -> None:
    """Ollama drops the pictures of a model that can't see, and says nothing. So ask it first."""
    model, description = request.options["model"], _Description()
    url = f"{(endpoint.address or '').rstrip('/').removesuffix('/v1')}/api/show"
    options = {"headers": request.options["extra_headers"]}
    if "timeout" in request.options:
        options["timeout"] = request.options["timeout"]
    with suppress(ModelRequestError):  # an unknown model, or a gateway that passes on only the chat
        async for _ in exchange(endpoint, url, to_json({"model": model}), options, description, False):
            pass
    if description.capabilities and "vision" not in description.capabilities:
        raise ModelRequestError(f"Ollama says that {model} cannot see pictures. {_ADVICE}")
