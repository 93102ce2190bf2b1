from greenroom.state import ConversationError, Suspended


class AgentError(RuntimeError):
    """A participant, or the manager's choice of speaker, failed. The original error is the cause."""

    def __init__(self, agent: str, problem: str) -> None:
        super().__init__(agent, problem)
        self.agent, self._problem = agent, problem

    def __str__(self) -> str:
        return f"{self._problem} (in {self.agent})"


class SpeakerError(ValueError, RuntimeError):
    """The next speaker is not one of the participants, or there is none."""


class attribute_errors:
    """Report the block's failure as `agent`'s. Hot code enters it only to raise what it has caught."""

    __slots__ = ("_agent",)

    def __init__(self, agent: str) -> None:
        self._agent = agent

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, BaseExceptionGroup) and error.split(Suspended)[1] is None:
            raise Suspended from None  # an ask from within a task group of the agent's own
        if isinstance(error, Exception) and not isinstance(error, _NAMED):
            raise AgentError(self._agent, f"{type(error).__name__}: {error}") from error


_NAMED = (AgentError, SpeakerError, ConversationError)
