"""In Chromium: an action reaches only what the person saw, and the page shows all that happened."""

import json
from pathlib import Path

import pytest
from fastapi import HTTPException
from playwright.sync_api import expect

from greenroom.agents import AssistantAgent, UserProxyAgent
from greenroom.agents.models import CreateResult, FunctionCall, ReplayChatCompletionClient, RequestUsage
from greenroom.agents.tools import FunctionTool
from greenroom.state import wait_for, workflow
from greenroom.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat
from support.browser import TEAMS, button, in_thread, serving, speaker, visit
from support.desk import RuleModel
from support.served import Server, gate, read, until

pytestmark = pytest.mark.timeout(300)

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


class Gated(RuleModel):
    """Replies once there is a file named like the last message."""

    async def create(self, messages, **options):
        try:
            await gate(messages[-1].content)
        finally:
            Path(f"{messages[-1].content}.left").touch()
        return await super().create(messages, **options)


def slow():
    return RoundRobinGroupChat([AssistantAgent("clerk", Gated(lambda _: "Done"))], max_turns=1)


def texts(client, id):
    return [each["content"] for each in client.messages(id)]


def lose_next_reply(page):
    page.route("**/runs", lambda route: (route.fetch(), route.abort()), times=1)


def test_a_late_cancel_a_second_retry_and_a_rewound_carry_on_reach_nothing_else(page):
    with serving(TEAMS | {"slow": slow}) as client:
        for task in "ABC":
            client.post("/conversations/t/runs", json={"team": "slow", "task": task, "if_busy": "queue"})
        queue = visit(page, client, "c=t").locator("#queue article")
        button(queue.filter(has=page.get_by_text("C", exact=True)), "Remove").click()
        expect(queue.locator(".text")).to_have_text(["B"])
        button(page, "Cancel run").click()
        expect(page.get_by_role("dialog")).to_contain_text("no call so far")
        Path("A").touch()
        expect(page.get_by_role("dialog")).to_contain_text("This run has ended meanwhile")
        button(page, "Cancel the run").click()
        expect(page.locator("dialog .problem")).to_contain_text("Nothing was done")
        page.keyboard.press("Escape")
        Path("B").touch()
        expect(page.locator("#status")).to_have_text("idle")
        assert texts(client, "t") == ["A", "Done", "B", "Done"]

        Path("Done").touch()
        for offered in "t-turn-1", "t-turn-1-2":
            visit(page, client, "c=t&turn=1")
            expect(page.locator("#title")).to_have_text("t")
            button(page, "Carry on").click()
            button(page, "Fork and carry on").click()
            expect(page.locator("#title")).to_have_text(offered)
        assert (texts(client, "t-turn-1"), client.summary("t")["turns"]) == (["A", "Done", "Done"], 2)

        visit(page, client).get_by_label("Find an id").fill("TURN-1-")
        page.keyboard.press("Enter")
        page.wait_for_url("**/#c=t-turn-1-2")
        expect(visit(page, client, "c=t").locator("#title")).to_have_text("t")
        button(page, "Delete").click()
        expect(page.locator("dialog li")).to_have_text(["t-turn-1", "t-turn-1-2"])
        page.get_by_label("Delete the forks too").check()
        button(page.get_by_role("dialog"), "Delete").click()
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(page.locator("#no-match")).to_be_visible()
        assert client.get("/conversations").json()["conversations"] == []

        def other_tab_is_first(route):
            client.post("/conversations/k/runs", json=route.request.post_data_json).raise_for_status()
            client.settled("k")
            route.continue_()

        for id in "k", "l", "m":
            client.finish(id, "locked_out")
        Path("mended").touch()
        page.route("**/runs", other_tab_is_first)
        button(visit(page, client, "c=k"), "Retry").click()
        expect(page.locator("#toast")).to_contain_text("Nothing was done")
        page.unroute("**/runs")
        page.get_by_label("Find an id").fill("failed")
        expect(page.locator("#list strong")).to_have_text(["m", "l"])
        button(page, "Retry all").click()
        button(page.get_by_role("dialog"), "Retry all").click()
        expect(page.locator("#toast")).to_have_text("Retried 2 of 2 conversations.")
        assert [client.settled(id)["turns"] for id in "klm"] == [1, 1, 1]
        page.close()


