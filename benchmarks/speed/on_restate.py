"""Restate's virtual objects. Its server, this module as its worker, and the callers talk on loopback.

`run.py` gives the three a network of their own, with no way out. The callers pay for HTTP, and ours do not.
"""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import restate
from meters import messages_a_second

counter = restate.VirtualObject("Counter")


async def check(amount: int) -> int:
    return amount


@counter.handler()
async def add(ctx: restate.ObjectContext, amount: int) -> int:
    total = (await ctx.get("total") or 0) + await ctx.run_typed("check", check, amount=amount)
    ctx.set("total", total)
    return total


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
    stack.callback(process.kill)


def start_server(stack, node, ingress, admin):
    """With one partition, which is its fastest on a small machine."""
    programs = Path(sys.prefix).glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    program = next(programs, None) or sys.exit(f"Restate's server is not in {sys.prefix}. Run `make bench`.")
    settings = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
        "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
    }
    options = (
        f"--listen-mode tcp --bind-ip 127.0.0.1 --bind-port {node} --advertised-host 127.0.0.1 "
        "--default-num-partitions 1 --no-logo --log-filter error,octocrab=off"
    )
    folder = stack.enter_context(TemporaryDirectory())
    start(stack, program, *options.split(), cwd=folder, env=os.environ | settings)


async def once_it_is_up(request):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(aiohttp.ClientError):
            return await request()
        await asyncio.sleep(0.1)
    return await request()


async def messages(to_one, to_each):
    node, ingress, admin, worker = free_ports(4)
    with ExitStack() as stack:
        start_server(stack, node, ingress, admin)
        start(stack, sys.executable, __file__, str(worker))
        async with aiohttp.ClientSession(raise_for_status=True) as session:

            async def post(port, path, body):
                async with session.post(f"http://127.0.0.1:{port}/{path}", json=body) as response:
                    return await response.json()

            def add_one(key):
                return post(ingress, f"Counter/{key}/add", 1)

            await once_it_is_up(lambda: post(admin, "deployments", {"uri": f"http://127.0.0.1:{worker}"}))
            await once_it_is_up(lambda: add_one("first"))
            await messages_a_second(add_one, 10, 10)  # since each round has new processes
            return {
                "one": await messages_a_second(add_one, 1, to_one),
                "hundred": await messages_a_second(add_one, 100, to_each),
            }


if __name__ == "__main__":
    from hypercorn.asyncio import serve
    from hypercorn.config import Config

    config = Config.from_mapping(
        bind=f"127.0.0.1:{sys.argv[1]}",
        loglevel="ERROR",
        h2_max_concurrent_streams=1_000,
        keep_alive_max_requests=2**31,  # or it drops the server's connection after a thousand
    )
    asyncio.run(serve(restate.app([counter]), config))
