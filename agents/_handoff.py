from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from .tools import BaseTool, FunctionTool


class Handoff(BaseModel):
    """A tool with which a model passes the conversation to `target`. Only `target` is required."""

    model_config = ConfigDict(defer_build=True)

    target: str
    description: str = ""
    name: str = ""
    message: str = ""

    @model_validator(mode="after")
    def _fill_in(self) -> "Handoff":
        self.description = self.description or f"Pass the conversation to {self.target}."
        self.name = self.name or f"transfer_to_{self.target}".lower()
        self.message = self.message or f"Transferred to {self.target}, who takes over from here."
        if not self.name.isidentifier():
            raise ValueError(f"Handoff name must be a valid identifier: {self.name}")
        return self

    @property
    def handoff_tool(self) -> BaseTool[BaseModel, Any]:
        async def hand_off() -> str:
            return self.message

        return FunctionTool(hand_off, self.description, self.name, strict=True)
