"""Each example runs as its own process, against a scripted server."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.model_server import ModelServer, calls, error

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
REFUND = calls(("refund", {"order": 4821, "euros": 64}))


@pytest.fixture
def run(tmp_path):
    def run(name, url, *args, typed=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
        env |= {"MODEL": "scripted", "OPENAI_BASE_URL": url, "TMPDIR": str(tmp_path)}
        command = [sys.executable, EXAMPLES / name, *args]
        return subprocess.run(command, cwd=tmp_path, env=env, input=typed, capture_output=True, text=True)

    return run


def output(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def failure(done):
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


def speakers(text):
    return re.findall(r"-{10} \w+(?:Message|ChunkEvent) \((\w+)\) -{10}", text)


def heard(request):
    return [message.get("content") for message in request["messages"] if message["role"] != "system"]


def test_every_example_is_named_by_a_test():
    tests = "".join(file.read_text("utf-8") for file in TESTS.rglob("test_*.py"))
    files = [file.name for file in EXAMPLES.iterdir() if file.is_file()]
    assert [name for name in files if not re.search(rf"""["'/]{re.escape(name)}["']""", tests)] == []


def test_the_demo_waits_survives_a_kill_and_replays(run, tmp_path):
    # The second reply may be asked for twice, if its request leaves just before the kill.
    with ModelServer(REFUND, "It is on its way.", "It is on its way.") as server:
        text = output(run("demo.py", server.url, "--model", "chosen"))
    assert len(set(re.findall(r"\(process (\d+)\)", text))) == 4
    assert re.findall(r"Payments so far: (\d+)", text) == ["0", "1", "1", "1"]
    assert re.search(r"(?s)Yes\..*kill -9.*It is on its way.*the same \d+ messages.*\+.*offer vouchers", text)
    assert heard(server.requests[-1])[-1] == "Refunded 64 euros for order 4821."
    assert {request["model"] for request in server.requests} == {"chosen"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (["Done."], "did not call the tool"),
        ([error(401, "Wrong\nkey.")], "refused the key"),
    ],
)
def test_the_demo_says_in_one_line_why_it_failed(run, script, reason):
    with ModelServer(*script) as server:
        assert reason in failure(run("demo.py", server.url, "--model", "chosen"))


def test_the_demo_names_a_dead_server(run):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert address in failure(run("demo.py", f"http://{address}/v1", "--model", "chosen"))


def test_weather(run):
    with ModelServer(calls(("get_weather", {"city": "Lisbon"})), "Sunny, at 18 degrees.") as server:
        text = output(run("weather.py", server.url))
    assert text.endswith("(assistant) ----------\nSunny, at 18 degrees.\n")
    assert heard(server.requests[1])[-1] == "It is 18 degrees Celsius and sunny in Lisbon."


def test_approval(run):
    with ModelServer("Bread you will APPROVE of.", "Rise early.") as server:
        text = output(run("approval.py", server.url, typed="Shorter.\nAPPROVE\n"))
    assert speakers(text) == ["user", "writer", "you", "writer", "you"]
    assert "Rise early.\nEnter your response: " in text
    assert heard(server.requests[1])[1:] == ["Bread you will APPROVE of.", "Shorter."]


def test_feedback_loop(run):
    with ModelServer("Waves.", "Whales.", "Wales.") as server:
        text = output(run("feedback_loop.py", server.url, typed="Add a whale.\nAdd a country.\n\n"))
    assert speakers(text) == ["user", "poet"] * 3
    assert heard(server.requests[2])[1:] == ["Waves.", "Add a whale.", "Whales.", "Add a country."]


def test_selector_ends_on_the_word(run):
    search = ["Search.", '{"speaker": "searcher"}', calls(("search", {"query": "visitors"}))]
    analyse = ["Analyse.", '{"speaker": "analyst"}', calls(("percent_change", {"old": 1200, "new": 1500}))]
    with ModelServer(*search, *analyse, "It rose by 25%. TERMINATE") as server:
        text = output(run("selector.py", server.url))
    assert speakers(text) == ["user", "planner", "searcher", "planner", "analyst", "planner"]
    assert "Finish reason: Text 'TERMINATE' mentioned" in text
    assert heard(server.requests[-1])[-1] == "The percent change is 25%."


def test_selector_ends_on_the_count(run):
    with ModelServer(*["Search.", '{"speaker": "searcher"}', "Nothing."] * 4, "Search.") as server:
        text = output(run("selector.py", server.url))
    assert len(speakers(text)) == 10
    assert "Finish reason: Maximum number of messages 10 reached" in text


def test_an_agent_carries_on_in_a_new_process(run, tmp_path):
    with ModelServer("Hello, Ada.", "Lisbon.") as server:
        output(run("save_agent.py", server.url))
        assert output(run("save_agent.py", server.url)).endswith("\nLisbon.\n")
    assert heard(server.requests[1]) == [
        "My name is Ada and I live in Lisbon. Say hello.",
        "Hello, Ada.",
        "Which city do I live in?",
    ]
    assert json.loads((tmp_path / "agent.json").read_text())["type"] == "AssistantAgentState"


def test_a_team_carries_on_in_a_new_process(run, tmp_path):
    with ModelServer("Go early.", "Partez tôt.", "Kyoto.", "À Kyoto.") as server:
        output(run("save_team.py", server.url))
        assert speakers(output(run("save_team.py", server.url))) == ["user", "guide", "translator"]
    first_run = ["I am going to Kyoto. Give me one tip.", "Go early.", "Partez tôt."]
    assert heard(server.requests[2]) == [*first_run, "Which city am I going to?"]
    assert json.loads((tmp_path / "team.json").read_text())["type"] == "TeamState"


def test_a_claim_is_paid_once_a_manager_agrees(run):
    with ModelServer("A pipe burst.", "COVERED") as server:
        text = output(run("claims.py", server.url, typed="y\n"))
    assert re.fullmatch(
        r"remind ann\nPay 4450 to ann.* pay ann 4450\nfile ann invoice.pdf\npaid 4450\n", text
    )


def test_the_assistant_asks_before_it_buys_and_carries_on_in_a_new_process(run):
    with ModelServer(calls(("buy", {"item": "tea"})), "Done.", "Tea.") as server:
        assert output(run("assistant.py", server.url, typed="Buy tea.\ny\n\n")).endswith("[y/n] Done.\n> ")
        assert output(run("assistant.py", server.url, typed="What was it?\n\n")) == "> Tea.\n> "
    assert heard(server.requests[-1])[-3:] == ["Bought tea.", "Done.", "What was it?"]
