"""Moves the mail that releases up to 0.2.0 left in JetStream into the store, once.

Each step may be repeated after a crash: a letter that arrives twice is known by its receipt. No runtime
starts until the move is over, so that no new mail gets ahead of the old.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol

import nats
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.errors import NotFoundError, ServiceUnavailableError

from .._errors import SerializationError
from ..durable._letters import CONVERSATION, Letter, derived_id, load_letters
from ..durable._mail import started, waiting
from ..durable._storage import URGENT, Look, MailChange, Storage, Worker

_MAIL, _TOKENS = "GREENROOM_MAIL", "GREENROOM_WAKE"
_SUBJECT = "greenroom.mail."
_MOVER = f"{CONVERSATION}\tjetstream"  # an address that no conversation's id can give
_INLINE = b"="  # otherwise a parcel names a record of the store, in which its letters are
_BATCH = 200


class UpgradedStorage(Storage, Protocol):
    async def may_have_old_mail(self) -> bool: ...

    async def forget_old_mail(self) -> None: ...

    async def is_half_handled(self, letter: Letter) -> bool: ...


async def move_mail_to_store(client: Client, storage: UpgradedStorage, worker: Worker) -> None:
    jetstream = client.jetstream(timeout=10)
    while await storage.may_have_old_mail():
        if (lease := (await worker.acquire(_MOVER, Look(URGENT)).get()).lease) is None:
            await asyncio.sleep(0.1)
            continue
        try:
            await _move(jetstream, storage, worker)
            await storage.forget_old_mail()
        except ServiceUnavailableError as error:
            if error.code is not None:
                raise ConnectionError(f"Cannot read the mail that is left in JetStream: {error}") from error
            return  # this server has no JetStream. If another had, its mail is moved once that is used
        except nats.errors.Error as error:
            raise ConnectionError(f"Cannot read the mail that is left in JetStream: {error}") from error
        finally:
            await lease.release().settled()


async def _move(jetstream: JetStreamContext, storage: UpgradedStorage, worker: Worker) -> None:
    batch: list[MailChange] = []
    async for letter in _letters(jetstream, storage):
        # The senders of a host's own messages were never told that those had been stored.
        if not letter.to.startswith("hosted%2E"):
            is_begun = await storage.is_half_handled(letter)
            batch.append(started(letter.name, letter) if is_begun else waiting(letter))
        if len(batch) == _BATCH:
            await worker.post(batch).get()
            batch = []
    if batch:
        await worker.post(batch).get()
    for stream in _TOKENS, _MAIL:
        with suppress(NotFoundError):
            await jetstream.delete_stream(stream)


async def _letters(jetstream: JetStreamContext, storage: Storage) -> AsyncIterator[Letter]:
    sequence = 0
    while True:
        try:
            parcel = await jetstream.get_msg(_MAIL, seq=sequence + 1, subject=f"{_SUBJECT}>", next=True)
        except NotFoundError:
            return
        sequence, data = parcel.seq or 0, parcel.data or b""
        address, packed = (parcel.subject or "").removeprefix(_SUBJECT), data[1:]
        if data[:1] != _INLINE and data[1:33].isalnum():
            packed = (await storage.read([key := (address, data[1:33].decode(), "blob")])).get(key, b"")
        try:
            letters = load_letters(packed)
        except SerializationError:
            letters = []
        if not letters or any(letter.to != address for letter in letters):  # it will be a dead letter
            letters = [Letter(derived_id(str(sequence)), address, b"?" + data, format=2)]
        for letter in letters:
            yield letter
