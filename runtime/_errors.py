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
