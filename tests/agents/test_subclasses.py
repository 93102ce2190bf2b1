"""A subclass has the names that AutoGen leaves free, and what is unused can be copied."""

import copy
import json
import re
from pathlib import Path

import anyio
import pytest

from greenroom import agents, teams
from greenroom.agents import executors, models, surfers, tools
from support.chat import Model, assistant, calls, said

# What `dir()` gives for a new object of each class in AutoGen 0.7.5.
TAKEN = json.loads(Path(__file__).with_name("members_in_autogen.json").read_text())
# The library calls none of the first, and the manual lists the second.
HARMLESS = {"respond", "snapshot", "get_tools", "get_workbenches", "get_termination_condition"}
RESERVED = {
    "needs_approval",
    "approval_timeout",
    "at_most_once",
    "model_name",
    "close",
    "reset",
    "save_state",
}
RESERVED |= {"produced_message_types", "describe_model"}
OUT_OF_THE_WAY = re.compile(r"_\w*__|__|_greenroom_|_?component_")


def now() -> str:
    return "noon"


def team():
    return teams.RoundRobinGroupChat([assistant("a", "Hi.")], max_turns=1)


def graph():
    node = assistant("a")
    return teams.GraphFlow([node], teams.DiGraphBuilder().add_node(node).build())


URL = "http://127.0.0.1:0"
BUILD = {
    "AnthropicChatCompletionClient": lambda: models.AnthropicChatCompletionClient(model="m", base_url=URL),
    "AzureOpenAIChatCompletionClient": lambda: models.AzureOpenAIChatCompletionClient(
        "m", azure_endpoint=URL
    ),
    "ChatCompletionCache": lambda: models.ChatCompletionCache(Model()),
    "OllamaChatCompletionClient": lambda: models.OllamaChatCompletionClient("m", host=URL),
    "OpenAIChatCompletionClient": lambda: models.OpenAIChatCompletionClient("m", base_url=URL),
    "ReplayChatCompletionClient": lambda: models.ReplayChatCompletionClient([]),
    "AgentTool": lambda: tools.AgentTool(assistant("a")),
    "AssistantAgent": lambda: agents.AssistantAgent("a", Model(), tools=[now]),
    "CodeExecutorAgent": lambda: agents.CodeExecutorAgent("a", executors.LocalCommandLineCodeExecutor()),
    "FunctionTool": lambda: tools.FunctionTool(now, ""),
    "GraphFlow": graph,
    "HttpTool": lambda: tools.HttpTool("t", "127.0.0.1", 1, {}),
    "MagenticOneGroupChat": lambda: teams.MagenticOneGroupChat([assistant("a")], Model()),
    "MessageFilterAgent": lambda: agents.MessageFilterAgent(
        "f", assistant("a"), agents.MessageFilterConfig(per_source=[])
    ),
    "RoundRobinGroupChat": team,
    "SelectorGroupChat": lambda: teams.SelectorGroupChat([assistant("a"), assistant("b")], Model()),
    "SocietyOfMindAgent": lambda: agents.SocietyOfMindAgent("s", team(), Model()),
    "StaticStreamWorkbench": lambda: tools.StaticStreamWorkbench([]),
    "StaticWorkbench": lambda: tools.StaticWorkbench([]),
    "Swarm": lambda: teams.Swarm([assistant("a", handoffs=["user"])]),
    "TeamTool": lambda: tools.TeamTool(team(), "t", ""),
    "UserProxyAgent": lambda: agents.UserProxyAgent("u"),
}


@pytest.mark.parametrize("name", BUILD)
def test_a_built_in_class_takes_no_name_that_autogen_leaves_free(name):
    """Name a private member `__x` or, if another class of ours needs it, `_greenroom_x`."""
    ours = {member for member in dir(BUILD[name]()) if not OUT_OF_THE_WAY.match(member)}
    assert ours - {*TAKEN[name].split(), *HARMLESS, *RESERVED} == set()


async def test_members_of_a_subclass_are_not_taken_for_the_librarys():
    class Own:
        get_tools = get_workbenches = get_termination_condition = _prompt = _ask = _load = None

        async def respond(self, question):
            return (await self.run(task=question)).messages[-1].content

        async def snapshot(self):
            return "a picture"

    class Agent(Own, agents.AssistantAgent):
        pass

    class Team(Own, teams.RoundRobinGroupChat):
        pass

    def make(*replies):
        return Team([Agent("a", Model(*replies), tools=[now], reflect_on_tool_use=True)], max_turns=1)

    first, second = make(calls(("now", {})), "It is noon."), make()
    assert (await first.respond("When?"), await first.snapshot()) == ("It is noon.", "a picture")
    await second.load_state(await first.save_state())
    assert (await second.save_state(keys="name"))["agent_states"]["a"]["agent_state"]["llm_context"][
        "messages"
    ]


async def test_respond_with_the_same_parameters_is_an_override():
    class Loud(agents.AssistantAgent):
        async def respond(self, messages, token, emit):
            reply = (await super().respond(messages, token, emit)).chat_message
            return agents.Response(chat_message=reply.model_copy(update={"content": reply.content.upper()}))

    assert said(await Loud("a", Model("hi")).run(task="go")) == ["go", "HI"]


@pytest.mark.parametrize("name", BUILD)
def test_an_unused_object_can_be_copied(name):
    original = BUILD[name]()
    twin = copy.deepcopy(original)
    assert twin is not original and vars(twin).keys() == vars(original).keys()


async def test_copies_of_a_team_run_side_by_side_and_share_nothing():
    inner = tools.AgentTool(assistant("inner", "Found."), return_value_as_last_message=True)
    boss = assistant("boss", calls(("inner", {"task": "Look."})), tools=[inner])
    original, results = teams.RoundRobinGroupChat([boss], max_turns=1), {}

    async def run(task):
        results[task] = said(await copy.deepcopy(original).run(task=task))

    async with anyio.create_task_group() as group:
        group.start_soon(run, "one")
        group.start_soon(run, "two")
    assert results == {task: [task, "Look.", "Found.", "Found."] for task in ("one", "two")}
    assert boss.model.prompts == []


async def test_a_copied_surfer_has_a_place_of_its_own(tmp_path):
    (tmp_path / "a.txt").write_text("Text.")
    original = surfers.FileSurfer("f", Model(calls(("open_path", {"path": "a.txt"}))), base_path=tmp_path)
    before, twin = await original.save_state(), copy.deepcopy(original)
    assert said(await twin.run(task="Read."))[-1].endswith("Text.")
    assert await original.save_state() == before
    assert (await twin.save_state())["workbenches"]["0"]["path"] == "a.txt"
    assert copy.deepcopy(surfers.VideoSurfer("v", Model())).name == "v"
