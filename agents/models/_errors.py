"""Why a model call failed."""


class ModelError(Exception):
    """A model call failed. The client stays usable."""


class ModelAuthenticationError(ModelError):
    """The key is missing or wrong, or may not use this model."""


class ModelRateLimitError(ModelError):
    """A rate limit or a quota still applied after the retries."""


class ContextOverflowError(ModelError):
    """The messages do not fit in the model's context window."""


class ModelRefusalError(ModelError):
    """The model, or a content filter in front of it, declined to answer."""


class ModelUnavailableError(ModelError):
    """The server could not be reached, timed out, failed, or stopped in the middle of a reply."""


class ModelRequestError(ModelError):
    """The server rejected the request for another reason, such as an unknown model or setting."""
