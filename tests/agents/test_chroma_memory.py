"""ChromaDBVectorMemory, on real Chroma databases."""

import json
import subprocess
import sys
import time
from pathlib import Path

import anyio
import chromadb
import httpx2
import huggingface_hub
import pytest
from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

from greenroom.agents import AssistantAgent
from greenroom.agents.memory import (
    ChromaDBVectorMemory,
    CustomEmbeddingFunctionConfig,
    HttpChromaDBVectorMemoryConfig,
    Memory,
    MemoryContent,
    MemoryMimeType,
    OpenAIEmbeddingFunctionConfig,
    PersistentChromaDBVectorMemoryConfig,
)
from greenroom.agents.models import ReplayChatCompletionClient
from greenroom.state import ConfigError, open_store
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat
from support.chat import assistant
from support.programs import free_port
from support.site import Site

# Chroma warns of an embedding function that it cannot write in its own configs.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def letters(alphabet):
    """Embeds a text as its counts of these letters, so that a test can work out a score."""
    import chromadb

    class Letters(chromadb.EmbeddingFunction):
        def __call__(self, input):
            return [[float(text.count(letter)) for letter in alphabet] for text in input]

    return Letters()


LETTERS = CustomEmbeddingFunctionConfig(function=letters, params={"alphabet": "ab"})


@pytest.fixture
async def make(tmp_path):
    made = []

    def make(**settings):
        usual = {"persistence_path": str(tmp_path / "db"), "embedding_function_config": LETTERS}
        made.append(ChromaDBVectorMemory(PersistentChromaDBVectorMemoryConfig(**usual | settings)))
        return made[-1]

    yield make
    for memory in made:
        await memory.close()


async def filled(memory, *texts):
    for text in texts:
        await memory.add(MemoryContent(content=text, mime_type=MemoryMimeType.TEXT))
    return memory


async def found(memory, query, **options):
    return [each.content for each in (await memory.query(query, **options)).results]


async def scores(memory, query):
    return {each.content: round(each.metadata["score"], 3) for each in (await memory.query(query)).results}


@pytest.fixture
def minilm(tmp_path, monkeypatch):
    """Chroma's default model, from the hub's cache in place of Chroma's own download."""
    folder = tmp_path / "model" / "onnx"
    folder.mkdir(parents=True)
    for name in "onnx/model.onnx", "tokenizer.json":
        (folder / Path(name).name).symlink_to(
            huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
        )
    monkeypatch.setattr(ONNXMiniLM_L6_V2, "DOWNLOAD_PATH", folder.parent)
    monkeypatch.setattr(ONNXMiniLM_L6_V2, "_download_model_if_not_exists", lambda self: None)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_assistant_is_shown_what_is_near_in_meaning(make, minilm):
    memory = make(embedding_function_config={"function_type": "default"}, score_threshold=0.25)
    await filled(memory, "The user is allergic to peanuts.", "The train to Lyon leaves at noon.")
    agent = assistant("cook", "No nuts.", memory=[memory])
    result = await agent.run(task="Which foods must I avoid?")
    assert agent.model.prompts[0][-1] == "You remember, nearest first:\n1. The user is allergic to peanuts."
    assert result.messages[1].type == "MemoryQueryEvent"


async def test_what_goes_in_comes_back_after_a_close(make):
    memory, metadata = make(), {"user": "ann"}
    await memory.add(
        MemoryContent(content={"Name": "Zoë a"}, mime_type="application/json", metadata=metadata)
    )
    await memory.add(MemoryContent(content="<b>", mime_type="text/html"))
    await memory.close()
    first, second = (await make().query(MemoryContent(content="a", mime_type="text/plain"))).results
    assert (first.content, first.mime_type) == ({"Name": "Zoë a"}, MemoryMimeType.JSON)
    assert (second.content, second.mime_type) == ("<b>", "text/html")
    assert first.metadata.keys() == {"user", "mime_type", "score", "id"} and metadata == {"user": "ann"}
    assert await found(memory, "b", where={"user": "ann"}) == [{"Name": "Zoë a"}]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("cosine", {"aaa": 1, "ab": 0.707}), ("l2", {"ab": 0.5, "b": 0.333}), ("ip", {"aaa": 3, "ab": 1})],
)
async def test_the_metric_and_k_decide_the_results(make, metric, expected):
    assert await scores(await filled(make(distance_metric=metric, k=2), "aaa", "ab", "b"), "a") == expected


async def test_a_collection_keeps_its_metric(make):
    await filled(make(distance_metric="ip"), "a")
    with pytest.raises(ValueError, match="was made with distance_metric='ip'"):
        await make().query("a")


