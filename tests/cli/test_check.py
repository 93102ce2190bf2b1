"""`greenroom check`."""

from pathlib import Path

import pytest

from support.cli import cli

TEAMS = """
from greenroom.agents import UserProxyAgent
from greenroom.teams import RoundRobinGroupChat

def desk(context):
    return RoundRobinGroupChat([UserProxyAgent(name) for name in {names!r}])

def drop_b(state):
    return {{**state, "agent_states": {{k: v for k, v in state["agent_states"].items() if k[:2] != "b/"}}}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_check_tells_before_a_deploy_what_would_be_stranded():
    for module, names in {"old": "ab", "more": "abc", "less": "a"}.items():
        Path(f"{module}.py").write_text(TEAMS.format(names=names))
    cli("run", "old:desk", "go", "--id", "t", "--json").failed(3)
    assert cli("check", "more:desk", "--json").ok().json == {"checked": 1, "stuck": []}
    stranded = cli("check", "less:desk")
    assert stranded.code == 1 and "t (waiting): participants differ" in stranded.out
    cli("check", "less:desk", "--upgrade", "less:drop_b").ok()
    assert "old:desk" in cli("check", "less:desk", "--label", "other").failed(2)
