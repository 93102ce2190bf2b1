"""Why a host refuses."""

from greenroom.state import ConversationBusyError, ConversationError, UnknownConversationError


class UnknownTeamError(ConversationError):
    """The team is not served here, or is not the conversation's."""


class InboxFullError(ConversationError):
    """So many tasks or signals wait for the conversation that it takes no more."""


class KeyReusedError(ConversationError):
    """The idempotency key was used for another task."""


class TaskRefusedError(ConversationError):
    """The team would not take the task."""


def moved_on() -> ConversationBusyError:
    return ConversationBusyError("Nothing was done, since a run has ended or begun after you looked.")


def deleted_meanwhile(id: str) -> UnknownConversationError:
    return UnknownConversationError(f"The conversation {id!r} was deleted meanwhile")
