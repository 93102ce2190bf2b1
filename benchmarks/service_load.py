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
from functools import cache
from typing import Any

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


def _tokens(id: str) -> list[str]:
    return [f"{id}:{n} " for n in range(TOKENS)]


class Round:
    def __init__(self, size: int) -> None:
        self.size, self.streaming = size, 0
        self.all_streaming = asyncio.Event()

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
        for token in _tokens(ids):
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
        reply = "".join(_tokens(id))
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


async def service_load(conversations: int = 1000, rounds: int = 6) -> dict[str, Any]:
    """The figures, with `passed` true if nothing failed or was mixed, and memory levelled off."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * conversations + 100)), hard))
    now = Round(conversations)
    model = await asyncio.start_server(lambda *ends: now.reply(*ends), "127.0.0.1", 0, backlog=4096)
    url = f"http://127.0.0.1:{model.sockets[0].getsockname()[1]}/v1"
    outcomes: list[str] = []
    seconds, memory, at_once = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "greenroom", "serve", f"{__file__}:team"),
            *("--store", f"{folder}/runs.db", "--port", "0"),
            env={**os.environ, "LOAD_MODEL_URL": url, "GREENROOM_TOKEN": ""},
            stderr=asyncio.subprocess.PIPE,
        )
        assert server.stderr is not None
        try:
            port = int((await server.stderr.readline()).rpartition(b":")[2])
            log = asyncio.create_task(server.stderr.read())
            process = psutil.Process(server.pid)
            for number in range(rounds):
                now, start = Round(conversations), time.perf_counter()
                async with asyncio.timeout(ROUND_SECONDS):
                    ids = (f"chat-{number}-{n}" for n in range(conversations))
                    outcomes += await asyncio.gather(*(now.converse(port, id) for id in ids))
                seconds.append(round(time.perf_counter() - start, 1))
                memory.append(round(process.memory_info().rss / 2**20))
                at_once.append(now.streaming)
            cpu = sum(process.cpu_times()[:2])
        finally:
            server.terminate()
            await server.wait()
            model.close()
    sys.stderr.buffer.write(await log)
    return {
        "conversations": conversations,
        "streaming_at_once": min(at_once),
        "errors": outcomes.count("error"),
        "mixed": outcomes.count("mixed"),
        "round_seconds": seconds,
        "server_cpu_ms_per_conversation": round(1000 * cpu / len(outcomes), 1),
        "rss_mib_after_each_round": memory,
        "passed": set(outcomes) == {"ok"} and memory[-1] < LEVEL * max(memory[: (rounds + 1) // 2]),
    }


if __name__ == "__main__":
    result = asyncio.run(service_load(*map(int, sys.argv[1:])))
    print(json.dumps(result, indent=2))
    sys.exit(not result["passed"])
