"""What holds for every protocol."""

import sys
from pathlib import Path

import pytest

from greenroom.service import create_app
from support.served import read, until
from support.till import parrot, serving


def call(protocol, team, id, text="Hi"):
    """A request that streams, as the arguments of `post`."""
    if protocol == "ag-ui":
        body = {"threadId": id, "runId": "r", "messages": [{"id": "m", "role": "user", "content": text}]}
        return {"url": f"/ag-ui/{team}", "json": body}
    if protocol == "a2a":
        message = {"messageId": "m", "contextId": id, "role": "ROLE_USER", "parts": [{"text": text}]}
        body = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}}
        return {"url": f"/a2a/{team}", "json": body, "headers": {"A2A-Version": "1.0"}}
    body = {"model": team, "stream": True, "messages": [{"role": "user", "content": text}]}
    return {"url": "/v1/chat/completions", "json": body, "headers": {"X-Conversation-Id": id}}


@pytest.mark.parametrize("protocol", ["ag-ui", "a2a", "openai"])
def test_the_token_and_the_limits_apply(protocol):
    with serving(protocol, {"runs": 1, "readers": 1, "body_bytes": 1000}, token="key") as (client, _):
        assert client.post(**call(protocol, "parrot", "a")).status_code == 401
        client.headers["Authorization"] = "Bearer key"
        assert client.post(**call(protocol, "nobody", "a")).status_code == 404
        assert client.post(**call(protocol, "parrot", "a", "x" * 1000)).status_code == 413
        with client.stream("POST", **call(protocol, "teller", "story")):
            until(lambda: read("story.calls"))
            refused = client.post(**call(protocol, "parrot", "a"))
            assert refused.status_code == 429 and "event streams" in refused.text
        until(lambda: "limit of 1 runs" in client.post(**call(protocol, "parrot", "a")).text)
        assert client.get("/conversations/a").status_code == 404
        Path("story").touch()
        Path("ending").touch()
        assert client.settled("story")["turns"] == 1  # though its client has gone


def test_a_wrong_choice_of_protocols_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="Choose from ag-ui, a2a, openai"):
        create_app({"parrot": parrot}, store="runs.db", protocols=["agui"])
    with pytest.raises(ValueError, match="needs a team"):
        create_app(store="runs.db", protocols=["a2a"])
    monkeypatch.delitem(sys.modules, "greenroom.service.protocols._ag_ui", raising=False)
    monkeypatch.setitem(sys.modules, "ag_ui", None)
    with pytest.raises(ImportError, match="'ag-ui' extra"):
        create_app({"parrot": parrot}, store="runs.db", protocols=["ag-ui"])
