"""Dumping and loading: what is kept, what is refused, secrets, trust, and classes of a user's own."""

import copy
import functools
import gc
import json
import math
import pickle
import sys
import urllib.parse
import weakref
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, SecretStr

from greenroom.agents import AssistantAgent, BaseChatAgent, ChatAgent, Response, Team, UserProxyAgent
from greenroom.agents.executors import LocalCommandLineCodeExecutor
from greenroom.agents.memory import ListMemory, MemoryContent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import (
    AzureOpenAIChatCompletionClient,
    ChatCompletionClient,
    OpenAIChatCompletionClient,
    ReplayChatCompletionClient,
    UserMessage,
)
from greenroom.agents.tools import AgentTool, FunctionTool, StaticWorkbench
from greenroom.agents.tools.mcp import McpWorkbench, SseServerParams, StdioServerParams
from greenroom.runtime import CancellationToken, LocalRuntime
from greenroom.state import (
    Component,
    ComponentBase,
    ComponentLoader,
    ComponentModel,
    ConfigError,
    is_component_class,
    is_component_instance,
)
from greenroom.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat
from greenroom.teams.conditions import (
    FunctionalTermination,
    MaxMessageTermination,
    TerminationCondition,
    TextMentionTermination,
)
from support.model_server import ModelServer

load = ComponentLoader.load_component
SECRET = "hunter2-0123456789"
RATE = 3


def as_json(component):
    return json.loads(component.dump_component().model_dump_json())


def agent(name="a", **options):
    return AssistantAgent(name, OpenAIChatCompletionClient("m"), **options)


def config_of(provider, **config):
    return {"provider": provider, "config": config}


class HolderConfig(BaseModel):
    name: str
    part: ComponentModel | None = None
    greeting: str | None = "Hello"
    login: SecretStr | None = None


class Holder(BaseChatAgent, Component[HolderConfig]):
    """Written as for AutoGen.

    It greets.
    """

    component_config_schema = HolderConfig
    component_provider_override = "acme.Holder"
    component_version = 2
    produced_message_types = (TextMessage,)

    def __init__(self, name, part=None, greeting="Hello", login=None):
        super().__init__(name, "Greets.")
        self.part, self.greeting, self.login = part, greeting, login

    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=TextMessage(content=str(self.greeting), source=self.name))

    async def on_reset(self, cancellation_token):
        pass

    def _to_config(self):
        part = self.part and self.part.dump_component()
        return HolderConfig(name=self.name, part=part, greeting=self.greeting, login=self.login)

    @classmethod
    def _from_config(cls, config):
        return cls(config.name, config.part and load(config.part), config.greeting, config.login)

    @classmethod
    def _from_config_past_version(cls, config, version):
        return cls(config["title"])


class Terse(AssistantAgent):
    def __init__(self, words: int, /, *args, **options):
        super().__init__(*args, system_message=f"Use {words} words.", **options)


class Vault(ComponentBase):
    def __init__(self, password: str, stop_token: str = "", folder: Path | None = None):
        self.folder, self.stop_token = folder, stop_token


class Coder(ComponentBase):
    def __init__(self):
        self.executor = LocalCommandLineCodeExecutor()


def portable(text: Annotated[str, "Any text"], cancellation_token: CancellationToken) -> "Path":
    return Path(urllib.parse.quote(text) + str(math.floor(2.5)))


def scaled(n: int) -> int:
    return n * RATE


# What is kept


async def test_a_loaded_client_sends_the_same_request(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "from-the-environment")
    with ModelServer("a", "b", allow=["top_k"]) as server:
        first = server.client(temperature=0.5, extra_body={"top_k": 7}, default_headers={"X-Title": "t"})
        for client in (first, ChatCompletionClient.load_component(as_json(first))):
            await client.create([UserMessage(content="Hi", source="user")])
            await client.close()
    assert server.requests[0] == server.requests[1] and server.requests[1]["top_k"] == 7
    assert server.headers[1]["x-title"] == "t"
    assert server.headers[1]["authorization"] is None


def test_an_application_may_keep_its_own_fields_at_the_top():
    config = as_json(TextMentionTermination("DONE"))
    assert as_json(load({**config, "name": "mine"})) == config


async def test_a_setting_that_changed_is_dumped_as_it_is_now():
    memory = ListMemory(memory_contents=[MemoryContent(content="old", mime_type="text/plain")])
    await memory.clear()
    assert load(as_json(memory)).content == []
    await memory.add(MemoryContent(content={"a": 1}, mime_type="application/json"))
    assert load(as_json(memory)).content == memory.content

    tool = AgentTool(agent())
    assert not load(as_json(tool)).needs_approval
    tool.needs_approval = True
    assert load(as_json(tool)).needs_approval


