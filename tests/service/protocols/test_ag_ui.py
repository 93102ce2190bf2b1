"""AG-UI, through its official client, which also checks the order of events."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.programs import need
from support.served import SECRET, Server, read, until
from support.till import ANSWER, REASONING, TENANTS, THOUGHTS, paid, serving, till_process

ROOT = Path(__file__).parents[3]
MODULES = ROOT / ".venv-node/node_modules"


@pytest.fixture(scope="module")
def node():
    need((MODULES / "@ag-ui/client").exists(), "npm, with which tests/install_programs.sh gets @ag-ui/client")
    return need(shutil.which("node"), "nodejs")


@pytest.fixture(scope="module")
def run(node):
    command = [node, ROOT / "tests/support/ag_ui_client.cjs"]
    env = {**os.environ, "NODE_PATH": str(MODULES)}
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def run(url, team, messages, resume=None, token=None, thread="t", query="", **on):
            order = {"url": f"{url}/ag-ui/{team}{query}", "threadId": thread, "messages": messages, "on": on}
            print(json.dumps({**order, "resume": resume, "token": token}), file=process.stdin, flush=True)
            result = SimpleNamespace(**json.loads(process.stdout.readline()))
            result.last = result.events[-1] if result.events else None
            result.types = [event["type"] for event in result.events]
            return result

        yield run
        process.kill()


def user(text, id="u1"):
    return {"id": id, "role": "user", "content": text}


def resolved(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def test_an_approval_survives_a_kill_and_a_repeat_pays_once(run):
    with till_process("ag-ui") as server:
        asked = run(server.url, "till", [user("Refund 7")])
    [interrupt], [call] = asked.interrupts, asked.messages[1]["toolCalls"]
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", call["id"])
    assert call["function"] == {"name": "refund", "arguments": '{"order": 7}'}
    with till_process("ag-ui") as server:
        assert run(server.url, "till", [user("Refund 7")]).interrupts == [interrupt]
        resume = [resolved(interrupt, approved=True)]
        done = run(server.url, "till", asked.messages, resume)
        assert done.last["outcome"] == {"type": "success"}
        assert "TOOL_CALL_RESULT" in done.types and "TOOL_CALL_START" not in done.types
        assert [each.get("content") for each in done.messages[2:]] == ["refunded 7", "Done: refunded 7"]
        assert done.messages[2]["toolCallId"] == call["id"]
        for messages, again in [
            (asked.messages, resume),
            (done.messages, resume),
            ([user("Refund 7")], None),
        ]:
            assert run(server.url, "till", messages, again).messages == done.messages
    assert paid() == [7]


def test_the_manuals_example_runs(node):
    page = (ROOT / "docs/reference/protocols.md").read_text("utf-8")
    team, script = (re.search(f"```{language}.*?\n(.*?)```", page, re.S)[1] for language in ("python", "js"))
    Path("desk.py").write_text(team)
    Path("node_modules").symlink_to(MODULES)
    with Server("desk:support", "--protocol", "ag-ui") as server:
        Path("example.mjs").write_text(script.replace("http://localhost:8000", server.url))
        assert subprocess.check_output([node, "example.mjs"], text=True) == "Refunded order 7.\n"


def test_tokens_come_before_their_message_is_whole(run):
    with serving("ag-ui") as (client, url), ThreadPoolExecutor() as pool:
        told = pool.submit(run, url, "teller", [user("A story")])
        until(lambda: read("story.calls"))
        body = {"threadId": "t", "runId": "r", "messages": [user("A story")]}
        with client.stream("POST", "/ag-ui/teller", json=body) as reply:
            assert any('"delta":"Once upon "' in line for line in reply.iter_lines())
        Path("story").touch()
        Path("ending").touch()
        told = told.result()
    assert told.error is None and told.types.count("TEXT_MESSAGE_START") == 1
    assert "".join(event.get("delta", "") for event in told.events) == "Once upon a time"
    assert told.messages[1] == {
        "id": told.events[1]["messageId"],
        "role": "assistant",
        "name": "teller",
        "content": "Once upon a time",
    }


def test_history_is_not_doubled_and_input_is_an_interrupt(run):
    with serving("ag-ui") as (_, url):
        first = run(url, "parrot", [user("a")])
        second = run(url, "parrot", [*first.messages, user("b", "u2"), user("c", "u3")])
        assert [each["content"] for each in second.messages] == ["a", "a", "b", "c", "a|b|c"]

        asked = run(url, "interview", [user("Hi")], thread="i")
        assert asked.interrupts[0]["reason"] == "input_required"
        done = run(url, "interview", asked.messages, [resolved(asked.interrupts[0], text="Ada")], thread="i")
    said = [(each["name"], each["content"]) for each in done.messages[1:]]
    assert said == [("host", "Your name?"), ("guest", "Ada"), ("greeter", "Hello, Ada"), ("closer", "Bye")]


def test_a_bad_resume_answers_nothing_and_a_cancelled_one_gives_the_turn_up(run):
    with serving("ag-ui") as (client, url):
        asked = run(url, "till", [user("Refund 7 8")])
        seven, eight = sorted(asked.interrupts, key=lambda each: each["metadata"]["arguments"]["order"])
        yes = resolved(seven, approved=True, editedArgs={"order": 70})
        for bad in [yes], [yes, resolved(eight, approved="yes")], [yes, resolved({"id": "x"}, approved=True)]:
            assert run(url, "till", asked.messages, bad).types == ["RUN_STARTED", "RUN_ERROR"]
        assert len(client.summary("t")["waiting"]) == 2
        done = run(url, "till", asked.messages, [yes, resolved(eight, approved=False, reason="Too late")])
        assert "Too late" in done.messages[-1]["content"]
        late = run(url, "till", asked.messages, [yes, resolved(eight, approved=True)])
        assert "another answer" in late.last["message"]

        asked = run(url, "till", [*done.messages, user("Refund 9", "u2")])
        give_up = [{"interruptId": asked.interrupts[0]["id"], "status": "cancelled"}]
        for _ in range(2):
            assert run(url, "till", asked.messages, give_up).last["outcome"] == {"type": "cancelled"}
    assert paid() == [70]


def test_a_resume_may_approve_one_call_and_cancel_another(run):
    with serving("ag-ui") as (_, url):
        asked = run(url, "till", [user("Refund 7 8")])
        seven, eight = sorted(asked.interrupts, key=lambda each: each["metadata"]["arguments"]["order"])
        resume = [resolved(seven, approved=True), {"interruptId": eight["id"], "status": "cancelled"}]
        for _ in range(2):
            done = run(url, "till", asked.messages, resume)
            assert done.last["outcome"] == {"type": "success"}
            assert re.fullmatch("Done: refunded 7; .*cancelled.*", done.messages[-1]["content"])
    assert paid() == [7]


def shown(result):
    return [(each["role"], each.get("content")) for each in result.messages]


def test_reasoning_has_events_of_its_own_and_comes_once(run):
    with serving("ag-ui") as (_, url):
        for way in THOUGHTS:
            ask = partial(run, url, "thinker", thread=way)
            live = ask([user(way)], REASONING_MESSAGE_CONTENT=str(Path(way).resolve()))
            read_back, again = ask([user(way)]), ask(live.messages)
            for result in live, read_back, again:
                assert result.error is None
                assert shown(result) == [("user", way), ("reasoning", REASONING), ("assistant", ANSWER)]
            for result in live, read_back:
                assert streamed(result, "TEXT_MESSAGE_CONTENT") == ANSWER
                assert streamed(result, "REASONING_MESSAGE_CONTENT") == REASONING
            assert again.types == ["RUN_STARTED", "MESSAGES_SNAPSHOT", "RUN_FINISHED"]


def streamed(result, type):
    return "".join(event["delta"] for event in result.events if event["type"] == type)


def test_words_before_a_call_stay_where_they_were_streamed(run):
    with serving("ag-ui") as (_, url):
        asked = run(
            url, "slow_till", [user("Refund 7")], TEXT_MESSAGE_CONTENT=str(Path("announced").resolve())
        )
        done = run(url, "slow_till", asked.messages, [resolved(asked.interrupts[0], approved=True)])
    assert "REASONING_START" not in asked.types + done.types
    assert [text for _, text in shown(done)] == [
        "Refund 7",
        "Let me see.",
        None,
        "refunded 7",
        "Done: refunded 7",
    ]


def test_the_message_after_a_stop_cancels_the_run(run):
    with serving("ag-ui") as (page, url):
        stopped = run(url, "teller", [user("A story")], TEXT_MESSAGE_CONTENT="abort")
        assert page.summary("t")["status"] == "running"
        run(url, "teller", [*stopped.messages, user("Another", "u2")], TEXT_MESSAGE_CONTENT="abort")
        assert read("story.calls") == ".."
        Path("story").touch()
        Path("ending").touch()
        assert page.settled("t")["turns"] == 1


def test_a_stopped_run_that_came_to_an_ask_gives_way_but_an_interrupt_that_was_seen_does_not(run):
    with serving("ag-ui") as (page, url):
        stopped = run(url, "slow_till", [user("Refund 7")], TEXT_MESSAGE_CONTENT="abort")
        Path("announced").touch()
        assert page.settled("t")["status"] == "waiting"
        asked = run(url, "slow_till", [*stopped.messages, user("Refund 8", "u2")])
        assert [each["metadata"]["arguments"] for each in asked.interrupts] == [{"order": 8}]
        assert (
            "Answer its asks" in run(url, "slow_till", [*asked.messages, user("And 9", "u3")]).last["message"]
        )
        run(url, "slow_till", asked.messages, [resolved(asked.interrupts[0], approved=True)])
    assert paid() == [8]


def test_a_stop_cancels_at_once_if_the_url_says_so(run):
    with serving("ag-ui") as (page, url):
        stop = "?on_disconnect=cancel"
        run(url, "teller", [user("A story")], query=stop, TEXT_MESSAGE_CONTENT="abort")
        assert (page.settled("t")["status"], page.summary("t")["turns"]) == ("idle", 0)
        run(url, "till", [user("Refund 7")], thread="asks", query=stop)  # which hangs up after the end
        assert run(url, "till", [user("Refund 7")], thread="asks").interrupts


@pytest.mark.parametrize("edit_id", ["u2", "new"])
def test_the_team_forgets_a_message_that_was_edited_away(run, edit_id):
    with serving("ag-ui", authorize=lambda request, id, action: action != "cancel") as (page, url):

        def say(history, text, id):
            return run(url, "parrot", [*history, user(text, id)]).messages

        first = say([], "a", "u1")
        second = say(first, "secret", "u2")
        for _ in range(2):
            edited = say(first, "b", edit_id)
            assert edited[-1]["content"] == "a|b"
        assert say(edited, "c", "u3")[-1]["content"] == "a|b|c"
        again = say(edited, "d", "u4")
        assert say(again, "e", "u5")[-1]["content"] == "a|b|d|e"
        assert say(second, "f", "u3")[-1]["content"] == "a|secret|f"
        assert len(page.get("/conversations").json()["conversations"]) == 3

        assert say([], "z", "u1")[-1]["content"] == "z"
        in_place = [*first, user("x", "u2"), second[-1] | {"content": "y"}]
        assert say(in_place, "g", "u6")[-1]["content"] == "a|x|y|g"


def test_an_edit_closes_the_asks_of_the_message_that_it_replaces(run):
    with serving("ag-ui") as (page, url):
        run(url, "till", [user("Refund 7")])
        asked = run(url, "till", [user("Refund 8")])
        assert page.summary("t")["waiting"] == []
        run(url, "till", asked.messages, [resolved(asked.interrupts[0], approved=True)])
    assert paid() == [8]


def test_the_message_after_a_stop_can_be_edited(run):
    with serving("ag-ui") as (_, url):
        stopped = run(url, "slow_till", [user("Refund 7")], TEXT_MESSAGE_CONTENT="abort")
        run(url, "slow_till", [*stopped.messages, user("Refund 8", "u2")], TEXT_MESSAGE_CONTENT="abort")
        Path("announced").touch()
        asked = run(url, "slow_till", [*stopped.messages, user("Refund 9", "u3")])
        run(url, "slow_till", asked.messages, [resolved(asked.interrupts[0], approved=True)])
    assert paid() == [9]


def test_a_history_that_lacks_what_the_client_never_had_is_no_edit(run):
    with serving("ag-ui") as (page, url):
        first = run(url, "parrot", [user("a")])
        page.finish("t", "parrot", "from the page")
        assert (
            run(url, "parrot", [*first.messages, user("b", "u2")]).messages[-1]["content"]
            == "a|from the page|b"
        )
        assert run(url, "parrot", [user("c", "u3")]).messages[-1]["content"] == "a|from the page|b|c"


def test_copilotkits_request_for_suggestions_starts_no_run():
    forced = {"toolChoice": {"type": "function", "function": {"name": "copilotkitSuggest"}}}
    body = {"threadId": "t", "runId": "r", "messages": [user("Suggest")], "forwardedProps": forced}
    with serving("ag-ui") as (client, _):
        assert "client's tool 'copilotkitSuggest'" in client.post("/ag-ui/parrot", json=body).text
        assert client.get("/conversations").json()["conversations"] == []


def test_a_stale_resume_approves_no_later_call(run):
    with serving("ag-ui") as (client, url):
        asked = run(url, "till", [user("Refund 7")])
        yes = [resolved(asked.interrupts[0], approved=True)]
        done = run(url, "till", asked.messages, yes)
        later = run(url, "till", [*done.messages, user("Refund 7", "u2")], yes)
        assert later.interrupts[0]["id"] != asked.interrupts[0]["id"]
        assert run(url, "till", asked.messages, yes).messages == done.messages
        assert [ask["id"] for ask in client.summary("t")["waiting"]] == [later.interrupts[0]["id"]]
    assert paid() == [7]


def test_a_message_that_cannot_be_taken_leaves_the_history_so_that_the_thread_goes_on(run):
    with serving("ag-ui") as (_, url):
        blank = run(url, "till", [user(" ", "u0")])
        assert (blank.last["message"], blank.messages) == ("The message is empty", [])
        asked = run(url, "till", [user("Refund 7")])
        yes = [resolved(asked.interrupts[0], approved=True)]
        both = run(url, "till", [*asked.messages, user("And 8", "u2")], yes)
        assert "interrupts first" in both.last["message"] and both.messages == asked.messages
        run(url, "till", both.messages, yes)
    assert paid() == [7]


def test_only_the_owners_manager_approves(run):
    with serving("ag-ui", **TENANTS) as (_, url):
        asked = run(url, "till", [user("Refund 7")], token="acme-clerk")
        resume = [resolved(asked.interrupts[0], approved=True)]
        assert "403" in run(url, "till", asked.messages, resume, "acme-clerk").error
        assert "404" in run(url, "till", asked.messages, resume, "rival-manager").error
        assert paid() == []
        run(url, "till", asked.messages, resume, "acme-manager")
    assert paid() == [7]


def test_a_failure_hides_its_text_and_a_repeat_tries_again(run):
    with serving("ag-ui") as (_, url):
        failed = run(url, "fragile", [user("Hi")])
        assert "PermissionError" in failed.last["message"] and SECRET not in str(failed.events)
        Path("mended").touch()
        assert run(url, "fragile", [user("Hi")]).messages[-1]["content"] == "Mended."
