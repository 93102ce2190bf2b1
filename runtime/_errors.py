"""The ways in which a message can fail to be handled."""


class OperationCancelled(BaseException):
    """What a cancelled `CancellationToken` raises on trio; on asyncio it is `asyncio.CancelledError`."""


class CantHandleException(Exception):
    """A handler was given a message that it does not take."""


class UndeliverableException(Exception):
    """A message could not reach its recipient."""


class UnknownRecipientError(UndeliverableException, LookupError):
    """No agent type or instance is registered for an id."""


class RuntimeStoppedError(UndeliverableException, RuntimeError):
    """The runtime stopped before the message was handled."""


class ActorStoppedError(UnknownRecipientError):
    """The recipient was stopped by its supervision policy."""


class DeadlockError(RuntimeError):
    """Waiting would never end, because the actors named wait on each other."""


class DuplicateMessageError(ValueError):
    """A durable actor has had another message with this `message_id`."""


class MessageDroppedException(Exception):
    """An intervention handler dropped the request or its reply."""


class NotAccessibleError(Exception):
    """The actor lives in another process, so its instance is out of reach."""


class SerializationError(ValueError):
    """A value cannot be encoded, or bytes cannot be decoded."""


class OtherCodeError(SerializationError):
    """A stored state or a call was made by another version of an actor's class, which this one can't take."""


class exit_as_error:
    """Turns `sys.exit()` into an ordinary failure. Libraries call it, as argparse does on a bad option."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SystemExit):
            raise error_of_exit(error)


def error_of_exit(exit: SystemExit) -> RuntimeError:
    error = RuntimeError(f"The code called sys.exit({exit.code!r})")
    error.__cause__ = exit
    return error
