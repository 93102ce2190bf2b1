"""Two owners use every protocol at once, with the same words and the same ids."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import anyio
import openai
from mcp import types

from greenroom.agents import AssistantAgent
from greenroom.agents.models import FunctionExecutionResultMessage
from greenroom.agents.tools import FunctionTool
from greenroom.state import open_store
from greenroom.teams import RoundRobinGroupChat
from support.desk import RuleModel
from support.served import PATIENCE, Client
from support.till import TENANTS, mcp_client, serving

OWNERS = "acme", "rival"
FIRST, SECOND = "My balance?", "What did you say?"


def bank(context):
    """Looks the owner's balance up, given a yes. Its next reply is all that it remembers."""

    def balance() -> str:
        return f"{context['account']} holds 7"

    def rule(messages):
        results = [
            each.content[0].content for each in messages if isinstance(each, FunctionExecutionResultMessage)
        ]
        return f"I said {results}" if results else [("balance", {})]

    tool = FunctionTool(balance, "Look it up.", needs_approval=True)
    return RoundRobinGroupChat([AssistantAgent("clerk", RuleModel(rule), tools=[tool])], max_turns=1)


# Each of these asks, approves, and asks again, and gives the last reply. `step` keeps the owners in step.


def by_openai(http, step, headers=lambda turn: {}):
    client, messages = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=http.token, http_client=http), []
    for turn, text in enumerate([FIRST, "yes", SECOND]):
        step()
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(
            model="bank", messages=messages, user="u", extra_headers=headers(turn)
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return messages[-1]["content"]


def by_openai_with_keys(http, step):
    return by_openai(http, step, lambda turn: {"Idempotency-Key": str(turn)})


def by_openai_with_a_name(http, step):
    return by_openai(http, step, lambda turn: {"X-Conversation-Id": "chat"})


def by_ag_ui(http, step):
    def run(messages, **more):
        step()
        reply = http.post(
            "/ag-ui/bank", json={"threadId": "thread", "runId": "r", "messages": messages, **more}
        )
        *_, snapshot, end = map(json.loads, re.findall("^data: (.*)", reply.raise_for_status().text, re.M))
        return snapshot["messages"], end["outcome"]

    messages, outcome = run([{"id": "m1", "role": "user", "content": FIRST}])
    yes = {"interruptId": outcome["interrupts"][0]["id"], "status": "resolved", "payload": {"approved": True}}
    messages, _ = run(messages, resume=[yes])
    return run([*messages, {"id": "m2", "role": "user", "content": SECOND}])[0][-1]["content"]


def by_a2a(http, step, context="context"):
    def call(method, **params):
        step()
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return http.post("/a2a/bank", json=body, headers={"A2A-Version": "1.0"}).json()["result"]

    def send(text, id, **ids):
        message = {"messageId": id, "role": "ROLE_USER", "parts": [{"text": text}], **ids}
        return call("SendMessage", message=message)["task"]

    first = send(FIRST, "m1", contextId=context)
    assert context in ("", first["contextId"])
    send("yes", "m2", taskId=first["id"], contextId=first["contextId"])
    second = send(SECOND, "m3", contextId=first["contextId"])
    assert second in call("ListTasks", includeArtifacts=True)["tasks"]
    assert call("ListTasks", contextId=first["contextId"])["totalSize"] == 2
    return call("GetTask", id=second["id"])["artifacts"][0]["parts"][0]["text"]


def by_a2a_with_no_context(http, step):
    return by_a2a(http, step, "")


def by_mcp(http, step, mode="auto"):
    async def approve(context, form):
        step()
        return types.ElicitResult(action="accept", content={"approved": True})

    async def talk():
        async with mcp_client(http.base_url, http.token, mode=mode, elicitation_callback=approve) as client:
            step()
            first = await client.call_tool("bank", {"task": FIRST})
            id = first.structured_content["conversation"]
            second = await client.call_tool("bank", {"task": SECOND, "conversation": id})
        http.seen += [first.model_dump_json(), second.model_dump_json()]
        return second.content[0].text

    return anyio.run(talk)


def by_mcp_in_a_session(http, step):
    return by_mcp(http, step, "legacy")


WAYS = [
    *(by_openai, by_openai_with_keys, by_openai_with_a_name),
    *(by_ag_ui, by_a2a, by_a2a_with_no_context, by_mcp, by_mcp_in_a_session),
]


class Visitor(Client):
    """An owner's client, which keeps all that it is sent."""

    def __init__(self, url, owner):
        self.token, self.seen = f"{owner}-manager", []
        hooks = {"response": [lambda reply: self.seen.append(f"{reply.headers} {reply.read()}")]}
        super().__init__(url, headers={"Authorization": f"Bearer {self.token}"}, event_hooks=hooks)


async def stored(owner):
    async with open_store("runs.db") as store:
        recordings = [await store.read(each.id) for each in await store.conversations(owner=owner)]
        return [f"{each.context} {each.transcript} {each.state_at()} {each.answers}" for each in recordings]


def test_neither_sees_or_stores_anything_of_the_other():
    def context(request):
        return {"account": f"account of {TENANTS['owner'](request)}"}

    protocols, barrier = ["openai", "ag-ui", "a2a", "mcp"], Barrier(2, timeout=PATIENCE)
    with serving(protocols, teams=[bank], context=context, **TENANTS) as (_, url):

        def visit(owner):
            with Visitor(url, owner) as http:
                try:
                    replies = [way(http, barrier.wait) for way in WAYS]
                except BaseException:
                    barrier.abort()
                    raise
                for each in http.get("/conversations").json()["conversations"]:
                    http.get(f"/conversations/{each['id']}/state").raise_for_status()
            return replies, http.seen

        with ThreadPoolExecutor() as pool:
            visits = list(pool.map(visit, OWNERS))
    for owner, other, (replies, seen) in zip(OWNERS, OWNERS[::-1], visits, strict=True):
        assert all(reply.startswith(f"I said ['account of {owner} holds 7']") for reply in replies), replies
        journals = anyio.run(stored, owner)
        assert len(journals) == len(WAYS) and all(f"account of {owner} holds" in each for each in journals)
        assert [text for text in seen + journals if other in text] == []
