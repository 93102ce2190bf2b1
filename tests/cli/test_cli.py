"""The `greenroom` command on a store."""

import json
import os
import resource
import shlex
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support.cli import COMMAND, TASK, calls, cli, folder, start  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples" / "replay_in_pytest"


def record(id="t", team="crew:plain", task=TASK):
    return cli("run", team, task, "--id", id)


def statuses():
    return {each["id"]: each["status"] for each in cli("list", "--json").ok().json}


def advice(ended, opening):
    [line] = [line for line in ended.err.splitlines() if line.startswith(opening)]
    return shlex.split(line.removeprefix(opening))[1:]


def read_until(stream, text):
    assert any(text in line for line in stream)


def test_help_imports_none_of_the_library():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True)
    assert done.returncode == 0 and b"replay" in done.stdout and b"click" in done.stderr
    assert [name for name in (b"pydantic", b"greenroom.state", b"rich.console") if name in done.stderr] == []


def test_version_prints_the_installed_release():
    assert cli("--version").ok().out == f"greenroom {version('greenroom')}\n"


def test_each_command_has_help_and_is_in_the_manual():
    names = [line.split()[0] for line in cli("--help").ok().out.partition("Commands:\n")[2].splitlines()]
    manual = "".join(page.read_text("utf-8") for page in (EXAMPLE.parents[1] / "docs").rglob("*.md"))
    assert "prune" in names
    for name in names:
        assert f"greenroom {name}" in cli(name, "--help").ok().out
        assert f"greenroom {name}" in manual


def test_a_conversation_from_its_first_run_to_its_deletion(location, monkeypatch):
    monkeypatch.setenv("GREENROOM_STORE", location)
    assert "All in order" in record().ok().out
    assert cli("show", "t").ok().out.splitlines() == [
        "[0] user",
        "     Refund order 7",
        "[1] clerk",
        '  -> look_up {"order": 7}',
        "  #  7 tokens in, 3 out",
        "  <- look_up {'order': 7, 'cents': 1250}",
        '  -> refund {"order": 7, "cents": 1250}',
        '  -> email {"text": "Your refund is on its way"}',
        "  #  7 tokens in, 3 out",
        "  <- refund refunded 1250",
        "  <- email sent",
        "     Clerk's report: refunded 1250; sent",
        "  #  7 tokens in, 3 out",
        "[2] auditor",
        "     All in order. CLOSED",
        "  #  7 tokens in, 3 out",
        "",
        "7 messages, 28 tokens in, 12 out",
        "t is idle after 2 turns: Text 'CLOSED' mentioned",
    ]
    cli("fork", "t", "what-if", "--turn", 1).ok()
    assert cli("diff", "t", "what-if", "--json").json["turn"] == 2
    cli("delete", "t").ok()
    cli("run", "crew:plain", "--id", "what-if").ok()
    assert (calls()["refund"], calls()["model"]) == (1, 5)
    assert cli("show", "what-if", "--json").json["parent"] == {"id": "t", "turn": 1}
    [_, row] = cli("list").out.splitlines()
    assert row.split()[:3] == ["what-if", "idle", "2"] and row.split()[-2:] == ["crew:plain", "t"]
    assert Path("runs.db").exists() == ("://" not in location)


def test_a_run_with_no_id_gets_a_new_one():
    first, second = (cli("run", "crew:parrot", "hi", "--json").ok().json for _ in range(2))
    assert statuses() == {first["id"]: "idle", second["id"]: "idle"} and first["id"] != second["id"]
    assert [message["source"] for message in first["messages"]] == ["user", "parrot"]


def test_carrying_on_a_finished_run_takes_no_more_turns_unless_asked():
    record().ok()
    assert cli("run", "crew:plain", "--id", "t").ok().out == ""
    assert calls()["refund"] == 1
    assert cli("run", "crew:plain", "--id", "t", "--more", "--json").ok().json["turns"] == 4


def test_asks_are_answered_at_the_prompt():
    ended = cli("run", "crew:careful", TASK, "--id", "t", typed="perhaps\nYES\r\nno\n").ok()
    assert 'Run refund({"order": 7, "cents": 1250})?' in ended.err and "not 'perhaps'" in ended.err
    assert "[2] customer\n     no\n" in cli("show", "t").out
    assert calls()["refund"] == 1


def test_with_no_input_it_waits_and_its_advice_works():
    waiting = cli("run", "crew:careful", TASK, "--id", "my ticket", "--store", "my store.db")
    waiting.failed(3)
    command = advice(waiting, "To answer: ")
    assert "yes or no" in cli(*command).failed(2)
    assert "not waiting" in cli(*command[:2], "nothing", *command[3:]).failed(2)
    command[command.index("ANSWER")] = "no"
    answered = cli(*command).ok()
    assert "answered already" in cli(*command).failed(4)
    assert "declined" in cli(*advice(answered, "To carry on: "), typed="Fine\n").ok().out
    assert calls()["refund"] == 0


