"""Which actors a topic reaches."""

from typing import Protocol, TypeVar, runtime_checkable
from uuid import uuid4

from ._context import SubscriptionInstantiationContext
from ._errors import CantHandleException
from ._ids import AgentId, AgentType, TopicId, agent_type_name

Key = TypeVar("Key")


@runtime_checkable
class Subscription(Protocol):
    """Maps the topics that it matches to an actor."""

    @property
    def id(self) -> str: ...

    def is_match(self, topic_id: TopicId) -> bool: ...

    def map_to_agent(self, topic_id: TopicId) -> AgentId: ...


class _BySource:
    """Delivers to the actor of one type whose key is the topic's source."""

    def __init__(self, pattern: str, agent_type: str | AgentType, id: str | None) -> None:
        self._pattern = pattern
        self.agent_type = agent_type_name(agent_type)
        self.id = id or str(uuid4())

    def is_match(self, topic_id: TopicId) -> bool:
        return topic_id.type == self._pattern

    def map_to_agent(self, topic_id: TopicId) -> AgentId:
        if not self.is_match(topic_id):
            raise CantHandleException(f"{self!r} does not match the topic {topic_id}")
        return AgentId(self.agent_type, topic_id.source)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _BySource) or type(self).is_match is not type(other).is_match:
            return False
        return self.id == other.id or (self._pattern, self.agent_type) == (other._pattern, other.agent_type)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._pattern!r}, {self.agent_type!r})"


class TypeSubscription(_BySource):
    """Topics of one type go to the actor of `agent_type` whose key is their source."""

    def __init__(self, topic_type: str, agent_type: str | AgentType, id: str | None = None) -> None:
        super().__init__(topic_type, agent_type, id)

    @property
    def topic_type(self) -> str:
        return self._pattern


class TypePrefixSubscription(_BySource):
    """Topics whose type starts with a prefix go to the actor of `agent_type` whose key is their source."""

    def __init__(self, topic_type_prefix: str, agent_type: str | AgentType, id: str | None = None) -> None:
        super().__init__(topic_type_prefix, agent_type, id)

    @property
    def topic_type_prefix(self) -> str:
        return self._pattern

    def is_match(self, topic_id: TopicId) -> bool:
        return topic_id.type.startswith(self._pattern)


class DefaultSubscription(TypeSubscription):
    """A `TypeSubscription` to the `default` topic, for the agent type being registered."""

    def __init__(self, topic_type: str = "default", agent_type: str | AgentType | None = None) -> None:
        if agent_type is None:
            try:
                agent_type = SubscriptionInstantiationContext.agent_type()
            except RuntimeError:
                raise CantHandleException("Outside `register`, a subscription needs an agent_type") from None
        super().__init__(topic_type, agent_type)


def stored_form(subscription: Subscription) -> tuple[str, str] | None:
    """Its pattern and agent type. One of another class has code of its own, which no store can run."""
    if type(subscription) is TypeSubscription or type(subscription) is DefaultSubscription:
        return subscription.topic_type, subscription.agent_type
    if type(subscription) is TypePrefixSubscription:
        return f"{subscription.topic_type_prefix}*", subscription.agent_type
    return None


class SubscriptionIndex:
    """Routes a topic at a cost that does not depend on how many built-in subscriptions miss it."""

    __slots__ = ("_by_agent", "_by_id", "_custom", "_exact", "_forgotten", "_prefixes")

    def __init__(self) -> None:
        self._by_id: dict[str, Subscription] = {}
        self._by_agent: dict[str | None, dict[str, None]] = {}  # agent type: subscription ids
        self._exact: dict[str, dict[str, None]] = {}  # topic type: agent types
        self._prefixes: dict[int, dict[str, dict[str, None]]] = {}  # the same for each length of prefix
        self._custom: dict[str, Subscription] = {}
        self._forgotten: list[str] = []

    def __getitem__(self, id: str) -> Subscription:
        self._purge()
        if id not in self._by_id:
            raise ValueError(f"No subscription has the id {id!r}")
        return self._by_id[id]

    def of_type(self, agent_type: str) -> list[Subscription]:
        self._purge()
        return [self._by_id[id] for id in self._by_agent.get(agent_type, ())]

    def add(self, subscription: Subscription) -> None:
        self._purge()
        if subscription.id in self._by_id:
            raise ValueError(f"A subscription with the id {subscription.id!r} already exists")
        if place := self._place(subscription):
            table, pattern, agent_type = place
            if agent_type in table.setdefault(pattern, {}):
                raise ValueError(f"{subscription!r} already exists")
            table[pattern][agent_type] = None
        else:
            self._custom[subscription.id] = subscription
        self._by_id[subscription.id] = subscription
        self._by_agent.setdefault(getattr(subscription, "agent_type", None), {})[subscription.id] = None

    def remove(self, id: str) -> None:
        self._remove(self[id].id)

    def forget(self, agent_type: str) -> None:
        """Drop a type's subscriptions before the index is next used. Safe in a finalizer."""
        self._forgotten.append(agent_type)

    def route(self, topic: TopicId) -> list[tuple[str, str]]:
        """The type and key of each recipient, once for each subscription that matches."""
        if self._forgotten:
            self._purge()
        name, source = topic.type, topic.source
        recipients = [(agent_type, source) for agent_type in self._exact.get(name, ())]
        for length, table in self._prefixes.items():
            if name[:length] in table:
                recipients += [(agent_type, source) for agent_type in table[name[:length]]]
        for subscription in self._custom.values():
            if subscription.is_match(topic):
                agent = subscription.map_to_agent(topic)
                recipients.append((agent.type, agent.key))
        return recipients

    def _place(self, subscription: Subscription) -> tuple[dict[str, dict[str, None]], str, str] | None:
        """Where a subscription is indexed. A subclass may match in its own way, so it is not."""
        if type(subscription) is TypeSubscription or type(subscription) is DefaultSubscription:
            return self._exact, subscription.topic_type, subscription.agent_type
        if type(subscription) is TypePrefixSubscription:
            prefix = subscription.topic_type_prefix
            return self._prefixes.setdefault(len(prefix), {}), prefix, subscription.agent_type
        return None

    def _remove(self, id: str) -> None:
        subscription = self._by_id.pop(id)
        _discard(self._by_agent, getattr(subscription, "agent_type", None), id)
        if place := self._place(subscription):
            _discard(*place)
        else:
            del self._custom[id]

    def _purge(self) -> None:
        while self._forgotten:
            for id in list(self._by_agent.get(self._forgotten.pop(), ())):
                self._remove(id)


def _discard(table: dict[Key, dict[str, None]], key: Key, member: str) -> None:
    del table[key][member]
    if not table[key]:
        del table[key]
