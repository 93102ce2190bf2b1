"""The connection to a model server, through an SDK's authentication and retries."""

import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import anyio
import anyio.lowlevel
import anyio.to_thread

from ._access import Access

if TYPE_CHECKING:
    import anthropic
    import openai

Sdk: TypeAlias = "openai.AsyncOpenAI | anthropic.AsyncAnthropic"


@dataclass
class _Session:
    loop: object
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    sdk: "Sdk | None" = None
    keeper: AsyncGenerator[None, None] | None = None


class Endpoint:
    """Gives each event loop an SDK client of its own, since connections cannot move between loops.

    Connections that are not `owned` are the user's, and stay open until `close` is called.
    """

    def __init__(
        self,
        make_sdk: Callable[[], Sdk],
        address: str | None,
        owned: bool = True,
        access: Access | None = None,
        package: Literal["openai", "anthropic"] = "openai",
    ) -> None:
        self.tokens: deque[str] = deque(maxlen=8)  # credentials in use that the SDK does not reveal
        self._owned = owned
        self.address = address
        self.access = access or Access()
        self.package = package
        self._make_sdk = make_sdk
        self._thread = threading.local()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy opens connections of its own."""
        twin = type(self)(self._make_sdk, self.address, self._owned, self.access, self.package)
        twin.tokens = self.tokens
        return twin

    async def connect(self) -> Sdk:
        session = self._session()
        if session.sdk is None:
            async with session.lock:
                if session.sdk is None:
                    # Importing the SDK takes a second, and starting a local model far longer.
                    session.sdk = await anyio.to_thread.run_sync(self._open, abandon_on_cancel=True)
                    if self._owned:
                        session.keeper = _keep_open(session.sdk)
                        await anext(session.keeper)
        return session.sdk

    async def close(self) -> None:
        """Close this loop's connections. If they were owned, a later request opens new ones."""
        session = self._session()
        del self._thread.session
        if session.keeper is not None:
            await session.keeper.aclose()
        elif session.sdk is not None:
            await session.sdk.close()

    def _open(self) -> Sdk:
        import genai_prices.data  # noqa: F401  Slow too, and the first reply needs it.

        return self._make_sdk()

    def _session(self) -> _Session:
        loop = anyio.lowlevel.current_token().native_token
        session: _Session | None = getattr(self._thread, "session", None)
        if session is None or session.loop is not loop:
            session = self._thread.session = _Session(loop)
        return session


async def _keep_open(sdk: Sdk) -> AsyncGenerator[None, None]:
    # A loop closes its suspended generators as it ends, so the sockets are freed even without close().
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await sdk.close()