def test_json_never_prompts_and_is_all_that_is_on_stdout():
    ended = cli("run", "crew:careful", TASK, "--id", "t", "--json", typed="yes\n")
    assert "building the team" in ended.failed(3)
    assert [ask["kind"] for ask in ended.json["waiting"]] == ["approval"]
    assert cli("show", "t", "--json").json["waiting"] == ended.json["waiting"]
    assert cli("list", "--status", "idle", "--json").json == []


def test_advice_does_not_repeat_a_password(postgres):
    url = postgres.new_database().replace("postgres@", "postgres:hunter2@")
    assert "hunter2" not in cli("run", "crew:careful", TASK, "--store", url).failed(3)


def test_a_new_task_needs_the_open_turn_abandoned():
    record(team="crew:careful").failed(3)
    assert "--abandon" in record(team="crew:careful").failed(4)
    cli("run", "crew:careful", "Refund order 8", "--id", "t", "--abandon", typed="y\nThanks\n").ok()
    assert calls()["refund"] == 1


def test_abandon_alone_runs_nothing_again_nor_does_carrying_on_after_it():
    record(team="crew:careful").failed(3)
    before = calls().copy()
    cli("run", "crew:careful", "--id", "t", "--abandon", typed="y\nThanks\n").ok()
    cli("run", "crew:careful", "--id", "t", typed="y\nThanks\n").ok()
    assert (statuses(), calls()) == ({"t": "idle"}, before)


def test_the_advice_says_what_each_ask_is_about():
    lines = record(team="crew:twice").failed(3).splitlines()[-5:-1]
    for order, (ask, command) in enumerate([lines[:2], lines[2:]]):
        assert f'"order": {order}' in ask and f"answer t {ask.split()[1]} " in command


def test_nobody_is_asked_to_answer_a_wait_for_a_signal():
    told = record(team="crew:shipping").failed(3)
    assert "signal('carrier', value)" in told and "To answer" not in told and "> " not in told


def test_a_replay_says_that_it_checked_an_open_turn():
    record(team="crew:careful").failed(3)
    assert "and an open one" in cli("replay", "crew:careful", "t").ok().err


def test_another_process_may_answer_while_the_prompt_waits():
    with start("run", "crew:careful", TASK, "--id", "t") as process:
        read_until(process.stderr, "Run refund")
        [ask] = cli("show", "t", "--json").json["waiting"]
        cli("answer", "t", ask["id"], "no").ok()
        print("yes", file=process.stdin, flush=True)
        read_until(process.stderr, "answered first")
        read_until(process.stderr, "Enter your response")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 3
        assert "declined" in process.stdout.read()
    assert statuses() == {"t": "waiting"}


def test_an_interrupted_run_can_be_carried_on():
    with start("run", "crew:stuck", TASK, "--id", "t") as process:
        read_until(process.stdout, "stuck")
        for command in (["run", "crew:once", "--id", "t"], ["delete", "t"]):
            assert "open elsewhere" in cli(*command).failed(4)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (130, False)
    assert statuses() == {"t": "running"}
    ended = cli("run", "crew:once", "--id", "t", typed="\npaid by hand\n").ok()
    assert "was cut off" in ended.err and "report: paid by hand" in ended.out
    assert calls()["refund"] == 0


def test_a_team_is_found_in_a_file_or_a_package_beside_its_neighbours(folder):  # noqa: F811
    (folder / "sub").mkdir()
    (folder / "sub" / "neighbour.py").write_text("from crew import parrot")
    (folder / "sub" / "json.py").write_text("from neighbour import parrot")
    for team in ("sub/json.py:parrot", "sub.neighbour:parrot"):
        assert cli("run", team, "hi", "--json").ok().json["turns"] == 1
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("team", "code", "told"),
    [
        ("crew", 2, "module:factory"),
        (".crew:plain", 2, "module:factory"),
        ("nowhere.deep:team", 2, "no module 'nowhere.deep'"),
        ("nowhere.py:team", 2, "no file nowhere.py"),
        ("crew:nothing", 2, "no function 'nothing'"),
        ("crew:desk", 2, "no function 'desk'"),
        ("crew:agent", 2, "returned AssistantAgent, not a team"),
        ("crew:broken", 5, 'in broken: return {}["API_KEY"]'),
        ("crew:quitting", 5, "in quitting: sys.exit(0)"),
        ("needy:team", 5, "needy.py:2, in <module>: import no_such_package"),
        ("typo.py:team", 5, "(typo.py, line 1)"),
    ],
)
def test_a_team_that_cannot_be_built_is_named_and_creates_no_store(team, code, told):
    Path("needy.py").write_text("\nimport no_such_package")
    Path("typo.py").write_text("def team(:")
    error = cli("run", team, "hi").failed(code)
    assert told in error and "importlib" not in error
    assert not Path("runs.db").exists()


