"""The page, in Chromium."""

import io
import json
import re
from itertools import pairwise
from pathlib import Path

import PIL.Image
import pytest
from playwright.sync_api import expect

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import MultiModalMessage, TextMessage
from greenroom.agents.models import CreateResult, Image, ReplayChatCompletionClient, RequestUsage
from greenroom.service import create_app
from greenroom.state import TeamParts, open_store
from greenroom.teams import RoundRobinGroupChat, Swarm
from support.browser import boxes, button, in_thread, record, serving, speaker, visit
from support.desk import RuleModel
from support.served import SECRET, TASK, TEAMS, Server, hosting

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def client():
    with serving() as client:
        yield client


def test_run_approve_answer_slide_fork_and_replay_by_keyboard(page, client):
    page.goto(str(client.base_url))
    button(page, "New").press("Enter")
    page.get_by_role("dialog").get_by_label("Team").select_option("careful")
    page.get_by_role("dialog").get_by_label("Id").fill("t")
    page.get_by_role("dialog").get_by_label("Task").fill(TASK)
    page.keyboard.press("Enter")
    expect(page.locator(".ask")).to_contain_text('refund({"order": 7, "cents": 1250})')
    button(page, "Approve").press("Enter")
    page.get_by_label("Answer").press("Enter")
    expect(page.get_by_label("Answer")).to_have_js_property("validationMessage", "Type an answer first.")
    page.get_by_label("Answer").fill("Thank *you*")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("idle")
    expect(page.get_by_role("log")).to_contain_text("refunded 1250")
    expect(page.get_by_role("log")).to_contain_text("Thank *you*")
    expect(page.locator("article").last).to_contain_text("CLOSED")
    expect(page.locator("#flow")).to_have_accessible_name(
        "clerk to customer, 1 time; customer to auditor, 1 time"
    )

    for _ in range(2):
        page.get_by_role("slider").press("ArrowLeft")
    expect(page.locator("article").last).to_contain_text("Clerk's report")
    expect(page.locator("#next")).to_have_text("customer")
    clerk = page.locator(".actor", has_text="clerk").first
    expect(clerk).to_contain_text("6 in context")
    clerk.locator("summary").press("Enter")
    button(clerk, "Open in full").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(TASK)  # which the last five messages do not reach
    page.keyboard.press("Escape")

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
    expect(page.locator(".tool.denied")).to_contain_text("refund")
    expect(page.get_by_label("Answer")).to_be_visible()
    button(page, "Cancel run").click()
    button(page, "Cancel the run").click()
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
        expect(page.locator("#ending")).to_have_text(re.compile(r"Waiting \d+ s for teller"))
        Path("story").touch()
        expect(page.locator(".draft .text")).to_have_text("Once upon a time")
        Path("ending").touch()
        expect(page.locator("#status")).to_have_text("idle")
        expect(page.locator("article .text")).to_have_text([TASK, "Once upon a time"])
        button(page, "Sign out").click()
        expect(page.get_by_role("dialog")).to_contain_text("This server needs its token.")
        expect(page.locator("article")).to_have_count(0)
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
    articles = page.locator("article")
    expect(page.locator("#position")).to_have_text("of 300")
    expect(articles.last).to_be_in_viewport()
    page.get_by_label("Turn number").fill("251")
    page.keyboard.press("Enter")
    expect(page.locator("#actors")).to_contain_text("252 in the thread")
    page.reload()
    expect(page.get_by_label("Turn number")).to_have_value("251")
    expect(articles.last).to_have_attribute("data-turn", "251")
    for top, more, edge, turn in (0, "earlier", articles.first, "0"), (10**6, "later", articles.last, "251"):
        while page.locator(f"#{more}").is_visible():
            before = edge.get_attribute("data-turn")
            page.locator("#scroller").evaluate("(scroller, top) => scroller.scrollTo(0, top)", top)
            expect(edge).not_to_have_attribute("data-turn", before)
        expect(edge).to_have_attribute("data-turn", turn)
        assert articles.count() <= 100
    page.get_by_role("link", name="Turn 250", exact=True).click()
    expect(articles.last).to_have_attribute("data-turn", "250")
    early, late = (len(client.get(f"/conversations/long/actors?turn={turn}").content) for turn in (20, 300))
    assert late < early * 1.1


