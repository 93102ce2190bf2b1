"""The addresses of actors and topics."""

import re
from dataclasses import dataclass
from typing import Self, TypedDict

_AGENT_TYPE = re.compile(r"[\w\-.]+").fullmatch
_TOPIC_TYPE = re.compile(r"[\w\-.:=]+").fullmatch


@dataclass(frozen=True, slots=True)
class AgentType:
    """The name under which a factory is registered."""

    type: str


def agent_type_name(type: str | AgentType) -> str:
    name = type.type if isinstance(type, AgentType) else type
    if not _AGENT_TYPE(name):
        raise ValueError(f"Invalid agent type {name!r}: use only letters, digits and _ - .")
    return name


def _split(text: str, what: str) -> tuple[str, str]:
    type, slash, rest = text.partition("/")
    if not slash:
        raise ValueError(f"Invalid {what} {text!r}: it has no '/' after its type")
    return type, rest


@dataclass(frozen=True, slots=True, init=False)
class AgentId:
    """One actor: its type says which factory builds it, and its key which instance it is."""

    type: str
    key: str

    def __init__(self, type: str | AgentType, key: str) -> None:
        if not isinstance(key, str):
            raise TypeError(f"The key of an agent id must be a string, not {key!r}")
        object.__setattr__(self, "type", agent_type_name(type))
        object.__setattr__(self, "key", key)

    @classmethod
    def from_str(cls, agent_id: str) -> Self:
        """Parse `type/key`."""
        return cls(*_split(agent_id, "agent id"))

    def __str__(self) -> str:
        return f"{self.type}/{self.key}"


@dataclass(frozen=True, slots=True)
class TopicId:
    """A broadcast: subscriptions match its type, and its source becomes each recipient's key."""

    type: str
    source: str

    def __post_init__(self) -> None:
        if not _TOPIC_TYPE(self.type):
            raise ValueError(f"Invalid topic type {self.type!r}: use only letters, digits and _ - . : =")
        if not isinstance(self.source, str):
            raise TypeError(f"The source of a topic must be a string, not {self.source!r}")

    @classmethod
    def from_str(cls, topic_id: str) -> Self:
        """Parse `type/source`."""
        return cls(*_split(topic_id, "topic id"))

    def __str__(self) -> str:
        return f"{self.type}/{self.source}"

    def __eq__(self, other: object) -> bool:  # by hand, so that a DefaultTopicId equals its TopicId
        return isinstance(other, TopicId) and (self.type, self.source) == (other.type, other.source)

    def __hash__(self) -> int:
        return hash((self.type, self.source))


class AgentMetadata(TypedDict):
    type: str
    key: str
    description: str
