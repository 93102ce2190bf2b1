"""Requests a second through a cluster that commits each one, and through AutoGen's gRPC runtime.

    python benchmarks/cluster.py [--peer PYTHON] [--messages N] [--rounds N]

PYTHON is an interpreter that has `autogen-ext[grpc]`. Each side is a client process, a worker process and
its servers, on loopback. The sides take turns, and the result is JSON.
"""

import argparse
import asyncio
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

# Name: actors, requests in flight, and the share of the messages that it sends.
LOADS = {"pipelined": (100, 1_000, 1), "pipelined_to_one_actor": (1, 100, 0.05), "serial": (1, 1, 0.02)}


@dataclass
class Add:
    amount: int


@dataclass
class Total:
    value: int


def counter_class(api):
    class Counter(api.RoutedAgent):
        def __init__(self):
            super().__init__("Adds up")
            self.total = 0

        @api.message_handler
        async def on_add(self, message: Add, ctx: api.MessageContext) -> Total:
            self.total += message.amount
            return Total(self.total)

        async def save_state(self):
            return {"total": self.total}

        async def load_state(self, state):
            self.total = state["total"]

    return Counter


@asynccontextmanager
async def connect(side, addresses):
    if side == "greenroom":
        from greenroom.runtime.cluster import NatsRuntime
        from greenroom.state import open_store

        async with open_store(addresses[1]) as store, NatsRuntime(addresses[0], store=store) as runtime:
            yield runtime
    else:
        from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime

        runtime = GrpcWorkerAgentRuntime(host_address=addresses[0])
        await runtime.start()
        yield runtime
        await runtime.stop()


async def measure(api, runtime, name, actors, in_flight, messages):
    ids = [api.AgentId("counter", f"{name}-{n}") for n in range(actors)]

    async def totals():
        return sum(
            reply.value for reply in await asyncio.gather(*(runtime.send_message(Add(0), id) for id in ids))
        )

    async def sender():
        for number in numbers:
            await runtime.send_message(Add(1), ids[number % actors])

    before, numbers = await totals(), iter(range(messages))  # which also wakes the actors
    start = time.perf_counter()
    await asyncio.gather(*(sender() for _ in range(in_flight)))
    seconds = time.perf_counter() - start
    if (counted := await totals() - before) != messages:
        raise RuntimeError(f"The actors counted {counted} of {messages} messages")
    return round(messages / seconds)


async def play(role, side, *addresses):
    """One process. It prints a line when it is ready. A client then measures for each line that it reads."""
    if role == "host":
        from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntimeHost

        host = GrpcWorkerAgentRuntimeHost(address=addresses[0])
        host.start()
        await asyncio.sleep(1)
        print(flush=True)
        await asyncio.to_thread(sys.stdin.read)
        return
    api = importlib.import_module("greenroom.runtime" if side == "greenroom" else "autogen_core")
    async with connect(side, addresses) as runtime:
        for kind in Add, Total:
            runtime.add_message_serializer(api.try_get_known_serializers_for_type(kind))
        if role == "worker":
            counter = counter_class(api)
            await counter.register(runtime, "counter", counter)
        print(flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(await measure(api, runtime, *json.loads(line)), flush=True)


def start(stack, python, *arguments):
    command = [python, __file__, "play", *arguments]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    if not process.stdout.readline():
        raise SystemExit(f"The {arguments[0]} of {arguments[1]} did not start")
    return process


def main():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.nats import Nats
    from support.postgres import Postgres
    from support.programs import free_port

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        addresses = stack.enter_context(Nats()).url, stack.enter_context(Postgres(syncs=True)).new_database()
        start(stack, sys.executable, "worker", "greenroom", *addresses)
        clients = {"greenroom": start(stack, sys.executable, "client", "greenroom", *addresses)}
        if options.peer:
            address = f"127.0.0.1:{free_port()}"
            for role in "host", "worker", "client":
                clients["autogen"] = start(stack, options.peer, role, "autogen", address)
        rates = {name: {side: [] for side in clients} for name in LOADS}
        for name, (actors, in_flight, share) in LOADS.items():
            for _ in range(options.rounds):
                for side, client in clients.items():
                    load = [name, actors, in_flight, max(1, int(options.messages * share))]
                    print(json.dumps(load), file=client.stdin, flush=True)
                    rates[name][side].append(int(client.stdout.readline()))
    medians = {name: {side: statistics.median(each[side]) for side in each} for name, each in rates.items()}
    machine = {"cores": os.cpu_count(), "load_average": round(os.getloadavg()[0], 1)}
    print(json.dumps({"requests_a_second": medians, "rounds": rates, **machine}))


if __name__ == "__main__":
    asyncio.run(play(*sys.argv[2:])) if sys.argv[1:2] == ["play"] else main()
