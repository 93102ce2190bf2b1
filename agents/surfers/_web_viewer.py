"""The web surfer's tools."""

import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from time import time_ns
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote_plus

from pydantic import BaseModel, PositiveInt

from greenroom.runtime import needs_extra

from ..models import Image
from ._guard import BLANK
from ._hosted import Hosted
from ._outline import Outline
from ._pages import Pages
from ._viewer import Viewer

if TYPE_CHECKING:
    from playwright.async_api import Locator

    from ._browser import Browser

Sight = str | list[str | Image]
Target = Annotated[int, "The id of an element on the page"]
Action = Callable[["Browser"], Awaitable[object]]

_HISTORY = 50
_HAS_SCHEME = re.compile(r"\s*[a-z][a-z0-9+.-]*:(?!\d)", re.IGNORECASE)
_CHANGED = "Nothing was done: the page is no longer as you saw it. Here it is now."


class Place(BaseModel, frozen=True, defer_build=True):
    url: str | None = None
    earlier: tuple[str, ...] = ()
    part: PositiveInt = 1
    digest: str | None = None
    layout: str | None = None


class WebViewer(Viewer[Place]):
    """The browser follows the place: whenever it shows something else, it opens the place's URL first."""

    def __init__(
        self,
        launch: Callable[[], AbstractAsyncContextManager["Browser"]],
        *,
        start_page: str | None,
        search_url: str | None,
        page_size: int,
        downloads: bool,
        sees: bool,
        screenshots_folder: Path | None,
    ) -> None:
        actions: list[Any] = [self.visit_url, self.read_page, self.click, self.input_text, self.hover]
        actions += [self.scroll_down, self.scroll_up, self.find_on_page, self.history_back]
        actions += [self.web_search] if search_url else []
        actions += [self.download] if downloads else []
        super().__init__(Place(url=start_page), actions)
        self._launch, self._search_url, self._page_size = launch, search_url or "", page_size
        self._sees, self._screenshots_folder = sees, screenshots_folder
        self._browser: Hosted[Browser] | None = None
        self._layout_seen: str | None = None

    def mark_seen(self) -> None:
        """The model is about to be asked. Each call in its reply means this page, whatever the first does."""
        self._layout_seen = self.place.layout

    async def visit_url(self, url: Annotated[str, "The full address"]) -> Sight:
        """Open a web address."""
        address = url.strip() if _HAS_SCHEME.match(url) else f"https://{url.strip()}"
        return await self._act(lambda browser: browser.open(address), opens=address)

    async def web_search(self, query: Annotated[str, "The words to search for"]) -> Sight:
        """Search the web."""
        return await self.visit_url(self._search_url.replace("{query}", quote_plus(query)))

    async def history_back(self) -> Sight:
        """Go back to the address before this one."""
        if not self.place.earlier:
            raise LookupError("There is no earlier page.")
        *earlier, url = self.place.earlier
        sight = await self._act(lambda browser: browser.open(url), opens=url)
        self.move(earlier=tuple(earlier))
        return sight

    async def read_page(self) -> Sight:
        """Show the open page as it is now."""
        return await self._act(lambda browser: browser.settle())

    async def click(self, target_id: Target) -> Sight:
        """Click a link, a button or any other element."""
        return await self._use(target_id, lambda element, wait: element.click(timeout=wait))

    async def hover(self, target_id: Target) -> Sight:
        """Move the pointer over an element."""
        return await self._use(target_id, lambda element, wait: element.hover(timeout=wait))

    async def input_text(
        self,
        input_field_id: Target,
        text_value: Annotated[str, "The text to type, or the option to choose"],
        press_enter: Annotated[bool, "Whether to press Enter afterwards"] = False,
    ) -> Sight:
        """Replace the text of a field, or choose from a drop-down list."""

        async def enter(element: "Locator", wait: float) -> None:
            is_list = await element.evaluate("element => element.tagName == 'SELECT'", timeout=wait)
            await (element.select_option if is_list else element.fill)(text_value, timeout=wait)
            if press_enter:
                await element.press("Enter", timeout=wait)

        return await self._use(input_field_id, enter)

    async def download(self, target_id: Target) -> Sight:
        """Save the file that a link leads to."""

        async def save(browser: "Browser") -> None:
            await browser.use(target_id, lambda link, wait: link.click(modifiers=["Alt"], timeout=wait))
            await browser.await_download()

        return await self._act(save, by_id=True)

    async def scroll_down(self) -> Sight:
        """Show the next part of the page."""
        return await self._act(lambda browser: browser.scroll(1), part=lambda _: self.place.part + 1)

    async def scroll_up(self) -> Sight:
        """Show the previous part of the page."""
        return await self._act(lambda browser: browser.scroll(-1), part=lambda _: self.place.part - 1)

    async def find_on_page(self, text: Annotated[str, "The words to look for"]) -> Sight:
        """Show the next part of the page that has these words."""
        return await self._act(
            lambda browser: browser.settle(), part=lambda parts: parts.find(text, self.place.part + 1)
        )

    async def stop(self) -> None:
        """Close the browser. The next action starts another, at the same place."""
        browser, self._browser = self._browser, None
        if browser is not None:
            await browser.close()

    async def reset(self) -> None:
        await super().reset()
        await self.stop()  # its cookies belong to the conversation that is being left

    async def _use(self, target_id: int, action: Callable[["Locator", float], Awaitable[object]]) -> Sight:
        return await self._act(lambda browser: browser.use(target_id, action), by_id=True)

    async def _act(
        self,
        action: Action,
        *,
        opens: str | None = None,
        by_id: bool = False,
        part: Callable[[Pages], int] | None = None,
    ) -> Sight:
        """Do `action`, and show where it led. `part` chooses which part of the page to show.

        An action works on the open page, unless it `opens` an address.
        """
        before = self.place
        in_place = opens is None
        if in_place and before.url is None:
            raise LookupError("No page is open. Use visit_url.")

        async def work(browser: "Browser") -> tuple[Place, Sight]:
            intact = await _return_to(before, browser) if in_place else True
            notes = [_CHANGED] if by_id and not (intact and before.layout == self._layout_seen) else []
            if not notes:
                await action(browser)
            notes += await browser.downloads.collect()
            outline = await browser.read()
            parts = Pages(outline.text, self._page_size)
            current = before.part if in_place and outline.url == before.url else 1
            number = parts.nearest(part(parts) if part else current)
            if number != current and (first := re.search(r"\[id=(\d+)\]", parts[number])):
                await browser.reveal(int(first[1]))
            heading = f"{outline.title[:200]} <{outline.url[:500]}>, part {number} of {len(parts)}:"
            text = "\n\n".join([*notes, heading.lstrip(), parts[number].rstrip()])
            picture = await self._picture(browser)
            return _after(before, outline, number, opens == BLANK), [text, picture] if picture else text

        self.place, sight = await self._in_browser(work)
        return sight

    async def _in_browser(
        self, work: Callable[["Browser"], Awaitable[tuple[Place, Sight]]]
    ) -> tuple[Place, Sight]:
        with needs_extra("web"):
            from ._browser import BrowserGoneError
        self._browser = self._browser or Hosted(self._launch())
        try:
            return await self._browser.call(lambda browser: browser.attempt(work))
        except BrowserGoneError:
            await self.stop()
            raise

    async def _picture(self, browser: "Browser") -> Image | None:
        if not (self._sees or self._screenshots_folder):
            return None
        picture = await browser.screenshot()
        if folder := self._screenshots_folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"screenshot-{time_ns()}.jpg").write_bytes(picture)
        return Image(picture) if self._sees else None


async def _return_to(place: Place, browser: "Browser") -> bool:
    """Whether the ids that the model saw at `place` hold in the browser."""
    if browser.outline is not None and browser.outline.digest == place.digest:
        return True
    await browser.open(place.url or "")
    return (await browser.read()).digest == place.digest


def _after(place: Place, outline: Outline, part: int, asked_for_blank: bool) -> Place:
    if outline.url == BLANK and not outline.text and not asked_for_blank:  # a download leaves a new tab empty
        return place
    left = (place.url,) if place.url and place.url != outline.url else ()
    return Place(
        url=outline.url,
        earlier=(place.earlier + left)[-_HISTORY:],
        part=part,
        digest=outline.digest,
        layout=outline.layout,
    )
