"""One `greenroom serve` process carries many streaming conversations at once, round after round.

    python benchmarks/service_load.py [CONVERSATIONS [ROUNDS]]

This process is the model and the clients. The model holds every reply after its first token until each
client has seen that token, so all the runs and all their event streams are open at the same moment.
"""

import asyncio
import json
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, NamedTuple

import psutil

from greenroom.agents import AssistantAgent
from greenroom.agents.models import OpenAIChatCompletionClient
from greenroom.teams import RoundRobinGroupChat

TOKENS = 20
ROUND_SECONDS = 600
LEVEL = 1.05  # memory has levelled off if the second half of the rounds adds less than this


@cache
def _model() -> OpenAIChatCompletionClient:
    url = os.environ["LOAD_MODEL_URL"]
    return OpenAIChatCompletionClient(model="echo", base_url=url, api_key="none", timeout=ROUND_SECONDS)


def team() -> RoundRobinGroupChat:
    agents = [AssistantAgent(name, _model(), model_client_stream=True) for name in ("writer", "editor")]
    return RoundRobinGroupChat(agents, max_turns=2)


class Round:
    def __init__(self, size: int, tokens: int) -> None:
        self.size, self.streaming, self._length = size, 0, tokens
        self.all_streaming = asyncio.Event()

    def _tokens(self, id: str) -> list[str]:
        return [f"{id}:{n} " for n in range(self._length)]

    def arrive(self) -> None:
        self.streaming += 1
        if self.streaming == self.size:
            self.all_streaming.set()

    async def reply(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Streams the id of every conversation that the prompt mentions, so that any mixing shows."""
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
        ids = "+".join(sorted(set(re.findall(r"chat-\d+-\d+", body.decode()))))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        for token in self._tokens(ids):
            writer.write(b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": token}}]}).encode())
            await self.all_streaming.wait()
            await asyncio.sleep(0.02)
        writer.write(b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')
        writer.close()

    async def converse(self, port: int, id: str) -> str:
        """`ok`, `mixed` or `error`."""
        messages, drafts, status = [], dict[str, str](), None
        try:
            async for _ in _request(port, f"POST /conversations/{id}/runs", {"task": id}):
                pass
            async for line in _request(port, f"GET /conversations/{id}/events?follow=false"):
                data = json.loads(line[6:]) if line.startswith(b"data: ") else {}
                if "draft" in data:
                    if not drafts:
                        self.arrive()
                    drafts[data["draft"]] = drafts.get(data["draft"], "") + data["text"]
                elif "message" in data:
                    messages.append(data["message"]["content"])
                status = data.get("status", status)
        except OSError as error:
            print(f"{id}: {error}", file=sys.stderr)
        if not drafts:
            self.all_streaming.set()  # the others must not wait for this one
        if status != "idle":
            return "error"
        reply = "".join(self._tokens(id))
        return "ok" if messages == [id, reply, reply] and list(drafts.values()) == [reply, reply] else "mixed"


async def _request(port: int, request: str, body: Any = None) -> AsyncIterator[bytes]:
    """The reply's lines. Bare HTTP/1.0, since a client library would take the CPU that the server needs."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        data = json.dumps(body) if body else ""
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        writer.write(f"{request} HTTP/1.0\r\n{headers}\r\n\r\n{data}".encode())
        if b" 20" not in (status := await reader.readline()):
            raise ConnectionError(f"{request} got {status!r}")
        async for line in reader:
            yield line
    finally:
        writer.close()


class Played(NamedTuple):
    errors: int
    mixed: int
    not_overlapping: int
    seconds: float
    cpu_seconds: float
    """The server's, as is the memory."""
    mebibytes: int

    @property
    def faults(self) -> int:
        return self.errors + self.mixed + self.not_overlapping


class Server:
    now: Round
    port: int
    process: psutil.Process
    _rounds = 0

    async def play(self, conversations: int, tokens: int = TOKENS) -> Played:
        self.now, self._rounds = Round(conversations, tokens), self._rounds + 1
        start, cpu = time.perf_counter(), sum(self.process.cpu_times()[:2])
        async with asyncio.timeout(ROUND_SECONDS):
            ids = (f"chat-{self._rounds}-{n}" for n in range(conversations))
            outcomes = await asyncio.gather(*(self.now.converse(self.port, id) for id in ids))
        return Played(
            outcomes.count("error"),
            outcomes.count("mixed"),
            conversations - self.now.streaming,
            round(time.perf_counter() - start, 1),
            round(sum(self.process.cpu_times()[:2]) - cpu, 2),
            round(self.process.memory_info().rss / 2**20),
        )


@asynccontextmanager
async def serving(most: int = 1000) -> AsyncIterator[Server]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * most + 100)), hard))
    server = Server()
    model = await asyncio.start_server(lambda *ends: server.now.reply(*ends), "127.0.0.1", 0, backlog=4096)
    url = f"http://127.0.0.1:{model.sockets[0].getsockname()[1]}/v1"
    with tempfile.TemporaryDirectory() as folder:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "greenroom", "serve", f"{__file__}:team"),
            *("--store", f"{folder}/runs.db", "--port", "0"),
            env={**os.environ, "LOAD_MODEL_URL": url, "GREENROOM_TOKEN": ""},
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        assert process.stderr is not None
        try:
            server.port = int((await process.stderr.readline()).rpartition(b":")[2])
            log, server.process = asyncio.create_task(process.stderr.read()), psutil.Process(process.pid)
            yield server
        finally:
            process.terminate()
            await process.wait()
            model.close()
    sys.stderr.buffer.write(await log)


async def service_load(conversations: int = 1000, rounds: int = 6) -> dict[str, Any]:
    """The figures, with `passed` true if nothing failed or was mixed, and memory levelled off."""
    async with serving(conversations) as server:
        played = [await server.play(conversations) for _ in range(rounds)]
    memory = [each.mebibytes for each in played]
    has_levelled = memory[-1] < LEVEL * max(memory[: (rounds + 1) // 2])
    return {
        "rounds": [each._asdict() for each in played],
        "passed": has_levelled and not any(each.faults for each in played),
    }


if __name__ == "__main__":
    result = asyncio.run(service_load(*map(int, sys.argv[1:])))
    print(json.dumps(result, indent=2))
    sys.exit(not result["passed"])
