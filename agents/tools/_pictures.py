"""Pictures in what a tool returns."""

from typing import Any

from ..models import Image

Content = list[str | Image]


def pictured(value: Any) -> Content | None:
    """The parts of a value that is an `Image`, or a list of text and images. Otherwise None."""
    parts = list(value) if isinstance(value, list | tuple) else [value]
    has_picture = any(isinstance(part, Image) for part in parts)
    return parts if has_picture and all(isinstance(part, str | Image) for part in parts) else None
