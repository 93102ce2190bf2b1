"""One seed's faults, and a user who takes the conversation through them to its end."""

import asyncio
import math
import os
import random
import signal
import time
from contextlib import suppress

from greenroom.runtime import CancellationToken, LocalRuntime
from greenroom.state import DivergenceError, StoreError, idempotency_key
from greenroom.teams import AgentError, Conversation, replay
from greenroom.teams.conditions import ExternalTermination
from support.faults import COMMIT_FAULTS, CRASH_AFTER, CRASH_BEFORE, LOST_ACK, OUTAGE, current_process

from . import cast
from .ledger import Audit

FAULTS = {  # what each is timed by, and about how many of those a conversation has
    **dict.fromkeys(COMMIT_FAULTS, ("commit", 40)),
    "model error": ("model", 10),
    "kill": ("pause", 25),
    "cancel": ("pause", 25),
    "stop": ("pause", 25),
}
ROUNDS = 80
SAME_STEPS = None, "prompt", "tool added", "no longer gated"
STALL = 2  # virtual seconds. Nothing here takes so long, unless it waits for a step that never comes


def planned_change(seed):
    """The deploy that comes when the conversation is first closed, or its process first dies."""
    return random.Random(seed).choice([None] * 3 + cast.CHANGES)


class World:
    """One life of the process. All that it knows of earlier ones is in the ledger and the store."""

    def __init__(self, seed, ledger, *, real=False):
        self.seed, self.ledger, self._real = seed, ledger, real
        self.life, self.is_dead = ledger.count("life"), False
        self._stored, self._is_doomed = set(), False
        self.note("life")
        rng = self.rng("plan")
        kinds = [CRASH_BEFORE if real else rng.choice(list(FAULTS))]
        kinds += rng.choices(list(FAULTS), k=rng.randint(0, 4))
        self._faults = {(FAULTS[kind][0], rng.randrange(FAULTS[kind][1])): kind for kind in kinds}
        self._planned = planned_change(seed)
        self.can_replay = True
        self.restarted = set()
        """How the names begin of the agents that a new task makes forget."""
        self._token = CancellationToken()

    def rng(self, *about):
        return random.Random(repr((self.seed, about)))

    def note(self, *event):
        if not self.is_dead:
            self.ledger.add(*event)

    # What the team calls

    async def pause(self):
        match self._fault("pause"):
            case "kill":
                self._die()
            case "cancel":
                self._token.cancel()
            case "stop":
                self._stop.set()
        await asyncio.sleep(self.rng(len(self.ledger.events)).choice([0, 0.001, 0.002]))

    async def model_call(self):
        await self.pause()
        if self._fault("model"):
            raise ConnectionError("The model is down")

    async def effect(self, order, gated=False, once=False) -> str:
        self.note("start", order, idempotency_key(), gated, once)
        await self.pause()
        self.note("end", order)
        return f"{order} is done"

    def check_memory(self, order, fate, prompt):
        """A model is asked, and its prompt says `fate` of this order."""
        if any(order == each for each, *_ in self.ledger.of("start")):
            if fate is None or fate.startswith("This call never started"):
                self.note("problem", f"forgotten: {order} had started", [str(m.content) for m in prompt])
            elif "is done" not in fate and order in Audit(self.ledger).finished:
                self.note("problem", f"forgotten: {order} had finished", [str(m.content) for m in prompt])

    def check_state(self, owner, orders):
        finished = {order for order in Audit(self.ledger).finished if order.startswith(f"<{owner}.")}
        if (missing := finished - set(orders)) and not self.ledger.count("blind"):
            self.note("problem", f"forgotten: a workbench's state lacks {sorted(missing)}")

    def may_try_again(self, order, tool):
        """A call that was cut off keeps its key, unless a new task has come since or its tool is renamed."""
        is_renamed = self._planned == "tool renamed" and tool in ("pay", "pay_v2")
        breaks = ("task", "deploy") if is_renamed else ("task",)
        last = max(at for at, event in enumerate(self.ledger.events) if event[0] in breaks)
        return not any(event[:2] == ["start", order] for event in self.ledger.events[:last])

    # Faults

    def _fault(self, clock):
        kind = self._faults.get((clock, self.ledger.count(clock)))
        self.note(clock)
        if kind and not self.is_dead:
            self.note("fault", kind)
            return kind
        return None

    def _die(self):
        self.note("killed")
        if self._real:
            os.kill(os.getpid(), signal.SIGKILL)
        self.is_dead = True  # nothing that it does from here on reaches the ledger or the store
        current_process().crash()

    def fault_at_commit(self, process, data):
        fault = self._fault("commit")
        if fault == CRASH_BEFORE:
            self._die()
        if fault in (OUTAGE, LOST_ACK):
            process.cut_off(math.inf)  # until the user has seen it
        self._is_doomed = fault == CRASH_AFTER
        return fault

    def on_commit(self, process, data):
        for order in sorted(set(cast.RESULT.findall(data)) - self._stored):
            self._stored.add(order)
            self.note("stored", order.decode())
        if self._is_doomed:
            self._die()

    # The user

    async def live(self, store):
        while not self.ledger.count("done"):
            assert self.ledger.count("round") < ROUNDS, "the conversation never ends"
            current_process().cut_off(0)
            async with LocalRuntime() as self.runtime:
                with suppress(StoreError):
                    async with Conversation(await self._team(), store, str(self.seed)) as self.chat:
                        await self._use()
            if self.is_dead:
                return
            if not self.ledger.count("deploy") and not self.ledger.count("done"):
                self.note("deploy", self._planned)
        if self.can_replay and not any(change for [change] in self.ledger.of("deploy")):
            async with LocalRuntime() as self.runtime:
                current_process().cut_off(0)
                self._faults, models = {}, self.ledger.count("model")
                checked = await replay(await self._team(), store, str(self.seed))
                assert checked.turns == (await store.read(str(self.seed))).turns
                assert self.ledger.count("model") == models

    async def _team(self):
        if self.life and not (self.ledger.count("deploy") or self.ledger.count("done")):
            self.note("deploy", self._planned)
        [self.change] = [[None], *self.ledger.of("deploy")][-1]
        self._stop = ExternalTermination()
        await cast.Bank.register(self.runtime, "bank", lambda: cast.Bank(self))
        return await cast.team(self, max_turns=3, termination_condition=self._stop)

    async def _use(self):
        """Until the user closes the conversation."""
        chat = self.chat
        while not self.is_dead and self.ledger.count("round") < ROUNDS:
            self.note("round")
            rng, self._token = self.rng("user", len(self.ledger.events)), CancellationToken()
            try:
                began, is_done = time.monotonic(), await self._act(rng)
                has_same_steps = all(change in SAME_STEPS for [change] in self.ledger.of("deploy"))
                if has_same_steps and time.monotonic() > began + STALL:
                    self.note("problem", "stalled: a step waited in vain for another")
                if is_done:
                    return self.note("done")
            except StoreError:
                current_process().cut_off(0)
            except asyncio.CancelledError:
                if not self._token.is_cancelled() or self.is_dead:
                    raise
            except AgentError as error:
                if "The model is down" not in repr(error.__cause__):
                    raise
            except DivergenceError as error:
                self.note("diverged", str(error))
                if self.change in (None, *cast.HARMLESS) and len(self.ledger.of("deploy")) < 2:
                    raise
                if self.change and rng.random() < 0.5:
                    return self.note("deploy", None)
                await self._abandon()
            if chat.status != "idle" and rng.random() < 0.6:
                return None
        return None

    async def _act(self, rng):
        """Do the next thing, and say whether all is done."""
        chat, token = self.chat, self._token
        if self.ledger.count("round") > 1 and rng.random() < 0.2:
            await self._abandon()
            if rng.random() < 0.5:
                return await self._give_task()
            if chat.turns or self.ledger.count("task taken"):
                await chat.run(cancellation_token=token)
                return False
        for ask in chat.waiting:
            [order] = cast.ORDER.findall(ask.prompt) or [None]
            answer = "Thanks" if ask.kind == "input" else rng.random() < 0.6
            self.note("answer", ask.id, ask.kind, order, answer)
            await chat.answer(ask.id, answer)
            self.note("answered", ask.id, ask.kind, order, answer)
            if rng.random() < 0.2:
                break
        await chat.resume(cancellation_token=token)
        if chat.status != "idle":
            return False
        return chat.turns >= 3 or await self._give_task()

    async def _give_task(self):
        self.note("task")
        await self.chat.run(task=f"Job {self.ledger.count('task')}", cancellation_token=self._token)
        self.note("task taken")
        return False

    async def _abandon(self):
        self.note("giving_up")
        if self.change in ("model call put in", "step put in", "step at the end"):
            self.note("blind")  # the code can't follow the record, so a list of the calls is all that is kept
        await self.chat.abandon()
