"""The example desk, on two workers, through a kill and a redeploy that adds an agent."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.model_server import ModelServer, calls
from support.programs import child_environment
from support.served import Client, read, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk.py"
KEYS = "ann:acme:ann:customer,max:acme:max:manager,post:acme:post:carrier,gil:globex:gil:manager"


@contextmanager
def worker(module, model):
    """Gives its process, and a client for each key."""
    settings = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "test-key", "MODEL": "scripted"}
    env = child_environment(**settings, DESK_KEYS=KEYS, FOLLOW_UP_SECONDS="1")
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        command = [sys.executable, "-m", "uvicorn", f"{module}:app", "--fd", str(listener.fileno())]
        process = stack.enter_context(subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]))
        stack.callback(process.kill)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        names = [entry.partition(":")[0] for entry in KEYS.split(",")]
        yield (
            process,
            *(stack.enter_context(Client(url, headers={"Authorization": f"Bearer {key}"})) for key in names),
        )


def outside():
    return [line.split()[:-1] for line in read("outside.log").splitlines()]


@pytest.mark.timeout(180)
def test_the_desk_needs_no_glue():
    source = EXAMPLE.read_text()
    Path("first.py").write_text(source)
    Path("second.py").write_text(
        source.replace("([clerk], ", "([clerk, AssistantAgent('shipping', model)], ")
    )
    script = [calls(("collect", {"order": 7})), calls(("refund", {"order": 7, "cents": 9000})), "All done."]
    with ModelServer(*script, "It went by post.") as model:
        with (
            worker("first", model) as (one, ann, _, _, globex),
            worker("first", model) as (two, ann2, max, post, _),
        ):
            assert ann.start("t").status_code == 202
            assert [ask["signal"] for ask in ann2.settled("t")["waiting"]] == ["carrier"]
            assert ann2.post("/conversations/t/runs", json={"task": "How?"}).status_code == 409
            assert (
                ann2.post("/conversations/t/runs", json={"task": "How?", "if_busy": "queue"}).status_code
                == 202
            )
            assert [
                globex.get("/conversations/t").status_code,
                globex.get("/conversations").json()["conversations"],
            ] == [404, []]
            assert ann.post("/conversations/t/signals/carrier", json={"value": "forged"}).status_code == 403
            one.kill()
            assert (
                post.post("/conversations/t/signals/carrier", json={"value": "collected"}).status_code == 202
            )
            [ask] = max.settled("t")["waiting"]
            assert (ask["tool"], ask["arguments"]) == ("refund", {"order": 7, "cents": 9000})
            assert ann2.answer("t", ask, True).status_code == 403
            two.kill()
        with worker("second", model) as (_, ann, *_), worker("second", model) as (_, _, max, _, _):
            edit = {"answer": True, "arguments": {"order": 7, "cents": 6000}, "reason": "Less postage"}
            assert max.post(f"/conversations/t/answers/{ask['id']}", json=edit).status_code == 202
            said = [
                (each["source"], each["content"])
                for each in ann.messages("t")
                if each["type"] == "TextMessage"
            ]
            assert said[1:] == [("clerk", "All done."), ("user", "How?"), ("shipping", "It went by post.")]
            until(lambda: len(outside()) == 3)
            assert outside() == [["book", "7"], ["refund", "ann", "7", "6000"], ["mail", "acme", "t"]]
            assert max.delete("/conversations?owner=acme").json() == {"deleted": ["t"]}
            files = [path for path in Path().glob("desk.db*") if "locks" not in path.name]
            assert not any(
                text in path.read_bytes()
                for path in files
                for text in (b"How?", b"Less postage", b"collected")
            )