def test_a_task_whose_reply_is_lost_or_late_runs_once_and_apart_from_the_next(page):
    with serving() as client:
        button(visit(page, client), "New").click()
        form = page.get_by_role("dialog")
        form.get_by_label("Team").select_option("echo")
        for id, task, problem in (
            ("t", "  ", "Type a task"),
            (".", "One", "can't be an id"),
            ("t", "One", "did not"),
        ):
            if problem == "did not":
                lose_next_reply(page)
            form.get_by_label("Id").fill(id)
            form.get_by_label("Task").fill(task)
            button(form, "Start").click()
            expect(form.locator(".problem")).to_contain_text(problem)
        page.reload()
        button(page, "New").click()
        button(form, "Start").click()
        expect(form).to_have_count(0)

        box = page.get_by_role("textbox", name="Task")  # the form's may be there still, though hidden
        lose_next_reply(page)
        box.fill("Two")
        box.press("Enter")
        expect(page.locator("#toast")).to_contain_text("did not reply")
        page.reload()
        expect(box).to_have_value("Two")
        held = []
        page.route("**/runs", lambda route: held.append(route), times=1)
        for task in "Two", "Three":
            box.fill(task)
            box.press("Enter")
        box.fill("Fou")
        expect(page.locator("#unconfirmed span")).to_have_text(["Two", "Three"])
        held[0].continue_()
        expect(page.locator("#unconfirmed")).to_be_empty()
        expect(box).to_have_value("Fou")
        assert texts(client, "t") == ["One", "One", "Two", "Two", "Three", "Three"]
        page.close()


def test_another_token_shows_only_its_tenant_and_only_the_buttons_that_it_may_use(page):
    def tenant(request):
        if not (token := request.headers.get("authorization", "").removeprefix("Bearer ")):
            raise HTTPException(401, "Sign in")
        return token.removesuffix("-reader")

    def authorize(request, id, action):
        return action == "read" or not request.headers["authorization"].endswith("-reader")

    with serving(owner=tenant, authorize=authorize) as client:
        client.headers["Authorization"] = "Bearer acme"
        client.finish("t", "careful")
        expect(visit(page, client).get_by_label("Token")).to_be_visible()
        expect(button(visit(page, client, "token=acme&c=t"), "Approve")).to_be_visible()
        assert "acme" not in page.url
        page.get_by_label("Task").fill("A draft")
        expect(visit(page, client, "token=globex&c=t").locator("#facts")).to_contain_text("no conversation")
        expect(page.locator(".ask, article")).to_have_count(0)
        assert "A draft" not in page.evaluate("JSON.stringify(sessionStorage)")

        button(page, "Sign out").click()
        page.get_by_label("Token").fill("acme-reader ")
        page.keyboard.press("Enter")
        expect(page.locator(".ask")).to_contain_text("refund")
        expect(page.locator(":is(nav, #actions, .ask, #composer, #messages) button:visible")).to_contain_text(
            ["Raw"]
        )
        offered = page.locator(
            ":is(nav, #actions, .ask, #composer, #messages) button:visible"
        ).all_inner_texts()
        assert set(offered) == {"Sign out", "Raw"}
        page.close()


def test_the_inbox_has_what_people_are_asked_newest_first_however_many_wait_for_signals(page):
    @workflow
    async def parcel() -> str:
        return await wait_for("parcel")

    def patient():
        agent = AssistantAgent(
            "clerk", RuleModel(lambda _: [("parcel", {})]), tools=[FunctionTool(parcel, "Wait.")]
        )
        return RoundRobinGroupChat([agent], max_turns=1)

    def curious():
        return RoundRobinGroupChat(
            [speaker("clerk", "Which colour?"), UserProxyAgent("customer")], max_turns=2
        )

    with serving(TEAMS | {"patient": patient, "curious": curious}) as client:
        client.finish("old", "careful")
        for number in range(3):
            client.finish(f"w{number}", "patient")
        page.route("**/asks?*", lambda route: route.continue_(url=f"{route.request.url}&limit=2"))
        expect(visit(page, client, "inbox").locator("#ask-count")).to_have_text("1")
        client.finish("new", "curious")
        expect(page.locator("#inbox .ask a")).to_have_text(["new", "old"])
        expect(page.locator("#inbox .ask").first).to_contain_text("clerk: Which colour?")

        [wait] = client.summary("w0")["waiting"]
        button(visit(page, client, "c=w0"), "Send it…").click()
        page.get_by_label("Value").fill("At the door")
        button(page.get_by_role("dialog"), "Send").click()
        expect(page.get_by_role("log")).to_contain_text("At the door")
        assert client.post("/conversations/w0/signals/parcel", json={"ask": wait["id"]}).status_code == 409
        visit(page, client, "inbox")
    expect(page.locator("#offline")).to_be_visible()


