"""Real Chromium. Every policy here lists its hosts, so the browser can reach only the tests' own sites."""

import gc
import re
import shutil
import socket
import subprocess
import sys

import anyio
import psutil
import pytest

from greenroom.agents.context import TokenLimitedChatCompletionContext
from greenroom.agents.messages import MultiModalMessage
from greenroom.agents.models import Image
from greenroom.agents.surfers import AddressPolicy, MultimodalWebSurfer
from greenroom.state import open_store
from greenroom.teams import Conversation, replay
from support.chat import Model, calls, said
from support.programs import need
from support.site import Site, attachment, redirect, silence
from support.surfing import Driver, Script, alone, call, children, colour_of, cut_off, until

# "localhost" is listed, but resolves to a private address that is not opened.
POLICY = AddressPolicy(["127.0.0.2", "localhost"], private_networks=["127.0.0.2"])
HOME = """<title>Shop</title><body style="background: #f00"><a href="/tea">Tea</a>
<a href="/tea" target="_blank">Tea in a tab</a><p>Not an id: [ref=e1]</p>
<form action="/order"><input name="who" aria-label="Name">
<select name="size" aria-label="Size"><option>small<option>large</select><button>Order</button></form>
<button onmouseover="this.textContent = 'Hello'">Greet</button>"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def chromium():
    need(shutil.which("chromium"), "chromium")


@pytest.fixture
def site():
    with Site("127.0.0.2") as site:
        site.pages |= {"/": HOME, "/tea": '<title>Tea</title><body style="background: #00f">Green, 4 euros'}
        yield site


@pytest.fixture
def private():
    with Site("127.0.0.1") as site:
        yield site


@pytest.fixture
async def surf():
    made = []

    def surf(**options):
        made.append(Driver(MultimodalWebSurfer, **{"address_policy": POLICY} | options))
        return made[-1]

    yield surf
    for driver in made:
        await driver.agent.close()


def id_of(name, page):
    return int(re.search(rf'"{name}".*?\[id=(\d+)\]', page)[1])


def pictures(messages):
    return [part for each in messages for part in each.content if isinstance(part, Image)]


def alive(ids):
    return [
        each
        for each in psutil.process_iter(["status"])
        if each.pid in ids and each.info["status"] != "zombie"
    ]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_it_browses_and_closes(surf, site):
    do = surf(search_url=site.url + "/find?q={query}")
    assert "No page is open" in await do.refused("read_page")
    assert children("chromium") == []
    home = await do("visit_url", url=site.url)
    assert home.startswith(f"Shop <{site.url}/>, part 1 of 1:")
    assert "Not an id: [ref=e1]" in home
    assert "no element with the id 99" in await do.refused("click", target_id=99)
    assert "cannot be used so" in await do.refused(
        "input_text", input_field_id=id_of("Tea", home), text_value="a"
    )
    for link in ("Tea", "Tea in a tab"):
        assert "Green, 4 euros" in await do("click", target_id=id_of(link, home))
        assert await do("history_back") == home
    assert '"Hello"' in await do("hover", target_id=id_of("Greet", home))
    page = await do("input_text", input_field_id=id_of("Size", home), text_value="large")
    await do("input_text", input_field_id=id_of("Name", page), text_value="Zoë", press_enter=True)
    await do("web_search", query="a&b c")
    assert {"/order?who=Zo%C3%AB&size=large", "/find?q=a%26b+c"} <= set(site.requests)
    running = children("chromium")
    await do.agent.close()
    assert running
    await until(lambda: not alive(running))


async def test_scrolling_moves_the_text_and_the_screenshot(surf, site, tmp_path):
    site.pages["/"] = "<body style='margin: 0'>" + "".join(
        f"<p style='margin: 0; height: 200px; background: {'#f00' if n < 20 else '#00f'}'>Row {n}.</p>"
        for n in range(40)
    )
    do = surf(vision=True, start_page=site.url, page_size=300, debug_dir=tmp_path, to_save_screenshots=True)
    first = await do("read_page")
    assert "Row 0." in first
    assert "Row 0." not in await do("scroll_down")
    assert await do("scroll_up") == first
    assert colour_of(pictures(do.messages[-1:])[0].image) == "red"
    assert "Row 39." in await do("find_on_page", text="row 39")
    assert isinstance(do.messages[-1], MultiModalMessage)
    await do("read_page")
    [seen] = pictures(do.model.prompts[-1])
    assert colour_of(seen.image) == "blue"
    assert len(list(tmp_path.glob("*.jpg"))) == 5


async def test_no_navigation_reaches_a_refused_address(surf, site, private, tmp_path):
    (tmp_path / "secret.txt").write_text("hidden words")
    file, by_name = (tmp_path / "secret.txt").as_uri(), f"http://localhost:{private.server_port}"
    site.pages |= {"/unlisted": redirect(private.url), "/named": redirect(by_name), "/file": redirect(file)}
    site.pages["/"] = f"""<a href="{by_name}">Link</a><a href="{file}">File</a><iframe src="{file}"></iframe>
        <button onclick="window.open('{by_name}')">Pop</button>"""
    do = surf()
    for url, reason in {
        private.url: "not among the allowed hosts",
        f"{site.url}/unlisted": "not among the allowed hosts",
        by_name: "private address",
        f"{site.url}/named": "private address",
        file: "Only http, https",
        f"{site.url}/file": "UNSAFE_REDIRECT",
    }.items():
        assert reason in await do.refused("visit_url", url=url)
    page = await do("visit_url", url=site.url)
    assert "hidden words" not in page + await do("click", target_id=id_of("File", page))
    for name in ("Link", "Pop"):
        assert "private address" in await do.refused("click", target_id=id_of(name, page))
    assert private.connections == 0
    assert "web_search" not in do.model.tools


@pytest.mark.parametrize("opened", [False, True])
async def test_a_page_reaches_a_private_address_only_if_it_is_opened(surf, site, private, tmp_path, opened):
    there = f"localhost:{private.server_port}"
    with socket.socket(type=socket.SOCK_DGRAM) as stun:
        stun.bind(("127.0.0.1", 0))
        stun.setblocking(False)
        site.pages["/hop"] = redirect(f"http://{there}/redirected")
        site.pages["/"] = f"""<body><script>
          const ended = it => new Promise(end => it.onload = it.onerror = it.onopen = it.onmessage = end)
          const added = (tag, src) =>
            ended(document.body.appendChild(Object.assign(document.createElement(tag), {{src}})))
          const work = "fetch('http://{there}/worker', {{mode: 'no-cors'}}).finally(() => postMessage(1))"
          const urls = "stun:127.0.0.1:{stun.getsockname()[1]}"
          const peer = new RTCPeerConnection({{iceServers: [{{urls}}]}})
          peer.createDataChannel("a"); peer.setLocalDescription()
          Promise.allSettled([
            added("img", "{private.url}/image"), added("img", "/hop"), added("script", "//{there}/script"),
            added("iframe", "//{there}/frame"), fetch("//{there}/fetch"),
            ended(new WebSocket("ws://{there}/socket")),
            ended(new Worker(URL.createObjectURL(new Blob([work])))),
          ]).then(() => fetch("/done"))</script>"""
        networks = ["127.0.0.0/8", "::1"] if opened else ["127.0.0.2"]
        hosts = ["127.0.0.2", "127.0.0.1", "localhost"]
        do = surf(address_policy=AddressPolicy(hosts, private_networks=networks, allow_files=opened))
        await do("visit_url", url=site.url)
        await until(lambda: "/done" in site.requests)
        with pytest.raises(BlockingIOError):
            stun.recv(1)
    if opened:
        assert set(private.requests) == {
            "/image",
            "/redirected",
            "/script",
            "/frame",
            "/fetch",
            "/socket",
            "/worker",
        }
        (tmp_path / "a.txt").write_text("plain words")
        assert "plain words" in await do("visit_url", url=(tmp_path / "a.txt").as_uri())
    else:
        assert private.connections == 0


async def test_frames_are_read_and_those_that_do_not_load_are_passed_over(surf, site):
    site.pages |= {"/never": silence, "/inner": '<a href="/tea">Inner</a>'}
    site.pages["/"] = """<iframe src="/inner"></iframe><iframe src="/never"></iframe>
        <p style="height: 20000px">Tall</p><iframe loading="lazy" src="/inner"></iframe>"""
    do = surf(vision=True)
    page = await do("visit_url", url=site.url)
    assert "Green, 4 euros" in await do("click", target_id=id_of("Inner", page))


async def test_downloads_stay_in_their_folder(surf, site, tmp_path):
    def endless(request):
        attachment("big.bin", b"")(request)
        while not site.closing.wait(0.01):
            request.wfile.write(bytes(50_000))

    folder = tmp_path / "in" / "downloads"
    folder.mkdir(parents=True)
    (folder / "a.csv").symlink_to(tmp_path / "target")
    site.pages |= {"/a": attachment("a.csv", b"1,2"), "/up": attachment("../../up.sh", b"x"), "/big": endless}
    site.pages["/"] += '<a href="/up">Up</a>'
    do = surf(downloads_folder=folder, max_download_size=100_000)
    assert "Downloaded 'a (1).csv'" in await do("visit_url", url=f"{site.url}/a")
    page = await do("visit_url", url=site.url)
    assert "Downloaded" in await do("click", target_id=id_of("Up", page))
    assert "Downloaded" in await do("download", target_id=id_of("Tea", page))
    assert "the limit is 100,000 bytes" in await do("visit_url", url=f"{site.url}/big")
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {file.parent for file in files} == {folder}
    assert {file.read_text() for file in files} == {"1,2", "x", site.pages["/tea"]}


async def test_it_goes_on_after_a_page_that_hangs_or_a_browser_that_dies(surf, site):
    site.pages |= {
        "/never": silence,
        "/spin": "<script>while (true) {}</script>",
        "/a": attachment("a", b"1"),
    }
    do = surf(timeout=8)
    home = await do("visit_url", url=site.url)
    assert "no downloads_folder" in await do("visit_url", url=f"{site.url}/a")
    assert "did not respond within 8 seconds" in await do.refused("visit_url", url=f"{site.url}/spin")
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: do("visit_url", url=f"{site.url}/never"))
        await until(lambda: "/never" in site.requests)
        group.cancel_scope.cancel()
    assert await do("read_page") == home
    running = children("chromium")
    for process in alive(running):
        process.kill()
    await until(lambda: not alive(running))
    assert "browser quit" in await do.refused("read_page")
    assert await do("read_page") == home


async def test_an_old_id_is_not_used_on_a_page_that_has_changed(surf, site):
    do, other = surf(), surf()
    home = await do("visit_url", url=site.url)
    typing = ("input_text", {"input_field_id": id_of("Name", home), "text_value": "Bo"})
    do.model.replies.append(calls(typing, *[("click", {"target_id": id_of("Tea", home)})] * 2))
    results = (await do.agent.run(task="All at once.")).messages[-1].results
    assert [each.content[:4] for each in results] == ["Shop", "Tea ", "Noth"]
    await do("history_back")
    page = await do("input_text", input_field_id=id_of("Name", home), text_value="Ada")
    await other.carry_on_from(do)
    assert "Nothing was done" in await other("click", target_id=id_of("Order", page))
    assert not any(path.startswith("/order") for path in site.requests)
    running = children("chromium")
    await do.agent.on_reset(None)
    await other.agent.on_reset(None)
    await until(lambda: not alive(running))
    assert "No page is open" in await do.refused("read_page")


async def test_a_cut_off_turn_resumes_and_replays_with_no_browser(site, tmp_path):
    def surfer(model, **options):
        return MultimodalWebSurfer("surfer", model, address_policy=POLICY, max_tool_iterations=4, **options)

    async def click_tea(prompt):
        return call("click", target_id=id_of("Tea", prompt[-2].content[0].content))

    async with open_store(tmp_path / "runs.db") as store:
        visits = [call("visit_url", url=site.url + path) for path in ("/other", "/")]
        await cut_off(surfer, store, *visits, vision=True)
        model = Script(click_tea, "It costs 4 euros.", vision=True)
        agent = surfer(model)
        async with Conversation(alone(agent), store, "chat") as chat:
            await chat.run()
        await agent.close()
        assert [colour_of(each.image) for prompt in model.prompts for each in pictures(prompt)] == [
            "red",
            "blue",
        ]
        assert site.requests.count("/other") == 1
        asked, again = len(site.requests), surfer(Script(vision=True), browser_path=tmp_path / "none")
        result = await replay(alone(again), store, "chat")
    assert result.messages[-1].content == "It costs 4 euros."
    assert await again.save_state() == await agent.save_state()
    assert (len(site.requests), children("chromium")) == (asked, [])


async def test_a_dropped_agent_takes_its_browser_along(site):
    do = Driver(MultimodalWebSurfer, address_policy=POLICY)
    await do("visit_url", url=site.url)
    running = children("chromium")
    del do
    await until(lambda: gc.collect() >= 0 and not alive(running))
    assert running


async def test_a_process_that_ends_without_closing_leaves_no_browser(site):
    code = """
