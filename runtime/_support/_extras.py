"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says how to install the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"The module {error.name!r} is missing. It comes with greenroom's {extra!r} extra: "
            f'run `pip install ".[{extra}]"` in a checkout of greenroom.',
            name=error.name,
        ) from error
