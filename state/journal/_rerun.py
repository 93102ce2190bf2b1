"""The journal of a rerun. It holds no state, so nothing can ever be carried on from it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..steps._log import Record
from ._format import Decoder, Encoder
from ._head import Head
from ._recording import Recording
from ._streams import Streams


class RerunJournal:
    """Takes records in memory, for a rerun of the conversation `of`."""

    def __init__(self, of: str, label: str, owner: str | None = None) -> None:
        self.id, self.head = f"{of[:190]}-rerun", Head()
        self._encoder, self._streams = Encoder(Decoder(self.id)), Streams()
        self.note(
            {"kind": "open", "at": time.time(), "label": label, "patch": [], "rerun_of": of, "owner": owner}
        )

    def note(self, record: Record) -> None:
        self.head.absorb(self._streams.write(record, self.head.turn_record.log, self._encoder))

    def boundary(
        self, kind: str, messages: Sequence[Mapping[str, Any]], stop: tuple[str, str] | None = None
    ) -> None:
        record: Record = {"kind": kind, "messages": list(messages), "patch": [], "stop": stop and stop[1]}
        self.note({**record, "stop_kind": stop[0]} if stop else record)

    def finish(self, reason: str) -> Recording:
        if self.head.turn_record.has_begun:
            self.note({"kind": "abandon", "at": time.time()})
        self.note({"kind": "end", "at": time.time(), "status": "idle", "reason": reason, "ending": None})
        recording = Recording(self.id)
        recording._extend([self._encoder.row()])
        return recording
