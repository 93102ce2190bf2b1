"""What can go wrong with saved state and with conversations."""

from contextlib import AbstractContextManager


class StateError(ValueError):
    """A saved state cannot be loaded. `path` leads to the field at fault."""

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem, *path)
        self.problem, self.path = problem, path

    def __str__(self) -> str:
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return f"{place.removeprefix('.')}: {self.problem}" if place else self.problem

    @classmethod
    def at(cls, *path: str | int) -> AbstractContextManager[None, None]:
        """Report whatever fails in the block as a fault under `path`."""
        return _At(cls, path)


class _At:
    """A class, since a generator costs several times as much, and a load enters many of these."""

    def __init__(self, kind: type[StateError], path: tuple[str | int, ...]) -> None:
        self._kind, self._path = kind, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StateError):
            raise self._kind(error.problem, *self._path, *error.path) from error.__cause__
        if isinstance(error, KeyError):
            raise self._kind(f"the field {error} is missing", *self._path) from error
        if isinstance(error, (AttributeError, TypeError, ValueError)):
            problem, fields = _fault_in(error)
            raise self._kind(problem, *self._path, *fields) from error


def _fault_in(error: Exception) -> tuple[str, list[str | int]]:
    from pydantic import ValidationError  # reading a store does not load it

    if not isinstance(error, ValidationError):
        return str(error), []
    first = error.errors()[0]
    # Pydantic puts the names of union members, such as `list[str]`, among the fields.
    return first["msg"], [p for p in first["loc"] if isinstance(p, int) or (p.isidentifier() and p != "str")]


class ConversationError(Exception):
    """The root of the errors of journals, stores and replay. It ends a run, even from inside a tool."""


class Cancelled(ConversationError):
    """The message was cancelled. Its handler may catch this, and run more steps to undo its work."""


class UnknownOutcomeError(TimeoutError):
    """A call gave no answer in time, so it may or may not have had its effect."""


_IS_UNKNOWN = "_greenroom_outcome_is_unknown"


def note_outcome(error: TimeoutError, *, is_unknown: bool) -> TimeoutError:
    """The first to say stands, as it was nearest to the call. It is recorded with the error."""
    vars(error).setdefault(_IS_UNKNOWN, is_unknown)
    return error


def has_unknown_outcome(error: BaseException) -> bool:
    return bool(getattr(error, _IS_UNKNOWN, isinstance(error, UnknownOutcomeError)))


class NotWaitingError(ConversationError, LookupError):
    """A signal, an answer or a cancel is for an actor, an ask or a message that is not there."""


class StoreError(ConversationError):
    """The store cannot be reached, read or written."""


class DamagedJournalError(StoreError):
    """A journal is corrupt, incomplete, or in a format newer than this release."""


class UnknownConversationError(ConversationError, LookupError):
    """There is no such conversation, turn or ask."""


class ConversationBusyError(ConversationError):
    """Someone else has the conversation open, or has written to it since it was opened here."""


class ConversationExistsError(ConversationError):
    """A fork or an import was given the id of a conversation that is there already."""


class OpenTurnError(ConversationError):
    """A new task was given while a turn is unfinished."""


class AlreadyAnsweredError(ConversationError):
    """The ask has an answer already."""


class ReplayError(ConversationError):
    """The record does not hold what a replay needs."""


class RerunError(ConversationError):
    """The record of a rerun was to be carried on, forked or played."""


class DivergenceError(ConversationError):
    """Today's code does something other than what was recorded, in a `turn` or over an actor's `message`."""

    def __init__(self, turn: int, actor: str, difference: str, message: str | None = None) -> None:
        super().__init__(turn, actor, difference, message)
        self.turn, self.actor, self.difference, self.message = turn, actor, difference, message

    def __str__(self) -> str:
        if message := getattr(self, "message", None):  # one that an older release stored has none
            return f"{self.actor}, handling {message}: {self.difference}"
        return f"Turn {self.turn}, {self.actor}: {self.difference}"
