"""`check_actors`, on handlers that hold agents, are called back, or wait for other actors."""

import asyncio
from dataclasses import dataclass

import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, now, open_store, sleep, step, wait_for
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import AgentId, MessageContext, RoutedAgent, message_handler
from greenroom.state import check_actors
from greenroom.testing import scripted, tool_call

pytestmark = pytest.mark.anyio

effects = []


@pytest.fixture
def anyio_backend():
    effects.clear()
    return "asyncio"


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@step
async def do(what: str) -> None:
    effects.append(what)


def registering(**classes):
    async def register(runtime):
        for name, each in classes.items():
            await each.register(runtime, name, each)

    return register


async def leave_waiting(store, cls):
    async with LocalRuntime(store=store) as runtime, asyncio.timeout(60):
        await registering(desk=cls)(runtime)
        await (desk := cls.ref(runtime, "one")).go.send()
        while not (await store.actors.read(desk.id)).waiting:
            await asyncio.sleep(0.01)


async def problems(store, **classes):
    before = effects.copy()
    result = await check_actors(store, registering(**classes))
    assert effects == before and result.checked
    return {id.key: problem for id, problem in result.problems.items()}


async def test_an_assistant_that_waits_for_approval_is_followed_with_no_call(store):
    def look_up() -> str:
        effects.append("look up")
        return "found"

    def refund() -> None:
        effects.append("refund")

    def desk(last, system="Be fair."):
        class Desk(Actor):
            def __init__(self):
                model = scripted(tool_call("look_up"), tool_call("refund"), "Done")
                tools = [look_up, FunctionTool(refund, "Pays back.", needs_approval=True)]
                self.clerk = AssistantAgent(
                    "clerk", model, tools=tools, max_tool_iterations=3, system_message=system
                )

            @handler
            async def go(self) -> None:
                await self.clerk.run(task="Refund")
                await do(last)

        return Desk

    await leave_waiting(store, desk("thank"))
    assert await problems(store, desk=desk("apologise")) == {}
    reworded = await check_actors(store, registering(desk=desk("thank", "Be kind.")))
    assert not (reworded.problems or reworded.unsure)

    class Curious(desk("thank")):
        @handler
        async def go(self) -> None:
            await AssistantAgent("scout", scripted("Go ahead")).run(task="Is it safe?")
            await self.clerk.run(task="Refund")

    curious = await check_actors(store, registering(desk=Curious))
    assert not curious.problems and "look_up" in curious.unsure[AgentId("desk", "one")]
    [ask] = await store.actors.asks()
    async with LocalRuntime(store=store) as client:
        await client.answer(ask.actor, ask.id, True)
    assert await problems(store, desk=desk("thank")) == {}

    class Bare(Actor):
        @handler
        async def go(self) -> None:
            await wait_for("something else")

    assert "look_up" in (await problems(store, desk=Bare))["one"]
    assert effects == ["look up"]


async def test_a_call_that_came_back_and_a_callee_that_waits_are_followed(store):
    def desk(what):
        class Desk(Actor):
            @handler
            async def go(self) -> None:
                await do(str(now()))
                await Desk.ref(self, "two").bounce()
                await Desk.ref(self, "two").rest()

            @handler
            async def bounce(self) -> None:
                await Desk.ref(self, "one").back()

            @handler
            async def back(self) -> None:
                await do(what)

            @handler
            async def rest(self) -> None:
                await sleep(86400)

        return Desk

    await leave_waiting(store, desk("called back"))
    assert await problems(store, desk=desk("called back")) == {}
    assert list(await problems(store, desk=desk("another thing"))) == ["one"]


@dataclass
class Tick:
    pass


async def test_a_schedule_whose_message_is_unknown_is_a_problem(store):
    class Deaf(RoutedAgent):
        durable = True

        def __init__(self):
            super().__init__("A job")

    class Job(Deaf):
        @message_handler
        async def on_tick(self, message: Tick, ctx: MessageContext) -> None:
            effects.append("tick")

    async with LocalRuntime(store=store) as runtime:
        await registering(job=Job)(runtime)
        await runtime.schedule("tidy", Tick(), AgentId("job", "one"), every=3600)
    assert await problems(store, job=Job) == {}
    assert "Tick" in (await problems(store, job=Deaf))["one"]


@pytest.mark.parametrize("changed", ["euros", "visits"])
async def test_an_upgrade_may_not_move_a_field_that_a_recorded_step_has_changed(store, changed):
    @dataclass
    class Before:
        euros: int = 1
        visits: int = 0

    @dataclass
    class After:
        cents: int = 0
        visits: int = 0

    class Old(Actor[Before]):
        @step
        async def add(self) -> None:
            setattr(self.state, changed, 5)

        @handler
        async def go(self) -> None:
            await self.add()
            await wait_for("go")

    class New(Old, Actor[After]):
        version = 2

        @classmethod
        def upgrade(cls, state, version):
            return {"cents": state.pop("euros") * 100, **state}

    await leave_waiting(store, Old)
    problems = (await check_actors(store, registering(desk=New))).problems.values()
    assert ["'add' changed euros" in each for each in problems] == [True] * (changed == "euros")


async def test_a_held_agent_under_another_name_is_found(store):
    def desk(attribute):
        class Desk(Actor):
            def __init__(self):
                setattr(self, attribute, AssistantAgent("clerk", scripted("Hello")))

            @handler
            async def go(self) -> None:
                await wait_for("go")

        return Desk

    await leave_waiting(store, desk("clerk"))
    [problem] = (await check_actors(store, registering(desk=desk("advisor")))).problems.values()
    assert "has clerk and lacks advisor" in problem


async def test_a_class_may_change_its_name_under_a_step_that_is_its_method(store):
    class Old(Actor):
        @step
        async def prepare(self) -> None:
            effects.append("prepare")

        @handler
        async def go(self) -> None:
            await self.prepare()
            await wait_for("go")

    class New(Old):
        pass

    await leave_waiting(store, Old)
    assert not (await check_actors(store, registering(desk=New))).problems
