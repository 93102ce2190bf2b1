"""What can go wrong with a write, beyond the store being away."""

from .._errors import StoreError


class UnstorableError(StoreError):
    """The store can never hold this write: it is too large, or the database refuses a key or value."""
