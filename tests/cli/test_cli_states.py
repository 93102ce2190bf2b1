"""`show`, `diff` and `replay` on state files, as people edit them."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from support.cli import cli, folder  # noqa: F401

SAVED = Path(__file__).parents[1] / "state" / "saved"
MANAGER = "RoundRobinGroupChatManager"
THREAD = ("agent_states", MANAGER, "message_thread")
CONTEXT = ("agent_states", "clerk", "agent_state", "llm_context")


@pytest.fixture
def state():
    cli("run", "crew:plain", "请退还订单 7", "--id", "t").ok()
    cli("export", "t", "clean.json", "--state", "--keys", "name").ok()
    return json.loads(Path("clean.json").read_bytes())


def write(value):
    Path("edited.json").write_text(json.dumps(value))
    return "edited.json"


def test_the_way_that_a_file_is_saved_makes_no_difference(state):
    text = json.dumps(state, indent="\t", ensure_ascii=False)
    clean = cli("show", "clean.json").ok().out
    assert "请退还订单 7" in clean and "-> refund" in clean
    for data in [
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").encode(),
        json.dumps(state, sort_keys=True, separators=(",", ":")).encode(),
    ]:
        Path("saved as.txt").write_bytes(data)
        assert cli("show", "saved as.txt").ok().out == clean
        assert "7 messages" in cli("replay", "crew:plain", "saved as.txt").ok().out


@pytest.mark.parametrize(
    ("path", "value", "told"),
    [
        (("version",), "2.0.0", "version: this release reads"),
        (("agent_states",), [], "agent_states: "),
        (("agent_states", "clerk"), None, "agent_states.clerk: expected ChatAgentContainerState"),
        (("agent_states", MANAGER), [], f"agent_states.{MANAGER}: expected"),
        (("agent_states", MANAGER, "next_speaker_index"), "first", f"{MANAGER}.next_speaker_index: "),
        (("agent_states", "clerk", "message_buffer", 0, "source"), 1, "clerk.message_buffer[0].source: "),
        (THREAD, {}, "message_thread: "),
        ((*THREAD, 1), "hello", "message_thread[1]: a message must be"),
        ((*THREAD, 0, "content"), 7, "message_thread[0].content: "),
        ((*THREAD, 1, "content", 0, "arguments"), {}, "message_thread[1].content[0].arguments: "),
        ((*THREAD, 1, "models_usage", "prompt_tokens"), "many", "[1].models_usage.prompt_tokens: "),
        ((*CONTEXT, "messages"), "none", "clerk.agent_state.llm_context.messages: expected a list"),
        ((*CONTEXT, "messages", 0, "source"), None, "llm_context.messages[0]."),
    ],
)
def test_a_field_of_the_wrong_type_is_named_with_its_place(state, path, value, told):
    reduce(getitem, path[:-1], state)[path[-1]] = value
    for command in (["show"], ["diff", "clean.json"], ["replay", "crew:plain"]):
        error = cli(*command, write(state)).failed(2)
        assert error.startswith("Error: edited.json: ") and told in error


def test_a_file_of_another_kind_is_named():
    config = write({"provider": "some.Team", "component_type": "team", "config": {}})
    for command in (["show"], ["replay", "crew:plain"]):
        assert "edited.json: provider: this is a component's config" in cli(*command, config).failed(2)
    other = write({"name": "my-package"})
    assert "needs a TeamState" in cli("replay", "crew:plain", other).failed(2)
    assert "no transcript" in cli("diff", other, other).failed(2)
    shown = cli("show", other).ok()  # a custom agent's state can be any object
    assert "no transcript" in shown.err and shown.json == {"name": "my-package"}


def test_an_edited_reply_is_found_by_diff_and_by_replay(state):
    reduce(getitem, THREAD, state)[-1]["content"] = "Not in order. CLOSED"
    assert cli("diff", "t", write(state), "--json").json["turn"] == 2
    assert "Turn 2, auditor" in cli("replay", "crew:plain", "edited.json").failed(1)


def test_a_message_of_the_users_own_type_is_shown_without_their_code(state):
    own = {"type": "StructuredMessage[Order]", "source": "user", "content": {"item": "茶"}}
    reduce(getitem, THREAD, state)[0] = own
    assert cli("show", write(state)).ok().out.startswith('[0] user\n     {"item": "茶"}\n[1] clerk\n')
    assert cli("show", "edited.json", "--json").json["messages"][0] == {"turn": 0, "message": own}


def test_an_agent_used_as_a_tool_takes_no_turn_of_its_own():
    cli("run", "crew:delegating", "go", "--id", "t").ok()
    cli("export", "t", "state.json", "--state").ok()
    assert "[2] alone" in cli("show", "state.json").out
    assert cli("diff", "t", "state.json").out == ""


def test_one_agents_state_is_shown_from_its_context(state):
    lines = cli("show", write(reduce(getitem, CONTEXT[:-1], state))).ok().out.splitlines()
    whole = [line for line in cli("show", "t", "--until", 1).out.splitlines() if "tokens" not in line]
    assert lines[:-2] == whole[:-2] and len(lines) == 12


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("0.4.0-roundrobin_tools", "  <- stock leeks: 5 in the pantry\n"),
        ("0.5.7-roundrobin_tools", "  !! price no price for leeks\n"),
        ("0.7.5-nested_team", "[1] buyer\n"),
        ("0.7.5-nested_team", "[2] host\n"),
        ("0.7.5-roundrobin_image", "     <image "),
    ],
)
def test_autogens_states_are_shown(name, told):
    assert told in cli("show", SAVED / f"{name}.json").ok().out
