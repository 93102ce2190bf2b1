"""Photographs the service's page for the README, with a scripted team.

python docs/tools/picture.py docs/images/service.png

It needs Chromium on PATH, and looks best with the font Inter.
"""

import json
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx2
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import sync_playwright

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.agents.models import CreateResult, FunctionCall, ReplayChatCompletionClient, RequestUsage
from greenroom.agents.tools import FunctionTool
from greenroom.service import create_app
from greenroom.teams import RoundRobinGroupChat, SelectorGroupChat

TASK = "I was charged twice for my kettle, order 4821. Can you sort it out?"
FINDING = """The checkout was retried after a timeout, and **both charges settled**:

| Charge | Time | Amount | State |
|---|---|--:|---|
| `ch_81f` | 09:14:02 | €64.00 | settled |
| `ch_82a` | 09:14:09 | €64.00 | settled, duplicate |"""
ORDER = ["triage", "researcher", "triage", "billing"]
TICKETS = {"ticket-4790": "returns", "ticket-4802": "returns", "ticket-4809": "support"}
TICKETS |= {"ticket-4817": "returns", "ticket-4821": "support"}


def model(*replies: str | tuple[str, dict[str, Any]]) -> ReplayChatCompletionClient:
    """Each reply is a text, or a tool and its arguments."""
    results = []
    for reply in replies:
        content = reply if isinstance(reply, str) else [FunctionCall("1", json.dumps(reply[1]), reply[0])]
        written = len(str(reply)) // 3
        usage = RequestUsage(200 + 2 * written, written, cost_usd=(600 + 21 * written) / 1e6)
        results.append(CreateResult(finish_reason="stop", content=content, usage=usage, cached=False))
    info = ReplayChatCompletionClient([]).model_info
    return ReplayChatCompletionClient(results, {**info, "function_calling": True})


def list_charges(order: int) -> list[dict[str, Any]]:
    return [{"id": "ch_81f", "cents": 6400}, {"id": "ch_82a", "cents": 6400}]


def refund(charge: str, cents: int) -> str:
    return f"Refunded {cents} cents of {charge}."


def next_speaker(thread: Sequence[AnyMessage]) -> str:
    return ORDER[sum(isinstance(each, BaseChatMessage) for each in thread) - 1]


def support() -> SelectorGroupChat:
    triage = model(
        "This looks like a double charge. Researcher, please check the payments on order **4821**.",
        "Confirmed. Billing, refund the duplicate and keep the first charge.",
    )
    researcher = model(("list_charges", {"order": 4821}), FINDING)
    billing = model(("refund", {"charge": "ch_82a", "cents": 6400}))
    members = [
        AssistantAgent("triage", triage),
        AssistantAgent("researcher", researcher, tools=[list_charges], max_tool_iterations=2),
        AssistantAgent("billing", billing, tools=[FunctionTool(refund, "Pay back.", needs_approval=True)]),
    ]
    return SelectorGroupChat(members, model(), selector_func=next_speaker, max_turns=len(ORDER))


def returns() -> RoundRobinGroupChat:
    return RoundRobinGroupChat([AssistantAgent("clerk", model("A label is on its way."))], max_turns=1)


@contextmanager
def serving(app: FastAPI) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def photograph(url: str, file: str) -> None:
    with httpx2.Client(base_url=f"{url}/conversations", timeout=60, trust_env=False) as client:
        for id, team in TICKETS.items():
            client.post(f"/{id}/runs", json={"team": team, "task": TASK}).raise_for_status()
            client.get(f"/{id}/events?follow=false")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900}, locale="en-GB")
        page.goto(f"{url}/#c=ticket-4821")
        page.locator(".manager summary").click()
        for ready in ".text table", "#flow .next", ".ask .primary[aria-disabled=false]":
            page.locator(ready).wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        teams = {"support": support, "returns": returns}
        with serving(create_app(teams, store=f"{folder}/runs.db")) as address:
            photograph(address, sys.argv[1])
