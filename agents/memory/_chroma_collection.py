"""One collection of a Chroma database, opened on first use. Every method blocks."""

import os
from collections import defaultdict
from threading import Lock
from typing import Any, NamedTuple

from greenroom.runtime import needs_extra

from ._chroma_configs import DatabaseConfig, EmbeddingFunctionConfig

# Chroma's clients of one folder share an engine, which it starts and stops with no lock of its own.
_locks: dict[str, Lock] = defaultdict(Lock)


class Match(NamedTuple):
    id: str
    text: str
    metadata: dict[str, Any]
    score: float


class Collection:
    def __init__(self, config: DatabaseConfig) -> None:
        self._config = config
        self._place = config.host if config.client_type == "http" else config.persistence_path
        self._opened: tuple[Any, Any] | None = None

    def put(self, id: str, text: str, metadata: dict[str, Any]) -> None:
        _, collection = self._open()
        collection.upsert(ids=[id], documents=[text], metadatas=[metadata])

    def nearest(self, text: str, options: dict[str, Any]) -> list[Match]:
        _, collection = self._open()
        found = collection.query(query_texts=[text], **{"n_results": self._config.k, **options})
        columns = [found[name][0] for name in ("ids", "documents", "metadatas", "distances")]
        space = _space(collection)
        return [
            Match(id, document or "", metadata or {}, self._score(distance, space))
            for id, document, metadata, distance in zip(*columns, strict=True)
        ]

    def clear(self) -> None:
        """The collection stays, since other memories may have it open."""
        client, collection = self._open()
        while ids := collection.get(limit=client.get_max_batch_size(), include=[])["ids"]:
            collection.delete(ids=ids)

    def reset(self) -> None:
        client, _ = self._open()
        client.reset()
        self.close()

    def close(self) -> None:
        with _locks[self._place]:
            opened, self._opened = self._opened, None
            if opened:
                opened[0].close()

    def _open(self) -> tuple[Any, Any]:
        with _locks[self._place]:
            if self._opened is None:
                client = _client(self._config)
                try:
                    self._opened = client, _collection(client, self._config)
                except BaseException:
                    client.close()
                    raise
            return self._opened

    def _score(self, distance: float, space: str) -> float:
        if space != "l2":
            return 1 - distance
        # Between vectors of length 1, as most models give, the squared distance is 2 - 2 cos.
        return 1 - distance / 2 if self._config.distance_metric == "cosine" else 1 / (1 + distance)


def _client(config: DatabaseConfig) -> Any:
    with needs_extra("chromadb"):
        import chromadb
    settings = chromadb.config.Settings(allow_reset=config.allow_reset)
    shared: dict[str, Any] = {"settings": settings, "tenant": config.tenant, "database": config.database}
    if config.client_type == "http":
        return chromadb.HttpClient(config.host, config.port, config.ssl, config.headers, **shared)
    return chromadb.PersistentClient(os.path.expanduser(config.persistence_path), **shared)


def _collection(client: Any, config: DatabaseConfig) -> Any:
    collection = client.get_or_create_collection(
        config.collection_name,
        configuration={"hnsw": {"space": config.distance_metric}},
        embedding_function=_embedding_function(config.embedding_function_config),
    )
    # AutoGen makes every collection with l2, whatever its config says.
    if (space := _space(collection)) not in ("l2", config.distance_metric):
        raise ValueError(
            f"The collection {config.collection_name!r} was made with distance_metric={space!r}, "
            f"which cannot change to {config.distance_metric!r}"
        )
    return collection


def _space(collection: Any) -> str:
    configuration = collection.configuration_json
    return str((configuration.get("hnsw") or configuration["spann"])["space"])


def _embedding_function(config: EmbeddingFunctionConfig) -> Any:
    from chromadb.utils import embedding_functions

    match config.function_type:
        case "default":
            return embedding_functions.DefaultEmbeddingFunction()
        case "sentence_transformer":
            return embedding_functions.SentenceTransformerEmbeddingFunction(config.model_name)
        case "openai":
            return embedding_functions.OpenAIEmbeddingFunction(
                config.api_key or None, config.model_name, api_key_env_var="OPENAI_API_KEY"
            )
        case "custom":
            return config.function(**config.params)
