"""Waiting inside a turn for news from outside, with no process held."""

import time
from datetime import timedelta
from typing import Any

from .._errors import ConversationError
from ._ask import seconds
from ._step import Step


async def wait_for(name: str, *, timeout: float | timedelta | None = None) -> Any:
    """The value of the conversation's next signal called `name`, or `TimeoutError` after `timeout`.

    Until it comes the run ends as `waiting`. The turn then runs again from its start, so a tool that
    waits must be a `@workflow`.
    """
    patience = seconds(timeout, "timeout")
    step = Step.begin("input", f"signal {name}", list)
    if step is None:
        raise ConversationError(f"Only a Conversation can wait for the signal {name!r}")
    if not (recorded := await step.recall()):
        step.refuse_wait_in_step()  # also if the signal has come, so that the first test shows it
        asked = step.entry and "signal" in step.entry.asks
        if not asked and (early := step.recorder.policy.early_signal(name)):
            outcome = {"value": early["value"], "signal": early["id"]}
        else:
            step.details = {"signal": name, "expires": None if patience is None else time.time() + patience}
            value = await step.ask("signal", f"Waiting for the signal {name!r}")
            assert step.entry is not None
            outcome = {"value": value, "expired": "expired" in step.entry.asks["signal"]}
        await step.commit(outcome)
        recorded = (outcome,)
    if recorded[0].get("expired"):
        raise TimeoutError(f"The signal {name!r} did not come in time")
    return recorded[0]["value"]
