"""What waits to enter a conversation's journal. It is the state of the conversation's actor."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from greenroom.runtime import AgentId, unpack
from greenroom.state import Store
from greenroom.state.journal._internal import host_type, team_of

Verb = Literal["task", "carry_on", "answer", "signal", "cancel"]


@dataclass(slots=True)
class Item:
    id: str
    verb: Verb
    data: dict[str, Any] = field(default_factory=dict)
    digest: str = ""
    """Of a task, to tell a repeat from another task under the same key."""
    is_awaited: bool = False
    """Its sender waits to hear that it was taken. One that is not awaited is never dropped."""

    @property
    def mark(self) -> dict[str, Any]:
        """The field by which the journal's record says that it holds this."""
        return {"request": [self.id, self.digest]}


@dataclass(slots=True)
class Inbox:
    items: list[Item] = field(default_factory=list)
    born: float = 0.0
    """The conversation's, since an id may be deleted and used again."""
    published: int = 0
    """How many of its changes of status."""
    is_resting: bool = True
    """Nothing runs, and nothing here could start."""
    refusals: dict[str, Any] = field(default_factory=dict)
    """The errors of the latest items that were refused."""

    @property
    def tasks(self) -> list[Item]:
        return [item for item in self.items if item.verb == "task"]

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, state: Any) -> "Inbox":
        return cls(**{**state, "items": [Item(**item) for item in state["items"]]})


def actor_of(label: str, id: str) -> AgentId:
    return AgentId(host_type(team_of(label)), id)


async def read_inbox(store: Store, actor: AgentId) -> Inbox:
    """As last committed. Reading takes no lock, so it does not draw the actor to this process."""
    data = await store.load_actor(str(actor))
    return Inbox() if data is None else Inbox.load(unpack(data))