def test_a_list_that_the_caller_reuses_does_not_change_the_dump():
    participants = [agent()]
    team = RoundRobinGroupChat(participants)
    participants.append(agent("b"))
    assert len(as_json(team)["config"]["participants"]) == 1


async def test_what_was_one_object_loads_as_one_until_a_copy_is_edited():
    model = ReplayChatCompletionClient(["one", "two"])
    config = as_json(RoundRobinGroupChat([AssistantAgent(name, model) for name in "ab"], max_turns=2))
    assert [m.content for m in (await load(config).run()).messages] == ["one", "two"]
    config["config"]["participants"][1]["config"]["model_client"]["config"]["chat_completions"] = ["other"]
    assert [m.content for m in (await load(config).run()).messages] == ["one", "other"]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_dumps_as_its_original_does(clone):
    condition = MaxMessageTermination(3) | TextMentionTermination("DONE", sources=["a"])
    assert as_json(clone(condition)) == as_json(condition)
    assert clone(ReplayChatCompletionClient(text for text in "ab")).chat_completions == ["a", "b"]


def test_remembering_arguments_keeps_no_component_alive():
    gc.disable()
    try:
        reference = weakref.ref(MaxMessageTermination(3) | MaxMessageTermination(4))
        assert reference() is None
    finally:
        gc.enable()


async def test_a_function_is_written_as_source_with_its_imports_or_else_by_name():
    config = as_json(FunctionTool(portable, ""))
    assert "import urllib.parse\n" in config["config"]["func"]["source_code"]
    tool = load(config, trusted=True)
    assert await tool.run_json({"text": "a b"}, CancellationToken()) == Path("a%20b2")
    assert as_json(tool) == config and tool.schema == FunctionTool(portable, "").schema

    config = as_json(FunctionTool(scaled, ""))
    assert config["config"]["func"] == {"function": f"{__name__}.scaled"}
    assert await load(config, trusted=True).run_json({"n": 2}, CancellationToken()) == 6


# What is refused


def with_closure(rate=2):
    def scale(n: int) -> int:
        return n * rate

    return FunctionTool(scale, "")


def with_local_class():
    class Local(BaseModel):
        n: int

    return agent(output_content_type=Local)


def with_edge_function():
    a, b = agent("a"), agent("b")
    return GraphFlow([a, b], DiGraphBuilder().add_node(a).add_node(b).add_edge(a, b, lambda m: True).build())


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: FunctionalTermination(lambda messages: True), r"config\.func: a lambda"),
        (lambda: RoundRobinGroupChat([agent()], runtime=LocalRuntime()), r"config\.runtime: .*LocalRuntime"),
        (
            lambda: RoundRobinGroupChat([agent(), UserProxyAgent("b", input_func=lambda prompt: "")]),
            r"config\.participants\[1\]\.config\.input_func: a lambda",
        ),
        (lambda: FunctionTool(functools.partial(scaled, 1), ""), r"config\.func: a partial"),
        (lambda: OpenAIChatCompletionClient("m", extra_body={"a": b"x"}), r"config\.extra_body\.a: "),
        (lambda: OpenAIChatCompletionClient("m", timeout=math.inf), r"config\.timeout: "),
        (lambda: StaticWorkbench(iter([AgentTool(agent())])), r"config\.tools: .*Iterator"),
        (lambda: TextMentionTermination("*" * 10), r"config\.text: .*masked"),
        (lambda: type("Unnamed", (ListMemory,), {})(), "cannot name Unnamed"),
        (with_closure, "scale uses 'rate'"),
        (with_local_class, r"config\.output_content_type: .*Local"),
        (with_edge_function, r"config\.graph: "),
    ],
)
def test_a_dump_that_would_lose_a_setting_names_it(make, error):
    with pytest.raises(ConfigError, match=error):
        make().dump_component()


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (lambda c: c["config"].update(nme="x"), r"\.config\.nme: AssistantAgent has no such setting.* name,"),
        (lambda c: c["config"].pop("name"), r"\.config\.name: AssistantAgent needs this"),
        (lambda c: c["config"].update(name=3), r"\.config\.name: expected str, found int"),
        (lambda c: c["config"].update(name="a b"), r"\.config: The agent name must be"),
        (lambda c: c["config"].update(model_client="m"), "expected the config of a ChatCompletionClient"),
        (lambda c: c["config"].update(handoffs=[{"target": "b", "nme": ""}]), r"handoffs\[0\]\.nme: Extra"),
        (lambda c: c["config"]["model_client"]["config"].update(top_q=1), r"model_client\.config\.top_q: "),
        (lambda c: c["config"].update(model_client=as_json(ListMemory())), "Client, found ListMemory"),
        (lambda c: c["config"].update(output_content_type={"class": "pathlib.Path"}), "not a subclass"),
        (lambda c: c.update(version=2), r"\.version: 2 is newer than version 1 of AssistantAgent"),
        (lambda c: c.update(lable="x"), r"\.lable: Extra"),
        (lambda c: c.pop("provider"), r"\.provider: Field required"),
        (lambda c: c.update(provider="greenroom.AssistantAgent"), "mean 'greenroom.agents.AssistantAgent'"),
        (lambda c: c.update(provider="greenroom.agents.BaseChatAgent"), "not a component class"),
        (lambda c: c.update(provider="pathlib.Path"), "not a component class"),
    ],
)
def test_a_fault_is_named_with_its_path(edit, error):
    config = as_json(RoundRobinGroupChat([agent(), agent("b")]))
    edit(config["config"]["participants"][1])
    with pytest.raises(ConfigError, match=rf"^config\.participants\[1\].*{error}"):
        Team.load_component(config)


