"""Running the code that a model writes."""

from ._base import CodeBlock, CodeResult

__all__ = ["CodeBlock", "CodeResult"]
