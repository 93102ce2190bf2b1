"""A Pydantic AI agent in an actor, under that library's own suite for engines and ours."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, suppress
from datetime import timedelta
from itertools import count

import pytest
from pydantic_ai import Agent, ModelResponse, ModelRetry, TextPart, ToolCallPart
from pydantic_ai.capabilities import Hooks
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.external_events import ExternalEventError, wait_for_external_event
from pydantic_ai.models.function import FunctionModel

from greenroom import Actor, LocalRuntime, handler, idempotency_key, open_store, step, wait_for
from greenroom.pydantic_ai import AgentWithHistory, GreenroomDurability
from greenroom.state import DivergenceError, workflow

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def running(path, work):
    """A process with one actor, whose handler is `work`."""

    class Worker(Actor):
        @handler
        async def go(self) -> str:
            return await work()

    async with open_store(path) as store, LocalRuntime(store=store) as runtime:
        await Worker.register(runtime, "worker")
        yield store, runtime, Worker.ref(runtime, "one")


async def at_rest(store, actor):
    """The actor, once its handler waits."""
    async with asyncio.timeout(60):
        while not (stored := await store.actors.read(actor.id)).waiting:
            assert not stored.dead_letters
            await asyncio.sleep(0.01)
    return stored


class Engine:
    """The handler waits after the agent's run, so a signal has a new runtime run it again on its record."""

    name = "greenroom"

    def __init__(self, folder):
        self.paths, self.runs = (str(folder / f"run{number}.db") for number in count()), {}

    def durability(self):
        return GreenroomDurability()

    async def run(self, agent, prompt):
        self.runs[path := next(self.paths)] = agent, prompt
        return await self._go(path, lambda runtime, actor: actor.go.send())

    async def recover(self, run, *, after=None):
        if after is not None:
            self._cut(run.id, after)
        return await self._go(run.id, lambda runtime, actor: runtime.signal(actor.id, "again", None))

    def _cut(self, path, kept):
        """No call of ours takes steps off a record."""
        with closing(sqlite3.connect(path)) as database, database:
            ends = "SELECT part FROM greenroom_durable_records WHERE part LIKE 'step/%.end' ORDER BY part"
            last = database.execute(ends).fetchall()[kept - 1]
            database.execute(
                "DELETE FROM greenroom_durable_records WHERE part LIKE 'step/%' AND part > ?", last
            )

    async def _go(self, path, start):
        (agent, prompt), outputs = self.runs[path], asyncio.Queue()

        async def work():
            try:
                outputs.put_nowait((await agent.run(prompt)).output)
            except Exception as error:
                outputs.put_nowait(error)
            while True:
                await wait_for("again")

        async with running(path, work) as (store, runtime, actor):
            await start(runtime, actor)
            output = await asyncio.wait_for(outputs.get(), 60)
            [message] = (await at_rest(store, actor)).messages

        def units(status):
            steps = (each for each in message.steps if each.kind != "input" and each.status == status)
            return [each.name.removeprefix(f"{agent.name}__") for each in steps]

        return EngineRun(path, output, units("done"), failed=units("failed"))


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path):
        return Engine(tmp_path)


