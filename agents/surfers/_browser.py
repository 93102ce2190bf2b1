"""Chromium behind the proxy, driven by Playwright. All of this runs on asyncio."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from playwright.async_api import BrowserContext, Error, Locator, Page, Request, async_playwright
from playwright.async_api import TimeoutError as PlaywrightTimeoutError

from ..tools import ToolError
from ._downloads import Downloads
from ._guard import AddressPolicy
from ._outline import Outline
from ._proxy import Proxy

T = TypeVar("T")

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    # UDP would not go through the proxy.
    "--disable-quic",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-gpu",
]
_TICK, _QUIET_TICKS, _MOST_TICKS = 0.05, 6, 60
_ELEMENT_SECONDS = 10
_HIDE = "frame => frame.animate({visibility: 'hidden'}, {fill: 'forwards'})"  # leaves the DOM as it is


class BrowserGoneError(ToolError):
    """The browser did not start, or no longer answers."""


@asynccontextmanager
async def open_browser(
    policy: AddressPolicy, launch: Mapping[str, Any], folder: Path | None, max_download: int, timeout: float
) -> AsyncIterator["Browser"]:
    """`launch` holds arguments of Playwright's `launch_persistent_context`."""
    options, proxy = dict(launch), Proxy(policy)
    if not options["channel"] and not options["executable_path"]:
        options["executable_path"] = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options["chromium_sandbox"] = False  # as root, Chromium does not start with it
    with tempfile.TemporaryDirectory(prefix="greenroom-downloads-") as scratch:
        async with proxy.serving() as server, async_playwright() as playwright:
            try:
                context = await playwright.chromium.launch_persistent_context(
                    **options,
                    args=_FLAGS,
                    proxy={"server": server, "bypass": "<-loopback>"},  # which means no exceptions
                    accept_downloads=folder is not None,
                    downloads_path=scratch,
                )
            except Error as error:
                raise BrowserGoneError(
                    f"Chromium did not start. Install it, or set browser_path. {error.message[:1000]}"
                ) from error
            browser = Browser(context, policy, proxy, Downloads(folder, Path(scratch), max_download), timeout)
            try:
                yield browser
            finally:
                await browser.close()


