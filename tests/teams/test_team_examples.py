"""The examples of the kinds of team, each as its own process against a scripted server."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.model_server import ModelServer, calls

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, server, typed=""):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    env |= {"MODEL": "scripted", "OPENAI_BASE_URL": server.url}
    return subprocess.check_output([sys.executable, EXAMPLES / name], env=env, input=typed, text=True)


def test_swarm_handoff():
    script = [("transfer_to_clerk", {}), ("ask_for_order_number", {}), ("refund", {"order_number": 7})]
    with ModelServer(*map(calls, script)) as server:
        text = run("swarm_handoff.py", server, typed="It is 7.\n")
    assert "What is your order number?" in text
    assert text.endswith("Order 7 is refunded.\n")
    assert server.requests[-1]["messages"][-1]["content"] == "It is 7."


def test_graph_flow():
    with ModelServer("Draft.", "Edit.", "Edit.", "Final.") as server:
        text = run("graph_flow.py", server)
    assert re.findall(r"Message \((\w+)\)", text) == ["user", "writer", "shortener", "joker", "editor"]
    assert [len(request["messages"]) for request in server.requests] == [2, 3, 3, 5]
