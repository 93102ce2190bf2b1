"""The settings of a `ChromaDBVectorMemory`."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_serializer, field_validator

from greenroom.state._internal import read_function, write_function


class _Settings(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid", hide_input_in_errors=True)


class DefaultEmbeddingFunctionConfig(_Settings):
    """Chroma's own copy of all-MiniLM-L6-v2, which it downloads on first use."""

    function_type: Literal["default"] = "default"


class SentenceTransformerEmbeddingFunctionConfig(_Settings):
    """Needs the `sentence-transformers` package."""

    function_type: Literal["sentence_transformer"] = "sentence_transformer"
    model_name: str = "all-MiniLM-L6-v2"


class OpenAIEmbeddingFunctionConfig(_Settings):
    """With no `api_key`, the key is `OPENAI_API_KEY`."""

    function_type: Literal["openai"] = "openai"
    api_key: str = Field(default="", repr=False)
    model_name: str = "text-embedding-ada-002"


class CustomEmbeddingFunctionConfig(_Settings):
    """`function(**params)` gives a Chroma `EmbeddingFunction`."""

    function_type: Literal["custom"] = "custom"
    function: Callable[..., Any]
    params: dict[str, Any] = Field(default_factory=dict, repr=False)

    @field_serializer("function", when_used="json")
    def _write_function(self, function: Callable[..., Any]) -> dict[str, str]:
        return write_function(function)

    @field_validator("function", mode="before")
    @classmethod
    def _read_function(cls, function: Any) -> Any:
        is_written = isinstance(function, dict) and function.keys() in ({"source_code"}, {"function"})
        return read_function(function) if is_written else function


EmbeddingFunctionConfig = (
    DefaultEmbeddingFunctionConfig
    | SentenceTransformerEmbeddingFunctionConfig
    | OpenAIEmbeddingFunctionConfig
    | CustomEmbeddingFunctionConfig
)


class ChromaDBVectorMemoryConfig(_Settings):
    """What the two kinds share. A query gives the `k` nearest memories that score `score_threshold`.

    `distance_metric` is fixed when the collection is made. The score is the cosine, the dot product for `ip`,
    or 1 / (1 + squared distance) for `l2`. `allow_reset` lets `reset()` delete every collection, and
    memories that share a folder must agree on it.
    """

    client_type: Literal["persistent", "http"]
    collection_name: str = "memory_store"
    distance_metric: Literal["cosine", "l2", "ip"] = "cosine"
    k: PositiveInt = 3
    score_threshold: float | None = None
    allow_reset: bool = False
    tenant: str = "default_tenant"
    database: str = "default_database"
    embedding_function_config: EmbeddingFunctionConfig = Field(
        default_factory=DefaultEmbeddingFunctionConfig, discriminator="function_type"
    )


class PersistentChromaDBVectorMemoryConfig(ChromaDBVectorMemoryConfig):
    """A database in a folder."""

    client_type: Literal["persistent"] = "persistent"
    persistence_path: str = "./chroma_db"


class HttpChromaDBVectorMemoryConfig(ChromaDBVectorMemoryConfig):
    """A database on a Chroma server."""

    client_type: Literal["http"] = "http"
    host: str = "localhost"
    port: int = 8000
    ssl: bool = False
    headers: dict[str, str] | None = Field(default=None, repr=False)


DatabaseConfig = PersistentChromaDBVectorMemoryConfig | HttpChromaDBVectorMemoryConfig