def clerk(tool, *replies, requests=None, capabilities=(), **options):
    """Each reply has so many calls of the tool. Then it says what the last one gave."""

    def respond(messages, info):
        if requests is not None:
            requests.append(info.instructions)
        if (done := len(messages) // 2) < len(replies):
            return ModelResponse([ToolCallPart(tool.__name__, {"order": 7}) for _ in range(replies[done])])
        return ModelResponse([TextPart(str(messages[-1].parts[-1].content))])

    capabilities = [*capabilities, GreenroomDurability()]
    return Agent(FunctionModel(respond), name="clerk", tools=[tool], capabilities=capabilities, **options)


def asking(agent):
    async def work():
        return (await agent.run("Refund order 7")).output

    return work


async def test_a_tool_waits_across_a_restart_and_nothing_is_done_twice(tmp_path):
    path, effects, requests, days = tmp_path / "runs.db", [], [], count()

    @step
    async def note(what: str) -> None:
        effects.append(what)

    @workflow
    async def refund(order: int) -> str:
        await note("reserve")
        await note(who := await wait_for("approval"))
        return f"approved by {who}"

    work = asking(clerk(refund, 1, requests=requests, instructions=lambda: f"It is day {next(days)}."))
    async with running(path, work) as (store, runtime, actor):
        call = await actor.go.send()
        await at_rest(store, actor)
    async with running(path, work) as (store, runtime, actor):
        await runtime.signal(actor.id, "approval", "ann")
        assert await actor.go.attach(call.id).result() == "approved by ann"
    assert (effects, len(requests)) == (["reserve", "ann"], 2)


async def test_a_second_try_keeps_its_key_and_calls_in_one_reply_have_their_own():
    keys = []

    def refund(order: int) -> str:
        keys.append(idempotency_key())
        if len(keys) == 1:
            raise ModelRetry("The bank did not answer")
        return "refunded"

    async with running(":memory:", asking(clerk(refund, 1, 1, 2))) as (_, _, actor):
        assert await actor.go() == "refunded"
    assert keys[0] == keys[1] and len(set(keys[1:])) == len(keys[1:]) == 3


async def test_a_changed_prompt_parks_the_actor_and_repeats_no_tool(impatient):
    prompts, refunds = iter(["Refund order 7", "Please refund order 7"]), []

    async def refund(order: int) -> None:
        refunds.append(order)

    async def work():
        await agent.run(next(prompts))
        return await wait_for("go on")

    agent = clerk(refund, 1)
    async with running(":memory:", work) as (store, runtime, actor):
        call = await actor.go.send()
        await runtime.signal((await at_rest(store, actor)).id, "go on", "done")
        with pytest.raises(DivergenceError):
            await call.result()
    assert refunds == [7]


@pytest.mark.parametrize("comes", [True, False])
async def test_an_external_event_is_a_signal_named_by_its_token(comes):
    tokens = []

    async def ask(token):
        tokens.append(token)

    async def review(ctx, *, result):
        try:
            result.output = await wait_for_external_event("review", ask=ask, timeout=timedelta(days=1))
        except ExternalEventError:
            result.output = "late"
        return result

    async def refund(order: int) -> str:
        return "refunded"

    agent = clerk(refund, 1, capabilities=[Hooks(after_run=review)])
    async with running(":memory:", asking(agent)) as (store, runtime, actor):
        call = await actor.go.send()
        await at_rest(store, actor)
        await (runtime.signal(actor.id, tokens[0], "fine") if comes else runtime.advance_clock(2 * 86400))
        assert (await call.result(), len(tokens)) == ("fine" if comes else "late", 1)


async def test_outside_an_actor_the_agent_just_runs():
    async def refund(order: int) -> str:
        return f"refunded {order}"

    assert await asking(clerk(refund, 1))() == "refunded 7"


async def test_runs_side_by_side_and_within_a_tool_each_get_their_own_replies_back():
    requests, pauses = [], iter([0.1, 0, 0, 0.1])

    def echo(messages, info):
        requests.append(prompt := messages[0].parts[-1].content)
        return ModelResponse([TextPart(prompt.upper())])

    parrot = Agent(FunctionModel(echo), name="parrot", capabilities=[GreenroomDurability()])

    async def ask(prompt):
        await asyncio.sleep(next(pauses))  # so that the second run has them in the other order
        return (await parrot.run(prompt)).output

    @workflow
    async def refund(order: int) -> str:
        said = await asyncio.gather(ask("left"), ask("right"))
        return " ".join([*said, await wait_for("go on")])

    async with running(":memory:", asking(clerk(refund, 1))) as (store, runtime, actor):
        call = await actor.go.send()
        await runtime.signal((await at_rest(store, actor)).id, "go on", "done")
        assert await call.result() == "LEFT RIGHT done"
    assert sorted(requests) == ["left", "right"]


async def test_an_actor_saves_the_history_of_an_agent_that_it_holds(tmp_path):
    def respond(messages, info):
        prompts = [part.content for each in messages[::2] for part in each.parts]
        if prompts[-1] == "fail":
            raise ConnectionError
        return ModelResponse([TextPart(" ".join(prompts))])

    shared = Agent(FunctionModel(respond), name="clerk", capabilities=[GreenroomDurability()])

    class Chat(Actor):
        def __init__(self):
            self.agent = AgentWithHistory(shared)

        @handler
        async def say(self, text: str, afresh: bool = False) -> tuple[str, int]:
            with suppress(ConnectionError):
                await self.agent.run("fail")
            result = await self.agent.run(text, message_history=[] if afresh else None)
            await wait_for("read")
            return result.output, len(self.agent.messages)

    async def say(key, text, **options):
        async with open_store(tmp_path / "runs.db") as store, LocalRuntime(store=store) as runtime:
            await Chat.register(runtime, "chat")
            call = await (chat := Chat.ref(runtime, key)).say.send(text, **options)
            await runtime.signal(chat.id, "read")
            return await call.result()

    assert [await say(*each) for each in ("1a", "1b", "2c")] == [("a", 2), ("a b", 4), ("c", 2)]
    assert [await say("1", "d", afresh=True), await say("1", "e")] == [("d", 2), ("d e", 4)]


async def test_runs_side_by_side_both_enter_a_history_whose_system_prompt_has_changed():
    async def respond(messages, info):
        return ModelResponse([TextPart("ok")])

    days = ["Monday"]
    agent = AgentWithHistory(wrapped := Agent(FunctionModel(respond)))
    wrapped.system_prompt(dynamic=True)(lambda: days[-1])
    await agent.run("first")
    days.append("Tuesday")
    await asyncio.gather(agent.run("x"), agent.run("y"))
    parts = [part for message in agent.messages for part in message.parts]
    assert sorted(part.content for part in parts if part.part_kind == "user-prompt") == ["first", "x", "y"]
