"""What a client is told when something fails: the cause, but no text from a team's code or a database."""

import logging
import re

from fastapi import HTTPException

from greenroom.runtime import UndeliverableException
from greenroom.state import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationExistsError,
    DamagedJournalError,
    ReplayError,
    RerunError,
    StateError,
    StoreError,
    UnknownConversationError,
)
from greenroom.teams import InboxFullError, KeyReusedError, TaskRefusedError, UnknownTeamError

logger = logging.getLogger("greenroom.service")

_SEE_LOG = "The server's log has the details."
_AGENT_ERROR = re.compile(r"(\w+): .* \(in ([^()]+)\)", re.S)


def explain(error: Exception) -> HTTPException:
    """The reply to a request that raised `error`. What the reply leaves out is logged."""
    match error:
        case HTTPException():
            return error
        case UnknownConversationError():
            return HTTPException(404, str(error))
        case ConversationBusyError() | ConversationExistsError() | AlreadyAnsweredError() | RerunError():
            return HTTPException(409, str(error))
        case UnknownTeamError() | TaskRefusedError():
            return HTTPException(409, str(error))
        case ReplayError() | KeyReusedError():
            return HTTPException(422, str(error))
        case InboxFullError():
            return HTTPException(429, str(error), {"Retry-After": "5"})
        case TimeoutError() | UndeliverableException():
            return HTTPException(503, "No worker has answered", {"Retry-After": "5"})
    logger.error("A request failed", exc_info=error)
    if isinstance(error, DamagedJournalError):
        return HTTPException(500, f"The conversation's journal is damaged. {_SEE_LOG}")
    if isinstance(error, StateError):
        return HTTPException(409, f"The conversation's state does not fit today's team. {_SEE_LOG}")
    if isinstance(error, StoreError):
        return HTTPException(503, f"The store is unavailable. {_SEE_LOG}", {"Retry-After": "5"})
    return HTTPException(500, f"The request failed with {type(error).__name__}. {_SEE_LOG}")


def redact(failure: str, kind: str | None = None) -> str:
    """Why a run failed, less the exception's own text, which may quote a key or a password."""
    if known := _AGENT_ERROR.fullmatch(failure):
        return f"{known[2]} failed with {known[1]}. {_SEE_LOG}"
    if kind == StateError.__name__:
        return f"The conversation's state does not fit today's team. {_SEE_LOG}"
    return f"The run failed with {kind}. {_SEE_LOG}" if kind else f"The run failed. {_SEE_LOG}"


def too_many(what: str, limit: int) -> HTTPException:
    return HTTPException(429, f"The server is at its limit of {limit} {what} at once", {"Retry-After": "1"})
