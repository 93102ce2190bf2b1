from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.state import ConversationError


class AgentError(RuntimeError):
    """A participant, or the manager's choice of speaker, failed. The original error is the cause."""

    def __init__(self, agent: str, problem: str) -> None:
        super().__init__(agent, problem)
        self.agent, self._problem = agent, problem

    def __str__(self) -> str:
        return f"{self._problem} (in {self.agent})"


class SpeakerError(ValueError, RuntimeError):
    """The next speaker is not one of the participants, or there is none."""


@contextmanager
def blame(agent: str) -> Iterator[None]:
    """Report the block's failure as `agent`'s."""
    try:
        yield
    except (AgentError, SpeakerError, ConversationError):
        raise
    except Exception as error:
        raise AgentError(agent, f"{type(error).__name__}: {error}") from error
