"""Generated handlers and turns end the same with a crash at any commit as with none."""

import asyncio
import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count

import pytest

from greenroom.agents import BaseChatAgent, Response
from greenroom.agents.messages import TextMessage
from greenroom.runtime import AgentId, BaseAgent, LocalRuntime, TopicId, TypeSubscription
from greenroom.state import ConversationError, TeamParts, idempotency_key, step, wait_for
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.faults import crash_at, crash_at_every_commit

SEEDS = range(400 if os.environ.get("GREENROOM_CHAOS") == "full" else 6)
MAIN = AgentId("main", "1")


def draw(seed):
    """A tree of `(verb, number, children)`. A handler makes a `request` and a turn makes a `pause`."""
    rng = random.Random(seed)
    numbers, timeouts = iter(rng.sample(range(1000), 1000)), count()

    def node(depth):
        leaves = ["step", "step", "fail", "method", "change", "timeout", "request"]
        branches = ["sequence", "gather", "gather", "as_completed", "first", "catch", "stray", "nested"]
        verb = rng.choice(branches if depth and rng.random() < 0.65 else leaves)
        if verb == "timeout":  # far apart, so that starting them afresh does not change which fires first
            return (verb, next(numbers), 10 * 3**k) if (k := next(timeouts)) < 3 else node(0)
        size = rng.randint(2, 3) if verb in branches else 0
        return verb, next(numbers), [node(depth - 1) for _ in range(size)]

    return "catch", -1, [("gather", -2, [node(2), node(2)]), ("pause", -3, []), node(1)]


class World:
    """The services outside. Of the calls that are under way, the one with the least number ends first.

    So a crash, after which they all start again, does not change who wins a race.
    """

    def __init__(self):
        self.keys, self.runs, self.heard = defaultdict(set), Counter(), []
        self.known, self.repeated = set(), []
        self._waiting, self._timer = {}, None

    async def call(self, number, ending="returns"):
        self.keys[number].add(idempotency_key())
        self.runs[number] += 1
        if number in self.known:
            self.repeated.append(number)
        turn = asyncio.get_running_loop().create_future()
        if ending != "hangs":
            self._waiting[number] = turn
            self._end_one_when_quiet()
        await turn
        if ending == "fails":
            raise KeyError(number)
        return number

    def _end_one_when_quiet(self):
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(0.2, self._end_one)

    def _end_one(self):
        self._waiting = {number: turn for number, turn in self._waiting.items() if not turn.done()}
        if self._waiting:
            self._waiting.pop(min(self._waiting)).set_result(None)
            self._end_one_when_quiet()

    def outcome(self):
        assert not self.repeated, "a step ran again after its code had seen its result"
        assert all(len(keys) == 1 for keys in self.keys.values()), "a step ran under two keys"
        return sorted(self.runs), self.heard


class Interpreter:
    """Runs a tree, and writes all that it sees into its state."""

    def set_up(self, world):
        self.world, self.log, self.total, self.tasks = world, [], 0, []

    async def save_state(self):
        return {"log": self.log, "total": self.total}

    async def load_state(self, state):
        self.log, self.total = state["log"], state["total"]

    async def book(self, number):
        await self.world.call(number)
        self.log.append(f"booked {number}")
        self.total += number

    async def play(self, node, in_step=False):
        verb, number, children = node
        log, world = self.log, self.world  # a local name must stay good when a step is read back

        def tasks():
            return [self.spawn(self.play(child, in_step)) for child in children]

        def note(text):
            if not in_step:  # a step that is no method may not change the state
                log.append(text)

        match verb:
            case "step":
                note(await step("call", world.call, number))
                world.known.add(number)
            case "fail":
                await step("call", world.call, number, "fails")
            case "method":
                await step("book", self.book, number)
                world.known.add(number)
            case "change":
                note(f"total {self.total}")
                self.total = self.total if in_step else self.total * 2 + 1
            case "timeout":
                with suppress(TimeoutError):
                    await asyncio.wait_for(step("call", world.call, number, "hangs"), children)
                note(f"timed out {number}")
            case "sequence":
                for child in children:
                    await self.play(child, in_step)
            case "catch":
                for child in children:
                    try:
                        await self.play(child, in_step)
                    except KeyError as error:
                        note(f"caught {error}")
            case "gather":
                await asyncio.gather(*tasks())
            case "as_completed":
                for each in asyncio.as_completed(tasks()):
                    note(f"next {await each}")
            case "first":
                done, pending = await asyncio.wait(started := tasks(), return_when=asyncio.FIRST_COMPLETED)
                for task in pending:
                    task.cancel()
                note(f"first {[task.result() for task in started if task in done]}")
            case "stray":
                tasks()
            case "nested":
                steps = [child for child in children if child[0] in ("step", "method")]
                inner = "sequence", number, [("step", number, []), *steps]
                await step(f"nested {number}", lambda: self.play(inner, True))
            case _:
                await getattr(self, verb)(number)
        return number

    async def request(self, number):
        await self.play(("step", number, []))

    async def pause(self, number): ...

    def spawn(self, work):
        async def guarded():
            with suppress(ConversationError):  # it has outlived the handler
                return await work
            return await asyncio.Future()

        task = asyncio.ensure_future(guarded())
        task.add_done_callback(lambda task: (work.close(), task.cancelled() or task.exception()))
        self.tasks.append(task)
        return task


