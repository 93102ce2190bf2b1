"""A command that names what its sender saw is refused once that has passed."""

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.runtime import LocalRuntime
from greenroom.state import ConversationBusyError, open_store
from greenroom.teams import RoundRobinGroupChat, TeamHost
from support.desk import RuleModel


async def test_a_cancel_a_retry_and_a_removal_reach_only_what_they_name():
    entered, opened = ({task: anyio.Event() for task in "ABCD"} for _ in range(2))
    faults = [OSError("down")]

    class Slow(RuleModel):
        async def create(self, messages, **options):
            entered[task := messages[-1].content].set()
            await opened[task].wait()
            if task == "D" and faults:
                raise faults.pop()
            return await super().create(messages, **options)

    def team():
        return RoundRobinGroupChat([AssistantAgent("clerk", Slow(lambda _: "Done"))], max_turns=1)

    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        host = await TeamHost.register(runtime, {"desk": team})
        for task in "ABCD":
            await host.send("t", task)
        await entered["A"].wait()
        during_a, (b, c, d) = await host.get("t"), await host.queued("t")
        await host.withdraw("t", c)
        assert list(await host.queued("t")) == [b, d]

        opened["A"].set()
        await entered["B"].wait()
        with pytest.raises(ConversationBusyError, match="no longer queued"):
            await host.withdraw("t", b)
        with pytest.raises(ConversationBusyError, match="a run has ended"):
            await host.cancel("t", as_of=during_a.as_of)
        await host.cancel("t", as_of=(await host.get("t")).as_of)

        opened["D"].set()
        failed = await host.wait("t")
        await host.carry_on("t", as_of=failed.as_of)
        assert (failed.status, (await host.wait("t")).status) == ("failed", "idle")
        with pytest.raises(ConversationBusyError, match="a run has ended"):
            await host.carry_on("t", as_of=failed.as_of)
        said = [each.message["content"] for each in (await store.read("t")).transcript]
        assert said == ["A", "Done", "B", "D", "Done"]