def test_the_class_that_loads_is_the_kind_expected():
    config = MaxMessageTermination(1).dump_component()
    assert isinstance(ComponentLoader.load_component(config, TerminationCondition), MaxMessageTermination)
    with pytest.raises(ConfigError, match="expected ChatAgent, found MaxMessageTermination"):
        ChatAgent.load_component(config)
    with pytest.raises(ConfigError, match="a ComponentModel or a dict, not str"):
        load(config.model_dump_json())


def test_deep_nesting_is_refused_both_ways():
    condition, config = MaxMessageTermination(1), as_json(MaxMessageTermination(1))
    for depth in range(1, 1001):
        condition |= MaxMessageTermination(1)
        config = config_of("greenroom.teams.conditions.OrTerminationCondition", conditions=[config])
        if depth == 30:
            assert as_json(load(as_json(condition))) == as_json(condition)
        if depth in (40, 1000):
            for attempt in (condition.dump_component, functools.partial(load, config)):
                with pytest.raises(ConfigError, match="nested"):
                    attempt()


# Secrets


@pytest.mark.parametrize(
    "make",
    [
        lambda: OpenAIChatCompletionClient("m", api_key=SECRET),
        lambda: OpenAIChatCompletionClient("m", api_key=SecretStr(SECRET)),
        lambda: OpenAIChatCompletionClient("m", default_headers={"Authorization": f"Bearer {SECRET}"}),
        lambda: OpenAIChatCompletionClient("m", extra_headers={"Ocp-Apim-Subscription-Key": SECRET}),
        lambda: OpenAIChatCompletionClient("m", default_query={"key": SECRET}),
        lambda: OpenAIChatCompletionClient("m", extra_body={"auth": {"accessToken": SECRET}}),
        lambda: AzureOpenAIChatCompletionClient("m", azure_ad_token=SECRET),
        lambda: McpWorkbench(StdioServerParams(command="server", env={"ANYTHING": SECRET})),
        lambda: McpWorkbench(SseServerParams(url="http://127.0.0.1:0", headers={"Cookie": SECRET})),
        lambda: Holder("h", login=SECRET),
        lambda: Vault(SECRET),
    ],
)
def test_a_secret_never_reaches_a_dump(make):
    for config in (make().dump_component(), Holder("outer", make()).dump_component()):
        assert "*" * 10 in config.model_dump_json()
        assert SECRET.encode() not in pickle.dumps(config.model_dump()) + config.model_dump_json().encode()


@pytest.mark.parametrize(
    "params",
    [
        SseServerParams(url=f"http://me:{SECRET}@127.0.0.1:0"),
        SseServerParams(url=f"http://127.0.0.1:0/sse?a=1&api_key={SECRET}"),
        StdioServerParams(command="server", args=["--token", SECRET]),
        StdioServerParams(command="server", args=["-e", f"API_KEY={SECRET}"]),
    ],
)
def test_a_secret_inside_a_setting_makes_the_dump_refuse(params):
    with pytest.raises(ConfigError, match=r"config\.server_params\.(url|args).*password or a key") as caught:
        McpWorkbench(params).dump_component()
    assert SECRET not in str(caught.value)


def test_a_masked_variable_comes_from_the_environment_or_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setenv("SET_HERE", "today")
    config = as_json(McpWorkbench(StdioServerParams(command="x", env={"SET_HERE": "a", "NOT_SET_HERE": "b"})))
    with pytest.warns(UserWarning, match=r"config\.server_params\.env\.NOT_SET_HERE: .*masked"):
        assert load(config, trusted=True).server_params.env == {"SET_HERE": "today"}


