"""The coder of a Magentic-One team."""

from typing import Any

from ._assistant import AssistantAgent
from .models import ChatCompletionClient

_DESCRIPTION = "Reasons, and writes code."
_SYSTEM_MESSAGE = """\
You solve problems by reasoning and by writing code, which another member of the team runs.
Give a whole script in one fenced block marked python or sh, and have it print its result.
If it fails, give the whole script again, corrected."""


class MagenticOneCoderAgent(AssistantAgent):
    """Writes scripts for a `CodeExecutorAgent` to run. It takes any setting of an `AssistantAgent`."""

    def __init__(self, name: str, model_client: ChatCompletionClient, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {"description": _DESCRIPTION, "system_message": _SYSTEM_MESSAGE}
        super().__init__(name, model_client, **defaults | kwargs)
