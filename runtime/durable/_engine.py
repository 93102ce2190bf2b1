"""A runtime's engine. It joins the parts in this folder, starts and stops them, and is the way in."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial
from typing import Any

import anyio

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._errors import ActorStoppedError, RuntimeStoppedError
from .._ids import AgentId, TopicId
from .._schedules import When
from .._subscriptions import Subscription, stored_form
from .._support._event_loop import detach
from .._support._future import Future
from .._turns import outside_turn
from ..local._actor import ActorCell
from ..local._mailbox import Envelope
from ..local._parts import RuntimeParts
from ..local._sender import Phase
from ._actors import ActorDriver
from ._attempt import Handler, holding_handler
from ._calls import Calls
from ._crashes import Suspects
from ._delivery import Request
from ._drivers import Drivers
from ._hints import Hints
from ._history import MessageHistory
from ._hosted import HostedTypes
from ._letters import Verb, address_of
from ._poller import Poller
from ._reentry import reenter
from ._requests import Requests
from ._storage import (
    Hint,
    HostHint,
    LeaseLost,
    MailChange,
    Reply,
    Storage,
)
from ._timers import send_later, set_timer
from ._topics import Topics

MAX_ADDRESS = 2_000  # PostgreSQL indexes keys of up to about 2,700 bytes


class Engine:
    """`local/_parts.py` says what its runtime asks of it."""

    def __init__(self, parts: RuntimeParts, storage: Storage) -> None:
        self.codec, self.clock, self.actors, self.dispatcher, self.sender = parts[:5]
        self.subscriptions, self._set_timer_in_memory, self.options = parts[5:]
        self.storage, self.worker = storage, storage.worker(self.options.lease)
        self.hints = Hints(self.worker.id, self.options.channel or storage.channel, self._hear)
        self.poller, self.requests, self.topics = Poller(self), Requests(self), Topics(self)
        self.hosted, self.drivers = HostedTypes(self), Drivers(self)
        self.listeners: list[Callable[[HostHint | None], None]] = []
        """Each is told of the news from other hosts, and with None of each poll."""
        self.chores: list[Callable[[], Awaitable[None]]] = []
        """More for each poll to do, while the runtime runs."""
        self.watches = 0
        """How many readers wait for what the poll tells the listeners. They may outlast the runtime."""
        self.kept: dict[tuple[str, str], MessageHistory] = {}
        """By address and letter, the records of a try that an outage kept from storing them all."""
        self.tasks_of_steps: dict[str, Callable[[], None]] = {}
        """What steps have given to `after_commit`, until their handlers commit."""
        self.closers: list[Callable[[], Awaitable[None]]] = []
        """What a runtime closes first, since it may still need the actors."""
        self.stores_requests = False
        """For a crash test: every request is mail, as if its caller were in another process."""
        self.calls, self.suspects = Calls(self), Suspects()
        self._polling: anyio.CancelScope | None = None
        self._pending: set[Future[Any]] = set()
        self._commands = 0  # under way outside any mailbox
        self.worker.on_mail = self.drivers.on_stored
        self.worker.shares.on_held_back = self.drivers.on_held_back
        self.actors.committed_state, self.actors.on_new_type = self._state_of, self.hosted.add
        self.dispatcher.handle_durably = self._handle

    @property
    def phase(self) -> Phase:
        return self.sender.phase

    def stopped(self) -> RuntimeStoppedError:
        return RuntimeStoppedError(
            "The runtime stopped before the reply came. The message may yet be handled."
        )

    # Actors

    async def learn_class(self, id: AgentId) -> None:
        """Build an actor if nothing else can tell if it is durable. If that fails, so will its mail."""
        with suppress(Exception), outside_turn():
            await self.actors.learn_class(id)

    async def declare(self, added: Subscription | None = None) -> None:
        await self.topics.declare(added)

    async def unsubscribe(self, subscription: Subscription) -> None:
        pattern = stored_form(subscription)
        if pattern and (self.options.is_cluster or pattern[1] in self.actors.durable_types):
            await self.storage.unsubscribe(*pattern)

    def address_of(self, id: AgentId) -> str:
        address = address_of(id)
        if len(address) > MAX_ADDRESS and self.options.is_cluster:
            raise ValueError(f"The id {str(id)[:40]!r}... is over {MAX_ADDRESS:,} bytes when percent-encoded")
        return address

    def _handle(self, envelope: Envelope[ActorCell]) -> Awaitable[Any]:
        delivery = envelope.ctx.delivery if isinstance(envelope.ctx, Request) else None
        assert delivery is not None, "every message for a durable actor comes by way of the engine"
        if delivery.is_call and not delivery.stored:
            return reenter(self, envelope, delivery)
        return self.drivers.of_actor(envelope.actor.id, delivery.letter.to).handle(envelope, delivery)

    async def _state_of(self, actor: ActorCell) -> bytes | None:
        address = address_of(actor.id)
        if (driver := self.drivers.get(address)) and driver.lease and not driver.lease.fault:
            return driver.state_to_load(driver.lease) if isinstance(driver, ActorDriver) else None
        return await self.storage.state(address)

    async def state_if_elsewhere(self, id: AgentId) -> bytes | None:
        driver = self.drivers.get(address := address_of(id))
        return None if driver and driver.lease and driver.is_under_way else await self.storage.state(address)

    # Hints and the poll

    def _hear(self, hint: Hint) -> None:
        if isinstance(hint, Reply):
            self.requests.hear(hint)
        elif isinstance(hint, HostHint):
            for listen in self.listeners if hint.sender != self.worker.id else ():
                listen(hint)
        else:
            self.drivers.on_hint(hint)

    @property
    def needs_polling(self) -> bool:
        has_use = self.hosted.actors or self.hosted.teams or self.drivers or self.listeners
        is_needed = self.requests.awaited or self.watches or (has_use and self.phase < Phase.STOPPED)
        return bool(is_needed) and not self.storage.is_closed

    def start(self) -> None:
        if self.phase is Phase.RUNNING:
            with suppress(anyio.NoEventLoopError):  # then the next registration or message does it
                self.keep_polling()
                self.poller.look_soon()
                for driver in list(self.drivers.values()):
                    driver.wake()

    def keep_polling(self) -> None:
        if self._polling is None and self.needs_polling:
            self._polling = anyio.CancelScope()
            Context().run(detach, self._poll, self._polling)

    async def _poll(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await self.hints.listen()
                await self.poller.run()
                self.end_waits(self.stopped())  # the store may have been closed under them
        finally:
            if self._polling is scope:
                self._polling = None

    def end_waits(self, error: Exception) -> None:
        """The poll can't serve the callers and readers that depend on it. A reader finds that out itself."""
        self.requests.fail_all(error)
        for listen in self.listeners:
            listen(None)

    async def make_round(self) -> None:
        """Once a poll."""
        if self.phase is Phase.RUNNING:
            await self.hosted.announce()
            for chore in self.chores:
                await chore()
        for listen in self.listeners:
            listen(None)
        await self.requests.chase()
        self.hosted.tidy_if_due()

    async def wake_all(self) -> bool:
        await self._settle()
        await self.hosted.announce()  # which frees the addresses of workers that have died
        was_busy = self.drivers.are_busy  # one that ends meanwhile may leave mail that the search has missed
        return await self.poller.find_all() or was_busy or self.drivers.are_busy

    async def until_idle(self) -> None:
        """The dispatcher does not count a conversation's run, and any handler may start one."""
        for driver in [each for each in self.drivers.values() if each.is_busy]:
            await driver.until_idle()

    async def next_due(self) -> float:
        return min((await self.storage.next_due(self.hosted.polled())).values(), default=math.inf)

    def on_clock_moved(self) -> None:
        for driver in list(self.drivers.values()):
            if isinstance(driver, ActorDriver) and driver.attempt:
                driver.attempt.hear()

    # Work that a stop waits for

    def keep_until(self, future: Future[Any]) -> None:
        self._pending.add(future)
        future.then(partial(self._pending.discard, future))

    def in_background(self, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                await work()
            finally:
                ended.end()

        self.keep_until(ended := Future[None]())
        Context().run(detach, run)

    async def _settle(self) -> None:
        for future in list(self._pending):
            await future.settled()

    async def close_hosts(self) -> None:
        for close in self.closers.copy():
            await close()

    def leave(self) -> None:
        """Take no more mail, and hand each address on once its running handler has ended."""
        self.hosted.is_leaving = True
        for driver in list(self.drivers.values()):
            driver.proceed()

    async def stop(self) -> None:
        """After the handlers have unwound: finish storing what was accepted, and release every address."""
        if self._polling is not None:
            self._polling.cancel()
        self._polling = None
        self.hosted.stop_tidying()
        for driver in list(self.drivers.values()):
            driver.start_over(LeaseLost())  # which also refuses the requests that wait for it
        self.requests.fail_all(self.stopped())
        while busy := [each for each in self.drivers.values() if each.is_busy]:
            await busy[0].until_idle()
        self.requests.fail_all(self.stopped())
        await self._settle()
        await self.worker.close()
        self.drivers.on_worker_closed()
        self.hosted.on_worker_closed()
        await self.hints.stop()
        self.keep_polling()

    # Sending

    async def post(self, *changes: MailChange) -> None:
        """From outside a handler."""
        await self.hints.listen()  # a runtime that only sends has no poll, which would open the channel
        await self.worker.post(changes).get()

    def holder(self) -> Handler | None:
        return holding_handler(self)

    def request_context(
        self, ctx: MessageContext, recipient: AgentId, key: str | None, is_handlers: bool
    ) -> Request:
        handler = self.holder() if key is None else None
        position = handler.next_id() if handler else None
        given_id = ctx._id if isinstance(ctx._id, str) else key
        return Request(ctx.sender, address_of(recipient), given_id, is_handlers and key is not None, position)

    def request(
        self,
        message: Any,
        recipient: AgentId,
        ctx: MessageContext,
        token: CancellationToken | None,
        key: str | None,
    ) -> Awaitable[Any]:
        assert isinstance(ctx, Request)
        return self.requests.ask(message, recipient, ctx, token, key)

    async def command(self, verb: Verb, value: Any, id: AgentId) -> Any:
        request = Request(None, address_of(id), None)
        if self.phase is Phase.RUNNING or self.sender.in_own_handler():
            with suppress(ActorStoppedError) if verb == "delete" else nullcontext():
                return await self.requests.ask(value, id, request, None, None, verb)
        delivery = self.requests.delivery_of(value, id, request, verb, None)
        self._commands += 1
        try:
            await self.drivers.of_actor(id, delivery.letter.to).handle_unqueued(delivery)
        finally:
            self._commands -= 1
            if self.phase >= Phase.STOPPED and not self._commands:
                await self.stop()
        return self.requests.reply_of(delivery, None)

    def publish(
        self, message: Any, topic: TopicId, ctx: MessageContext, token: CancellationToken | None
    ) -> Awaitable[None]:
        return self.topics.publish(message, topic, ctx, token)

    def stores_timers(self, recipient: AgentId) -> bool:
        """A type that is not registered here may be in another process."""
        return recipient.type in self.actors.durable_types or recipient.type not in self.actors.types

    def timer_in_memory(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> Callable[[], object] | None:
        """What sets the timer or, with no `when`, removes it. None if the recipient's timers are stored."""
        if self.stores_timers(recipient) and self.address_of(recipient):
            return None
        return partial(self._set_timer_in_memory, name, recipient, message, sender, when)

    async def set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        self.address_of(recipient)
        with self.dispatcher.busy():
            await set_timer(self, name, recipient, message, sender, when)

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, sender: AgentId | None
    ) -> CancellationToken:
        self.address_of(recipient)
        return send_later(self, delay, message, recipient, sender)
