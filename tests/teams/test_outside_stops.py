"""A stop by the clock or from outside is neither lost nor moved by a wait or a crash."""

import anyio
import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, open_store, step, wait_for
from greenroom.agents.tools import FunctionTool
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat, replay
from greenroom.teams.conditions import ExternalTermination, MaxMessageTermination, TimeoutTermination
from support.chat import Model, Talker, calls
from support.faults import crash_at, crash_at_every_commit

STOPPED = "External termination requested"


class Repeating(Model):
    def __init__(self, result):
        super().__init__()
        self._result = result

    async def create(self, messages, **options):
        return self._result


def clerk(*tools):
    return AssistantAgent("clerk", Repeating(calls(*((tool.name, {}) for tool in tools))), tools=tools)


def payment():
    return FunctionTool(lambda: "Paid", "", name="pay", needs_approval=True)


async def work_through_wait(cls, meanwhile=lambda: None):
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await cls.register(runtime, "desk")
        call = await (desk := cls.ref(runtime, "1")).work.send()
        await runtime.advance_clock(0)
        meanwhile()
        for ask in await store.actors.asks():
            await runtime.answer(desk.id, ask.id, True)
        await runtime.signal(desk.id, "review")
        await runtime.advance_clock(0)
        assert not await store.actors.asks()
        return await call.result()


@pytest.mark.parametrize("stopped_before", [False, True])
@pytest.mark.parametrize("is_held", [False, True])
async def test_a_stop_during_a_handlers_wait_ends_the_next_run_and_only_that(is_held, stopped_before):
    stop = ExternalTermination()

    def new_team():
        return RoundRobinGroupChat([Talker("a")], termination_condition=stop, max_turns=2)

    class Desk(Actor):
        def __init__(self):
            self.team = new_team() if is_held else None

        @handler
        async def work(self) -> list[int]:
            team = self.team or new_team()
            results = [await team.run(task="Go")]
            await wait_for("review")
            results += [await team.run(task="Go"), await team.run(task="Go")]
            return [len(result.messages) for result in results]

    if stopped_before:
        stop.set()
    assert await work_through_wait(Desk, stop.set) == [1 if stopped_before else 3, 1, 3]


async def test_a_stop_that_a_handler_asks_for_itself_is_used_up_on_each_of_its_runs():
    class Desk(Actor):
        @handler
        async def work(self) -> list[int]:
            stop = ExternalTermination()
            team = RoundRobinGroupChat([Talker("a")], termination_condition=stop, max_turns=2)
            stop.set()
            first = await team.run(task="Go")
            await wait_for("review")
            return [len(first.messages), len((await team.run(task="Go")).messages)]

    assert await work_through_wait(Desk) == [1, 3]


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_stop_before_an_ask_in_a_handler_ends_the_run_after_that_turn(in_thread, is_joined):
    class Desk(Actor):
        @handler
        async def work(self) -> str:
            async def prepare() -> None:
                stop.set()

            stop = ExternalTermination()
            tool = FunctionTool((lambda: stop.set()) if in_thread else prepare, "", name="prepare")
            condition = stop & MaxMessageTermination(1) if is_joined else stop
            team = RoundRobinGroupChat([clerk(tool, payment())], termination_condition=condition)
            return (await team.run(task="Go")).stop_reason

    assert STOPPED in await work_through_wait(Desk)


async def test_a_stop_outlasts_a_load_and_not_a_reset_or_a_failed_run():
    async def fail():
        stop.set()
        raise OSError

    stop, talker = ExternalTermination(), Talker("a")
    team = RoundRobinGroupChat([talker], termination_condition=stop, max_turns=1)
    stop.set()
    await team.load_state(await team.save_state())
    assert (await team.run(task="Go")).stop_reason == STOPPED
    stop.set()
    await team.reset()
    talker.during = fail
    with pytest.raises(AgentError):
        await team.run(task="Go")
    talker.during = None
    assert (await team.run()).stop_reason != STOPPED


def timed(is_inner, *tools):
    """Each turn takes 0.4 of the second that there is."""

    async def prepare() -> None:
        await anyio.sleep(0.4)

    agent = clerk(FunctionTool(prepare, ""), *tools)
    team = RoundRobinGroupChat([agent], termination_condition=TimeoutTermination(1), max_turns=9)
    return RoundRobinGroupChat([team], max_turns=1) if is_inner else team


async def turns_taken(store):
    return [shown.message["type"] for shown in (await store.read("c")).transcript].count(
        "ToolCallSummaryMessage"
    )


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_timeout_counts_a_turns_time_before_an_approval_and_not_the_wait(is_inner):
    async def program(store):
        async with Conversation(timed(is_inner, payment()), store, "c") as chat:
            await chat.run(task="Go")
            while chat.waiting:
                await anyio.sleep(2)
                await chat.answer(chat.waiting[0].id, True)
                await chat.resume()
        await replay(timed(is_inner, payment()), store, "c")
        return await turns_taken(store)

    assert crash_at(None, program).result == 3


@pytest.mark.slow
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_crash_at_any_commit_adds_no_turn_to_a_timeout(is_inner):
    async def program(store):
        async with Conversation(timed(is_inner), store, "c") as chat:
            await chat.resume()
            if not chat.turns:
                await chat.run(task="Go")
        return await turns_taken(store)

    assert {turns for _, _, turns in crash_at_every_commit(lambda: program)} == {3}


@pytest.mark.slow
def test_a_timeout_that_a_handler_has_heard_of_stands_after_a_crash():
    def make_program():
        heard = set()

        class Desk(Actor):
            @handler
            async def work(self) -> None:
                heard.add(len((await timed(False).run(task="Go")).messages))

        async def program(store):
            async with LocalRuntime(store=store) as runtime:
                await Desk.register(runtime, "desk")
                await Desk.ref(runtime, "1").work.options(message_id="work")()
            return len(heard)

        return program

    assert {endings for _, _, endings in crash_at_every_commit(make_program)} == {1}


def test_a_timeout_in_a_handler_counts_a_turns_time_before_an_approval():
    class Desk(Actor):
        @handler
        async def work(self) -> int:
            result = await timed(False, payment()).run(task="Go")
            return [message.type for message in result.messages].count("ToolCallSummaryMessage")

    async def program(store):
        async with LocalRuntime(store=store) as runtime:
            await Desk.register(runtime, "desk")
            call = await (desk := Desk.ref(runtime, "1")).work.send()
            await runtime.advance_clock(0)
            while asks := await store.actors.asks():
                await runtime.answer(desk.id, asks[0].id, True)
                await runtime.advance_clock(0)
            return await call.result()

    assert crash_at(None, program).result == 3


async def test_a_stop_that_a_tool_asked_for_holds_when_its_turn_is_tried_again():
    class Failing(Talker):
        async def on_messages(self, messages, cancellation_token):
            await step("halt", self.stop.set)
            if not tries:
                tries.append("failed")
                raise OSError
            return await super().on_messages(messages, cancellation_token)

    def new_team():
        checker = Failing("checker")
        checker.stop = ExternalTermination()
        return RoundRobinGroupChat(
            [checker, Talker("payer")], termination_condition=checker.stop, max_turns=2
        )

    tries = []
    async with open_store(":memory:") as store:
        async with Conversation(new_team(), store, "c") as chat:
            with pytest.raises(AgentError):
                await chat.run(task="Go")
        async with Conversation(new_team(), store, "c") as chat:
            assert (await chat.resume()).stop_reason == STOPPED
