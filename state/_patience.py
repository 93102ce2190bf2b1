"""Which reads wait out an outage. The others raise at once, so that whoever looks is not kept waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .steps._scope import Scope

_is_patient = ContextVar("greenroom.is_patient", default=False)


def reads_wait() -> bool:
    return _is_patient.get() or Scope.current() is not None


@contextmanager
def patient_reads() -> Iterator[None]:
    token = _is_patient.set(True)
    try:
        yield
    finally:
        _is_patient.reset(token)