async def test_a_collection_as_autogen_makes_it_keeps_its_scores(make, tmp_path):
    with chromadb.PersistentClient(tmp_path / "db") as client:
        collection = client.create_collection(
            "memory_store", metadata={"distance_metric": "cosine"}, embedding_function=letters("ab")
        )
        collection.add(["1"], documents=["{'a': 'b'}"], metadatas=[{"mime_type": "MemoryMimeType.JSON"}])
    assert await scores(make(), "a") == {"{'a': 'b'}": 0.5}


async def test_clear_empties_one_collection_and_reset_needs_leave(make):
    one, twin, other = make(), make(), make(collection_name="other")
    async with anyio.create_task_group() as tasks:  # they open one folder at once
        for memory in one, twin, other:
            tasks.start_soon(filled, memory, "a")
    await one.clear()
    assert (await found(twin, "a"), await found(other, "a")) == ([], ["a"])
    with pytest.raises(RuntimeError, match="allow_reset=True"):
        await other.reset()


async def test_reset_leaves_a_memory_that_works(make):
    memory = await filled(make(allow_reset=True), "a")
    await memory.reset()
    assert await found(await filled(memory, "ab"), "a") == ["ab"]


async def test_a_write_that_runs_again_is_stored_once(make):
    class LosesItsReply(ChromaDBVectorMemory):
        async def add(self, content, cancellation_token=None):
            await super().add(content)
            if faults:
                raise faults.pop()

    class Diarist(AssistantAgent):
        async def respond(self, messages, token, emit):
            await filled(memory, "ab", "ab")
            return await super().respond(messages, token, emit)

    faults, memory = [OSError("cut off")], LosesItsReply(make()._to_config())
    team = RoundRobinGroupChat([Diarist("a", ReplayChatCompletionClient(["Noted."]))], max_turns=1)
    async with open_store(":memory:") as store, Conversation(team, store, "c") as chat:
        with pytest.raises(AgentError):
            await chat.run(task="Note it twice.")
        await chat.resume()
    assert await found(memory, "ab") == ["ab", "ab"]
    await memory.close()


async def test_bytes_are_refused(make):
    with pytest.raises(ValueError, match="Chroma holds text"):
        await make().add(MemoryContent(content=b"a", mime_type=MemoryMimeType.BINARY))


async def test_a_dump_loads_with_trust(make):
    memory = await filled(make(k=1), "a", "b")
    config = json.loads(memory.dump_component().model_dump_json())
    with pytest.raises(ConfigError, match="trusted=True"):
        Memory.load_component(config)
    loaded = Memory.load_component(config, trusted=True)
    assert await found(loaded, "b") == ["b"]
    await loaded.close()
    config["config"]["top_k"] = 2
    with pytest.raises(ConfigError, match=r"config\.top_k"):
        Memory.load_component(config, trusted=True)


def test_secrets_are_in_no_dump_or_repr():
    config = HttpChromaDBVectorMemoryConfig(
        headers={"X-Chroma-Token": "made-up"},
        embedding_function_config=OpenAIEmbeddingFunctionConfig(api_key="made-up"),
    )
    assert "made-up" not in repr(config) + ChromaDBVectorMemory(config).dump_component().model_dump_json()


async def test_openai_embeddings_use_the_key_that_is_given(make, monkeypatch):
    keys = []

    def embed(request):
        keys.append(request.headers["Authorization"])
        request.rfile.read(int(request.headers["Content-Length"]))
        body = {"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [1.0, 0.0]}]}
        request.answer(200, {"Content-Type": "application/json"}, json.dumps(body).encode())

    with Site("127.0.0.1") as site:
        site.pages["/embeddings"] = embed
        monkeypatch.setenv("OPENAI_BASE_URL", site.url)
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        memory = make(embedding_function_config=OpenAIEmbeddingFunctionConfig(api_key="made-up"))
        assert await found(await filled(memory, "a"), "b") == ["a"]
    assert keys == ["Bearer made-up"] * 2


@pytest.fixture
def server_port(tmp_path):
    port = free_port()
    command = [Path(sys.executable).with_name("chroma"), "run", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--path", tmp_path], stdout=subprocess.DEVNULL) as server:
        try:
            while not answers(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def answers(port):
    try:
        return httpx2.get(f"http://127.0.0.1:{port}/api/v2/heartbeat").is_success
    except httpx2.TransportError:
        return False


@pytest.mark.timeout(120)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_memory_on_a_server(server_port):
    config = HttpChromaDBVectorMemoryConfig(
        host="127.0.0.1", port=server_port, embedding_function_config=LETTERS
    )
    writer = await filled(ChromaDBVectorMemory(config), "a", "ab")
    reader = Memory.load_component(writer.dump_component(), trusted=True)
    assert await scores(reader, "a") == {"a": 1, "ab": 0.707}
    await writer.close()
    await reader.close()
