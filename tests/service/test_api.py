"""The routes, over real HTTP."""

import asyncio
import gc
import math
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from unittest.mock import ANY

import pytest

from greenroom.agents import AssistantAgent
from greenroom.service import create_app
from greenroom.state import Recording
from greenroom.teams import BaseGroupChat, RoundRobinGroupChat
from support.desk import RuleModel
from support.postgres import Postgres
from support.served import SECRET, TASK, TEAMS, hosting, read, until


def refusal(reply):
    return reply.status_code, reply.json()["detail"]


def test_a_run_is_accepted_streamed_and_summed_up(client):
    assert client.start("t", "plain").status_code == 202
    assert client.summary("t")["messages"] >= 1  # the task was committed before the reply
    with client.events("t", follow=False) as stream:
        events = [event for event in stream if event[0] != "token"]
    messages = [(id, data) for kind, id, data in events if kind == "message"]
    assert [id for id, _ in messages] == [str(n) for n in range(1, 8)]
    assert [data["turn"] for _, data in messages] == [0, 1, 1, 1, 1, 1, 2]
    assert events[-1][2] == client.summary("t")
    assert client.summary("t") == {
        "as_of": ANY,
        "id": "t",
        "team": "plain",
        "status": "idle",
        "reason": "Text 'CLOSED' mentioned",
        "turns": 2,
        "messages": 7,
        "waiting": [],
        "usage": {"prompt_tokens": 28, "completion_tokens": 12},
        **dict.fromkeys(["parent", "owner", "cost_usd", "due"]),
        "queued": 0,
    }
    assert client.finish("t", None, "And again")["turns"] == 4


def test_of_many_starts_at_once_one_wins(client):
    with ThreadPoolExecutor(8) as pool:
        codes = pool.map(lambda n: client.start("t", "gated", f"Task {n}").status_code, range(8))
    assert sorted(codes) == [202] + [409] * 7
    assert refusal(client.delete("/conversations/t")) == (
        409,
        "The conversation is running. Cancel it first.",
    )


def test_an_idempotency_key_starts_one_run(client):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: client.start("t", "echo", key="k").status_code, range(8))) == {202}
    assert client.settled("t")["messages"] == 2
    assert client.start("t", "echo", "Another task", key="k").status_code == 422
    assert client.start("t", "echo", None, key="k").status_code == 422
    client.post("/conversations/t/fork", json={"to": "fork"})
    assert client.start("fork", "echo", key="k").status_code == 202
    assert client.settled("fork")["messages"] == 4


def test_a_reader_that_reconnects_after_every_event_sees_each_once(client):
    client.start("t", "teller")
    seen, last = [], None
    for opens in (None, "story", "ending", None):
        with client.events("t", last) as events:
            kind, last, data = next(event for event in events if event[0] != "status")
        seen.append(data["text"] if kind == "token" else [data["message"]["content"]])
        if opens:
            Path(opens).touch()
    assert seen == [[TASK], "Once upon ", "a time", ["Once upon a time"]]
    with client.events("t", last, follow=False) as events:
        assert {kind for kind, _, _ in events} == {"status"}
    assert client.get("/conversations/t/events", headers={"Last-Event-ID": "3"}).status_code == 409
    assert client.get("/conversations/t/events", headers={"Last-Event-ID": "x"}).status_code == 422


def test_a_stream_stays_open_for_the_next_run_whose_tokens_precede_their_message(client):
    client.finish("t", "plain")
    with client.events("t", "7") as events:
        assert next(events)[0] == "status"
        client.start("t")
        seen = []
        while len(seen) < 8:
            seen += [(kind, data) for kind, _, data in [next(events)] if kind != "status"]
    assert [kind for kind, _ in seen] == ["message"] * 5 + ["token"] + ["message"] * 2
    assert seen[5][1]["text"] == seen[6][1]["message"]["content"]


def test_asks_are_answered_once(client):
    [approval] = client.finish("t", "careful")["waiting"]
    assert (approval["kind"], approval["actor"]) == ("approval", "clerk")
    assert "waiting" in refusal(client.start("t", "careful"))[1]
    assert refusal(client.answer("t", approval, "yes"))[0] == 422
    assert refusal(client.answer("t", {"id": "other"}, True))[0] == 404
    with ThreadPoolExecutor(4) as pool:
        codes = pool.map(lambda _: client.answer("t", approval, True).status_code, range(4))
    assert sorted(codes) == [202, 409, 409, 409]
    [question] = client.settled("t")["waiting"]
    assert client.answer("t", approval, False).status_code == 409
    assert client.answer("t", question, "Thank you").status_code == 202
    assert client.settled("t")["status"] == "idle"
    said = [message["content"] for message in client.messages("t")]
    assert "Clerk's report: refunded 1250; sent" in said
    assert said[-2:] == ["Thank you", "All in order. CLOSED"]


