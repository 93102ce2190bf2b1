"""Why a model call failed."""

import re
from typing import Any


class ModelError(Exception):
    """A model call failed. The client stays usable."""


class ModelAuthenticationError(ModelError):
    """The key is missing or wrong, or may not use this model."""


class ModelRateLimitError(ModelError):
    """A rate limit or a quota still applied after the retries."""

    _is_outage = True


class ContextOverflowError(ModelError):
    """The messages do not fit in the model's context window."""


class ModelRefusalError(ModelError):
    """The model, or a content filter in front of it, declined to answer."""


class ModelUnavailableError(ModelError):
    """The server could not be reached, timed out, failed, or stopped in the middle of a reply."""

    _is_outage = True


class ModelRequestError(ModelError):
    """The server rejected the request for another reason, such as an unknown model or setting."""


# Servers agree on no codes for these, so their wording counts too.
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|(prompt|input) is too long|maximum (number of tokens|model length)",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content_filter|_policy|invalid_prompt")
_MODERATED = re.compile(r"requires moderation|input was flagged", re.IGNORECASE)
_BAD_KEY = re.compile(r"invalid_api_key|authentication_error|api key not valid", re.IGNORECASE)
_NO_CREDIT = re.compile(
    r"rate_limit|insufficient_quota|billing_error|credit.balance|spend(ing)?.limit|usage.limit", re.IGNORECASE
)
_BAD_REQUEST = re.compile(r"invalid_request|image|data_residency")


def server_error(body: Any, status: int | None = None) -> ModelError:
    """The error for what a server said went wrong. In the middle of a reply there is no HTTP status."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    fields = body if isinstance(body, dict) else {}
    said = str(fields.get("message") or body or "no details")
    codes = f"{fields.get('code')} {fields.get('type')}"
    if status is None and isinstance(fields.get("code"), int):
        status = fields["code"]
    detail = f"{said} (HTTP {status})" if status else said

    if _FILTERED.search(codes) or _MODERATED.search(said):
        return ModelRefusalError(f"A content filter refused the request: {detail}")
    if status in (401, 403) or _BAD_KEY.search(f"{codes} {said}"):
        return ModelAuthenticationError(f"The server refused the key: {detail}")
    if status in (402, 429) or _NO_CREDIT.search(f"{codes} {said}"):
        return ModelRateLimitError(f"A rate limit or quota was reached: {detail}")
    if _OVERFLOW.search(f"{codes} {said}"):
        return ContextOverflowError(f"The messages do not fit in the model's context: {detail}")
    rejected = (status < 500 and status != 408) if status else _BAD_REQUEST.search(codes)
    if rejected or "is not supported" in said:  # llama.cpp says so with a 500
        return ModelRequestError(f"The server rejected the request: {detail}")
    return ModelUnavailableError(f"The server failed: {detail}")
