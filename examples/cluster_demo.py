"""Three workers share twelve orders. One is killed halfway, and the others finish its work.

It starts NATS and PostgreSQL on loopback, in a temporary folder: `apt-get install nats-server postgresql`.
"""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from glob import glob

from greenroom.runtime import AgentId, MessageContext, RoutedAgent, message_handler
from greenroom.runtime import try_get_known_serializers_for_type as serializers
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import StoreError, open_store

ORDERS, ITEMS, LEASE = 12, 10, 3
NAMES = "ada", "bo", "cy"


@dataclass
class Pack:
    item: int


class Order(RoutedAgent):
    def __init__(self, worker: str) -> None:
        super().__init__("Packs one order")
        self.worker, self.packed = worker, []

    @message_handler
    async def on_pack(self, message: Pack, ctx: MessageContext) -> str:
        await asyncio.sleep(0.2)
        self.packed.append(message.item)
        return self.worker

    async def save_state(self):
        return {"packed": self.packed}

    async def load_state(self, state):
        self.packed = state["packed"]


async def work(name: str, nats: str, postgres: str) -> None:
    async with open_store(postgres) as store, NatsRuntime(nats, store=store, lease=LEASE) as runtime:
        await Order.register(runtime, "order", lambda: Order(name))
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # until the demo ends


async def place_orders(nats: str, postgres: str, workers: dict[str, subprocess.Popen]) -> None:
    async with open_store(postgres) as store, NatsRuntime(nats, store=store) as runtime:
        runtime.add_message_serializer(serializers(Pack))
        orders = [AgentId("order", str(number)) for number in range(ORDERS)]
        # Every message is sent now. They wait in their mailboxes.
        items = [
            asyncio.gather(*(runtime.send_message(Pack(item), order) for order in orders))
            for item in range(ITEMS)
        ]
        for item, replies in enumerate(items):
            shares = Counter(await replies)
            print(f"Item {item}:", ", ".join(f"{name} packed {n}" for name, n in sorted(shares.items())))
            if item == 3:
                [(victim, count)] = shares.most_common(1)
                workers[victim].kill()
                print(f"kill -9 {victim}, who has {count} orders. Their leases end within {LEASE} s.")
        if list((await runtime.save_state()).values()) != [{"packed": list(range(ITEMS))}] * ORDERS:
            sys.exit("The orders in the store are not what was sent.")
        print(f"All {ORDERS} orders hold their {ITEMS} items, once each and in order.")


def find(program: str, package: str) -> str:
    path = [os.environ["PATH"], "/usr/sbin", *glob("/usr/lib/postgresql/*/bin")]
    found = shutil.which(program, path=os.pathsep.join(path))
    return found or sys.exit(f"The demo needs {program}: apt-get install {package}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start(stack: ExitStack, *command: object, stop: int = signal.SIGINT, **options) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen([str(word) for word in command], **options))
    stack.callback(process.send_signal, stop)
    return process


async def wait_for(nats: str, postgres: str) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(StoreError, ConnectionError):
            async with open_store(postgres) as store, NatsRuntime(nats, store=store):
                return
        await asyncio.sleep(0.1)
    sys.exit("The servers did not start.")


def main() -> None:
    nats_server = find("nats-server", "nats-server")
    initdb, postgres_server = find("initdb", "postgresql"), find("postgres", "postgresql")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        quietly = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "postgres")
            quietly["user"] = "postgres"
        nats_port, postgres_port = free_port(), free_port()
        start(stack, nats_server, "-a", "127.0.0.1", "-p", nats_port, **quietly)
        subprocess.run([initdb, "-D", "data", "-A", "trust", "-U", "demo", "-N"], check=True, **quietly)
        start(
            stack, postgres_server, "-D", "data", "-h", "127.0.0.1", "-p", postgres_port, "-k", "", **quietly
        )
        urls = f"nats://127.0.0.1:{nats_port}", f"postgresql://demo@127.0.0.1:{postgres_port}/postgres"
        asyncio.run(wait_for(*urls))

        pipes = {"stop": signal.SIGKILL, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = {name: start(stack, sys.executable, __file__, name, *urls, **pipes) for name in NAMES}
        if not all(worker.stdout.readline() for worker in workers.values()):
            sys.exit("A worker did not start.")
        print("NATS, PostgreSQL and three workers are running.")
        asyncio.run(place_orders(*urls, workers))


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:])) if sys.argv[1:] else main()
