from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from greenroom.state import StateError, thaw

from .._assistant import AssistantAgent
from ..models import AssistantMessage, UserMessage
from ._model import AnyTool, HostedModel, split_tools

if TYPE_CHECKING:
    import openai


class OpenAIAgent(AssistantAgent):
    """An assistant on the Responses API, whose `tools` may be the server's as well as functions.

    A hosted tool is a name such as "web_search", or a mapping in the API's form. The agent keeps its
    history itself, so it also works with `store=False`.
    """

    def __init__(
        self,
        name: str,
        description: str,
        client: openai.AsyncOpenAI,
        model: str,
        instructions: str,
        tools: Sequence[AnyTool] | None = None,
        temperature: float | None = 1,
        max_output_tokens: int | None = None,
        json_mode: bool = False,
        store: bool = True,
        truncation: str = "disabled",
        *,
        model_client_stream: bool = False,
        max_tool_iterations: int = 20,
    ) -> None:
        hosted, local = split_tools(tools)
        if any(tool["type"] == "file_search" and not tool.get("vector_store_ids") for tool in hosted):
            raise ValueError('File search needs stores: {"type": "file_search", "vector_store_ids": [...]}')
        model_client = HostedModel(
            client,
            model,
            lambda: hosted,
            temperature=temperature,
            max_output_tokens=max_output_tokens,
            text={"format": {"type": "json_object"}} if json_mode else None,
            store=store,
            truncation=truncation,
        )
        super().__init__(
            name,
            model_client,
            tools=local,
            description=description,
            system_message=instructions or "",
            model_client_stream=model_client_stream,
            reflect_on_tool_use=True,
            max_tool_iterations=max_tool_iterations,
        )

    async def load_state(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.get("type") == "OpenAIAgentState":  # as AutoGen saves it
            with StateError.at("history"):
                messages = [self.__from_history(entry) for entry in thaw(state["history"])]
            state = {"type": "AssistantAgentState", "llm_context": {"messages": messages}}
        await super().load_state(state)

    def __from_history(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        if entry["role"] == "assistant":
            return AssistantMessage(content=entry["content"], source=self.name).model_dump()
        return UserMessage(content=entry["content"], source=entry["role"]).model_dump()
