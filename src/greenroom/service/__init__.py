"""Teams over HTTP, with a page to watch, approve, replay and fork."""

from greenroom.runtime import needs_extra

with needs_extra("service"):
    from ._access import ANY_OWNER
    from ._app import Service, create_app
    from ._limits import Limits

__all__ = ["ANY_OWNER", "Limits", "Service", "create_app"]
