"""What an assistant knows beyond the talk at hand."""

from ._base import Memory, MemoryContent, MemoryMimeType, MemoryQueryResult, UpdateContextResult
from ._list import ListMemory

__all__ = [
    "ListMemory",
    "Memory",
    "MemoryContent",
    "MemoryMimeType",
    "MemoryQueryResult",
    "UpdateContextResult",
]
