"""What a runtime tells of its handlers and of lost messages, and what one that hangs holds up."""

import logging

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.models import ReplayChatCompletionClient
from greenroom.runtime import (
    AgentId,
    ClosureAgent,
    LocalRuntime,
    MessageContext,
    RoutedAgent,
    TopicId,
    unpack,
)
from greenroom.runtime.testing import watch
from greenroom.teams import RoundRobinGroupChat
from support.actors import NEWS, A, B, C, Gate, Puppet, ask, note, nothing, puppets, start, until

pytestmark = pytest.mark.anyio


async def test_stats_lists_running_handlers_oldest_first():
    gate = Gate()
    async with puppets() as runtime, anyio.create_task_group() as group:
        start(group, runtime.send_message(gate, B))
        await until(lambda: any(handler.seconds > 0.01 for handler in runtime.stats().handlers))
        start(group, runtime.send_message(ask(B, nothing), A))
        await until(lambda: runtime.stats().queued and runtime.stats().running == 2)
        found = [(each.actor, each.message_type, each.waits_on) for each in runtime.stats().handlers]
        assert found == [(B, "Gate", ()), (A, "function", (B,))]
        gate.open.set()
    assert runtime.stats().handlers == ()


async def test_a_timeout_names_the_actor_at_the_end_of_its_own_chain():
    async with puppets() as runtime:
        with pytest.raises(TimeoutError, match=r"a/1 did not reply .* a/1 -> b/1 -> c/1 \(handling Gate"):
            await runtime.send_message(ask(B, ask(C, Gate())), A, timeout=0.5)


async def test_a_timeout_at_a_full_mailbox_names_the_handler_ahead():
    gate = Gate()
    async with puppets(subscribers="a", mailbox_size=1) as runtime:
        await runtime.publish_message(ask(B, gate), NEWS)
        await runtime.publish_message(nothing, NEWS)
        await gate.entered.wait()
        with pytest.raises(TimeoutError, match=r"a/1 -> b/1 \(handling Gate"):
            await runtime.send_message(nothing, A, timeout=0.01)
        gate.open.set()


async def test_lost_messages_are_counted_and_warned_of_once_without_their_text(caplog):
    async def takes_numbers(agent, message: int, ctx: MessageContext) -> None:
        pass

    caplog.set_level(logging.INFO, "greenroom.events")
    async with LocalRuntime() as runtime:
        await RoutedAgent.register(runtime, "a", lambda: RoutedAgent("Takes nothing"))
        await ClosureAgent.register_closure(runtime, "b", takes_numbers)
        await ClosureAgent.register_closure(runtime, "c", takes_numbers, unknown_type_policy="ignore")
        for topic in NEWS, TopicId("news", "2"), TopicId("greenroom.status", "1"):
            await runtime.publish_message("private", topic)
        for id in A, B, C:
            await runtime.send_message("private", id)
    assert (runtime.stats().unheard, runtime.stats().unhandled) == (2, 2)
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("WARNING", "Nobody heard a str published to news/1"),
        ("INFO", "Nobody heard a str published to news/2"),
        ("WARNING", "No handler took a str for a/1"),
        ("WARNING", "No handler took a str for b/1"),
    ]


async def test_watch_moves_timers_in_memory_and_lists_each_delivery():
    log = []
    async with puppets(subscribers="ab") as runtime, watch(runtime) as watched:
        await runtime.publish_message(nothing, NEWS)
        runtime.send_later(3600, note(log, "fired"), C)
        await watched.advance(3599)
        assert not log
        await watched.advance(1)
        assert log == ["fired"]
    assert [(seen.recipient, seen.topic) for seen in watched.messages] == [(A, NEWS), (B, NEWS), (C, None)]


async def test_watch_names_a_handler_that_never_ends_and_keeps_the_tests_own_failure():
    gate = Gate()
    async with puppets(subscribers="a") as runtime:
        with pytest.raises(AssertionError, match=r"still busy(.|\n)*a/1 \(handling Gate"):
            async with watch(runtime, timeout=0.01):
                await runtime.publish_message(gate, NEWS)
                await gate.entered.wait()
        gate.open.set()
        with pytest.raises(KeyError, match="Nobody heard"):
            async with watch(runtime):
                await runtime.publish_message(nothing, TopicId("nwes", "1"))
                raise KeyError


async def test_a_team_passes_under_watch():
    agents = [AssistantAgent(name, ReplayChatCompletionClient(["Hello"])) for name in ("one", "two")]
    async with LocalRuntime() as runtime, watch(runtime) as watched:
        result = await RoundRobinGroupChat(agents, max_turns=2, runtime=runtime).run(task="Greet")
    assert len(result.messages) == 3
    assert watched.messages


class Store(dict):
    async def load_actor(self, key):
        return self.get(key)

    async def save_actor(self, key, data):
        self[key] = data


def hanging_in(method):
    class Tenant(Puppet):
        async def save_state(self):
            await self.hang("save_state")
            return {"key": self.id.key}

        async def load_state(self, state):
            pass

        async def close(self):
            await self.hang("close")

        async def hang(self, name):
            if name == method and self.id == A:
                await anyio.sleep_forever()

    return Tenant


@pytest.mark.parametrize("idle_timeout", [0.01, 60], ids=["passivating", "closing"])
@pytest.mark.parametrize("method", ["close", "save_state"])
async def test_one_actor_that_hangs_holds_up_neither_the_others_nor_a_shutdown(
    method, idle_timeout, caplog, monkeypatch
):
    monkeypatch.setattr("greenroom.runtime.local._patience._GRACE", 0.25)
    store, others, errors = Store(), [AgentId("a", f"other{n}") for n in range(250)], []
    runtime = LocalRuntime(store=store, idle_timeout=idle_timeout, shutdown_timeout=0)
    runtime.start()
    await Puppet.register(runtime, "a", hanging_in(method))
    for id in A, *others:
        await runtime.send_message(nothing, id)
    if idle_timeout < 1:
        await until(lambda: store.keys() >= set(map(str, others)))
    try:
        await runtime.close()
    except TimeoutError as error:
        errors.append(error)
    assert [unpack(store[str(id)])["key"] for id in others] == [id.key for id in others]
    assert (str(A) in store, len(errors)) == ((True, 0) if method == "close" else (False, 1))
    assert f"{method}() had not returned" in caplog.text