def test_a_filter_searches_the_whole_store_newest_first(page, client):
    for id in "z-older", "y-newer":
        client.finish(id, "careful")
    client.finish("seed", "echo")

    async def fill():
        async with open_store("runs.db") as store:
            for number in range(250):
                await store.fork("seed", to=f"idle-{number}")

    in_thread(fill)
    ids = visit(page, client).locator("#list strong")
    expect(ids).to_have_count(100)
    page.get_by_label("Status").select_option("waiting")
    expect(ids).to_have_text(["y-newer", "z-older"])
    page.get_by_label("Status").select_option("")
    for typed, found in ("SEE", ["seed"]), ("waiting", ["y-newer", "z-older"]):
        page.get_by_label("Find an id").fill(typed)
        expect(ids).to_have_text(found)
    button(visit(page, client, "c=seed"), "Labels").click()
    page.get_by_label("name=value").fill("plan=gold\nshop = Ann's, Leeds")
    button(page, "Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()  # nothing behind it takes text until then
    page.get_by_label("Find an id").fill("shop=Ann's, Leeds, plan=gold")
    expect(ids).to_have_text(["seed"])


def test_new_offers_a_tenant_an_id_of_its_own_and_refuses_one_that_exists(page):
    with serving(authorize=lambda _, id: id.startswith("acme/"), new_id=lambda _: "acme/2") as client:
        client.finish("acme%2F1", "echo")
        button(visit(page, client), "New").click()
        form = page.get_by_role("dialog")
        form.get_by_label("Team").select_option("echo")
        form.get_by_label("Task").fill("Hello")
        offered = form.get_by_label("Id").input_value()
        for id, problem in ("acme/1", "already"), ("globex/1", "not yours"):
            form.get_by_label("Id").fill(id)
            button(page, "Start").click()
            expect(page.locator(".problem")).to_contain_text(problem)
        form.get_by_label("Id").fill(offered)
        button(page, "Start").click()
        expect(page.locator("article .text")).to_have_text(["Hello", "Hello"])
        assert client.summary("acme%2F1")["messages"] == 2
        expect(page.get_by_role("link", name="Actors")).to_be_hidden()
        page.close()


def test_a_graph_shows_its_own_edges_its_inner_team_and_who_is_ready(page, client):
    client.finish("t", "graph")
    visit(page, client, "c=t&turn=1")
    expect(page.locator("#next .chip")).to_have_text(["left", "right", "review", "review/critic"])
    expect(page.locator("#flow")).to_have_accessible_name(
        "plan to left; plan to right; plan to review; left to merge; right to merge; review to merge"
    )
    frame, inner, outer = boxes(page, "#flow rect, g[data-path='review/judge'], g[data-path=merge]")
    assert frame["top"] < inner["top"] < frame["bottom"] < outer["top"]


def test_twelve_long_names_neither_overlap_nor_look_alike(page, client):
    agents = [speaker(f"senior_regional_compliance_reviewer_{number}") for number in range(12)]
    record("t", RoundRobinGroupChat(agents, max_turns=12), "Go")
    names = visit(page, client, "c=t").locator("#flow .name")
    expect(names).to_have_count(12)
    frame, *labels = boxes(page, "#flow, #flow .name")
    assert all(above["bottom"] <= below["top"] for above, below in pairwise(labels))
    assert max(label["right"] for label in labels) <= frame["right"]
    assert len(set(names.all_text_contents())) == 12


def test_the_slider_shows_the_thread_as_the_state_had_it(page, client):
    tasks = [TextMessage(source="customer", content=text) for text in ("One", "Two", "Three", "Four")]
    record("t", RoundRobinGroupChat([speaker("a", "Yes")], max_turns=1), *tasks[:2], None, *tasks[2:])
    texts = visit(page, client, "c=t").locator("article .text")
    expect(page.locator(".notice")).to_contain_text("reset")
    threads = {1: ["One", "Yes"], 3: ["Three", "Yes"], 2: ["One", "Yes", "Two", "Yes"], 0: ["One"]}
    for turn, thread in threads.items():
        page.get_by_role("slider").fill(str(turn))
        expect(texts).to_have_text(thread)
        expect(page.locator("#actors")).to_contain_text(f"{len(thread)} in the thread")

    client.finish("c", "payer")
    client.post("/conversations/c/cancel")
    for ask in client.finish("c", None, "Again")["waiting"]:
        client.answer("c", ask, False)
    client.settled("c")
    client.finish("c", None, "Once more")
    visit(page, client, "c=c&turn=1")
    expect(page.locator("#actors")).to_contain_text("5 in the thread")
    expect(page.locator("article")).to_have_count(5)


def test_a_saved_state_with_sorted_keys_has_its_own_next_speaker_and_no_made_up_times(page):
    async def save():
        team = RoundRobinGroupChat([speaker("zoe"), speaker("mia"), speaker("abe")], max_turns=2)
        await team.run(task="Go")
        return await team.save_state()

    text = re.sub(r'"created_at": "[^"]+", ', "", json.dumps(in_thread(save), sort_keys=True))
    Path("team.json").write_text(text)
    with Server("team.json") as viewer:
        visit(page, viewer.client, "c=state")
        expect(page.locator("#next")).to_have_text("abe")
        expect(page.locator("article")).to_have_count(3)
        expect(page.locator("time")).to_have_count(0)
        page.close()


def test_a_saved_swarm_with_a_pending_handoff_names_whom_a_load_picks(page):
    def swarm():
        door = AssistantAgent("door", RuleModel(lambda _: [("transfer_to_desk", {})]), handoffs=["desk"])
        return Swarm([door, speaker("desk")], max_turns=1)

    async def save_as_autogen_does():
        await (team := swarm()).run(task="Hello")
        state = await team.save_state()
        TeamParts.split(state).manager["current_speaker"] = "door"
        Path("team.json").write_text(json.dumps(state))
        await (loaded := swarm()).load_state(state)
        return (await loaded.run()).messages[0].source

    assert in_thread(save_as_autogen_does) == "desk"
    assert '"current_speaker": "door"' in Path("team.json").read_text()
    with Server("team.json") as viewer:
        expect(visit(page, viewer.client, "c=state").locator("#next")).to_have_text("desk")
        page.close()


def test_a_persons_text_is_as_typed_and_any_message_opens_raw(page, client):
    text = "2*3*4 in __init__.py is **bold**\n\n[1]: https://example.com"
    client.finish("t", "echo", text)
    texts = visit(page, client, "c=t").locator("article .text")
    expect(texts.last.locator("strong")).to_have_text("bold")
    expect(texts.last).to_contain_text("2*3*4 in __init__.py")
    expect(texts.last).to_contain_text("[1]: https://example.com")
    assert texts.first.text_content() == text
    page.locator("article").last.hover()
    button(page.locator("article").last, "Raw").click()
    assert page.locator("dialog pre").first.text_content() == text


def test_a_draft_is_kept_and_a_task_sent_while_rewound_goes_to_a_fork(page, client):
    for id, task in ("a", "One"), ("a", "Two"), ("b", "Other"):
        client.finish(id, "echo", task)
    visit(page, client, "c=a").get_by_label("Task").fill("Instead")
    for id, draft in ("b", ""), ("a", "Instead"):
        page.locator(f"#list a[href='#c={id}']").click()
        expect(page.get_by_label("Task")).to_have_value(draft)
    page.get_by_role("link", name="Turn 1").click()
    expect(page.locator("article")).to_have_count(2)
    button(page, "Send").click()
    button(page, "Fork and send").click()
    expect(page.locator("article .text")).to_have_text(["One", "One", "Instead", "Instead"])
    assert client.summary("a")["turns"] == 2


def test_each_turn_shows_its_cost_and_the_conversation_their_sum(page, client):
    def priced(name, cost):
        usage = RequestUsage(7, 3, cost_usd=cost)
        reply = CreateResult(finish_reason="stop", content="Done.", usage=usage, cached=False)
        return AssistantAgent(name, ReplayChatCompletionClient([reply]))

    record("t", RoundRobinGroupChat([priced("a", 0.0125), priced("b", 1.5)], max_turns=2), "Go")
    expect(visit(page, client, "c=t").locator(".divider span")).to_have_text(["$0.0125", "$1.50"])
    expect(page.locator("#facts")).to_contain_text("14 tokens in, 6 out · $1.51")


def test_a_refused_key_has_a_plain_cause_and_a_retry(page, client):
    client.finish("t", "locked_out")
    expect(visit(page, client, "c=t").locator("#ending")).to_contain_text(
        "The model of oracle refused the key."
    )
    expect(page.locator("#list")).to_contain_text("refused the key")
    assert SECRET not in page.content()
    Path("mended").touch()
    button(page, "Retry").click()
    expect(page.locator("article").last).to_contain_text("Mended.")
