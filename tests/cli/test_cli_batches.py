"""`replay` and `rerun` on many records at once, and their reports."""

import json
import os
import pty
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import anyio
import pytest

from greenroom.state import open_store
from support.cli import COMMAND, cli, folder  # noqa: F401
from support.programs import child_environment
from support.tickets import LEDGER, record

DESK, STRICTER = "support.tickets:desk", "support.tickets:stricter"
LATE = [f"ticket-{order:02}" for order in range(3, 50, 7)]


@pytest.fixture
def tickets():
    anyio.run(record, 4)


def names(ended):
    return [each["name"] for each in ended.json["conversations"]]


@pytest.mark.slow
def test_a_changed_prompt_shows_the_seven_of_fifty_tickets_that_it_changes_and_pays_nobody():
    anyio.run(record, 50)
    ledger = LEDGER.read_text()
    assert len(ledger.splitlines()) == 50
    assert "50 conversations: 50 same." in cli("rerun", DESK, "--all").ok().out

    ended = cli("rerun", STRICTER, "--all", "--json", "--junit", "out.xml", "--html", "out.html")
    cause = "clerk calls refund with other arguments: cents"
    assert (ended.code, ended.json["same"], ended.json["counts"]["same"]) == (1, False, 43)
    assert ended.json["groups"] == [{"verdict": "changed", "cause": cause, "names": LATE}]
    assert ended.json["cost_usd"] == pytest.approx(0.001 * (43 * 4 + 7 * 3))
    assert ended.json["conversations"][3]["changes"][0]["after"] == 'refund({"order": 3, "cents": 575})'

    [suite] = ElementTree.parse("out.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["50", "7", "0"]
    assert [case.get("name") for case in suite if case.find("failure") is not None] == LATE
    page = Path("out.html").read_text("utf-8")
    assert page.count(cause) == 1 and page.count("<details") == 50
    assert "<del>1150</del>" in page and "<ins>575</ins>" in page

    assert f"7 changed: {cause}\n" in cli("rerun", STRICTER, "--all").out
    [group] = cli("replay", STRICTER, "--all", "--json").json["groups"]
    assert len(group["names"]) == 50 and "+Refund in full, or half" in group["cause"]
    assert LEDGER.read_text() == ledger


@pytest.mark.parametrize("command", ["replay", "rerun"])
def test_a_store_is_filtered(tickets, command):
    def chosen(*options):
        return [name[-1] for name in names(cli(command, DESK, *options, "--json").ok())]

    cli("run", "crew:parrot", "Hello", "--id", "other").ok()
    assert chosen("--team", "desk") == list("0123")
    assert chosen("--owner", "shop1", "--status", "idle", "--newer-than", "1h", "--older-than", "0s") == [
        "1",
        "3",
    ]
    assert chosen("ticket-02", "ticket-00") == ["2", "0"]
    for nothing in ["--status", "failed"], ["--older-than", "1h"], ["--newer-than", "0s"], ["--owner", ""]:
        assert "No conversation matches" in cli(command, DESK, *nothing).failed(2)
    for unclear in [], ["ticket-00", "--all"]:
        assert "Name conversations" in cli(command, DESK, *unclear).failed(2)


@pytest.mark.parametrize("command", ["replay", "rerun"])
def test_a_folder_is_played_past_a_failure(tickets, command):
    Path("in/deeper").mkdir(parents=True)
    cli("export", "ticket-00", "in/a.journal").ok()
    cli("export", "ticket-01", "in/deeper/b.json", "--state").ok()
    Path("in/notes.json").write_text("{}")
    assert "2 same, 1 skipped" in cli(command, DESK, "in").ok().out
    for name in "01":
        Path(f"in/{name}.journal").write_bytes(Path("in/a.journal").read_bytes()[:-9])
    ended = cli(command, DESK, "in", "--json", "--junit", "out.xml")
    assert (ended.code, ended.json["counts"]["same"]) == (5, 2)
    assert ended.json["groups"][0]["names"] == ["in/0.journal", "in/1.journal"]
    assert len(ElementTree.parse("out.xml").findall(".//error")) == 2
    assert cli(command, DESK, "in/notes.json", "--html", "out.html").code == 2  # nothing was checked


def test_a_cost_cap_stops_the_models_and_is_no_pass(tickets):
    ended = cli("rerun", DESK, "--all", "--max-cost", 0.0055, "--jobs", 1, "--json")
    assert [each["verdict"] for each in ended.json["conversations"]] == ["same", *["capped"] * 3]
    assert (ended.code, ended.json["cost_usd"]) == (5, pytest.approx(0.006))
    assert "no known price" in cli("rerun", "support.tickets:other_model", "--all", "--max-cost", 9).out


def test_a_replay_reports_another_model_and_passes(tickets):
    told = "clerk has client='RuleModel', and had client='Priced'"
    assert f"In 4 conversations: {told}" in cli("replay", "support.tickets:other_model", "--all").ok().out
    assert told in cli("replay", "support.tickets:other_model", "ticket-00").ok().err


def test_a_factory_gets_the_context_and_a_judge_the_wording(tickets):
    ended = cli(
        "rerun", "support.tickets:by_shop", "--all", "--judge", "support.tickets:same_words", "--json"
    )
    [group], changes = ended.json["groups"], ended.json["conversations"][3]["changes"]
    assert (group["names"], [each["kind"] for each in changes]) == (["ticket-03"], ["wording", "call"])


def test_a_saved_rerun_is_shown_and_never_carried_on(tickets):
    assert cli("rerun", STRICTER, "ticket-03", "--save", "half").code == 1
    shown = cli("show", "ticket-03-half").ok()
    assert '"cents": 575' in shown.out and "A rerun of ticket-03" in shown.out
    again = cli("rerun", STRICTER, "ticket-03", "--save", "half", "--json")
    assert (again.code, again.json["cost_usd"]) == (5, 0)
    assert cli("diff", "ticket-03", "ticket-03-half").code == 1
    cli("export", "ticket-03-half", "half.journal").ok()
    for command in [
        ("run", STRICTER, "--id", "ticket-03-half", "--more"),
        ("run", STRICTER, "Again", "--id", "ticket-03-half"),
        ("fork", "ticket-03-half", "new"),
        ("export", "half.journal", "state.json", "--state"),
    ]:
        assert "can only be viewed" in cli(*command).failed(2)
    assert "4 same, 1 skipped" in cli("replay", DESK, "--all").ok().out
    assert len(LEDGER.read_text().splitlines()) == 4


def test_an_edit_and_a_live_tool(tickets):
    task = cli("show", "ticket-00", "--json").json["messages"][0]["message"]["id"]
    edit = "--edit", f"{task}=Refund order 9 = now"
    assert "calls look_up with other" in cli("rerun", DESK, "ticket-00", *edit).out
    assert "calls refund with other" in cli("rerun", DESK, "ticket-00", *edit, "--live-tool", "look_up").out
    cli("fork", "ticket-00", "new", "--turn", 1, *edit).ok()
    assert "Refund order 9 = now" in cli("show", "new").out
    assert "An edit is" in cli("fork", "ticket-00", "bad", "--edit", task).failed(2)
    assert len(LEDGER.read_text().splitlines()) == 4


def test_reports_hold_any_text_as_text():
    cli("run", "crew:parrot", "<script>\x1b\udcff", "--id", "<b>&").ok()
    assert cli("rerun", "crew:failing", "--all", "--html", "out.html", "--junit", "out.xml").code == 1
    page = Path("out.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "&lt;b&gt;&amp;" in page
    assert cli("replay", "crew:delegating", "--all", "--junit", "out.xml").code
    assert ElementTree.parse("out.xml").find(".//testcase").get("name") == "<b>&"
    for path, told in ("runs.db", "over runs.db"), ("nowhere/out.html", "no folder"):
        assert told in cli("rerun", "crew:parrot", "--all", "--html", path).failed(2)


def test_a_terminal_is_shown_the_progress(tickets):
    reader, terminal = pty.openpty()
    env = {**child_environment(), "TERM": "xterm"}
    done = subprocess.run(
        [*COMMAND, "replay", DESK, "--all"], stdout=subprocess.PIPE, stderr=terminal, env=env
    )
    shown = os.read(reader, 2**16)
    os.close(reader), os.close(terminal)
    assert b"4/4" in shown and done.stdout == b"4 conversations: 4 same.\n"


@pytest.mark.parametrize("command", ["replay", "rerun"])
def test_a_folder_is_read_as_windows_and_macos_leave_it(command):
    cli("run", "crew:parrot", "Hello", "--id", "t").ok()
    state = json.dumps(anyio.run(state_of, "t"))
    Path("saved/.git").mkdir(parents=True)
    Path("saved/LOUD.JSON").write_text(state)
    Path("saved/quoted.json").write_text(state.replace('"current_turn": 0', '"current_turn": "0"'))
    Path("saved/._quoted.json").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    for name in "copy.json.txt", ".DS_Store", ".git/HEAD":
        Path("saved", name).write_text(state)
    ended = cli(command, "crew:parrot", "saved", "--json").ok()
    assert (names(ended), ended.json["counts"]["same"]) == (["saved/LOUD.JSON", "saved/quoted.json"], 2)
    assert ended.err == "Left out of saved, as neither .journal nor .json: copy.json.txt\n"

    Path("saved/quoted.json").write_text(state.replace('"current_turn": 0', '"current_turn": "n/a"'))
    [group] = cli(command, "crew:parrot", "saved", "--json").json["groups"]
    assert "current_turn: Input should be a valid integer" in group["cause"]


async def state_of(id):
    async with open_store("runs.db") as store:
        return await store.state_at(id)


def test_a_server_does_not_start_with_a_factory_that_shares_its_agent():
    Path("sharing.py").write_text(
        "from crew import *\n"
        "clerk = AssistantAgent('clerk', RuleModel(str))\n"
        "def desk(): return RoundRobinGroupChat([clerk])\n"
    )
    ended = cli("serve", "sharing:desk", "--port", "0")
    assert ended.code == 5
    assert "sharing:desk: A factory gave the AssistantAgent 'clerk' for the second time" in ended.err


def test_a_reply_that_turns_into_its_opposite_is_marked_though_nothing_judges_it():
    Path("desk.py").write_text(
        "from support.browser import RoundRobinGroupChat, speaker\n"
        "def yes(): return RoundRobinGroupChat([speaker('clerk', 'It is covered')], max_turns=1)\n"
        "def no(): return RoundRobinGroupChat([speaker('clerk', 'It is not covered')], max_turns=1)\n"
    )
    cli("run", "desk.py:yes", "Am I insured?", "--id", "t").ok()
    assert "wording" not in cli("rerun", "desk.py:yes", "t").ok().out
    assert "The wording differs" in (out := cli("rerun", "desk.py:no", "t", "--html", "out.html").ok().out)
    page = Path("out.html").read_text("utf-8")
    assert "--judge" in out and "<details open><summary><b>t</b><span>the wording differs" in page
