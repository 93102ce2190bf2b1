"""When to try again: a step, a hosted run, or stored mail."""

import random
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """What fails is tried again so many `times`.

    The first wait is about `delay` seconds, and each is `factor` times the last. If `errors` names no
    classes, a step is tried again after any error, and a run or a message after a model's rate limit or
    outage.
    """

    times: int = 3
    delay: float = 2
    factor: float = 4
    errors: tuple[type[Exception], ...] = ()

    def __post_init__(self) -> None:
        if not (self.times >= 0 and self.delay >= 0 and self.factor >= 1):
            raise ValueError(f"times and delay are from 0 up, and factor from 1 up, unlike in {self}")
        errors = self.errors if isinstance(self.errors, tuple | list) else (self.errors,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in errors):
            raise TypeError(f"errors are classes of exception, unlike {self.errors!r}")
        object.__setattr__(self, "errors", tuple(errors))

    def __call__(self, error: BaseException, retries: int) -> float | None:
        """For a run or a message, the seconds until its next try, if it gets one."""
        return jittered(self.delay_before(retries)) if retries < self.times and self._covers(error) else None

    def _covers(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup) and all(map(self._covers, error.exceptions)):
            return True
        causes = error, error.__cause__  # a team reports the error as its agent's
        if self.errors:
            return any(isinstance(each, self.errors) for each in causes)
        return any(getattr(each, "_is_outage", False) for each in causes)

    def delay_before(self, retry: int) -> float:
        return min(self.delay * float(self.factor) ** min(retry, 100), 1e9)


def jittered(seconds: float) -> float:
    """So that all that failed together does not come back together."""
    return seconds * random.uniform(1, 1.25)
