"""A runtime's engine: the addresses that it holds, and all that wakes their drivers."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial
from time import monotonic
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
from .._support._logging import logger
from .._turns import outside_turn
from ..local._actor import ActorCell
from ..local._mailbox import Envelope
from ..local._parts import RuntimeParts
from ..local._sender import Phase
from ._actors import ActorDriver
from ._attempt import Handler, Request, holding_handler
from ._calls import Calls
from ._driver import Driver
from ._hints import Hints
from ._history import MessageHistory
from ._labels import Index, keep_index, signature_of
from ._letters import CONVERSATION, Verb, address_of, id_at, subject_token
from ._pauses import DIVERGED, MARKER, retry_news
from ._poller import Poller
from ._requests import Requests
from ._storage import (
    AT_ONCE,
    EVERYONE,
    FIRST,
    PARKED,
    STARTED,
    URGENT,
    Hint,
    HostHint,
    LeaseLost,
    Mail,
    MailChange,
    NewMail,
    Reply,
    Storage,
)
from ._timers import send_later, set_timer
from ._topics import Topics

MAX_ADDRESS = 2_000  # PostgreSQL indexes keys of up to about 2,700 bytes
_MOST_WOKEN = 1_000  # of each type at a time, so that a backlog takes bounded memory and holds up no other
_MOST_IDLE = 5_000
_TIDY_SECONDS = 60


class Engine:
    """`local/_parts.py` says what its runtime asks of it."""

    def __init__(self, parts: RuntimeParts, storage: Storage) -> None:
        self.codec, self.clock, self.actors, self.dispatcher, self.sender = parts[:5]
        self.subscriptions, self._set_timer_in_memory, self.options = parts[5:]
        self.storage, self.worker = storage, storage.worker(self.options.lease)
        self.hints = Hints(self.worker.id, self.options.channel or storage.channel, self._hear)
        self.poller, self.requests, self.topics = Poller(self), Requests(self), Topics(self)
        self.drivers: dict[str, Driver] = {}
        self.kinds: dict[str, Callable[[str], Driver]] = {}
        """For each type that is hosted here and is no actor's, what makes the driver of an address."""
        self.most_runs: dict[str, int] = {}
        """For each of the `kinds`, how many may run at once."""
        self.listeners: list[Callable[[HostHint | None], None]] = []
        """Each is told of the news from other hosts, and with None of each poll."""
        self.chores: list[Callable[[], Awaitable[None]]] = []
        """More for each poll to do, while the runtime runs."""
        self.watches = 0
        """How many readers wait for what the poll tells the listeners. They may outlast the runtime."""
        self.kept: dict[tuple[str, str], MessageHistory] = {}
        """By address and letter, the records of a try that an outage kept from storing them all."""
        self.closers: list[Callable[[], Awaitable[None]]] = []
        """What a runtime closes first, since it may still need the actors."""
        self.is_leaving = False
        self.stores_requests = False
        """For a crash test: every request is mail, as if its caller were in another process."""
        self.calls = Calls(self)
        self._tokens: dict[str, str] = {}  # the names of actor types, by how they are written in addresses
        self._idle: OrderedDict[Driver, float] = OrderedDict()  # the longest unused first
        self._busy = Counter[str]()
        self._held_back: dict[str, str] = {}  # the types of the addresses that wait for a limit
        self._excused = Counter[str]()  # how many of those each type has
        self._crowded: set[str] = set()  # the types that have had mail and no room
        self._polling: anyio.CancelScope | None = None
        self._tidying: anyio.CancelScope | None = None
        self._pending: set[Future[Any]] = set()
        self._hosted: set[str] = set()
        self._next_tidy = 0.0
        self._commands = 0  # under way outside any mailbox
        self._one_suspect: anyio.Semaphore | None = None
        self.worker.on_mail, self.worker.shares.on_held_back = self._notice, self._on_held_back
        self.actors.committed_state, self.actors.on_new_type = self._state_of, self._on_new_type
        self.dispatcher.handle_durably = self._handle

    @property
    def phase(self) -> Phase:
        return self.sender.phase

    @property
    def one_suspect(self) -> anyio.Semaphore:
        """Held by a handler that may be what kills its processes."""
        self._one_suspect = self._one_suspect or anyio.Semaphore(1)
        return self._one_suspect

    def stopped(self) -> RuntimeStoppedError:
        return RuntimeStoppedError(
            "The runtime stopped before the reply came. The message may yet be handled."
        )

    # Types

    def hosts(self, type: str) -> bool:
        return not self.is_leaving and (
            self._tokens.get(type) in self.actors.durable_types or type in self.kinds
        )

    def polled_types(self) -> list[str]:
        """Also those whose class is not known yet, since mail may be what first builds an actor."""
        if self.phase is not Phase.RUNNING or self.is_leaving:
            return []
        return [token for token, name in self._tokens.items() if self.actors.may_be_durable(name)] + [
            *self.kinds
        ]

    def _on_new_type(self, name: str) -> None:
        self._tokens[subject_token(name)] = name
        self.start()

    async def learn_class(self, id: AgentId) -> None:
        """Build an actor if nothing else can tell if it is durable. If that fails, so will its mail."""
        with suppress(Exception), outside_turn():
            await self.actors.learn_class(id)

    async def declare(self, added: Subscription | None = None) -> None:
        await self.topics.declare(added)

    async def keep_indexes(self, types: Collection[str]) -> None:
        if self.phase is Phase.RUNNING and any(signature_of(self, name) for name in types):
            await self._show_types()  # first, or a worker with other code would take itself to be alone
        stored = await self.storage.indexes() if types else {}
        for name in types:
            await keep_index(self, name, stored.get(name, Index()))

    async def unsubscribe(self, subscription: Subscription) -> None:
        pattern = stored_form(subscription)
        if pattern and (self.options.is_cluster or pattern[1] in self.actors.durable_types):
            await self.storage.unsubscribe(*pattern)

    def address_of(self, id: AgentId) -> str:
        address = address_of(id)
        if len(address) > MAX_ADDRESS and self.options.is_cluster:
            raise ValueError(f"The id {str(id)[:40]!r}... is over {MAX_ADDRESS:,} bytes when percent-encoded")
        return address

    # Drivers

    def actor_driver(self, id: AgentId, address: str) -> ActorDriver:
        if (driver := self.drivers.get(address)) is None:
            driver = self.drivers[address] = ActorDriver(self, id, address)
            self.keep_polling()
        assert isinstance(driver, ActorDriver)
        return driver

    def wake(self, type: str, address: str, *, sent_for: bool = False) -> None:
        """The address has mail, and no other holder as far as anyone knows."""
        if (driver := self.drivers.get(address)) and driver.type != type and not driver.is_busy:
            self.forget(driver)  # a conversation's id has been used again, for another team
        if (driver := self.drivers.get(address)) is None:
            if not (self.hosts(type) and Phase.RUNNING <= self.phase <= Phase.DRAINING):
                return
            if type in self.kinds:
                driver = self.drivers[address] = self.kinds[type](address)
            else:
                driver = self.actor_driver(id_at(address), address)
        driver.is_elsewhere = False
        driver.wake(sent_for=sent_for)

    async def wake_for(self, type: str, address: str, name: str, due: float, is_backlog: bool) -> bool:
        """For the poll. Says whether this mail was news."""
        if type in self._tokens and not self.hosts(type):
            await self.learn_class(id_at(address))
        driver = self.drivers.get(address)
        if due == URGENT and isinstance(driver, ActorDriver):
            driver.cut_off_if_interrupted()
        if driver and (driver.is_looking or driver.is_left_to_others or driver.has_mail(name)):
            return False
        self.wake(type, address)
        if (woken := self.drivers.get(address)) and driver is None and isinstance(woken, ActorDriver):
            woken.is_passing = is_backlog
        return woken is not None and woken.is_hosted

    def _room(self, type: str) -> int:
        return max(_MOST_WOKEN, self.most_runs.get(type, 0)) + self._excused[type]

    def _on_held_back(self, address: str, is_held_back: bool) -> None:
        """One that waits for a limit takes no room, or one tenant's backlog would keep all others out."""
        if is_held_back and (driver := self.drivers.get(address)):
            self._held_back[address] = driver.type
            self._excused[driver.type] += 1
            if driver.type in self._crowded:
                self.poller.look_soon(0.05)
        elif type := self._held_back.pop(address, None):
            self._excused[type] -= 1

    def has_room(self, type: str) -> bool:
        if is_full := self._busy[type] >= self._room(type):
            self._crowded.add(type)
        return not is_full

    def on_busy(self, driver: Driver) -> None:
        self._busy[driver.type] += 1
        self._idle.pop(driver, None)
        if isinstance(driver, ActorDriver):
            self.dispatcher.hold()

    def on_idle(self, driver: Driver) -> None:
        self._busy[driver.type] -= 1
        if driver.type in self._crowded and self._busy[driver.type] <= self._room(driver.type) // 2:
            self._crowded.remove(driver.type)
            self.poller.look_soon()
        if isinstance(driver, ActorDriver):
            self.dispatcher.let_go()

    def rest(self, driver: Driver) -> None:
        """An idle driver keeps its lease for a while, since more mail often follows."""
        if driver.is_passing and not driver.lease and not driver.is_left_to_others:
            return self.forget(driver)
        if driver.lease and not driver.is_hosted:
            self.keep_until(driver.hand_over())
        if not self._idle:
            self.poller.look_soon(self.options.idle_timeout)
        self._idle[driver] = monotonic()
        self._idle.move_to_end(driver)
        if len(self._idle) > _MOST_IDLE:
            self._retire(next(iter(self._idle)))
        return None

    def sweep(self) -> float:
        """Retire the drivers that have been idle for long. Gives the time at which the next is due."""
        while self._idle:
            driver, since = next(iter(self._idle.items()))
            if (due := since + self.options.idle_timeout) > monotonic():
                return due
            self._retire(driver)
        return math.inf

    def _retire(self, driver: Driver) -> None:
        if driver.may_retire:
            self.forget(driver)
        else:
            del self._idle[driver]

    def forget(self, driver: Driver) -> None:
        """Release an idle driver's address."""
        self._idle.pop(driver, None)
        if self.drivers.get(driver.address) is driver:
            del self.drivers[driver.address]
        if driver.lease:
            self.keep_until(driver.release())
        driver.retire()

    def _handle(self, envelope: Envelope[ActorCell]) -> Awaitable[Any]:
        delivery = envelope.ctx.delivery if isinstance(envelope.ctx, Request) else None
        assert delivery is not None, "every message for a durable actor comes by way of the engine"
        if delivery.is_call and not delivery.stored:
            return self.requests.reenter(envelope, delivery)
        return self.actor_driver(envelope.actor.id, delivery.letter.to).handle(envelope, delivery)

    async def _state_of(self, actor: ActorCell) -> bytes | None:
        address = address_of(actor.id)
        if (driver := self.drivers.get(address)) and driver.lease and not driver.lease.fault:
            return driver.state_to_load(driver.lease) if isinstance(driver, ActorDriver) else None
        return await self.storage.state(address)

    async def state_if_elsewhere(self, id: AgentId) -> bytes | None:
        driver = self.drivers.get(address := address_of(id))
        return None if driver and driver.lease and driver.is_under_way else await self.storage.state(address)

    # Hints

    def _notice(self, mail: Mail, holder: str | None) -> None:
        """This worker has stored some mail."""
        if mail.due in (FIRST, STARTED, PARKED):
            return
        hint, driver = NewMail(mail.type, mail.address, mail.due), self.drivers.get(mail.address)
        is_here = self.hosts(mail.type)
        if holder not in (None, self.worker.id):
            self.hints.send(holder, hint)
        elif mail.due > self.clock.now() and is_here:
            self.poller.look_soon(mail.due - self.clock.now())
        elif holder or (is_here and not self.options.is_cluster):
            if not (mail.due > AT_ONCE and driver and driver.has_mail(mail.name)):
                self.wake(mail.type, mail.address)
        else:  # in a cluster, whoever hears first takes it, and so the load is shared
            self.hints.send(EVERYONE, hint)

    def _hear(self, hint: Hint) -> None:
        if isinstance(hint, Reply):
            self.requests.hear(hint)
        elif isinstance(hint, HostHint):
            for listen in self.listeners if hint.sender != self.worker.id else ():
                listen(hint)
        elif hint.due > max(self.clock.now(), AT_ONCE):
            if self.hosts(hint.type):
                self.poller.look_soon(hint.due - self.clock.now())
        elif hint.address in self.drivers and (self.phase is Phase.RUNNING or hint.due == URGENT):
            self.wake(hint.type, hint.address, sent_for=True)
        elif self.phase is Phase.RUNNING and not self.topics.declaring and self.has_room(hint.type):
            self.wake(hint.type, hint.address)

    # The poll

    @property
    def needs_polling(self) -> bool:
        has_use = self._tokens or self.kinds or self.drivers or self.listeners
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

    async def announce(self) -> None:
        """Tell other workers which types run here, if that has changed."""
        if (hosted := self._hosted_now()) != self._hosted:
            for driver in [each for each in self.drivers.values() if each.lease and each.type not in hosted]:
                driver.proceed()
            await self.declare()
            await self._show_types()
            added, self._hosted = hosted - self._hosted, hosted
            if actor_types := added - self.kinds.keys():
                await self._retry_diverged(actor_types)

    def _hosted_now(self) -> set[str]:
        return set(filter(self.hosts, [*self._tokens, *self.kinds]))

    async def _show_types(self) -> None:
        hosted = sorted(self._hosted_now())
        await self.worker.host({type: signature_of(self, self._tokens.get(type, "")) for type in hosted})

    async def _retry_diverged(self, types: set[str]) -> None:
        """This worker may have the code that their records need. If not, they do nothing and park again."""
        after = (-math.inf, 0)
        while page := await self.storage.due(DIVERGED, FIRST, after, _MOST_WOKEN):
            own = [each.address for each in page if each.address.partition(".")[0] in types]
            markers = [await self.storage.named(address, MARKER) for address in own]
            if retries := [retry_news(each.address, each.letter) for each in markers if each]:
                await self.worker.post(retries).get()
            if len(page) < _MOST_WOKEN:
                return
            after = page[-1].due, page[-1].number

    async def make_round(self) -> None:
        """Once a poll."""
        if self.phase is Phase.RUNNING:
            await self.announce()
            for chore in self.chores:
                await chore()
        for listen in self.listeners:
            listen(None)
        await self.requests.chase()
        if self._hosted and monotonic() >= self._next_tidy:
            self._next_tidy = math.inf
            self._tidying = anyio.CancelScope()
            self.in_background(partial(self._tidy, self._tidying))

    async def _tidy(self, scope: anyio.CancelScope) -> None:
        own = [CONVERSATION if type in self.kinds else f"{type}." for type in self._hosted]
        try:
            await self.storage.prune(list(set(own)), self.options.retention)
            with scope:  # it may read every actor, and a stop does not wait for that
                await self.keep_indexes([self._tokens[type] for type in self._hosted - self.kinds.keys()])
        except Exception as error:
            logger.info("Old records or labels could not be cleared away: %s", error)
        finally:
            self._next_tidy = monotonic() + min(self.options.retention / 2, _TIDY_SECONDS)

    async def wake_all(self) -> bool:
        await self._settle()
        await self.announce()  # which frees the addresses of workers that have died
        was_busy = self._busy.total()  # one that ends meanwhile may leave mail that the search has missed
        return await self.poller.find_all() or bool(was_busy or self._busy.total())

    async def until_idle(self) -> None:
        """The dispatcher does not count a conversation's run, and any handler may start one."""
        for driver in [each for each in self.drivers.values() if each.is_busy]:
            await driver.until_idle()

    async def next_due(self) -> float:
        return min((await self.storage.next_due(self.polled_types())).values(), default=math.inf)

    def on_clock_moved(self) -> None:
        for driver in list(self.drivers.values()):
            if isinstance(driver, ActorDriver) and driver.attempt:
                driver.attempt.hear()

    async def has_due_mail(self) -> bool:
        due = await self.storage.next_due([type for type in self._tokens if self.hosts(type)])
        return any(time <= self.clock.now() for time in due.values())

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
        self.is_leaving = True
        for driver in list(self.drivers.values()):
            driver.proceed()

    async def stop(self) -> None:
        """After the handlers have unwound: finish storing what was accepted, and release every address."""
        for scope in filter(None, [self._polling, self._tidying]):
            scope.cancel()
        self._polling = None
        for driver in list(self.drivers.values()):
            driver.start_over(LeaseLost())  # which also refuses the requests that wait for it
        self.requests.fail_all(self.stopped())
        while busy := [each for each in self.drivers.values() if each.is_busy]:
            await busy[0].until_idle()
        self.requests.fail_all(self.stopped())
        await self._settle()
        await self.worker.close()
        for driver in list(self._idle):
            if driver.lease:
                self.hints.send(EVERYONE, NewMail(driver.type, driver.address, AT_ONCE))
                driver.lease = None
        self.drivers, self._hosted = {}, set()
        self._idle.clear()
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
            await self.actor_driver(id, delivery.letter.to).handle_unqueued(delivery)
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
