"""Why a host refuses."""

from greenroom.state import ConversationError, UnknownConversationError


class UnknownTeamError(ConversationError):
    """The team is not served here, or is not the conversation's."""


class InboxFullError(ConversationError):
    """So many tasks or signals wait for the conversation that it takes no more."""


class KeyReusedError(ConversationError):
    """The idempotency key was used for another task."""


class TaskRefusedError(ConversationError):
    """The team would not take the task."""


def deleted_meanwhile(id: str) -> UnknownConversationError:
    return UnknownConversationError(f"The conversation {id!r} was deleted meanwhile")
