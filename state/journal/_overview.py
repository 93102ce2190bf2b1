"""Where a conversation stands, small enough to be stored beside its journal with every commit."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import msgpack

from ..steps._ask import Ask, moment
from ..steps._log import Record
from ._answers import ask_of
from ._head import Head, Status
from ._usage import Usage


@dataclass(frozen=True, slots=True)
class Overview:
    """Get one from `Store.overview`, at a cost that does not grow with the conversation."""

    id: str
    label: str
    owner: str | None
    status: Status
    reason: str | None
    ending: str | None
    turns: int
    messages: int
    waiting: list[Ask]
    usage: Usage
    parent: tuple[str, int] | None
    turn_is_open: bool
    due: datetime | None
    """When an ask expires, or a run is to be tried again."""
    fields: Record = field(repr=False, compare=False)
    """As it is stored."""

    @property
    def failed_in(self) -> str | None:
        """The agent whose error ended the last run."""
        return self.fields.get("agent") if self.ending else None

    @classmethod
    def load(cls, id: str, data: bytes) -> Self:
        fields = msgpack.unpackb(data, unicode_errors="surrogatepass")
        names = "label", "owner", "status", "reason", "ending", "turns", "messages"
        return cls(
            id,
            **{name: fields[name] for name in names},
            waiting=list(map(ask_of, fields["asks"])),
            usage=Usage(*fields["usage"]),
            parent=fields["parent"] and tuple(fields["parent"]),
            turn_is_open=fields["open"],
            due=fields["due"] and moment(fields["due"]),
            fields=fields,
        )


def why_in(overview: bytes) -> tuple[list[Ask], str | None]:
    """Its asks and its reason, for a listing, which has no use for the rest."""
    fields = msgpack.unpackb(overview, unicode_errors="surrogatepass")
    return list(map(ask_of, fields["asks"])), fields["reason"]


def dump_overview(head: Head) -> bytes:
    usage = head.usage
    fields = {
        "label": head.label,
        "owner": head.owner,
        "status": head.status,
        "reason": head.reason,
        "ending": head.ending,
        "agent": head.failed_in,
        "turns": head.turns,
        "messages": head.messages,
        "asks": head.open_asks,
        "usage": [usage.prompt_tokens, usage.completion_tokens, usage.cost_usd],
        "parent": head.parent and list(head.parent),
        "is_rerun": head.rerun_of is not None,
        "open": head.turn_is_open,
        "due": head.due,
        "born": head.born,
        "changes": len(head.changes),
    }
    data: bytes = msgpack.packb(fields, default=str, unicode_errors="surrogatepass", buf_size=1024)
    return data