@pytest.mark.parametrize("team", ["gated", "careful", "fragile"])
def test_cancel_frees_a_conversation_for_a_new_task(client, team):
    client.start("t", team)
    until(lambda: read("look_up.calls") or client.summary("t")["status"] != "running")
    cancelled = client.post("/conversations/t/cancel").json()
    assert (cancelled["status"], cancelled["reason"], cancelled["waiting"]) == ("idle", "Cancelled", [])
    assert client.start("t", team).status_code == 202
    client.post("/conversations/t/cancel")
    assert [message["content"] for message in client.messages("t")].count(TASK) == 2


def test_a_failed_run_tells_no_secret_and_can_be_carried_on(client, caplog):
    failed = client.finish("t", "fragile")
    assert failed["status"] == "failed"
    assert failed["reason"] == "oracle failed with PermissionError. The server's log has the details."
    assert SECRET not in client.get("/conversations/t/events?follow=false").text
    until(lambda: SECRET in caplog.text)
    assert "unfinished" in refusal(client.start("t", task="Another"))[1]
    Path("mended").touch()
    assert client.finish("t", None, None)["status"] == "idle"
    assert [message["content"] for message in client.messages("t")] == [TASK, "Mended."]


def test_a_broken_factory_tells_no_secret():
    def broken():
        raise KeyError(SECRET)

    with hosting(create_app({"broken": broken}, store="runs.db")) as client:
        code, detail = refusal(client.start("t"))
        assert (code, detail) == (500, "The request failed with KeyError. The server's log has the details.")
        assert client.get("/conversations/t").status_code == 404


def test_an_agent_that_raises_a_cancellation_ends_only_its_own_run():
    def give_up(messages):
        raise asyncio.CancelledError

    def quitter():
        return RoundRobinGroupChat([AssistantAgent("quitter", RuleModel(give_up))])

    with hosting(create_app({"quitter": quitter, **TEAMS}, store="runs.db")) as client:
        client.start("other", "teller")
        assert client.finish("t", "quitter")["reason"] == "Cancelled"
        Path("story").touch()
        Path("ending").touch()
        assert client.settled("other")["turns"] == 1
        assert read("story.calls") == "."


def test_a_state_beyond_json_is_served():
    class Hoarder(AssistantAgent):
        async def save_state(self):
            return {"bytes": b"\xff", "day": date(2026, 1, 2), "nan": math.nan, "set": {1}, "half": "\ud800"}

    def team():
        return RoundRobinGroupChat([Hoarder("hoarder", RuleModel(lambda _: "Mine."))], max_turns=1)

    with hosting(create_app({"team": team}, store="runs.db")) as client:
        assert client.finish("t", "team")["status"] == "idle"
        state = client.get("/conversations/t/actors").json()["participants"]["hoarder"]["agent_state"]
    assert state == {"bytes": "_w==", "day": "2026-01-02", "nan": None, "set": [1], "half": "\ud800"}


def test_a_run_outlasts_a_restart_of_the_database():
    with Postgres() as postgres, hosting(create_app(TEAMS, store=postgres.new_database())) as client:
        client.start("t", "gated")
        until(lambda: read("look_up.calls"))
        postgres.stop()
        Path("look_up").touch()
        Path("refund").touch()
        for reply in (client.get("/ready"), client.start("u", "echo")):
            assert refusal(reply) == (503, "The store is unavailable. The server's log has the details.")
        assert client.get("/health").status_code == 200
        postgres.start()
        until(lambda: client.get("/conversations/t").json().get("status") == "idle")
        assert (len(client.messages("t")), read("refund.calls")) == (7, ".")


def test_state_fork_and_replay(client):
    client.finish("t", "plain")

    def thread(id, **params):
        state = client.get(f"/conversations/{id}/state", params=params).json()
        return state["agent_states"][f"group_chat_manager/{state['team_id']}"]["message_thread"]

    assert [len(thread("t", turn=turn)) for turn in (0, 1, 2)] == [1, 6, 7]
    assert client.get("/conversations/t/state?turn=3").status_code == 404
    actors = client.get("/conversations/t/actors?turn=1").json()
    assert (actors["next"], list(actors["participants"])) == (["auditor"], ["clerk", "auditor"])
    assert actors["manager"]["message_thread"] == {"$length": 6, "$last": thread("t", turn=1)[1:]}

    fork = client.post("/conversations/t/fork", json={"to": "what-if", "turn": 1})
    assert (fork.status_code, fork.json()["parent"]) == (201, {"id": "t", "turn": 1})
    assert thread("what-if") == thread("t", turn=1)
    assert client.post("/conversations/t/fork", json={"to": "what-if"}).status_code == 409
    assert client.finish("what-if", None, None)["turns"] == 2

    assert client.post("/conversations/t/replay").json()["same"]
    Path("system").write_text("You handle returns.")
    verdict = client.post("/conversations/t/replay").json()
    assert (verdict["same"], verdict["turn"], verdict["actor"]) == (False, 1, "clerk")
    assert "+You handle returns." in verdict["difference"]
    assert client.post("/conversations/t/replay", json={"until": 0}).json()["same"]


