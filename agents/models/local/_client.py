"""A model that runs in this process, on llama.cpp."""

import os
import secrets
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack
from weakref import WeakValueDictionary

import anyio.to_thread

from greenroom.runtime import needs_extra

from .._errors import ModelUnavailableError
from .._info import ModelFamily, ModelInfo
from ..http._endpoint import Endpoint
from ..http._request import Request
from ..openai._chat import BaseOpenAIChatCompletionClient
from ..openai._options import ChatOptions

if TYPE_CHECKING:
    import openai

_INFO = ModelInfo(
    vision=False, function_calling=True, json_output=True, structured_output=True, family=ModelFamily.UNKNOWN
)


class LocalChatCompletionClient(BaseOpenAIChatCompletionClient):
    """A model on this machine, with no key. It needs the `local` extra.

    `model` is a Hugging Face name, a GGUF file or a folder. The first request downloads, converts and loads
    it as needed. Clients with the same model, `context_window` and `threads` share one copy in memory.

    Among GGUF files it prefers Q4_K_M, and then Q8_0. If there is none, it converts the safetensors of a
    SmolLM2 or a dense Granite 4 once, into `greenroom/models` in your cache directory. The default model
    takes 380 MB there. Delete that folder to get a newer revision.

    llama.cpp serves the model on a loopback port, behind a random key, one request at a time. It unloads when
    its last client is closed or dropped. `context_window` is 8,192 by default. `threads` defaults to half the
    cores, up to 8, because llama.cpp slows severalfold with more threads than free cores.

    The request settings are those of `OpenAIChatCompletionClient`, with `temperature=0` and `max_tokens=1024`
    by default. It takes no pictures.
    """

    _greenroom_api = "local"
    _greenroom_provider = "llama.cpp"

    def __init__(
        self,
        model: str | os.PathLike[str] = "ibm-granite/granite-4.0-350m",
        *,
        context_window: int = 8192,
        threads: int | None = None,
        model_info: ModelInfo | None = None,
        add_name_prefixes: bool = True,
        **options: Unpack[ChatOptions],
    ) -> None:
        threads = _default_threads() if threads is None else threads
        if threads < 1 or context_window < 1:
            raise ValueError("threads and context_window must be at least 1.")
        self._lease = _Lease(os.fspath(model), context_window, threads)
        # Small models follow instructions best without sampling, and may not stop unless they are made to.
        defaults = {"temperature": 0} | ({} if "max_completion_tokens" in options else {"max_tokens": 1024})
        super().__init__(
            Endpoint(self._lease.make_sdk, None),
            create_args={"model": os.fspath(model), **defaults, **options},
            model_info=model_info or _INFO,
            context_window=context_window,
            add_name_prefixes=add_name_prefixes,
            prices={"input": 0, "output": 0},
        )

    async def close(self) -> None:
        """Unload the model, unless another client uses it. A later request loads it again."""
        await super().close()
        await anyio.to_thread.run_sync(self._lease.release)

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        # Shown tools that it may not call, a small model writes the call out as text.
        return super()._greenroom_fields(
            replace(request, tools=[]) if request.tool_choice == "none" else request
        )


def _default_threads() -> int:
    # llama.cpp's threads spin while they wait for each other, so one that loses its core stalls the rest.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cores // 2))


class _Server:
    """llama.cpp's server, on a free loopback port behind a random key. It stops when it is dropped."""

    def __init__(self, file: Path, context_window: int, threads: int) -> None:
        with needs_extra("local"):
            import xllamacpp

        self.key = secrets.token_hex(16)
        params = xllamacpp.CommonParams()
        params.model.path = str(file)
        params.n_ctx = context_window
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
        params.hostnames = ["127.0.0.1"]
        params.api_keys = [self.key]
        params.ui = False
        params.verbosity = 0
        params.cache_ram_mib = 1024  # agents take turns, and each finds its prompt already read
        params.prefill_assistant = False  # answer a final assistant message; do not continue it
        try:
            self._server = xllamacpp.Server(params)
        except RuntimeError as error:
            raise ModelUnavailableError(
                f"llama.cpp could not load {file} as a GGUF model: {error}"
            ) from error
        self.url = f"{self._server.listening_address}/v1"


# Memory belongs to the process, so what is loaded is known process-wide. Only clients keep a server alive.
_servers: WeakValueDictionary[tuple[Path, int, int], _Server] = WeakValueDictionary()
_starting = threading.Lock()


class _Lease:
    """One client's hold on a server."""

    def __init__(self, model: str, context_window: int, threads: int) -> None:
        self._model = model
        self._sizes = (context_window, threads)
        self._server: _Server | None = None

    def make_sdk(self) -> "openai.AsyncOpenAI":
        import openai

        from ._model_files import gguf_file

        with _starting:
            key = (gguf_file(self._model), *self._sizes)
            server = self._server = _servers[key] = _servers.get(key) or _Server(*key)
        direct = openai.DefaultAsyncHttpx2Client(trust_env=False)  # a proxy cannot reach our loopback
        return openai.AsyncOpenAI(
            base_url=server.url, api_key=server.key, http_client=direct, timeout=None, max_retries=0
        )

    def release(self) -> None:
        self._server = None
