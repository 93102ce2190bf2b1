"""`greenroom serve` as a real process: killed, stopped, replicated and fuzzed."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import httpx2
import pytest

from greenroom.service import create_app
from support.served import PATIENCE, TASK, Server, gated, plain, read, until

pytestmark = pytest.mark.timeout(300)


def up_to_the_refund(server):
    Path("look_up").touch()
    assert server.client.start("t", "gated", key="k").status_code == 202
    until(lambda: read("refund.calls"))


def messages_until_it_breaks(events):
    try:
        for kind, id, data in events:
            if kind == "message":
                yield id, data["message"]
    except httpx2.TransportError:
        return


def test_a_kill_loses_nothing_and_a_reader_sees_every_message_once():
    with Server() as server:
        up_to_the_refund(server)
        with server.client.events("t") as events:
            messages = messages_until_it_breaks(events)
            seen = [next(messages), next(messages)]
            server.kill()
            seen += messages
    Path("refund").touch()
    with Server() as server:
        assert server.client.start("t", "gated", key="k").status_code == 202
        with server.client.events("t", seen[-1][0], follow=False) as events:
            seen += messages_until_it_breaks(events)
        assert [id for id, _ in seen] == [str(n) for n in range(1, 8)]
        assert [message for _, message in seen] == server.client.messages("t")
        assert server.client.summary("t")["reason"] == "Text 'CLOSED' mentioned"
    assert (read("look_up.calls"), read("refund.calls")) == (".", "..")


def test_sigterm_lets_the_turn_end_and_the_next_start_carries_on():
    with Server() as server:
        up_to_the_refund(server)
        with server.client.events("t") as events:
            server.process.terminate()
            list(messages_until_it_breaks(events))
        until(lambda: "Stopping" in server.log)
        Path("refund").touch()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
    with Server("runs.db") as viewer:
        summary = viewer.client.summary("t")
        assert (summary["status"], summary["turns"]) == ("running", 1)
    with Server() as server:
        assert server.client.settled("t")["turns"] == 2
    assert read("refund.calls") == "."


def test_replicas_share_conversations_cancel_each_others_runs_and_take_over(postgres):
    store = postgres.new_database()
    with Server(store=store) as one, Server(store=store) as other:
        [ask] = one.client.finish("asked", "careful")["waiting"]
        assert other.client.answer("asked", ask, True).status_code == 202
        assert one.client.answer("asked", ask, True).status_code == 409

        one.client.start("story", "teller")
        assert other.client.post("/conversations/story/cancel").json()["reason"] == "Cancelled"

        up_to_the_refund(one)
        assert other.client.start("t", "gated").status_code == 409
        assert other.client.start("t", "gated", key="k").status_code == 202
        with other.client.events("t", follow=False) as events:
            one.kill()
            Path("refund").touch()
            assert [id for kind, id, _ in events if kind == "message"] == [str(n) for n in range(1, 8)]
        assert other.client.summary("story")["status"] == "idle"
    assert (read("look_up.calls"), read("story.calls")) == (".", ".")


def test_it_views_a_saved_state():
    async def save():
        team = plain()
        await team.run(task=TASK)
        return await team.save_state()

    Path("team.json").write_text(json.dumps(state := anyio.run(save)))
    with Server("team.json") as viewer:
        assert viewer.client.summary("state")["turns"] == 2
        assert viewer.client.messages("state")[0]["content"] == TASK
        assert viewer.client.get("/conversations/state/state").json() == state
        assert viewer.client.get("/conversations/state/state?turn=1").status_code == 404
        assert viewer.client.get("/conversations/state/actors?turn=1").json()["participants"] == {}
        viewer.process.send_signal(signal.SIGINT)
        assert viewer.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--host", "192.0.2.1"], "Set GREENROOM_TOKEN first"),
        ([], "There is no store at runs.db"),
        (["builtins:dict"], "returned dict, not a team"),
    ],
)
def test_it_says_why_it_will_not_start(args, cause):
    done = subprocess.run([sys.executable, "-m", "greenroom", "serve", *args], capture_output=True, text=True)
    assert done.returncode > 1
    assert cause in done.stderr


def test_schemathesis_finds_no_server_error():
    # Half of the requests name a conversation that exists, so that they get past the 404.
    Path("schemathesis.toml").write_text(
        '[dictionaries.ids]\nvalues = ["idle", "waiting", "failed"]\n'
        '[parameters]\n"path.id" = { dictionary = "ids", probability = 0.5 }\n'
        '"query.follow" = "false"\n'
    )
    with Server(*(f"support.served:{name}" for name in ("echo", "careful", "fragile"))) as server:
        for id, team in {"idle": "echo", "waiting": "careful", "failed": "fragile"}.items():
            assert server.client.finish(id, team)["status"] == id
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "7", "-n", "10"]
        command += ["--phases", "fuzzing", "--suppress-health-check", "all"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "A request failed" not in server.log


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_is_healthy_but_not_ready_while_it_shuts_down():
    app = create_app({"gated": gated}, store="runs.db")
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")

    async def probe():
        while (await client.get("/ready")).status_code == 200:
            await anyio.sleep(0.01)
        seen.extend([(await client.get("/ready")).json(), (await client.get("/health")).status_code])
        for tool in "look_up", "refund":
            Path(tool).touch()

    seen = []
    async with client, anyio.create_task_group() as tasks, app.lifespan():
        assert (await client.get("/ready")).status_code == 200
        await client.post("/conversations/t/runs", json={"task": TASK})
        await anyio.to_thread.run_sync(until, lambda: read("look_up.calls"))
        tasks.start_soon(probe)
    assert seen == [{"detail": "The server is shutting down"}, 200]
