"""`greenroom run` and `replay` on a config."""

import json
import shlex
from pathlib import Path

import pytest

from greenroom.agents import AssistantAgent, UserProxyAgent
from greenroom.agents.memory import ListMemory
from greenroom.agents.models import ReplayChatCompletionClient
from greenroom.teams import RoundRobinGroupChat
from support.cli import cli, folder  # noqa: F401

FROZEN = str(Path(__file__).parent / "configs" / "format-1.json")


def write(component):
    Path("team.json").write_text(component.dump_component().model_dump_json(indent=2), "utf-8")
    return "team.json"


def greeter():
    return AssistantAgent("greeter", ReplayChatCompletionClient(["Grüße, 世界"]))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_an_agent_runs_and_replays_however_its_file_was_saved(encoding, newline):
    file = Path(write(greeter()))
    file.write_text(file.read_text("utf-8"), encoding, newline=newline)
    ended = cli("run", "team.json", "Hi", "--id", "t", "--json").ok()
    assert [message["content"] for message in ended.json["messages"]] == ["Hi", "Grüße, 世界"]
    assert "as recorded" in cli("replay", "team.json", "t").ok().out


def test_a_config_that_holds_code_needs_the_flag():
    error = cli("run", FROZEN, "Go").failed(2)
    assert "format-1.json: config.participants[0].config.tools[0]: " in error and "--trusted" in error
    assert not Path("runs.db").exists()
    assert "42" in cli("run", FROZEN, "Go", "--id", "t", "--trusted").ok().out
    cli("replay", FROZEN, "t").failed(2)
    cli("replay", FROZEN, "t", "--trusted").ok()


def test_a_trusted_config_imports_from_the_current_folder():
    Path("my_agents.py").write_text(
        "from greenroom.agents import AssistantAgent\nclass Mine(AssistantAgent): pass"
    )
    config = greeter().dump_component().model_dump() | {"provider": "my_agents.Mine"}
    Path("team.json").write_text(json.dumps(config))
    assert "--trusted" in cli("run", "team.json", "Hi").failed(2)
    assert "Grüße" in cli("run", "team.json", "Hi", "--trusted").ok().out


def test_the_advice_to_carry_on_names_the_config():
    team = write(RoundRobinGroupChat([UserProxyAgent("person"), greeter()], max_turns=2))
    waiting = cli("run", team, "Hi", "--id", "t", "--trusted")
    command = shlex.split(waiting.failed(3).partition("To carry on: greenroom ")[2])
    assert command == ["run", "team.json", "--trusted", "--id", "t"]
    assert "Grüße" in cli(*command, typed="Hello\n").ok().out


def test_a_file_that_is_no_team_is_refused():
    assert "missing.json: No such file" in cli("run", "missing.json", "Hi").failed(2)
    assert "a team or an agent, found ListMemory" in cli("run", write(ListMemory()), "Hi").failed(2)
    Path("team.json").write_text('{"type": "TeamState"}')
    assert "team.json: this is not a component config" in cli("run", "team.json", "Hi").failed(2)
    Path("team.json").write_text('{"provider": "a",}')
    assert "team.json: line 1" in cli("run", "team.json", "Hi").failed(2)
