"""The shape of a config."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from .._errors import StateError

ComponentType = Literal["model", "agent", "tool", "termination", "token_provider", "workbench"] | str


class ConfigError(StateError):
    """A component cannot be dumped, or a config cannot be loaded. `path` leads to the field at fault."""


class ComponentModel(BaseModel):
    """The class named by `provider`, and the settings that build one."""

    model_config = ConfigDict(defer_build=True, extra="forbid", hide_input_in_errors=True)

    provider: str
    component_type: ComponentType | None = None
    version: int | None = None
    component_version: int | None = None
    description: str | None = None
    label: str | None = None
    config: dict[str, Any]
    shared: int | None = Field(default=None, exclude_if=lambda number: number is None)
    """Equal configs that have the same number load as one object."""
