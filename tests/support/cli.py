"""Runs the `greenroom` command: in this process, which is quick, or in one of its own."""

import io
import json
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from greenroom.cli import main

COMMAND = [sys.executable, "-m", "greenroom"]
TASK = "Refund order 7"
TEAMS = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})

import anyio

from greenroom.agents import AssistantAgent
from greenroom.agents.tools import AgentTool, FunctionTool
from greenroom.state import wait_for, workflow
from greenroom.teams import RoundRobinGroupChat
from support.desk import Desk, RuleModel, concierge

desk = Desk()

def plain():
    return desk.team()

async def careful():
    print("building the team")
    return desk.team(needs_approval=True, person=True)

def once():
    return desk.team(at_most_once=True)

def stuck():
    async def hang():
        print("stuck", flush=True)
        await anyio.sleep_forever()

    desk.before["refund"] = hang
    return once()

def reworded():
    return desk.team(system="You refuse refunds.")

def parrot():
    return RoundRobinGroupChat([AssistantAgent("parrot", RuleModel(lambda m: m[-1].content))], max_turns=1)

def using(tool, *arguments):
    model = RuleModel(lambda m: [(tool.name, each) for each in arguments])
    return RoundRobinGroupChat([AssistantAgent("boss", model, tools=[tool])], max_turns=2)

def twice():
    def refund(order: int): ...

    return using(FunctionTool(refund, "Pay back.", needs_approval=True), dict(order=0), dict(order=1))

def shipping():
    @workflow
    async def ship():
        return await wait_for("carrier")

    return using(FunctionTool(ship, "Ship it."), dict())

def delegating():
    return using(AgentTool(agent()), dict(task="Help"))

def failing():
    return RoundRobinGroupChat([AssistantAgent("parrot", RuleModel(lambda m: 1 / 0))], max_turns=1)

def broken():
    return {{}}["API_KEY"]

def quitting():
    sys.exit(0)

def agent():
    return AssistantAgent("alone", RuleModel(str))
"""


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def ok(self):
        assert self.code == 0, self.err
        return self

    def failed(self, code):
        assert (self.code, "Traceback" in self.err) == (code, False), self.err
        return self.err


def cli(*args, typed=""):
    out, err = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        patch("sys.stdin", io.StringIO(typed)),
        pytest.raises(SystemExit) as ended,
    ):
        main(list(map(str, args)))
    return Ended(ended.value.code, out.getvalue(), err.getvalue())


@contextmanager
def start(*args):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen([*COMMAND, *args], text=True, preexec_fn=heed_ctrl_c, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def calls():
    """What the desk has been called for since `crew` was last imported afresh."""
    return sys.modules["crew"].desk.log


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, with the module `crew` in it."""
    (tmp_path / "crew.py").write_text(TEAMS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GREENROOM_STORE", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    known = set(sys.modules)
    yield tmp_path
    for name in sys.modules.keys() - known:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