def test_a_failing_agent_is_named_with_its_line_and_the_run_carries_on_once_fixed():
    error = record(team="crew:failing").failed(5)
    assert "ZeroDivisionError" in error and "(in parrot)" in error and "crew.py:" in error
    assert statuses() == {"t": "failed"}
    assert TASK in cli("run", "crew:parrot", "--id", "t").ok().out


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("list", 6),
        ("answer t a yes", 6),
        ("fork t u", 6),
        ("prune --older-than 1d", 6),
        ("delete t", 6),
        ("run crew:plain --id t", 6),
        ("show t", 2),
        ("diff t u", 2),
        ("replay crew:plain t", 2),
        ("export t out", 2),
    ],
)
def test_a_missing_store_is_not_created(command, code):
    assert "no store at runs.db" in cli(*command.split()).failed(code)
    assert list(Path().glob("runs.db*")) == []


@pytest.mark.parametrize(
    ("command", "code", "told"),
    [
        ("run crew:plain", 2, "Give a task"),
        ("run crew:plain --id typo", 2, "no conversation 'typo'"),
        ("run crew:parrot hi --id t", 2, "participants differ"),
        ("run crew:plain hi --id ''", 2, "1 to 200 printable"),
        ("show typo", 2, "no file or conversation 'typo'"),
        ("show t --turn 3", 2, "turns 0 to 2"),
        ("show t --until -1", 2, "--until"),
        ("show runs.db", 2, "SQLite database"),
        ("show t --store crew.py", 6, "not a database"),
        ("list --store redis://127.0.0.1", 6, "A store is a path"),
        ("list --status asleep", 2, "waiting"),
        ("answer typo a yes", 2, "no conversation 'typo'"),
        ("replay crew:plain t --until 9", 2, "no turn 9"),
        ("fork t t", 4, "already"),
        ("fork t u --turn 9", 2, "no turn 9"),
        ("export t out --turn 1", 2, "need --state"),
        ("export t crew.py", 2, "--force"),
        ("export t runs.db --force", 2, "is a database"),
        ("export t . --force", 2, "not a regular file"),
        ("export t nowhere/out", 2, "Cannot write nowhere/out"),
        ("import crew.py", 2, "crew.py: line 2"),
        ("prune --older-than 30", 2, "number and a unit"),
        ("delete typo", 2, "no conversation 'typo'"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(command, code, told):
    record().ok()
    before = cli("list", "--json").out
    assert told in cli(*shlex.split(command)).failed(code)
    assert cli("list", "--json").out == before


def test_turn_and_until_choose_what_is_shown_and_compared():
    record().ok()
    record("u", task="Refund order 8").ok()

    def turns(*options):
        return {each["turn"] for each in cli("show", "t", "--json", *options).ok().json["messages"]}

    assert (turns(), turns("--turn", 1), turns("--until", 1), turns("--until", 0)) == (
        {0, 1, 2},
        {1},
        {0, 1},
        {0},
    )
    different = cli("diff", "t", "u")
    assert different.code == 1 and "-     Refund order 7\n+     Refund order 8\n" in different.out
    assert cli("diff", "t", "u", "--turn", 1).ok().out == ""


def test_replay_calls_nothing_and_catches_a_changed_word():
    record().ok()
    before = calls().copy()
    checked = {"messages": 7, "turns": 2, "steps": 7, "open_turn": False, "notes": []}
    assert cli("replay", "crew:plain", "t", "--json").ok().json == {"same": True, **checked}
    assert "6 messages" in cli("replay", "crew:plain", "t", "--until", 1).ok().out
    ended = cli("replay", "crew:reworded", "t", "--json")
    assert "-You handle refunds.\n+You refuse refunds." in ended.failed(1)
    assert (ended.json["same"], ended.json["turn"], ended.json["actor"]) == (False, 1, "clerk")
    assert calls() == before


def test_an_export_imports_whole_and_a_damaged_one_does_not():
    record(team="crew:careful").failed(3)
    cli("export", "t", "t.journal").ok()
    assert "already" in cli("import", "t.journal").failed(4)
    cli("import", "t.journal", "--id", "copy", "--store", "other.db").ok()
    assert cli("show", "t.journal").out == cli("show", "t").out
    cli("run", "crew:careful", "--id", "copy", "--store", "other.db", typed="y\nThanks\n").ok()
    assert (calls()["email"], calls()["refund"]) == (1, 1)
    Path("cut.journal").write_bytes(Path("t.journal").read_bytes()[:-9])
    assert "cut.journal: " in cli("import", "cut.journal", "--store", "new.db").failed(6)
    assert not Path("new.db").exists()


@pytest.mark.parametrize("keys", ["id", "name"])
def test_the_state_at_a_turn_is_exported_as_json_that_replays(keys):
    record(task="退款 \udcff").ok()
    cli("export", "t", "one.json", "--state", "--turn", 1, "--keys", keys).ok()
    text = Path("one.json").read_text("utf-8")
    assert "退款" in text and ("clerk" in json.loads(text)["agent_states"]) == (keys == "name")
    assert cli("diff", "t", "one.json", "--until", 1).ok().out == ""
    assert "6 messages" in cli("replay", "crew:plain", "one.json").ok().out
    assert "not an exported conversation" in cli("import", "one.json").failed(2)


def test_an_export_that_fails_halfway_leaves_the_old_file():
    record().ok()
    cli("export", "t", "t.journal").ok()
    Path("out").mkdir()
    Path("out/state.json").write_text("old")
    Path("out/state.json").chmod(0o600)
    command = ["export", "t.journal", "out/state.json", "--state", "--force"]
    done = subprocess.run(
        [*COMMAND, *command],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (2, "Error: Cannot write out/state.json: File too large\n")
    assert [file.read_text() for file in Path("out").iterdir()] == ["old"]
    cli(*command).ok()
    assert Path("out/state.json").stat().st_mode & 0o777 == 0o600


def test_prune_takes_only_the_old_and_idle():
    record("done").ok()
    record("open", team="crew:careful").failed(3)
    assert cli("prune", "--older-than", "1h", "--json").ok().json == []
    assert cli("prune", "--older-than", "0s").ok().out == "done\n"
    assert statuses() == {"open": "waiting"}


def test_text_stays_text():
    text = "\x1b[2J\x9b31m[bold]hi[/bold]\r\x07\u202e\n[1] boss"
    record("other", team="crew:parrot").ok()
    printed = [record(team="crew:parrot", task=text), cli("show", "t"), cli("diff", "t", "other")]
    assert all(r"\x1b[2J\x9b31m[bold]hi[/bold]\r\x07\u202e" in each.out for each in printed)
    assert "\n[1] boss" not in printed[1].out
    as_json = cli("show", "t", "--json")
    assert as_json.json["messages"][0]["message"]["content"] == text
    for each in [*printed, as_json, cli("show", text), cli("run", text, "hi")]:
        assert (each.out + each.err).replace("\n", "").isprintable()


def test_a_reader_that_leaves_early_causes_no_error_message():
    record(team="crew:parrot", task="a line\n" * 30_000).ok()
    with start("show", "t") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_run_whose_reader_leaves_is_still_to_be_carried_on():
    with start("run", "crew:stuck", TASK, "--id", "t") as process:
        process.stdout.close()
        assert process.wait() == 141
    assert statuses() == {"t": "running"}


@pytest.mark.parametrize(
    ("args", "complaint"),
    [(["migrate", "."], ".[migrate]"), (["serve"], ".[service]"), (["show", "serve"], "no store")],
)
def test_a_missing_extra_is_named_and_stops_only_its_own_command(args, complaint):
    code = "import sys; sys.modules.update(libcst=None, fastapi=None); from greenroom.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert ended.returncode and complaint in ended.stderr and "Traceback" not in ended.stderr


def test_a_task_answers_a_swarms_handoff():
    record(team="crew:concierge").ok()
    assert "You said Room 12" in record(team="crew:concierge", task="Room 12").ok().out
    cli("replay", "crew:concierge", "t").ok()


def test_an_abandoned_turn_leaves_no_reason_behind():
    assert record(team="crew:twice").code == 3
    assert cli("run", "crew:twice", "--id", "t", "--abandon", "--json").ok().json["reason"] is None


@pytest.mark.parametrize("command", ["show t", "show t --json", "diff t t", "list", "limits", "export t out"])
def test_a_command_that_only_reads_loads_neither_pydantic_nor_agents(command):
    record().ok()
    code = (
        "import sys, greenroom.cli\ntry: greenroom.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code, *command.split()], capture_output=True, text=True)
    unused = ("pydantic", "greenroom.agents", "greenroom.runtime.local")
    assert done.returncode == 0 and "sqlite3" in done.stderr
    assert [name for name in done.stderr.split() if name.startswith(unused)] == []
