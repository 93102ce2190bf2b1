"""Small helpers for agents of your own, under the names that AutoGen's `utils` modules use."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from ._inference import _without_images
from .models import Image, LLMMessage

_FENCED = re.compile(r"```([^`\n]*)\n(.*?)```", re.DOTALL)


def content_to_str(content: str | Sequence[Any] | BaseModel) -> str:
    """A message's content as text, with a placeholder for each image."""
    if isinstance(content, str):
        return content
    if isinstance(content, BaseModel):
        return content.model_dump_json()
    return "\n".join("<image>" if isinstance(part, Image) else str(part) for part in content)


def remove_images(messages: Sequence[LLMMessage]) -> list[LLMMessage]:
    """The messages, for a model that cannot see."""
    return [each if isinstance(each.content, str) else _without_images(each) for each in messages]


def extract_json_from_str(content: str) -> list[Any]:
    """The JSON in each fenced block or, with none, in the whole text. Raises `ValueError` on other text."""
    blocks = _FENCED.findall(content) or [("", content)]
    for language, _ in blocks:
        if language.strip().lower() not in ("", "json"):
            raise ValueError(f"Expected JSON object, but found language: {language.strip()}")
    return [json.loads(text) for _, text in blocks]
