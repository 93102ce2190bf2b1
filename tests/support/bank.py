"""A process that hosts accounts, and moves money among them until it is killed or told to stop."""

import asyncio
import logging
import os
import random
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from greenroom.runtime import AgentId, LocalRuntime, RoutedAgent, TopicId, message_handler
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import idempotency_key, open_store, step

ACCOUNTS, OPENING, LANES = 100, 1_000, 3
WAYS = "request", "call back", "publish", "schedule"


@dataclass
class Transfer:
    id: str
    source: int
    target: int
    amount: int
    way: str


@dataclass
class Credit:
    transfer: Transfer


@dataclass
class Confirm:
    id: str


def transfer(id):
    rng = random.Random(id)
    way, accounts = rng.choice(WAYS), rng.sample(range(ACCOUNTS), 2)
    # Requests go one way, since on a cluster a deadlock ends only by a timeout.
    return Transfer(id, *(sorted(accounts) if way in WAYS[:2] else accounts), rng.randrange(1, 50), way)


def account(number):
    return AgentId("account", str(number))


def append(path, *words):
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, (" ".join(words) + "\n").encode())
    os.close(descriptor)


class Account(RoutedAgent):
    durable = True

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.state = {"balance": OPENING, "debits": [], "credits": [], "confirmed": []}

    async def effects(self, id):
        """Two steps, the second of which starts only once the first is committed. Returns their results."""

        async def effect(name):
            append(self.folder / "effects", id, name, idempotency_key(), result := uuid4().hex[:8])
            await asyncio.sleep(0.002)
            return result

        return [await step(name, effect, name) for name in ("first", "second")]

    @message_handler
    async def on_transfer(self, message: Transfer, ctx) -> None:
        self.state["balance"] -= message.amount
        self.state["debits"].append([message.id, *await self.effects(f"debit-{message.id}")])
        credit, target = Credit(message), account(message.target)
        if message.way == "publish":
            await self.publish_message(credit, TopicId("account:", target.key))
        elif message.way == "schedule":
            await self.schedule(message.id, credit, target, after=0.1)
        else:
            await self.send_message(credit, target)

    @message_handler
    async def on_credit(self, message: Credit, ctx) -> None:
        paid = message.transfer
        self.state["balance"] += paid.amount
        self.state["credits"].append([paid.id, *await self.effects(f"credit-{paid.id}")])
        if paid.way == "call back":
            await self.send_message(Confirm(paid.id), account(paid.source))

    @message_handler
    async def on_confirm(self, message: Confirm, ctx) -> None:
        self.state["confirmed"].append(message.id)

    async def save_state(self):
        return self.state

    async def load_state(self, state):
        self.state = state


async def keep_paying(runtime, folder, lane):
    """Each transfer is sent until it is answered, by this process or by the next in its place."""
    answered = folder / f"lane-{lane}"
    number = len(answered.read_text().split()) if answered.exists() else 0
    is_last = False
    while not is_last:
        is_last, message = (folder / "stop").exists(), transfer(f"{lane}-{number}")
        while True:
            try:
                await runtime.send_message(message, account(message.source), message_id=message.id)
                break
            except Exception as error:
                append(folder / "errors", message.id, repr(error))
        append(answered, message.id)
        number += 1
    (folder / f"done-{lane}").touch()


async def serve(slot, folder, location, nats_url):
    async with open_store(location, grace_period=0.2) as store:
        runtime = NatsRuntime(nats_url, store=store, lease=1) if nats_url else LocalRuntime(store=store)
        async with runtime:
            await Account.register(runtime, "account", lambda: Account(folder))
            append(folder / "ready", str(os.getpid()))
            await asyncio.gather(*(keep_paying(runtime, folder, f"{slot}.{n}") for n in range(LANES)))
            await asyncio.Event().wait()


def main(slot, folder, location, nats_url):
    logging.basicConfig(filename=Path(folder) / "log")
    asyncio.run(serve(slot, Path(folder), location, nats_url))