def as_handler(tree):
    world = World()

    class Main(Interpreter, BaseAgent):
        durable = True

        async def on_message_impl(self, message, ctx):
            if message == "go":
                self.one_request = asyncio.Lock()
                await self.play(tree)
                return list(self.log)
            await step("call", world.call, -message)
            self.log.append(f"called back {message}")
            await self.publish_message(message, TopicId("news", "1"))
            if message % 3 == 0:
                raise KeyError(message)
            return None

        async def request(self, number):
            async with self.one_request:  # or two would race by the speed of their commits
                self.log.append(await self.send_message(number + 10, AgentId("helper", str(number))))

    class Helper(BaseAgent):
        durable = True

        async def on_message_impl(self, message, ctx):
            with suppress(KeyError):
                await self.send_message(message, MAIN)
            return f"helped {message}"

    class Listener(BaseAgent):
        durable, heard = True, ()

        async def on_message_impl(self, message, ctx):
            self.heard += (message,)

        async def save_state(self):
            return {"heard": self.heard}

        async def load_state(self, state):
            self.heard = state["heard"]

    def main():
        (actor := Main()).set_up(world)
        return actor

    async def program(store):
        async with LocalRuntime(store=store) as runtime:
            await Main.register(runtime, "main", main)
            await Helper.register(runtime, "helper", Helper)
            await Listener.register(runtime, "listener", Listener)
            await runtime.add_subscription(TypeSubscription("news", "listener"))
            reply = await runtime.send_message("go", MAIN, message_id="go")
            await runtime.stop_when_idle()
        states = [(await store.actors.read(id)).state for id in (MAIN, AgentId("listener", "1"))]
        return reply, states, world.outcome()

    return program


def as_turn(tree):
    world = World()

    class Agent(Interpreter, BaseChatAgent):
        produced_message_types = (TextMessage,)

        async def on_messages(self, messages, cancellation_token):
            await self.play(tree)
            return Response(chat_message=TextMessage(content=str(self.log), source=self.name))

        async def on_reset(self, cancellation_token): ...

        async def pause(self, number):
            while running := [task for task in self.tasks if not task.done()]:
                await asyncio.wait(running)  # or they would race against the signal
            self.log.append(await wait_for(f"signal {number}"))

    async def program(store):
        (agent := Agent("agent", "Runs a tree.")).set_up(world)
        async with Conversation(RoundRobinGroupChat([agent], max_turns=1), store, "t") as chat:
            while not chat.turns:
                for ask in chat.waiting if chat.status == "waiting" else ():
                    await chat.signal(ask.signal, f"got {ask.signal}")
                await (chat.run(task="Go") if chat.status == "idle" else chat.resume())
        recording = await store.read("t")
        state = TeamParts.split(recording.state_at()).participants["agent"]["agent_state"]
        return recording.transcript[-1].message["content"], state, world.outcome()

    return program


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("build", [as_handler, as_turn])
def test_a_crash_at_any_commit_changes_nothing(build, seed):
    tree = draw(seed)
    expected = crash_at(None, build(tree), seed=seed).result
    crashes = list(crash_at_every_commit(lambda: build(tree), seed=seed))
    assert crashes
    for number, after, result in crashes:
        assert result == expected, f"a crash {'after' if after else 'before'} commit {number} of {tree}"


def test_the_comparison_fails_if_steps_are_read_back_in_any_order(monkeypatch):
    async def at_once(self, event, call): ...

    tree = "as_completed", 0, [("step", 2, []), ("step", 1, []), ("step", 3, [])]
    expected = crash_at(None, as_handler(tree)).result
    monkeypatch.setattr("greenroom.state.steps._order.Order.wait_for", at_once)
    assert any(result != expected for *_, result in crash_at_every_commit(lambda: as_handler(tree)))