def test_the_list_is_paged_and_ids_are_any_text(client):
    for id in ("b", "a%2F1", "工单 1"):
        client.finish(id, "careful" if id == "b" else "echo")
    first = client.get("/conversations?limit=2").json()
    second = client.get("/conversations", params={"after": first["next"]}).json()
    assert [each["id"] for each in first["conversations"] + second["conversations"]] == ["a/1", "b", "工单 1"]
    assert second["next"] is None
    assert [each["id"] for each in client.get("/conversations?status=waiting").json()["conversations"]] == [
        "b"
    ]


def test_deleting_ends_the_stream_even_if_the_id_is_used_again(client):
    client.finish("t", "echo")
    with client.events("t", "2") as events:
        next(events)
        assert client.delete("/conversations/t").status_code == 204
        assert client.delete("/conversations/t").status_code == 404
        client.finish("t", "plain")
        assert [kind for kind, _, _ in events] == ["deleted"]
    assert len(client.messages("t")) == 7


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b'{"team": "other", "task": "x"}', 422, "team: must be one of"),
        (b'{"team": "echo", "task": ""}', 422, "body.task"),
        (b'{"team": "echo", "task": "\\ud800"}', 422, "body.task"),
        (b'{"team": "echo", "tsak": "x"}', 422, "body.tsak"),
        (b'{"team": "echo"}', 404, "needs a task"),
        (b'{"team"', 422, "JSON"),
        (b"[" * 100_000, 400, "parsing the body"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_body_is_named(client, body, code, cause):
    reply = client.post("/conversations/t/runs", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == code
    assert cause in reply.json()["detail"]


def test_a_signal_that_is_nested_too_deeply_is_refused(client):
    client.finish("t", "echo")
    body, headers = '{"value": %s}' % ("[" * 900 + "]" * 900), {"content-type": "application/json"}
    code, detail = refusal(client.post("/conversations/t/signals/go", content=body, headers=headers))
    assert code == 422 and "nested too deeply" in detail


def test_a_conversation_keeps_its_team(client):
    client.finish("t", "echo")
    assert refusal(client.start("t", "plain")) == (409, "The conversation belongs to the team 'echo'")


def test_a_team_whose_members_have_changed_is_named_as_the_cause():
    def team():
        return TEAMS[read("team") or "echo"]()

    with hosting(create_app({"team": team}, store="runs.db")) as client:
        client.finish("t", "team")
        Path("team").write_text("plain")
        for code, detail in map(refusal, (client.start("t"), client.post("/conversations/t/replay"))):
            assert code == 409 and "does not fit today's team" in detail
        summary = client.summary("t")
        assert summary["status"] == "failed" and "does not fit today's team" in summary["reason"]


def test_idle_and_waiting_conversations_hold_no_memory():
    def alive():
        gc.collect()
        return sum(issubclass(type(each), BaseGroupChat | Recording) for each in gc.get_objects())

    before = alive()
    with hosting(create_app(TEAMS, store="runs.db")) as client:
        for team in ("plain", "careful"):
            client.finish(team, team)
            with client.events(team) as events:
                next(events)
                assert alive() > before
        until(lambda: alive() <= before)


def test_markdown_keeps_text_as_text(client):
    client.finish("t", "echo", "**a** <b>b</b> [c](javascript:c) [d](data:d) ![e](http://localhost/e.png)")
    [[html]] = client.get("/conversations/t/markdown?start=1").json()
    assert html == (
        "<p><strong>a</strong> &lt;b&gt;b&lt;/b&gt; [c](javascript:c) [d](data:d) "
        '!<a href="http://localhost/e.png">e</a></p>\n'
    )


def test_a_task_answers_a_swarms_handoff(client):
    assert client.finish("t", "concierge")["reason"] == "Handoff to user from desk detected."
    assert client.finish("t", None, "Room 12")["reason"] == "Text 'said' mentioned"
