"""What an assistant knows beyond the talk at hand."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._base import Memory, MemoryContent, MemoryMimeType, MemoryQueryResult, UpdateContextResult

if TYPE_CHECKING:
    from ._chroma import ChromaDBVectorMemory
    from ._chroma_configs import (
        ChromaDBVectorMemoryConfig,
        CustomEmbeddingFunctionConfig,
        DefaultEmbeddingFunctionConfig,
        HttpChromaDBVectorMemoryConfig,
        OpenAIEmbeddingFunctionConfig,
        PersistentChromaDBVectorMemoryConfig,
        SentenceTransformerEmbeddingFunctionConfig,
    )
    from ._list import ListMemory
else:
    __getattr__, __dir__ = load_on_use(__name__, "._list", "._chroma_configs", "._chroma")

__all__ = [
    "ChromaDBVectorMemory",
    "ChromaDBVectorMemoryConfig",
    "CustomEmbeddingFunctionConfig",
    "DefaultEmbeddingFunctionConfig",
    "HttpChromaDBVectorMemoryConfig",
    "ListMemory",
    "Memory",
    "MemoryContent",
    "MemoryMimeType",
    "MemoryQueryResult",
    "OpenAIEmbeddingFunctionConfig",
    "PersistentChromaDBVectorMemoryConfig",
    "SentenceTransformerEmbeddingFunctionConfig",
    "UpdateContextResult",
]