def test_a_masked_secret_that_is_required_must_be_put_back():
    config = as_json(Vault(SECRET, "</s>", Path("a")))
    with pytest.raises(ConfigError, match=r"config\.password: this secret is masked"):
        load(config)
    config["config"]["password"] = SECRET
    assert (load(config).stop_token, load(config).folder) == ("</s>", Path("a"))


# Trust


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    source = "from greenroom.agents.memory import ListMemory\nclass Notes(ListMemory): pass\n"
    (tmp_path / "config_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield config_of("config_plugin.Notes")
    sys.modules.pop("config_plugin", None)


def test_a_module_is_imported_only_for_a_trusted_config(plugin):
    typed = as_json(agent())
    typed["config"]["output_content_type"] = {"class": "config_plugin.Notes"}
    for config in (plugin, config_of("acme.Holder", name="h", part=plugin), typed):
        with pytest.raises(ConfigError, match=r"import it first.*trusted=True"):
            load(config)
    assert "config_plugin" not in sys.modules
    assert type(load(config_of("acme.Holder", name="h", part=plugin), trusted=True).part).__name__ == "Notes"
    assert isinstance(load(plugin), ListMemory)  # it is defined now
    with pytest.raises(ConfigError, match=r"'config_plugin\.Missing' cannot be imported"):
        load(config_of("config_plugin.Missing"), trusted=True)


def test_source_code_runs_only_in_a_trusted_config(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef f() -> None: pass"
    tool = config_of("greenroom.agents.tools.FunctionTool", func={"source_code": source}, description="")
    held = config_of("acme.Holder", name="h", part=tool)
    with pytest.raises(ConfigError, match=r"run its source code.*trusted=True"):
        load(held)
    assert not (tmp_path / "ran").exists()
    assert load(held, trusted=True).part.name == "f" and (tmp_path / "ran").exists()
    with pytest.raises(ConfigError, match="trusted=True"):
        load(held)  # trust ended with that load
    tool["config"]["func"] = {"source_code": "def f(:"}
    with pytest.raises(ConfigError, match=r"config\.func: .*SyntaxError"):
        load(tool, trusted=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FunctionTool(scaled, ""),
        lambda: McpWorkbench(StdioServerParams(command="server")),
        LocalCommandLineCodeExecutor,
        Coder,
    ],
)
def test_what_would_run_code_later_needs_trust_too(make):
    component = make()
    with pytest.raises(ConfigError, match="trusted=True"):
        load(as_json(component))
    assert type(load(as_json(component), trusted=True)) is type(component)


# Classes of a user's own


async def test_a_class_written_for_autogen_loads_inside_a_team():
    holder = Holder("h", MaxMessageTermination(1), greeting=None)
    config = holder.dump_component()
    assert (config.provider, config.component_type, config.version) == ("acme.Holder", "agent", 2)
    assert (config.label, config.description) == ("Holder", "Written as for AutoGen.")
    assert config.config.keys() == {"name", "part", "greeting"}
    team = Team.load_component(as_json(RoundRobinGroupChat([holder], max_turns=1)))
    assert (await team.run()).messages[0].content == "None"

    assert load(config_of("acme.Holder", title="old") | {"component_version": 1}).name == "old"
    with pytest.raises(ConfigError, match=r"config\.nme: Extra"):
        load(config_of("acme.Holder", name="h", nme="x"))


async def test_a_subclass_needs_no_config_code():
    terse = Terse(3, "terse", ReplayChatCompletionClient(["Yes."]), memory=[ListMemory("notes")])
    loaded = ChatAgent.load_component(as_json(terse))
    assert type(loaded) is Terse and as_json(loaded) == as_json(terse)
    assert (await loaded.run(task="Well?")).messages[-1].content == "Yes."


def test_what_counts_as_a_component():
    assert is_component_class(Holder) and is_component_instance(ListMemory())
    assert not any(map(is_component_class, (BaseChatAgent, HolderConfig, int)))
    assert not is_component_instance(Holder)
    with pytest.raises(TypeError, match="takes no arguments"):
        type("Bare", (ComponentBase,), {})(1)


async def test_an_inner_functions_text_keeps_its_indentation():
    def letter() -> str:
        return """Dear all,
        goodbye."""

    loaded = FunctionTool.load_component(FunctionTool(letter, "").dump_component(), trusted=True)
    assert await loaded.run_json({}, CancellationToken()) == letter()
