"""Approving, denying and cancelling, in Chromium. `paid()` is the ledger."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from greenroom.service import ANY_OWNER
from greenroom.state import open_store
from support.browser import LONG_ORDER, button, in_thread, paid, serving, visit
from support.served import Client, Server

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def client():
    with serving() as client:
        yield client


def card(page, cents):
    return page.locator(".ask", has=page.locator(".question", has_text=f'"cents": {cents}'))


def middle_of(control):
    expect(control).to_be_enabled()
    box = control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def ask_for(summary, cents):
    return next(ask for ask in summary["waiting"] if ask["arguments"]["cents"] == cents)


def test_clicking_one_approve_again_and_again_pays_only_that_refund(page, client):
    client.finish("t", "payer")
    cards = visit(page, client, "c=t").locator(".ask")
    expect(cards).to_have_count(2)
    chosen, other = (cards.nth(at).locator(".question").inner_text() for at in (1, 0))
    spot, place = middle_of(button(cards.last, "Approve")), cards.first.bounding_box()
    page.mouse.dblclick(*spot)
    expect(cards.last.locator(".outcome")).to_have_text("Approved")
    page.mouse.click(*spot, click_count=2)
    page.mouse.click(*spot)
    assert cards.first.bounding_box() == place
    assert [ask["prompt"] for ask in client.summary("t")["waiting"]] == [other]
    button(cards.first, "Deny").click()
    expect(page.locator("#status")).to_have_text("idle")
    [(order, cents)] = map(str.split, paid())
    assert f'"order": {order}, "cents": {cents}' in chosen


def test_a_card_that_has_just_come_takes_no_click(page, client):
    client.finish("t", "payer")
    page.clock.install(time=0)
    page.clock.pause_at(60)
    approve = button(card(visit(page, client, "c=t"), 1000), "Approve")
    approve.click(force=True)
    page.clock.resume()
    button(card(page, 1000), "Deny").click()
    expect(card(page, 1000).locator(".outcome")).to_have_text("Denied")


def test_whoever_answers_second_is_told_the_outcome(page, client):
    summary = client.finish("t", "payer")
    spot = middle_of(button(card(visit(page, client, "c=t"), 2000), "Approve"))
    path = f"/conversations/t/answers/{ask_for(summary, 2000)['id']}"
    client.post(path, json={"answer": False, "by": "max", "reason": "Paid in May"})
    expect(card(page, 2000)).to_contain_text("Already settled. Denied by max: Paid in May")
    page.mouse.click(*spot)

    # Now the page has not heard yet when its click goes out.
    def overtake(route):
        if route.request.method == "POST":
            client.answer("t", ask_for(summary, 1000), False).raise_for_status()
        route.continue_()

    page.route("**/answers/*", overtake)
    button(card(page, 1000), "Approve").click()
    expect(page.locator("#toast")).to_have_text("Your answer was not taken. Already settled. Denied")
    expect(page.locator("#status")).to_have_text("idle")
    assert paid() == []


def test_a_reason_and_edited_arguments_are_sent_and_shown(page, client):
    async def answers():
        async with open_store("runs.db") as store:
            return (await store.read("t")).answers

    client.finish("t", "payer")
    card(visit(page, client, "c=t"), 1000).get_by_label("Reason").fill("Out of warranty")
    page.get_by_label("Your name").fill("Ann")
    button(card(page, 1000), "Deny").click()
    button(card(page, 2000), "Edit…").click()
    arguments = page.get_by_label("Arguments")
    text = arguments.input_value()
    arguments.fill(text.replace("2000", '"half"'))
    button(page, "Approve as edited").click()
    expect(page.locator(".problem")).to_contain_text("do not fit the tool: cents")
    arguments.fill(text.replace("2000", "901"))
    button(page, "Approve as edited").click()
    expect(page.locator(".ask .problem")).to_have_text(
        "The tool refused the edited arguments: cents: no odd cents"
    )
    expect(card(page, 2000)).to_have_count(1)
    [refused] = (each for each in in_thread(answers) if each.answer.arguments)
    assert client.get(f"/conversations/t/answers/{refused.ask.id}").json()["fate"] == "refused"
    button(card(page, 2000), "Edit…").click()
    arguments.fill(text.replace("2000", "900"))
    button(page, "Approve as edited").click()
    expect(page.locator("#status")).to_have_text("idle")
    assert paid() == [f"{LONG_ORDER} 900"]
    expect(page.locator(".tool.call .fate")).to_have_text(["denied", "ran"])
    expect(page.locator(".tool.call code").last).to_have_text(f'{{"order":{LONG_ORDER},"cents":900}}')
    asked = f'{{"order": {LONG_ORDER}, "cents": 2000}}'
    expect(page.locator(".approval-note")).to_have_text(
        ["Denied by Ann: Out of warranty", f"Approved by Ann. Edited: the model had asked for {asked}"]
    )
    expect(page.locator(".tool:not(.call) em")).to_have_text(["denied", "result"])


def test_a_cancel_says_what_was_paid_and_the_transcript_marks_each_call(page, client):
    client.finish("t", "payer", "One is small")
    button(visit(page, client, "c=t"), "Cancel run").click()
    expect(page.get_by_role("dialog")).to_contain_text("will not be undone")
    expect(page.locator("dialog li")).to_have_text(['ran refund({"order": 1, "cents": 50})'])
    assert client.summary("t")["status"] == "waiting"
    button(page, "Cancel the run").click()
    expect(page.locator(".notice")).to_contain_text("Turn 1 was given up. What it had done was not undone.")
    expect(page.locator(".tool.call .fate")).to_have_text(["ran", "did not run"])
    expect(page.locator(".outcome")).to_contain_text("Withdrawn")
    assert paid() == ["1 50"]


def test_a_call_that_hangs_shows_the_wait_and_may_have_run_once_it_is_cancelled(page, client):
    Path("look_up").touch()
    client.start("t", "gated")
    expect(visit(page, client, "c=t").locator("#ending")).to_contain_text(" s for refund")
    page.get_by_label("Task").fill("And order 8")
    button(page, "Queue").click()
    expect(page.locator("#queue")).to_contain_text("And order 8")
    button(page, "Cancel run").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 queued task will then start")
    button(page, "Cancel the run").click()
    expect(page.locator(".notice li", has_text="refund(")).to_contain_text("may have run")
    expect(page.get_by_role("log")).to_contain_text("And order 8")
    expect(page.locator("#queue")).to_be_empty()


def test_an_open_page_outlives_a_kill_of_the_server_and_pays_once(page):
    with Server("support.browser:payer") as first:
        first.client.finish("t", "payer")
        button(card(visit(page, first.client, "c=t"), 1000), "Approve").click()
        expect(card(page, 1000).locator(".outcome")).to_have_text("Approved")
        card(page, 2000).get_by_label("Reason").fill("Checked")
    expect(page.locator("#status")).to_have_text("reconnecting")
    expect(page.locator("#offline")).to_be_visible()
    button(card(page, 2000), "Approve").click()
    expect(page.locator("#toast")).to_contain_text("The server did not reply.")
    with Server("support.browser:payer", port=first.client.base_url.port):
        expect(page.locator("#status")).to_have_text("waiting")
        expect(page.locator("#offline")).to_be_hidden()
        button(card(page, 2000), "Approve").click()
        expect(page.locator("#status")).to_have_text("idle")
        expect(page.locator(".approval-note")).to_have_text(["Approved", "Approved: Checked"])
        expect(page.locator(".tool.call .fate")).to_have_text(["ran", "ran"])
        page.close()
    assert sorted(paid()) == ["1 1000", f"{LONG_ORDER} 2000"]


def test_a_tenant_starts_with_the_offered_id_and_approves_only_its_own(page):
    def tenant(request):
        return request.headers.get("x-tenant", ANY_OWNER)

    with (
        serving(owner=tenant, user=lambda _: "max") as operator,
        Client(operator.base_url, headers={"x-tenant": "globex"}) as globex,
    ):
        globex.finish("theirs", "payer")
        page.set_extra_http_headers({"x-tenant": "acme"})
        expect(visit(page, operator, "c=theirs").locator("#facts")).to_contain_text("no conversation")
        button(page, "New").click()
        page.get_by_role("dialog").get_by_label("Team").select_option("payer")
        page.get_by_role("dialog").get_by_label("Task").fill("One is small")
        button(page, "Start").click()
        page.get_by_role("link", name="Inbox 1").click()
        expect(page.locator("#inbox .ask small")).to_have_text(["acme"])
        button(page.locator("#inbox"), "Approve").click()
        page.locator("#inbox .ask a").click()
        expect(page.locator(".approval-note")).to_have_text("Approved by max")
        expect(page.locator("#list li")).to_have_count(1)
        expect(page.get_by_role("link", name="Actors")).to_be_hidden()
        assert len(globex.summary("theirs")["waiting"]) == 2
        page.close()


def test_the_inbox_reaches_past_its_first_page(page, client):
    for id in "old", "new":
        client.finish(id, "payer", "One is small")
    page.route("**/asks?*", lambda route: route.continue_(url=f"{route.request.url}&limit=1"))
    links = visit(page, client, "inbox").locator("#inbox .ask a")
    expect(links).to_have_text(["new"])
    expect(page.locator("#ask-count")).to_have_text("1+")
    button(page, "Load more").click()
    expect(links).to_have_text(["new", "old"])
    expect(button(page, "Load more")).to_be_hidden()


def test_seven_tabs_load_and_the_first_still_approves(page, client):
    tabs = [page, *(page.context.new_page() for _ in range(6))]
    for number, tab in enumerate(tabs):
        client.finish(f"t{number}", "payer", "One is small")
        expect(card(visit(tab, client, f"c=t{number}"), 2000)).to_be_visible()
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("idle")
    assert paid().count(f"{LONG_ORDER} 2000") == 1
    client.post("/conversations/t3/cancel")
    expect(tabs[3].locator("#status")).to_have_text("idle")


@pytest.mark.parametrize("width", [1024, 375])
def test_the_inbox_and_a_conversation_fit_a_small_screen(page, client, width):
    def fits(*controls):
        for control in controls:
            expect(control).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == width

    for id in "old", "new":
        client.finish(id, "payer", "One is small")
    page.set_viewport_size({"width": width, "height": 700})
    visit(page, client).get_by_role("link", name="Inbox 2").click()
    cards = page.locator("#inbox .ask")
    expect(cards.get_by_role("link")).to_have_text(["new", "old"])
    fits(button(cards.first, "Approve"))
    button(cards.first, "Approve").click()
    expect(cards.first.locator(".outcome")).to_have_text("Approved")
    assert (client.settled("new")["status"], client.summary("old")["status"]) == ("idle", "waiting")
    cards.get_by_role("link", name="old").click()
    fits(
        *(button(page.locator("#conversation"), name) for name in ("Approve", "Cancel run", "Queue", "Team"))
    )
    button(page, "Team").click()
    fits(page.locator("#flow"))


def test_a_replay_of_a_waiting_conversation_checks_its_open_turn(page, client):
    client.finish("t", "payer")
    button(visit(page, client, "c=t"), "Replay").click()
    expect(page.locator("#verdict.same")).to_contain_text("0 turns and the open one")
    Path("system").write_text("Pay nothing.")
    button(page, "Replay").click()
    expect(page.locator("#verdict ins").last).to_have_text("+Pay nothing.")
    expect(page.locator("#verdict mark")).to_have_text(["what is owed", "nothing"])
    expect(card(page, 1000)).to_be_visible()


def test_the_prompt_is_the_recorded_one_and_a_rerun_pays_nothing(page, client):
    [ask] = client.finish("t", "payer", "One is small")["waiting"]
    client.answer("t", ask, True)
    client.settled("t")
    Path("system").write_text("Pay nothing.")
    button(visit(page, client, "c=t"), "2 prompts").click()
    expect(page.locator(".prompt > pre")).to_contain_text(["Pay what is owed.", "One is small", "refund"])
    page.get_by_label("Model call").select_option(index=1)
    expect(page.locator(".prompt > pre")).to_contain_text(["refunded 50", "Finished."])
    button(page, "Close").click()

    button(page.locator("article").first, "Edit and rerun").press("Enter")
    page.get_by_label("What user says").fill("Both are large")
    button(page, "Rerun").click()
    expect(page.locator(".pairs td")).to_contain_text(
        ["One is small", "Both are large", '"cents": 50', '"cents": 1000']
    )
    expect(page.locator("dialog form > pre")).to_contain_text('-> refund({"order": 1, "cents": 1000})')
    assert len(paid()) == 2
