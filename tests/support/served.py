"""Teams to serve, and `greenroom serve` as a process. The teams meet their test through files."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx2
import uvicorn

from greenroom.agents import AssistantAgent
from greenroom.teams import RoundRobinGroupChat
from support.desk import Desk, RuleModel, concierge
from support.programs import child_environment

TASK = "Refund order 7"
SECRET = "sk-very-secret"
PATIENCE = 60


async def gate(name):
    """Note the call in NAME.calls, and wait for the file NAME."""
    with Path(f"{name}.calls").open("a") as calls:
        calls.write(".")
    while not Path(name).exists():
        await anyio.sleep(0.02)


def plain():
    return Desk().team(stream=True, system=read("system") or "You handle refunds.")


def careful():
    return Desk().team(stream=True, needs_approval=True, person=True, system=read("system") or "Refunds.")


def gated():
    desk = Desk()
    desk.before = {"look_up": lambda: gate("look_up"), "refund": lambda: gate("refund")}
    return desk.team()


class Halting(RuleModel):
    async def create_stream(self, messages, **options):
        yield "Once upon "
        await gate("story")
        yield "a time"
        await gate("ending")
        yield await self.create(messages)


def teller():
    agent = AssistantAgent("teller", Halting(lambda _: "Once upon a time"), model_client_stream=True)
    return RoundRobinGroupChat([agent], max_turns=1)


def echo():
    model = RuleModel(lambda messages: messages[-1].content)
    return RoundRobinGroupChat([AssistantAgent("echo", model)], max_turns=1)


def fragile():
    def reply(messages):
        if not Path("mended").exists():
            raise PermissionError(f"the key {SECRET} was refused")
        return "Mended."

    return RoundRobinGroupChat([AssistantAgent("oracle", RuleModel(reply))], max_turns=1)


TEAMS = {team.__name__: team for team in (plain, careful, gated, teller, echo, fragile, concierge)}


def read(name):
    return Path(name).read_text() if Path(name).exists() else ""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def parse_events(lines):
    """Each event as (kind, id, data)."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "event" in fields:
            yield fields["event"], fields.get("id"), json.loads(fields["data"])
            fields = {}


class Client(httpx2.Client):
    def __init__(self, url, **options):
        """It speaks plain HTTP, and reading the certificates would take longer than most tests."""
        super().__init__(base_url=url, timeout=PATIENCE, trust_env=False, verify=False, **options)

    def start(self, id, team=None, task=TASK, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return self.post(f"/conversations/{id}/runs", json={"team": team, "task": task}, headers=headers)

    def answer(self, id, ask, answer):
        return self.post(f"/conversations/{id}/answers/{ask['id']}", json={"answer": answer})

    def summary(self, id):
        return self.get(f"/conversations/{id}").raise_for_status().json()

    def settled(self, id):
        until(lambda: self.summary(id)["status"] != "running")
        return self.summary(id)

    def finish(self, id, team, task=TASK):
        self.start(id, team, task).raise_for_status()
        return self.settled(id)

    @contextmanager
    def events(self, id, last=None, **params):
        headers = {"Last-Event-ID": last} if last else {}
        with self.stream("GET", f"/conversations/{id}/events", headers=headers, params=params) as reply:
            yield parse_events(reply.raise_for_status().iter_lines())

    def messages(self, id):
        with self.events(id, follow=False) as events:
            return [data["message"] for kind, _, data in events if kind == "message"]


class Server:
    """`greenroom serve ARGS` in the current folder. With no ARGS it serves all of `TEAMS`."""

    def __init__(self, *args, store="runs.db", token="", port=0):
        args = args or [f"support.served:{name}" for name in TEAMS]
        self._command = [sys.executable, "-m", "greenroom", "serve", *args, "--store", store]
        self._command += ["--port", str(port)]
        self._token, self._log = token, Path(f"server-{id(self)}.log").resolve()

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        env = child_environment(GREENROOM_TOKEN=self._token)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, env=env, stdout=log, stderr=log)
        try:
            until(lambda: " at http" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill()
            raise
        self.url = re.search(r"http://\S+", self.log)[0]
        self.client = Client(
            self.url, headers={"Authorization": f"Bearer {self._token}"} if self._token else {}
        )
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def hosting(app):
    """Serve an app from a thread of this process, and give a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            with Client(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
