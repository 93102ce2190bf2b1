"""The page, in Chromium."""

import io
import shutil
from pathlib import Path

import PIL.Image
import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import MultiModalMessage
from greenroom.agents.models import Image
from greenroom.service import create_app
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.desk import RuleModel
from support.programs import need
from support.served import PATIENCE, TASK, TEAMS, hosting

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE * 1000)
        yield playwright.chromium.launch(executable_path=need(shutil.which("chromium"), "chromium"))


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the security policy or a request to another origin."""
    with browser.new_context(locale="en-GB") as context:
        page, problems, urls = context.new_page(), [], []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: is_problem(line) and problems.append(line.text))
        page.on("request", lambda request: urls.append(request.url.partition("#")[0]))
        yield page
    assert problems == []
    assert [url for url in urls if not url.startswith(urls[0]) or "sesame" in url] == []


def is_problem(line):
    return line.type in ("error", "log") and "Failed to load resource" not in line.text


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def record(id, team, task):
    """Playwright has this thread's event loop."""

    async def run():
        async with open_store("runs.db") as store, Conversation(team, store, id) as chat:
            await chat.run(task=task)

    with start_blocking_portal() as portal:
        portal.call(run)


def test_run_approve_answer_slide_fork_and_replay_by_keyboard(page, client):
    page.goto(str(client.base_url))
    button(page, "New").press("Enter")
    page.get_by_role("dialog").get_by_label("Team").select_option("careful")
    page.get_by_role("dialog").get_by_label("Id").fill("t")
    page.get_by_role("dialog").get_by_label("Task").fill(TASK)
    page.keyboard.press("Enter")
    expect(page.locator(".ask")).to_contain_text('refund({"order": 7, "cents": 1250})')
    button(page, "Approve").press("Enter")
    page.get_by_label("Answer").fill("Thank you")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("idle")
    expect(page.get_by_role("log")).to_contain_text("refunded 1250")
    expect(page.locator("article").last).to_contain_text("CLOSED")
    expect(page.locator("#flow")).to_have_accessible_name(
        "user to clerk, 1 time; clerk to customer, 1 time; customer to auditor, 1 time"
    )

    for _ in range(2):
        page.get_by_role("slider").press("ArrowLeft")
    expect(page.locator("article").last).to_contain_text("Clerk's report")
    expect(page.locator("#next")).to_have_text("customer")
    clerk = page.locator(".actor", has_text="clerk").first
    expect(clerk).to_contain_text("6 in context")
    clerk.locator("summary").press("Enter")
    expect(clerk).to_contain_text("ChatAgentContainerState")

    button(page, "Fork here").press("Enter")
    page.get_by_label("New id").press("Enter")
    expect(page.locator("#facts")).to_contain_text("forked from t at turn 1")
    assert client.summary("t-turn-1")["turns"] == 1
    expect(page.get_by_role("navigation").get_by_role("listitem")).to_have_count(2)

    button(page, "Replay").press("Enter")
    expect(page.locator("#verdict")).to_contain_text("just what was recorded")
    Path("system").write_text("Returns.")
    button(page, "Replay").press("Enter")
    expect(page.locator("#verdict")).to_contain_text("Diverged at turn 1, in clerk")
    expect(page.locator("#verdict ins").last).to_have_text("+Returns.")


def test_deny_cancel_send_and_delete(page, client):
    client.finish("t", "careful")
    page.goto(str(client.base_url))
    button(page, "Deny").click()
    expect(page.locator(".tool.error")).to_contain_text("refund")
    expect(page.get_by_label("Answer")).to_be_visible()
    button(page, "Cancel run").click()
    expect(page.locator("#ending")).to_have_text("Cancelled")
    page.get_by_label("Task").fill("Try order 8")
    button(page, "Send").click()
    expect(page.get_by_role("log")).to_contain_text("Try order 8")
    expect(page.locator("#status")).to_have_text("waiting")
    button(page, "Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("#welcome")).to_be_visible()
    assert client.get("/conversations/t").status_code == 404


@pytest.mark.parametrize("fragment", ["", "#token=sesame"])
def test_tokens_stream_in_behind_a_token_that_no_url_carries(page, fragment):
    with hosting(create_app(TEAMS, store="runs.db", token="sesame")) as client:
        client.headers["Authorization"] = "Bearer sesame"
        client.start("t", "teller")
        page.goto(f"{client.base_url}/{fragment}")
        if not fragment:
            page.get_by_label("Token").fill("sesame")
            page.keyboard.press("Enter")
        expect(page.locator(".draft .text")).to_have_text("Once upon")
        assert "sesame" not in page.url
        Path("story").touch()
        expect(page.locator(".draft .text")).to_have_text("Once upon a time")
        Path("ending").touch()
        expect(page.locator("#status")).to_have_text("idle")
        expect(page.locator("article .text")).to_have_text([TASK, "Once upon a time"])
        page.close()


def test_text_stays_text_beside_markdown_and_images(page, client):
    markup = "<img src=x onerror=console.log(1)><script>console.log(2)</script>"
    text = f"**bold** {markup} [link](javascript:console.log(3))\n\n|a|\n|-:|\n|b|"
    PIL.Image.new("RGB", (12, 8)).save(png := io.BytesIO(), "PNG")
    task = MultiModalMessage(source="<i>me</i>", content=[markup, Image(png.getvalue())])
    agent = AssistantAgent("writer", RuleModel(lambda _: text))
    record("<i>id</i> #1?", RoundRobinGroupChat([agent], max_turns=1), task)
    page.goto(str(client.base_url))
    expect(page.locator(".text strong")).to_have_text("bold")
    expect(page.locator(".text td")).to_have_css("text-align", "right")
    expect(page.locator(".text")).to_contain_text([markup, markup])
    expect(page.locator("#title")).to_have_text("<i>id</i> #1?")
    expect(page.locator("article img")).to_have_js_property("naturalWidth", 12)
    assert page.locator("body i, body script, .text a, .text img").count() == 0


def test_a_long_conversation_is_shown_a_window_at_a_time(page, client):
    agents = [AssistantAgent(name, RuleModel(lambda _: "Yes.")) for name in ("ping", "pong")]
    record("long", RoundRobinGroupChat(agents, max_turns=300), "Agree.")
    page.goto(str(client.base_url))
    expect(page.locator("#position")).to_have_text("300 of 300")
    expect(page.locator("article").last).to_be_in_viewport()
    page.get_by_role("slider").fill("151")
    expect(page.locator("#actors")).to_contain_text("152 in the thread")
    expect(page.locator("article").last).to_have_attribute("data-turn", "151")
    expect(page.locator("article")).to_have_count(40)
    button(page, "Show earlier messages").click()
    expect(page.locator("article").first).to_have_attribute("data-turn", "72")
    early, late = (len(client.get(f"/conversations/long/actors?turn={turn}").content) for turn in (20, 300))
    assert late < early * 1.1
