"""A worker's hints to others, packed in batches, and theirs to it."""

from collections.abc import Callable

import msgpack

from .._support._event_loop import current_loop
from .._support._logging import logger
from ._storage import Channel, Hint, HostHint, NewMail, Reply

_KINDS: list[type[Hint]] = [NewMail, Reply, HostHint]


class Hints:
    def __init__(self, worker: str, channel: Channel, hear: Callable[[Hint], None]) -> None:
        self._worker, self._channel, self._hear = worker, channel, hear
        self._unsent: dict[str, list[bytes]] = {}

    @property
    def most_bytes(self) -> int:
        """Of the data in one hint. A larger one is dropped."""
        return self._channel.most_bytes // 2

    async def listen(self) -> None:
        await self._channel.listen(self._worker, self._unpack)

    async def stop(self) -> None:
        self._flush()
        await self._channel.stop(self._worker)

    def send(self, to: str, hint: Hint) -> None:
        """It leaves with the others of this turn of the event loop."""
        if not self._unsent:
            current_loop().call_later(self._flush)
        packed = msgpack.packb(
            [_KINDS.index(type(hint)), *hint], buf_size=256, unicode_errors="surrogatepass"
        )
        self._unsent.setdefault(to, []).append(packed)

    def _flush(self) -> None:
        unsent, self._unsent, most = self._unsent, {}, self._channel.most_bytes
        for to, hints in unsent.items():
            batch = b""
            for hint in (each for each in hints if len(each) <= most):
                if len(batch) + len(hint) > most:
                    self._channel.send(to, batch, self._worker)
                    batch = b""
                batch += hint
            self._channel.send(to, batch, self._worker)

    def _unpack(self, batch: bytes) -> None:
        try:
            unpacker = msgpack.Unpacker(unicode_errors="surrogatepass")
            unpacker.feed(batch)
            for kind, *fields in unpacker:
                self._hear(_KINDS[kind](*fields))
        except Exception as error:
            logger.info("A hint was not understood: %r", error)