def test_a_rerun_follows_an_edit_shows_its_progress_and_stops_with_its_dialog(page):
    def review():
        members = (
            speaker("critic", "APPROVE"),
            speaker("publish"),
            AssistantAgent("revise", Gated(lambda _: "Redone")),
        )
        builder = DiGraphBuilder()
        for member in members:
            builder.add_node(member)
        builder.add_edge("critic", "publish", condition="APPROVE").add_edge(
            "critic", "revise", condition="REVISE"
        )
        return GraphFlow(members, builder.build())

    def edit(at, who, text):
        button(page.locator("#messages article").nth(at), "Edit and rerun").press("Enter")
        page.get_by_label(f"What {who} says").fill(text)
        button(page, "Rerun").click()

    with serving({"review": review}) as client:
        client.finish("t", None, ["Look", {"image": PIXEL}])
        visit(page, client, "c=t")
        edit(1, "critic", "REVISE")
        expect(page.get_by_role("dialog")).to_contain_text("Turn 2: waiting for revise.")
        button(page, "Close").click()
        until(Path("REVISE.left").exists)

        Path("REVISE").touch()
        edit(1, "critic", "REVISE")
        expect(page.locator(".pairs td")).to_contain_text(["APPROVE", "REVISE", "publish", "Redone"])
        expect(page.locator("dialog form > pre")).to_contain_text("publish -> revise")
        button(page, "Close").click()
        assert read("REVISE.calls") == ".."

        edit(0, "user", "Look again\n" * 80)
        expect(page.locator(".pairs td").nth(1)).to_contain_text("Look again")
        expect(page.locator(".pairs img")).to_have_count(2)
        expect(page.get_by_role("heading", name="beside the original")).to_be_in_viewport()
        page.close()


def test_prompts_have_thoughts_and_images_and_a_cheap_turn_has_its_tokens_and_cost(page):
    def look() -> str:
        return "A dot"

    def thinker():
        call, usage = FunctionCall(id="1", name="look", arguments="{}"), RequestUsage(7, 3, cost_usd=0.000012)
        replies = [
            CreateResult(finish_reason="stop", content=content, usage=usage, cached=False, thought=thought)
            for content, thought in (([call], "Let me look."), ("It is a dot.", None))
        ]
        info = {"vision": True, "function_calling": True, "json_output": False, "family": "unknown"}
        model = ReplayChatCompletionClient(replies, model_info=info | {"structured_output": False})
        return RoundRobinGroupChat(
            [AssistantAgent("seer", model, tools=[look], max_tool_iterations=2)], max_turns=1
        )

    with serving({"thinker": thinker}) as client:
        client.finish("t", None, ["What is it?", {"image": PIXEL}])
        expect(visit(page, client, "c=t").locator(".usage:visible")).to_have_text(["7 → 3 tokens"] * 2)
        expect(page.locator(".divider span")).to_have_text("$0.000024")
        button(page, "2 prompts").click()
        page.get_by_label("Model call").select_option(index=1)
        expect(page.locator(".prompt > pre")).to_contain_text(
            ["What is it?", "Let me look.", "A dot", "It is a dot."]
        )
        expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 1)
        page.close()


def test_the_viewer_opens_a_nested_team_at_its_start_and_one_agent(page):
    async def save():
        inner = RoundRobinGroupChat([speaker("critic"), speaker("judge")], name="review", max_turns=2)
        for name, runner in (
            ("team", RoundRobinGroupChat([inner, speaker("writer")], max_turns=2)),
            ("agent", speaker("solo")),
        ):
            await runner.run(task="Go")
            Path(f"{name}.json").write_text(json.dumps(await runner.save_state()))

    in_thread(save)
    with Server("team.json") as viewer:
        expect(visit(page, viewer.client, "c=state&turn=0").locator("#next .chip")).to_have_text(
            ["review", "review/critic"]
        )
        button(page, "Latest").click()
        expect(page.locator("#flow")).to_have_accessible_name(
            "review/critic to review/judge, 1 time; review to writer, 1 time"
        )
    with Server("agent.json", port=viewer.client.base_url.port) as viewer:
        page.reload()
        expect(page.locator("article .text")).to_have_text(["Go", "Done."])
        expect(page.locator(".actor", has_text="solo")).to_contain_text("2 in context")
        page.close()
