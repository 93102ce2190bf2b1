"""What `greenroom migrate` lists besides imports, and the public ways that it names."""

import pytest

from greenroom.agents.tools import StaticWorkbench
from greenroom.migrate import migrate_file
from greenroom.teams import RoundRobinGroupChat
from greenroom.teams.conditions import MaxMessageTermination
from support.chat import assistant

CLIENTS = """\
import autogen_ext.models.openai as oai
from autogen_core import AgentId, Image
from autogen_ext.models.openai import OpenAIChatCompletionClient as Client

Client(
    model="m",
    temperature=0,
    top_k=3,  # to do: refuses top_k: remove it, or put it in extra_body
    vision=True,  # to do: refuses vision: put it in model_info
)
oai.AzureOpenAIChatCompletionClient(model="m", api_version="1", api_type="azure")  # to do: refuses api_type
settings = {
    "model": "m",
    "api_base": "x",  # to do: is base_url
}
Client(**settings, **unknown)
Client(**dict(model="m", cache_seed=1))  # to do: refuses cache_seed

def mine(Client):
    return Client(top_k=3), other(top_k=3)
"""

ATTRIBUTES = """\
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.teams import *

team = RoundRobinGroupChat([])
team._termination_condition = None  # to do: get_termination_condition()

class Mine(AssistantAgent):
    def names(self):
        return [lambda: self._tools]  # to do: get_tools()

class Yours(Mine):
    def clear(self):
        self._workbench = []  # to do: get_workbenches()

class Plain(BaseChatAgent):
    def __init__(self):
        self._tools = []
        self._tools.clear()

def look(agent: Yours, anything):
    getattr(agent, "_tools", [])  # to do: get_tools()
    return anything.agent._workbench  # note: if this _workbench is AutoGen's
"""

STUDIO = """\
from autogenstudio.gallery.tools import calculator_tool  # to do: copy the tool
from autogenstudio.teammanager import TeamManager  # to do: Team.load_component
import autogenstudio  # to do: Team.load_component
"""


def listed(path):
    """Each finding by its line, but for the notes on imports."""
    migration = migrate_file(path)
    migration.write()
    found = [each for each in migration.findings if each.blocking or each.message.startswith("if this")]
    assert len({each.line for each in found}) == len(found)
    return {each.line: f"{'to do' if each.blocking else 'note'}: {each.message}" for each in found}


@pytest.mark.parametrize("text", [CLIENTS, ATTRIBUTES, STUDIO], ids=["clients", "attributes", "studio"])
def test_the_commented_lines_are_listed_and_what_is_to_do_stays_listed(tmp_path, text):
    path = tmp_path / "app.py"
    path.write_text(text)
    first = listed(path)
    lines = enumerate(path.read_text().splitlines(), 1)
    expected = {number: line.partition("  # ")[2].partition(": ") for number, line in lines if "  # " in line}
    assert first.keys() == expected.keys()
    for number, (kind, _, words) in expected.items():
        assert first[number].startswith(kind) and words in first[number]
    assert listed(path) == {line: said for line, said in first.items() if said.startswith("to do")}


def test_the_public_ways_give_what_the_private_attributes_held():
    def now() -> str:
        return "noon"

    workbench, condition = StaticWorkbench([]), MaxMessageTermination(2)
    with_tools, with_workbench = (
        assistant("a", tools=[now], handoffs=["b"]),
        assistant("b", workbench=workbench),
    )
    assert [tool.name for tool in with_tools.get_tools()] == ["now"]
    assert len(with_tools.get_workbenches()) == 1
    assert (with_workbench.get_tools(), with_workbench.get_workbenches()) == ((), (workbench,))
    team = RoundRobinGroupChat([with_tools], termination_condition=condition)
    assert team.get_termination_condition() is condition
