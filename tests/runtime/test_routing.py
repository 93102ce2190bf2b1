"""Ids, subscriptions, registration and typed handlers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pytest

from greenroom.runtime import (
    AgentId,
    AgentProxy,
    AgentRuntime,
    AgentType,
    CantHandleException,
    ClosureAgent,
    ClosureContext,
    DefaultSubscription,
    DefaultTopicId,
    LocalRuntime,
    MessageContext,
    RoutedAgent,
    TopicId,
    TypePrefixSubscription,
    TypeSubscription,
    default_subscription,
    event,
    message_handler,
    rpc,
)
from support.actors import (
    NEWS,
    A,
    B,
    C,
    Puppet,
    myself,
    nothing,
    puppets,
)


@default_subscription
class Desk(RoutedAgent):
    def __init__(self):
        super().__init__("the desk")
        self.key, self.log = self.id.key, []

    @rpc(match=lambda message, ctx: message.text == "urgent")
    async def a_urgent(self, message: Note, ctx: MessageContext) -> str:
        return "at once"

    @rpc
    async def b_request(self, message: Note | int, ctx: MessageContext) -> str | None:
        return "in turn" if message else 0

    @event
    async def c_event(self, message: Note, ctx: MessageContext) -> None:
        self.log.append(ctx)
        await self.publish_message(Note("echo"), DefaultTopicId("echoes"))


@dataclass
class Note:
    text: str


class SubNote(Note):
    pass


async def test_handlers_are_chosen_by_exact_type_kind_and_match():
    desk = AgentId("desk", "7")
    async with LocalRuntime() as runtime:
        await Desk.register(runtime, "desk", Desk)
        messages = Note("urgent"), Note("other"), 1, SubNote("urgent")
        replies = [await runtime.send_message(message, desk) for message in messages]
        assert replies == ["at once", "in turn", "in turn", None]
        with pytest.raises(ValueError, match="b_request returned int"):
            await runtime.send_message(0, desk)
        agent = await runtime.try_get_underlying_agent_instance(desk, Desk)
        assert (agent.key, agent.log) == ("7", [])
        with pytest.raises(TypeError, match="not a Puppet"):
            await runtime.try_get_underlying_agent_instance(desk, Puppet)
        proxy = AgentProxy(desk, runtime)
        assert await proxy.metadata == {"type": "desk", "key": "7", "description": "the desk"}
        assert await proxy.send_message(1) == "in turn"


async def test_local_classes_inheritance_and_a_catch_all():
    @dataclass
    class Local:
        pass

    class Parent(RoutedAgent):
        @message_handler
        async def on_local(self, message: Local, ctx: MessageContext) -> list[str]:
            return ["local"]

    class Child(Parent):
        @message_handler
        async def anything(self, message: Any, ctx: MessageContext) -> Any:
            return "other"

    async with LocalRuntime() as runtime:
        await Parent.register(runtime, "a", Parent)
        await Child.register(runtime, "b", Child)
        replies = [await runtime.send_message(message, id) for id in (A, B) for message in (Local(), 1)]
    assert replies == [["local"], None, ["local"], "other"]


async def test_topics_reach_subscribers_by_source_and_skip_the_publisher():
    echoes = []

    async def listen(agent: ClosureContext, message: Note, ctx: MessageContext) -> None:
        echoes.append((str(agent.id), str(ctx.sender), ctx.topic_id))

    async with LocalRuntime() as runtime:
        for name in "ab":
            await Desk.register(runtime, name, Desk)
        await runtime.add_subscription(TypeSubscription("echoes", "a"))
        await ClosureAgent.register_closure(
            runtime,
            "ear",
            listen,
            unknown_type_policy="error",
            subscriptions=lambda: [DefaultSubscription("echoes")],
        )
        await runtime.publish_message(Note("hi"), TopicId("default", "7"))
        with pytest.raises(CantHandleException):
            await runtime.send_message(1, AgentId("ear", "7"))
    a, b = [await runtime.try_get_underlying_agent_instance(AgentId(name, "7")) for name in "ab"]
    assert [str(ctx.sender) for ctx in a.log] == ["None", "b/7"]
    assert a.log[0].message_id == b.log[0].message_id != a.log[1].message_id
    assert sorted(echoes) == [("ear/7", sender, TopicId("echoes", "7")) for sender in ("a/7", "a/7", "b/7")]


async def test_prefix_and_custom_subscriptions_and_their_removal():
    class ToC(TypeSubscription):
        def map_to_agent(self, topic_id):
            return C

    reached = []

    async def record(self, ctx):
        reached.append(str(self.id))

    async with puppets() as runtime:
        subscriptions = TypeSubscription("news", "a"), TypePrefixSubscription("ne", "b"), ToC("news", "c")
        for subscription in subscriptions:
            await runtime.add_subscription(subscription)
        with pytest.raises(ValueError, match="already exists"):
            await runtime.add_subscription(TypeSubscription("news", "a"))
        for topic in "news/x", "net/y", "n/z", "a:direct/z":
            await runtime.publish_message(record, TopicId.from_str(topic))
        for subscription in subscriptions:
            await runtime.remove_subscription(subscription.id)
        await runtime.publish_message(record, NEWS)
        with pytest.raises(ValueError, match="No subscription"):
            await runtime.remove_subscription(subscriptions[0].id)
    assert sorted(reached) == ["a/x", "a/z", "b/x", "b/y", "c/1"]


async def test_registration_mistakes_are_named():
    async with puppets() as runtime:
        with pytest.raises(ValueError, match="already registered"):
            await Puppet.register(runtime, "a", Puppet)
        await Desk.register(runtime, "desk", Puppet)
        with pytest.raises(ValueError, match="returned Puppet, not Desk"):
            await runtime.send_message(1, AgentId("desk", "1"))
        agent = Puppet()
        await agent.register_instance(runtime, AgentId("solo", "1"))
        await Puppet().register_instance(runtime, AgentId("solo", "2"))
        with pytest.raises(ValueError, match="already registered"):
            await Puppet().register_instance(runtime, AgentId("solo", "1"))
        with pytest.raises(RuntimeError, match="already registered"):
            await agent.register_instance(runtime, AgentId("solo", "3"))
        with pytest.raises(TypeError, match="AgentId"):
            await runtime.send_message(nothing, "a")


async def test_an_agent_made_in_passing_by_a_factory_can_be_registered_elsewhere():
    class Host(Puppet):
        def __init__(self):
            super().__init__()
            self.guest = Puppet()

    async with puppets(Host) as outer, LocalRuntime() as inner:
        guest = (await outer.send_message(myself, A)).guest
        await guest.register_instance(inner, B)
        assert (guest.id, guest.runtime) == (B, inner)


def test_a_handler_needs_a_message_type():
    with pytest.raises(TypeError, match="message: SomeType"):

        @message_handler
        async def handler(self, message, ctx): ...


def test_ids():
    assert AgentId.from_str("a/b/c") == AgentId(AgentType("a"), "b/c")
    assert {DefaultTopicId(): 1}[TopicId("default", "default")] == 1
    for make in lambda: AgentId("a b", "1"), lambda: AgentId("a\n", "1"), lambda: TopicId.from_str("a"):
        with pytest.raises(ValueError, match="Invalid"):
            make()
    assert isinstance(LocalRuntime(), AgentRuntime)
