"""A step's options: when it is tried again, and how a try of unknown outcome is settled.

Each try is a step of its own, so a second run reads the failures back one by one. They share a key by the
rule for any call that repeats one that failed.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, TypeVar, cast

import anyio

from greenroom.runtime import RetryPolicy, call_function
from greenroom.runtime._internal import jittered

from .._errors import ConversationError, UnknownOutcomeError, note_outcome
from ._ask import seconds
from ._doubt import is_in_doubt, reported_result
from ._limit import Claim, Limit, call_with_share, checked_limit, holding, take_share
from ._signals import sleep_before_retry
from ._step import Step

T = TypeVar("T")

_MAX_KEY = 255  # what Stripe and others take


@dataclass(frozen=True, slots=True)
class StepOptions:
    retry: RetryPolicy | None = None
    timeout: float | timedelta | None = None
    key: Callable[..., str] | None = None
    reconcile: Callable[[str], Any] | None = None
    at_most_once: bool = False
    limit: Limit | None = None

    def __post_init__(self) -> None:
        seconds(self.timeout, "timeout")
        checked_limit(self.limit, "limit")
        if not isinstance(self.retry, RetryPolicy | None):
            raise TypeError(f"retry is a RetryPolicy, not {self.retry!r}")
        if not all(each is None or callable(each) for each in (self.key, self.reconcile)):
            raise TypeError("key and reconcile are functions")

    def key_for(self, function: partial[Any]) -> str | None:
        key = self.key and self.key(*function.args, **function.keywords)
        is_fit = isinstance(key, str) and 0 < len(key) <= _MAX_KEY and key.isascii() and key.isprintable()
        if self.key and not is_fit:
            raise ValueError(f"A step's key is 1 to {_MAX_KEY} printable ASCII characters, not {key!r:.80}")
        return key

    def claim_for(self, name: str, function: partial[Any]) -> Claim | None:
        return Claim.of(self.limit, name, *function.args, **function.keywords) if self.limit else None


class Try(Step):
    """One try at a step that has options."""

    __slots__ = ("claim", "in_place_of", "options")

    options: StepOptions
    claim: Claim | None
    in_place_of: Exception | None
    """Set if the tries are used up, and this one only settles the last. It is raised if nothing happened."""

    async def value_of(self, call: Callable[[], Awaitable[T]], told: Callable[[str], Any]) -> T:
        options, is_asked = self.options, self.entry and "outcome" in self.entry.asks
        is_unknown = is_in_doubt(self) or bool(self.entry and self.entry.lost)
        # If it has settled the last try before, and that failed the run, then this run is a retry.
        is_retry = not is_unknown and bool(self.entry and self.entry.effect_key)
        if is_unknown and options.reconcile and not is_asked:
            found, is_unknown = await self.attempt(partial(self._reconcile, options.reconcile))
            if found is not None:
                return cast(T, found)
        if is_unknown or is_asked:
            if reported := await reported_result(self, told, if_cut_off=options.at_most_once):
                return cast(T, reported[0])
        elif self.in_place_of and not is_retry:
            error = TimeoutError(f"{self.title.capitalize()} timed out, and had no effect")
            await self.fail(note_outcome(error, is_unknown=False), is_settled=True)
            raise error from self.in_place_of
        return await self.attempt(call)

    async def attempt(
        self, call: Callable[[], Awaitable[T]], left: Callable[[], Awaitable[Any]] | None = None
    ) -> T:
        """The share comes before the start is recorded, so a crash in the queue leaves nothing in doubt."""
        if self.claim is None:
            return await super().attempt(call, left)
        with holding(self.claim, await self.take_share(self.claim)):
            return await super().attempt(call, left)

    async def _reconcile(self, reconcile: Callable[[str], Any]) -> tuple[Any, bool]:
        """What it finds, and whether the outcome is still unknown."""
        try:
            return await timed(self.title, self.options, partial(reconcile, await self.start() or "")), False
        except ConversationError:
            raise
        except Exception as error:
            if self.options.at_most_once:
                return None, True
            problem = f"The outcome of {self.title} is unknown, and reconcile failed: {type(error).__name__}"
            raise UnknownOutcomeError(problem) from error


async def timed(title: str, options: StepOptions, function: Callable[[], Any]) -> Any:
    with anyio.move_on_after(timeout := seconds(options.timeout, "timeout")):
        return await (call_with_share(function) if options.limit else call_function(function))
    raise UnknownOutcomeError(
        f"{title.capitalize()} did not end within {timeout:g} s. Its outcome is unknown: it may have happened"
    )


async def limited(claim: Claim | None, run: Callable[[], Awaitable[T]]) -> T:
    """For a try that is not recorded."""
    if claim is None:
        return await run()
    with holding(claim, await take_share(claim)):
        return await run()


async def with_retries(
    options: StepOptions, begin: Callable[[], tuple[Try | None, Callable[[], Awaitable[T]]]]
) -> T:
    """`begin` gives the next try, unless nothing is being recorded, and what runs it."""
    retry, unsettled = options.retry, None
    for retries in count():
        step, run = begin()
        if step:
            step.options, step.in_place_of = options, unsettled
        is_read_back = bool(step and step.entry and step.entry.ending)
        try:
            return await run()
        except ConversationError:
            raise
        except Exception as error:
            if unsettled or (step and error is step.refusal):
                raise
            if retry and retries < retry.times and isinstance(error, retry.errors or Exception):
                delay, failure = retry.delay_before(retries), error
            elif step and isinstance(error, TimeoutError) and (options.reconcile or options.at_most_once):
                unsettled = error
                continue
            else:
                raise
        if step and step.may_wait and delay > step.recorder.policy.longest_pause:
            await sleep_before_retry(jittered(delay), step.title, failure)
        elif not is_read_back:
            await (step.pause(jittered(delay)) if step else anyio.sleep(jittered(delay)))
    raise AssertionError
