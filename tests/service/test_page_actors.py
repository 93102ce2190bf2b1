"""Durable actors on the page, in Chromium, and who may reach them."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from playwright.sync_api import expect

from greenroom import Actor, LocalRuntime, handler, open_store, step, wait_for
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.service import ANY_OWNER, create_app
from support.browser import button, in_thread, paid, serving, visit
from support.flaky_claims import claims
from support.programs import child_environment
from support.served import PATIENCE, SECRET, Client, Server, hosting, until

pytestmark = pytest.mark.timeout(300)


@contextmanager
def worker(store):
    command = [sys.executable, "-m", "greenroom", "worker", "--actors", "support.flaky_claims:register"]
    with subprocess.Popen(
        [*command, "--store", store], env=child_environment(), stderr=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def confirm(page, verb, opener=None):
    button(page.locator("#durable"), opener or verb).click()
    button(page.get_by_role("dialog"), verb).click()


def test_on_postgres_with_two_workers_a_stuck_claim_is_found_explained_and_set_going(page, postgres):
    store = postgres.new_database()

    async def submit():
        async with open_store(store) as opened, LocalRuntime(store=opened) as runtime:
            for key, customer in ("c-1", "ann"), ("c-2", "bob"):
                await claims.Claim.ref(runtime, key).submit.send(customer, "A pipe burst.", 5000)

    with worker(store) as one, worker(store) as other, ExitStack() as stack:
        assert [each.stderr.readline() for each in (one, other)] == [b"Working for actors\n"] * 2
        in_thread(submit)
        client = stack.enter_context(hosting(create_app(store=store, writable=True)))
        visit(page, client).get_by_label("Field customer").fill("ann")
        page.keyboard.press("Enter")
        expect(page.locator("#found tr:has(td)")).to_contain_text(['waits for the signal "document"'])
        page.get_by_role("link", name="claim/c-1").click()
        button(page, 'Send "document"').click()
        page.get_by_label("Value").fill("scan.pdf")
        button(page, "Send").click()

        page.get_by_role("link", name="Inbox 1").click()
        page.get_by_label("Your name").fill("Max")
        button(page.locator("#inbox"), "Approve").click()
        page.get_by_role("link", name="Actors 1 stuck").click()
        why = "submit failed at the step send with ClosedError: the archive is closed"
        expect(page.locator("#found tr:has(td)")).to_contain_text([why])
        page.get_by_role("link", name="claim/c-1").click()
        expect(page.locator("#standing .why")).to_contain_text(why)
        expect(page.locator("#history .aside")).to_contain_text(["Got scan.pdf", "Approved by Max"])
        expect(page.locator("#history > article > .tool > summary strong")).to_contain_text(
            ["clerk", "judge", "19 others", "send", "send"]
        )

        one.send_signal(signal.SIGTERM)
        assert one.wait(PATIENCE) == 0
        Path("open").touch()
        confirm(page, "Retry")
        expect(page.locator("#history")).to_contain_text("Replied paid 4450")
        expect(page.locator("#stuck-count")).to_be_empty()
        assert paid() == ["pay ann 4450", "file ann scan.pdf"]

        visit(page, client, "actors=claim/c-2")
        expect(page.locator("#standing .why")).to_contain_text("document")
        confirm(page, "Cancel")
        expect(page.locator("#standing")).to_contain_text("status: withdrawn")
        page.close()


@step
async def book(cents: int) -> None:
    if not Path("mended").exists():
        raise PermissionError(f"{SECRET} was refused")


def pay_out(cents: int) -> int:
    return cents


@dataclass
class Books:
    owner: str = ""
    cents: int = 0


class Account(Actor[Books]):
    indexed = ("owner",)

    @handler
    async def open(self, owner: str) -> None:
        self.state.owner = owner

    @handler
    async def deposit(self, cents: int) -> None:
        await book(cents)
        self.state.cents += cents

    @handler
    async def withdraw(self) -> None:
        tool = FunctionTool(pay_out, "Pay.", needs_approval=True)
        self.state.cents -= await tool.run_json({"cents": await wait_for("amount")}, CancellationToken())


async def accounts(runtime, owners):
    """Each has a dead letter."""
    await Account.register(runtime, "account")
    for number, owner in enumerate(owners):
        account = Account.ref(runtime, f"a{number:02}")
        await account.open.send(owner)
        await account.deposit.send(5)
    await runtime.advance_clock(0)


def count(client, status):
    return client.get("/actors/count", params={"status": status}).json()["count"]


def test_dead_letters_are_counted_paged_explained_and_retried_one_by_one_or_all(page):
    async def actors(runtime):
        await accounts(runtime, ["ann"] * 52 + ["bob"])
        await runtime.schedule(
            "rent", "Due", Account.ref(runtime, "a51").id, cron="0 9 1 1 *", timezone="Asia/Tokyo"
        )

    with serving({}, actors=actors) as client:
        expect(visit(page, client).locator("#matching strong")).to_have_text("53 actors")
        page.get_by_role("link", name="53 dead of the type account").click()
        page.get_by_role("link", name="Next page").click()
        page.get_by_role("link", name="account/a51").click()
        expect(page.locator("#standing .why")).to_contain_text(
            f"step book with PermissionError: {SECRET} was"
        )
        expect(page.locator("#durable td")).to_contain_text(["0 9 1 1 * in Asia/Tokyo"])

        # Someone else retries it, and it fails again, while the dialog is open.
        button(page, "Give up").click()
        [seen] = client.get("/actor?id=account/a51").json()["dead_letters"]
        client.post("/actor/retry", params={"id": "account/a51", "letter": seen["id"]}).raise_for_status()
        until(lambda: client.get("/actor?id=account/a51").json()["dead_letters"] not in ([], [seen]))
        button(page.get_by_role("dialog"), "Give up").click()
        expect(page.locator("dialog .problem")).to_contain_text("Nothing was done")
        page.keyboard.press("Escape")
        Path("mended").touch()
        confirm(page, "Retry")
        expect(page.locator(".state")).to_contain_text('"cents": 5')
        page.get_by_role("link", name="Back").click()
        expect(page.locator("#found td a")).to_have_text(["account/a50", "account/a52"])

        page.get_by_label("Field owner").fill("ann")
        page.keyboard.press("Enter")
        expect(page.locator("#matching strong")).to_have_text("51 actors")
        confirm(page, "Retry all")
        expect(page.locator("#toast")).to_have_text("Done for 51 actors.")
        expect(page.locator("#stuck-count")).to_have_text("1 stuck")

    with Server("runs.db", port=client.base_url.port) as viewer:
        assert viewer.client.post("/actor/retry?id=account/a52").status_code == 403
        visit(page, client, "actors=account/a52").reload()
        expect(page.locator("#standing")).to_contain_text("read-only viewer. To act on actors, start it with")
        expect(page.locator("#durable button")).to_have_count(0)
        page.close()


def test_a_tenant_sees_and_touches_only_its_own_actors():
    async def actors(runtime):
        await accounts(runtime, ["acme", "globex", ""])
        for number in range(3):
            await Account.ref(runtime, f"a{number:02}").withdraw.send()
        await runtime.advance_clock(0)

    def authorize(request, id, action):
        return action != "inspect_actor" or "x-tenant" not in request.headers

    def owner(request):
        return request.headers.get("x-tenant", ANY_OWNER) or None

    with ExitStack() as stack:
        operator = stack.enter_context(serving(owner=owner, authorize=authorize, actors=actors))
        acme, globex, nobody = (
            stack.enter_context(Client(operator.base_url, headers={"x-tenant": name}))
            for name in ("acme", "globex", "")
        )
        for query, ids in ("", ["account/a00"]), ("status=dead", ["account/a00"]), ("where=owner=globex", []):
            assert [each["id"] for each in acme.get(f"/actors?{query}").json()["actors"]] == ids
        assert [each.get("/actors/count").json()["count"] for each in (acme, operator)] == [1, 3]
        totals = acme.get("/actors/totals").json()["totals"]
        assert [(each["status"], each["actors"]) for each in totals] == [("dead", 1), ("waiting", 1)]
        assert [each.status_code for each in (nobody.get("/actors"), acme.get("/limits"))] == [403, 403]
        assert SECRET in operator.get("/actor?id=account/a00").text
        assert SECRET not in acme.get("/actor?id=account/a00").text + acme.get("/actors?status=dead").text

        # A signal for a wait that was seen ends that wait, and no later one.
        before = operator.get("/actors/count").json()["as_of"]
        [wait] = acme.get("/actor?id=account/a00").json()["waiting"]
        send = partial(
            acme.post, "/actor/signal?id=account/a00", json={"name": "amount", "value": 3, "ask": wait["id"]}
        )
        assert send().status_code == 202
        [mine] = until(lambda: acme.get("/actors/asks").json()["asks"])
        assert send().status_code == 409
        body = {"action": "signal", "name": "amount", "value": 4}
        assert globex.post("/actors/act?status=waiting", json=body).json()["done"] == 1
        [theirs] = until(lambda: globex.get("/actors/asks").json()["asks"])
        assert (mine["actor"], theirs["actor"], acme.get("/actors/asks").json()["asks"]) == (
            "account/a00",
            "account/a01",
            [mine],
        )
        late = operator.post("/actors/act?status=waiting", json={"action": "approve", "as_of": before})
        assert late.json() == {"done": 0, "skipped": 3, "next": None}

        for id in "account/a01", "account/a02":
            about = {"id": id, "ask": theirs["ask"]["id"]}
            replies = [acme.get(path, params=about) for path in ("/actor", "/actor/answer")]
            replies += [acme.post(f"/actor/{verb}", params=about) for verb in ("retry", "give-up", "cancel")]
            replies += [
                acme.post("/actor/answer", params=about, json={"answer": True}),
                acme.post("/actor/signal", params=about, json={"name": "amount"}),
                acme.delete("/actor", params=about),
            ]
            assert {each.json()["detail"] for each in replies} == {f"There is no actor {id!r}"}
        assert acme.post("/actors/act?status=dead", json={"action": "give_up"}).json()["done"] == 1
        assert count(operator, "dead") == 2
        assert acme.post("/actors/act?status=waiting", json={"action": "approve"}).json()["done"] == 1
        until(lambda: acme.get("/actor?id=account/a00").json()["state"]["cents"] == -3)
        assert globex.get("/actors/asks").json()["asks"] == [theirs]
        assert globex.post("/actors/act?status=waiting", json={"action": "cancel"}).json()["done"] == 1
        until(lambda: count(operator, "waiting") == 1)

        acme.post("/conversations/t/runs", json={"team": "echo", "task": "Hi", "labels": {"plan": "gold"}})
        acme.settled("t")
        found = [
            each.get("/conversations?where=plan=gold").json()["conversations"] for each in (acme, globex)
        ]
        assert [[each["labels"] for each in listed] for listed in found] == [[{"plan": "gold"}], []]
        assert globex.delete("/conversations?owner=acme").status_code == 403
        assert acme.delete("/conversations?owner=acme").json() == {"deleted": ["t", "account/a00"]}
        assert [each["id"] for each in operator.get("/actors").json()["actors"]] == [
            "account/a01",
            "account/a02",
        ]
