"""Which key reaches which server. Every key is made up."""

import copy
import json
import pickle

import pytest
from pydantic import BaseModel, SecretStr

from greenroom.agents import AssistantAgent
from greenroom.agents.models import (
    AnthropicChatCompletionClient,
    AzureOpenAIChatCompletionClient,
    ChatCompletionCache,
    ChatCompletionClient,
    ModelAuthenticationError,
    OllamaChatCompletionClient,
    OpenAIChatCompletionClient,
    OpenAIResponsesClient,
)
from greenroom.state import Component, ComponentModel
from support.model_calls import ask
from support.model_server import ModelServer, error

load = ChatCompletionClient.load_component

# Each client's class, its setting for an address, and the variable that names its server.
KINDS = {
    "chat": (OpenAIChatCompletionClient, "base_url", "OPENAI_BASE_URL"),
    "responses": (OpenAIResponsesClient, "base_url", "OPENAI_BASE_URL"),
    "azure": (AzureOpenAIChatCompletionClient, "azure_endpoint", "AZURE_OPENAI_ENDPOINT"),
    "anthropic": (AnthropicChatCompletionClient, "base_url", "ANTHROPIC_BASE_URL"),
    "ollama": (OllamaChatCompletionClient, "host", "OLLAMA_HOST"),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for maker in "OPENAI", "AZURE_OPENAI", "ANTHROPIC", "OLLAMA":
        monkeypatch.setenv(f"{maker}_API_KEY", "ambient-key")
    for name in "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.setenv(name, "ambient-extra")
    for name in "OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS":
        monkeypatch.setenv(name, "X-Gateway: ambient-extra")
    monkeypatch.setenv("OPENAI_API_VERSION", "1")
    for _, _, variable in KINDS.values():
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def server():
    with ModelServer(*[error(401, "Who are you?")] * 9) as server:
        yield server


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def make(kind, server):
    return lambda **options: kind[0](model="m", **{kind[1]: server.origin}, **options)


def written(component):
    return json.loads(component.dump_component().model_dump_json())


async def sent_by(client, server):
    with pytest.raises(ModelAuthenticationError):
        await client.create(ask())
    await client.close()
    return str(server.headers[-1])


async def test_a_dump_keeps_its_key_in_this_process_and_shows_it_nowhere(make, server):
    for key in "own-key", SecretStr("own-key"):
        dump = ChatCompletionCache(make(api_key=key)).dump_component()
        assert "own-key" not in f"{dump!r} {dump.model_dump_json()} {json.dumps(dump.model_dump())}"
        assert b"own-key" not in pickle.dumps(dump)
        for config in dump, dump.model_dump(), copy.deepcopy(dump):
            headers = await sent_by(load(config), server)
            assert "own-key" in headers and "ambient" not in headers


@pytest.mark.parametrize("trusted", [False, True])
async def test_a_config_that_lost_its_key_borrows_none_and_says_how_to_supply_one(make, server, trusted):
    client = load(written(make(api_key="own-key")), trusted=trusted)
    with pytest.raises(ModelAuthenticationError, match="Put api_key in the config"):
        await client.create(ask())
    assert "ambient" not in await sent_by(client, server)
    assert "ambient" not in await sent_by(load(client.dump_component(), trusted=True), server)


async def test_a_config_with_no_key_borrows_one_only_if_trusted(make, server):
    assert "ambient" not in await sent_by(load(written(make())), server)
    assert "ambient-key" in await sent_by(load(written(make()), trusted=True), server)
    assert "ambient-key" in await sent_by(make(), server)


async def test_the_key_goes_to_the_server_that_the_environment_names(make, kind, server, monkeypatch):
    config = written(make(api_key="own-key"))
    monkeypatch.setenv(kind[2], f"{server.origin}/")
    assert "ambient-key" in await sent_by(load(config), server)
    monkeypatch.setenv(kind[2], f"{server.origin}/another-tenant")
    assert "ambient" not in await sent_by(load(config), server)


async def test_an_empty_key_sends_none(make, server):
    for client in make(api_key=""), load(written(make(api_key="")), trusted=True):
        await sent_by(client, server)
        assert not {"authorization", "api-key", "x-api-key"} & {name.lower() for name in server.headers[-1]}


async def test_credentials_of_other_kinds_are_withheld_too(make, server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "ambient-token")
    for name in "OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS":
        monkeypatch.setenv(name, "Authorization: Bearer ambient-header")
    assert "ambient" not in await sent_by(load(written(make())), server)
    headers = await sent_by(load(make(api_key="own-key").dump_component()), server)
    assert "own-key" in headers and "ambient" not in headers


async def test_ollama_is_never_sent_what_is_openais(server):
    assert "ambient-extra" not in await sent_by(OllamaChatCompletionClient("m", host=server.origin), server)


class WrapperConfig(BaseModel):
    client: ComponentModel


class Wrapper(ChatCompletionCache, Component[WrapperConfig]):
    component_config_schema = WrapperConfig
    component_provider_override = "tests.keys.Wrapper"

    def _to_config(self):
        return WrapperConfig(client=self.client.dump_component())

    @classmethod
    def _from_config(cls, config):
        return cls(load(config.client))


async def test_the_rules_hold_inside_a_config_of_ones_own_design(server):
    wrapper = Wrapper(server.client(api_key="own-key"))
    assert "own-key" in await sent_by(load(wrapper.dump_component()), server)
    assert "ambient" not in await sent_by(load(written(wrapper), trusted=True), server)


async def test_a_copy_of_an_agent_keeps_its_key(make, server):
    with pytest.raises(ModelAuthenticationError):
        await copy.deepcopy(AssistantAgent("a", make(api_key="own-key"))).run(task="Hi")
    assert "own-key" in str(server.headers[0])
