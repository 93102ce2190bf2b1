import json
import logging

import pytest

from greenroom.agents import LLMCallEvent, LLMStreamEndEvent, ToolCallEvent
from greenroom.runtime import EVENT_LOGGER_NAME
from support.desk import Desk


@pytest.mark.parametrize("stream", [False, True])
async def test_each_call_is_logged_once_with_its_usage(caplog, stream):
    with caplog.at_level(logging.INFO, EVENT_LOGGER_NAME):
        await Desk().team(stream=stream).run(task="Refund order 7")
    events = [record.msg for record in caplog.records]
    replies = [event for event in events if isinstance(event, LLMCallEvent | LLMStreamEndEvent)]
    assert [(event.prompt_tokens, event.completion_tokens) for event in replies] == [(7, 3)] * 4
    tools = [json.loads(str(event)) for event in events if isinstance(event, ToolCallEvent)]
    assert {tool["tool_name"]: tool["result"] for tool in tools}["refund"] == "refunded 1250"


async def test_the_root_loggers_level_does_not_log_prompts(caplog):
    with caplog.at_level(logging.INFO):
        await Desk().team().run(task="Refund order 7")
    assert "order 7" not in caplog.text