class Browser:
    """Shows the newest tab. `outline` is what it last read there, or None if that no longer holds."""

    def __init__(
        self,
        context: BrowserContext,
        policy: AddressPolicy,
        proxy: Proxy,
        downloads: Downloads,
        timeout: float,
    ) -> None:
        self._context, self._policy, self._proxy = context, policy, proxy
        self.downloads, self._timeout = downloads, timeout
        self.outline: Outline | None = None
        self._page: Page | None = None
        self._lock = asyncio.Lock()
        self._loading: set[Request] = set()
        self._failed: Request | None = None
        self._tabs_due = 0
        context.set_default_timeout(0)  # `attempt` keeps the time
        context.on("page", self._adopt)
        context.on("request", lambda request: self._loading.add(request))
        context.on("requestfinished", lambda request: self._loading.discard(request))
        context.on("requestfailed", self._note_failure)

    async def attempt(self, action: Callable[["Browser"], Awaitable[T]]) -> T:
        """Run `action` within the time limit. If it is cut off, what the page was doing stops."""
        async with self._lock:
            try:
                if self._page is None:
                    await self._fresh_tab()
                self._failed, self._tabs_due = None, 0
                async with asyncio.timeout(self._timeout):
                    return await action(self)
            except asyncio.CancelledError:
                with suppress(BrowserGoneError):
                    await self._fresh_tab()
                raise
            except TimeoutError:
                await self._fresh_tab()
                raise TimeoutError(f"The page did not respond within {self._timeout:g} seconds.") from None
            except Error as error:
                reason = self._explain(error.message)
                await self._fresh_tab()
                raise ConnectionError(reason) from error

    async def open(self, url: str) -> None:
        self._policy.check_url(url)
        await self._close_all_but(self._tab)
        try:
            await self._tab.goto(url, wait_until="domcontentloaded")
        except Error as error:
            if "Download is starting" not in error.message:
                raise
            await self.await_download()
        await self.settle()

    async def use(self, target_id: int, action: Callable[[Locator, float], Awaitable[object]]) -> None:
        """Act on an element of the outline. `action` gets it, and the milliseconds it may wait for it."""
        assert self.outline is not None
        element = self._tab.locator(self.outline.selector(target_id))
        if not await element.count():
            raise LookupError(f"Element {target_id} is no longer on the page. Read the page again.")
        try:
            await action(element, _ELEMENT_SECONDS * 1000)
        except Error as error:
            if "scheduled navigations" not in error.message:  # else it was done, and a slow page is coming
                raise ValueError(f"Element {target_id} cannot be used so: {_gist(error.message)}") from error
        await self.settle()

    async def await_download(self) -> None:
        while not self.downloads:
            await asyncio.sleep(_TICK)

    async def scroll(self, screens: int) -> None:
        await self._tab.evaluate("n => scrollBy({top: n * 0.9 * innerHeight, behavior: 'instant'})", screens)
        await self.settle()

    async def reveal(self, target_id: int) -> None:
        assert self.outline is not None
        with suppress(LookupError):  # the page's own text may look like an id
            element = self._tab.locator(self.outline.selector(target_id))
            if await element.count():
                await element.evaluate("element => element.scrollIntoView({behavior: 'instant'})")

    async def settle(self) -> None:
        """Wait for the tabs that the page opened, and then briefly for the network to go quiet."""
        quiet = ticks = 0
        while self._tabs_due or (quiet < _QUIET_TICKS and ticks < _MOST_TICKS):
            await asyncio.sleep(_TICK)
            quiet, ticks = 0 if self._loading else quiet + 1, ticks + 1
            if self.downloads or ticks > _ELEMENT_SECONDS / _TICK:  # a tab that downloads never opens
                self._tabs_due = 0
        self._loading.clear()  # a request that never ends delays only one action

    async def read(self) -> Outline:
        if not self._context.pages:
            raise Error("The page closed itself.")
        page = self._page = self._context.pages[-1]
        await page.wait_for_load_state("domcontentloaded")
        snapshot = await _snapshot(page)
        if page.url.startswith("chrome-error:"):
            raise Error("The page could not be loaded.")
        self.outline = Outline.of(page.url, await page.title(), snapshot)
        return self.outline

    async def screenshot(self) -> bytes:
        return await self._tab.screenshot(type="jpeg", quality=70)

    async def close(self) -> None:
        await self.downloads.abort()
        with suppress(Error):
            await self._context.close()

    @property
    def _tab(self) -> Page:
        assert self._page is not None
        return self._page

    async def _fresh_tab(self) -> None:
        """Drop the open tabs, which may be stuck. Cookies stay."""
        self.outline = self._page = None
        try:
            await self.downloads.abort()
            self._page = await self._context.new_page()
            await self._close_all_but(self._page)
        except Error as error:
            raise BrowserGoneError("The browser quit. The next action starts it again.") from error

    async def _close_all_but(self, kept: Page) -> None:
        for page in self._context.pages:
            if page is not kept:
                await page.close()

    async def _adopt(self, page: Page) -> None:
        self._tabs_due = max(0, self._tabs_due - 1)
        page.on("download", lambda download: self.downloads.receive(download))
        with suppress(Error):  # it has closed already
            # Playwright tells of a new tab only once its server has answered.
            session = await self._context.new_cdp_session(page)
            session.on("Page.windowOpen", self._expect_tab)
            await session.send("Page.enable")

    def _expect_tab(self, _: object) -> None:
        self._tabs_due += 1

    def _note_failure(self, request: Request) -> None:
        self._loading.discard(request)
        if (
            request.is_navigation_request()
            and request.failure != "net::ERR_ABORTED"
            and not _is_in_frame(request)
        ):
            self._failed = request

    def _explain(self, message: str) -> str:
        if self._failed is None:
            return _gist(message)
        url, reason = self._failed.url, self._failed.failure or ""
        if "SOCKS" in reason:
            reason = self._proxy.failures.get(urlsplit(url).hostname or "", reason)
        return f"Cannot open {url[:300]}: {reason}"


async def _snapshot(page: Page) -> str:
    """Playwright would wait for ever on a frame that is lazy, blocked or unanswered, so those are hidden."""
    snapshot, seconds = None, _ELEMENT_SECONDS
    while snapshot is None:
        animations = []
        for frame in page.frames:
            if not frame.url:
                with suppress(Error):  # it has been removed
                    animations.append(await (await frame.frame_element()).evaluate_handle(_HIDE))
        with suppress(PlaywrightTimeoutError):
            snapshot = await page.aria_snapshot(mode="ai", timeout=seconds * 1000)
        for animation in animations:
            with suppress(Error):
                await animation.evaluate("animation => animation.cancel()")
        seconds *= 2  # for a page that is very large, or had added a frame meanwhile
    return snapshot


def _is_in_frame(request: Request) -> bool:
    try:
        return request.frame.parent_frame is not None
    except Error:  # the first request of a new tab
        return False


def _gist(message: str) -> str:
    """Playwright's message, less the name of the method before it and the log after it."""
    return message.partition("\n")[0].split(": ", 1)[-1]
