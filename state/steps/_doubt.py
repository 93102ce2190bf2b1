"""An effect that was cut off, timed out or lost its result may or may not have happened. A person can say."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ._values import TOOK_EFFECT

if TYPE_CHECKING:
    from ._step import Step


def is_in_doubt(step: Step) -> bool:
    """Whether its last try, or that of the equal call before it, has an unknown outcome."""
    if (entry := step.entry) and entry.effect_key:
        return entry.in_doubt
    return bool(step.follows and step.follows.is_unknown)


async def ask_outcome(step: Step, what: str, *, if_cut_off: bool = False) -> str | None:
    """Ask a person what became of an earlier try, if it may not simply be made again.

    Returns the result that they report, or None if the call is to run now.
    """
    entry = step.entry
    if not ((entry and (entry.lost or "outcome" in entry.asks)) or (if_cut_off and is_in_doubt(step))):
        return None
    fate = "timed out" if step.follows else "was cut off"
    fate = "ended, but its result could not be recorded" if entry and entry.lost else fate
    # Any step around it was cut off too, and runs again whether or not this waits.
    told = await step.recorder.answer(step, "outcome", f"{what} {fate}. What happened?", dict)
    if told is False:
        return None
    if step.follows:
        step.recorder.note_start(step)  # so that no later call takes itself for the second try
    return TOOK_EFFECT if told is True else str(told)


async def reported_result(
    step: Step, told: Callable[[str], Any], *, if_cut_off: bool = False
) -> tuple[Any] | None:
    """The same as a value in a tuple, since code that expects a number must not go on with a sentence."""
    if (word := await ask_outcome(step, step.title.capitalize(), if_cut_off=if_cut_off)) is None:
        return None
    with suppress(ValueError):
        return (told(word),)
    wish = "Answer with the result itself, as JSON if it has parts, or with False to run it again."
    return await step.ask_again("outcome", f"That does not fit what {step.title} returns. {wish}")
