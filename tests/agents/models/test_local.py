"""The real default model, converted afresh for each test run."""

import json
import subprocess
import sys
from types import SimpleNamespace
from typing import Literal

import anyio
import pytest
from pydantic import BaseModel

from greenroom.agents.models import (
    AnthropicChatCompletionClient,
    AssistantMessage,
    ContextOverflowError,
    FunctionCall,
    Image,
    LocalChatCompletionClient,
    ModelAuthenticationError,
    ModelRequestError,
    ModelUnavailableError,
    OllamaChatCompletionClient,
    OpenAIChatCompletionClient,
    OpenAIResponsesClient,
    UserMessage,
)
from support.model_calls import PIXEL, WEATHER, answered, ask, complete, streamed
from support.ollama import ollama_server

pytestmark = pytest.mark.timeout(900)

QUESTION = ask("What is the weather in Paris?")
SERVE = """
import sys, xllamacpp
params = xllamacpp.CommonParams()
params.model.path, params.hostnames, params.api_keys = sys.argv[1], ["127.0.0.1"], ["right-key"]
params.n_ctx, params.ui, params.verbosity = 1024, False, 0
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
server = xllamacpp.Server(params)
print(server.listening_address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        import huggingface_hub.constants  # noqa: F401  Fixes the place of downloads before the cache moves.

        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder
    for file in folder.rglob("*.gguf"):
        file.unlink()


@pytest.fixture(scope="module")
def local(cache):
    client = LocalChatCompletionClient(threads=1, context_window=1024, max_tokens=60)
    anyio.run(lambda: client.create(ask(), extra_create_args={"max_tokens": 1}), backend="trio")
    yield client
    anyio.run(client.close)


@pytest.fixture
def gguf(cache, local):
    (file,) = cache.rglob("*.gguf")
    return file


async def check_weather(client, stream):
    first = await complete(client, stream, QUESTION, tools=[WEATHER])
    # So small a model does not always get the city right.
    assert [(call.name, *json.loads(call.arguments)) for call in first.content] == [("get_weather", "city")]
    assert first.usage.prompt_tokens > 80 and first.usage.completion_tokens > 5
    history = [*QUESTION, *answered(first.content, "Sunny, 23 degrees")]
    chunks, second = await streamed(client, history, tools=[WEATHER], tool_choice="none")
    assert len(chunks) > 3 and "".join(chunks) == second.content and "23" in second.content


async def test_the_clients_drive_a_real_llama_cpp_server(gguf):
    command = [sys.executable, "-c", SERVE, gguf]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            options = {
                "model": "granite",
                "base_url": f"{server.stdout.readline().strip()}/v1",
                "temperature": 0,
            }
            await check_weather(
                OpenAIChatCompletionClient(**options, api_key="right-key", max_tokens=60), True
            )
            await check_weather(
                OpenAIResponsesClient(**options, api_key="right-key", max_output_tokens=60), True
            )
            options = {
                "model": "granite",
                "base_url": options["base_url"].removesuffix("/v1"),
                "temperature": 0,
            }
            await check_weather(
                AnthropicChatCompletionClient(**options, api_key="right-key", max_tokens=60), True
            )
            with pytest.raises(ModelAuthenticationError):
                await OpenAIChatCompletionClient(**options, api_key="wrong-key").create(QUESTION)
        finally:
            server.kill()


async def test_the_clients_drive_a_real_ollama_server(gguf, tmp_path):
    with ollama_server(gguf, tmp_path) as url:
        options = {"model": "granite", "api_key": "", "max_tokens": 60, "temperature": 0}
        native = OllamaChatCompletionClient(host=url, context_window=1024, **options)
        await check_weather(native, False)
        await check_weather(AnthropicChatCompletionClient(base_url=url, **options), False)
        await check_weather(OpenAIChatCompletionClient(base_url=f"{url}/v1", **options), True)
        # By default it would drop the first message, and answer.
        with pytest.raises(ContextOverflowError):
            await native.create([*ask("word " * 2000), AssistantMessage(content="ok", source="bot"), *ask()])
        # And it would drop the picture.
        with pytest.raises(ModelRequestError, match="cannot see"):
            await native.create(ask(["What is this?", Image.from_base64(PIXEL)]))


async def test_tools(local):
    await check_weather(local, stream=False)


async def test_the_speaker_reaches_the_model_which_keeps_to_a_schema(local):
    class Answer(BaseModel):
        colour: Literal["teal", "mauve"]

    short, long = [
        await local.create([UserMessage(content="Pick a colour.", source=source)], json_output=Answer)
        for source in ("ann", "ann_of_green_gables")
    ]
    assert long.usage.prompt_tokens > short.usage.prompt_tokens
    assert json.loads(short.content) in ({"colour": "teal"}, {"colour": "mauve"})


async def test_awkward_histories_are_answered(local):
    history = [*ask(), *answered([FunctionCall("1", '{"city": "Par', "get_weather")], "Bad arguments")]
    history += [AssistantMessage(content=text, source="bot") for text in ("Xyzzy.", "Plugh.")]
    result = await local.create(history, extra_create_args={"max_tokens": 1})
    assert result.usage.completion_tokens == 1 and "Plugh" not in result.content


async def test_an_overflow_is_named(local):
    with pytest.raises(ContextOverflowError):
        await local.create(ask("word " * 2000))


async def test_a_file_and_its_folder_share_the_loaded_model(gguf, monkeypatch):
    monkeypatch.delattr("xllamacpp.Server")
    for model in gguf, gguf.parent:
        client = LocalChatCompletionClient(model, threads=1, context_window=1024, max_tokens=1)
        assert (await client.create(ask())).finish_reason == "length"
        await client.close()


@pytest.mark.parametrize(("name", "wanted"), [("a/b", "b-Q4_K_M.gguf"), ("a/b:f16", "b-F16-*-of-00002.gguf")])
async def test_a_hubs_gguf_file_is_fetched_once(gguf, name, wanted, tmp_path, monkeypatch):
    files = ["README.md", "mmproj-Q4_K_M.gguf", "b-Q2_K.gguf", "b-Q4_K_M.gguf"]
    files += ["b-F16-00002-of-00002.gguf", "b-F16-00001-of-00002.gguf"]
    fetched = []

    def download(repository, allow_patterns):
        fetched.extend(allow_patterns)
        (tmp_path / allow_patterns[0].replace("*", "00001")).symlink_to(gguf)
        return tmp_path

    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])
    monkeypatch.setattr("huggingface_hub.model_info", lambda repository: listing)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    client = LocalChatCompletionClient(name, threads=1, context_window=256, max_tokens=1)
    for _ in range(2):
        assert (await client.create(ask())).usage.completion_tokens == 1
        await client.close()
    assert fetched == [wanted]


async def test_what_is_not_a_model_is_refused(cache, tmp_path):
    async def refused(model, kind, text):
        with pytest.raises(kind, match=text):
            await LocalChatCompletionClient(model, threads=1).create(ask())

    await refused(tmp_path / "missing.gguf", FileNotFoundError, "missing.gguf")
    await refused(tmp_path, ValueError, "config.json")
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    (tmp_path / "tokenizer.json").write_text("{}")
    await refused(tmp_path, ValueError, "'qwen3'.*GGUF build")
    await refused(tmp_path / "config.json", ModelUnavailableError, "config.json")
