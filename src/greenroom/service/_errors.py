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
    NotWaitingError,
    ReplayError,
    RerunError,
    StateError,
    StoreError,
    UnknownConversationError,
)
from greenroom.teams import (
    AgentError,
    ImpossibleEditError,
    InboxFullError,
    KeyReusedError,
    TaskRefusedError,
    UnknownTeamError,
)

logger = logging.getLogger("greenroom.service")

_SEE_LOG = "The server's log has the details."
_MODEL_CAUSES = {
    "ModelAuthenticationError": "{} refused the key.",
    "ModelRateLimitError": "{} is over its rate limit or its quota.",
    "ModelUnavailableError": "{} is unavailable.",
    "ModelRefusalError": "{} declined to answer.",
    "ModelRequestError": "{} rejected the request, as it would an unknown model or setting.",
    "ContextOverflowError": "{} has no room for so long a conversation.",
}
# The ways of being unavailable, by how our clients word them. The first that is found counts.
_OUTAGES = {
    r"The server failed: .*\(HTTP (\d{3})\)": "{} answered with the server error {}.",
    r"The server failed: ": "{} reported a failure of its server.",
    r"before it was complete|stream ended with no|failed: (RemoteProtocolError|ReadError)": (
        "{} broke off its reply."
    ),
    r"does not follow its protocol": "{} gave a reply that could not be read.",
    r"failed: \w*Timeout": "{} did not answer in time.",
    r"The connection to \S+ failed": "{} could not be reached.",
}


def explain(error: Exception) -> HTTPException:
    """The reply to a request that raised `error`. What the reply leaves out is logged."""
    match error:
        case HTTPException():
            return error
        case UnknownConversationError():
            return HTTPException(404, str(error))
        case ConversationBusyError() | ConversationExistsError() | AlreadyAnsweredError() | RerunError():
            return HTTPException(409, str(error))
        case UnknownTeamError() | TaskRefusedError() | ImpossibleEditError() | NotWaitingError():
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


def plain_cause(kind: str | None, agent: str | None = None, text: str | None = None) -> str:
    """Why a run failed, from its error's class. Its `text` may quote a key, so none of that is passed on."""
    model = f"The model of {agent}" if agent else "The model"
    for pattern, cause in _OUTAGES.items() if kind == "ModelUnavailableError" else ():
        if found := re.search(pattern, text or "", re.DOTALL):
            return f"{cause.format(model, *found.groups())} {_SEE_LOG}"
    if kind in _MODEL_CAUSES:
        return f"{_MODEL_CAUSES[kind].format(model)} {_SEE_LOG}"
    if kind == StateError.__name__ and agent is None:
        return f"The conversation's state does not fit today's team. {_SEE_LOG}"
    return f"{agent or 'The run'} failed{f' with {kind}' if kind else ''}. {_SEE_LOG}"


def redact_error(error: Exception) -> str:
    if isinstance(error, AgentError):
        return plain_cause(type(error.__cause__ or error).__name__, error.agent, str(error))
    return plain_cause(type(error).__name__, None, str(error))


def too_many(what: str, limit: int) -> HTTPException:
    return HTTPException(429, f"The server is at its limit of {limit} {what} at once", {"Retry-After": "1"})