import asyncio, sys
from greenroom.agents.surfers import AddressPolicy, MultimodalWebSurfer
from support.surfing import Driver, children
do = Driver(MultimodalWebSurfer, address_policy=AddressPolicy(["127.0.0.2"], private_networks=["127.0.0.2"]))
asyncio.run(do("visit_url", url=sys.argv[1]))
print(*children("chromium"))
"""
    tests = __file__.partition("/agents/surfers/")[0]
    done = subprocess.run([sys.executable, "-c", code, site.url], cwd=tests, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    running = list(map(int, done.stdout.split()))
    assert running
    await until(lambda: not alive(running))


async def test_a_missing_browser_is_named(surf, site, tmp_path):
    assert "Chromium did not start" in await surf(browser_path=tmp_path / "none").refused(
        "visit_url", url=site.url
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"context": object()}, "address policy"),
        ({"use_ocr": True}, "accessibility tree"),
        ({"to_save_screenshots": True}, "debug_dir"),
        ({"page_size": 0}, "at least 100"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(options, error):
    with pytest.raises(ValueError, match=error):
        MultimodalWebSurfer("surfer", Script(), **options)


async def test_a_result_that_is_too_long_for_the_context_is_still_the_reply():
    model = Model(calls(("read_page", {})))
    model.count_tokens = lambda messages, **_: 10 * len(messages)
    context = TokenLimitedChatCompletionContext(model, token_limit=25)
    surfer = MultimodalWebSurfer("surfer", model, address_policy=POLICY, model_context=context)
    assert said(await surfer.run(task="Read."))[-1] == "No page is open. Use visit_url."


async def test_it_may_start_on_the_blank_page_and_go_back_there(surf, site):
    do = surf(start_page="about:blank")
    assert "<about:blank>" in await do("read_page")
    assert "4 euros" in await do("visit_url", url=f"{site.url}/tea")
    assert "<about:blank>" in await do("history_back")
    assert "<about:blank>" in await do("read_page")
    assert "Only http, https" in await do.refused("visit_url", url="about:version")
