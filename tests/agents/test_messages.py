from datetime import date

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from greenroom.agents import messages as m
from greenroom.agents.executors import CodeBlock, CodeResult
from greenroom.agents.memory import MemoryContent
from greenroom.agents.models import FunctionCall, Image
from support.chat import through_json
from support.model_calls import PIXEL, answered

IMAGE = Image.from_base64(PIXEL)
CALLS = [FunctionCall("1", "{}", "f")]
EXCHANGE = answered(CALLS)
MEMORIES = [MemoryContent(content=each, mime_type="x/y") for each in ("text", b"\xff\0", {"a": 1}, IMAGE)]


class Booking(BaseModel):
    day: date = Field(alias="Day")


BOOKING = Booking(Day=date(2030, 1, 2))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (m.TextMessage, {"content": "你好", "metadata": {"k": "v"}}),
        (m.StopMessage, {"content": "x"}),
        (m.MultiModalMessage, {"content": [PIXEL, IMAGE, "after"]}),
        (m.HandoffMessage, {"content": "x", "target": "b", "context": EXCHANGE}),
        (m.ToolCallSummaryMessage, {"content": "x", "tool_calls": CALLS, "results": EXCHANGE[1].content}),
        (m.ToolCallRequestEvent, {"content": CALLS}),
        (m.ToolCallExecutionEvent, {"content": EXCHANGE[1].content}),
        (m.MemoryQueryEvent, {"content": MEMORIES}),
        (m.ThoughtEvent, {"content": "x"}),
        (m.ModelClientStreamingChunkEvent, {"content": "x", "full_message_id": "1"}),
        (m.SelectSpeakerEvent, {"content": ["a"]}),
        (m.SelectorEvent, {"content": "a"}),
        (m.UserInputRequestedEvent, {"request_id": "1"}),
        (m.CodeGenerationEvent, {"retry_attempt": 0, "content": "x", "code_blocks": [CodeBlock("1", "sh")]}),
        (m.CodeExecutionEvent, {"retry_attempt": 0, "result": CodeResult(0, "out")}),
    ],
)
def test_every_message_goes_through_json(kind, fields):
    message = kind(source="a", **fields)
    data = through_json(message.dump())
    assert m.MessageFactory().create(data) == message
    assert TypeAdapter(m.AgentEvent | m.ChatMessage).validate_python(data) == message
    assert isinstance(message.to_text(), str)


def test_a_structured_message_loads_once_its_type_is_registered():
    message, factory = m.StructuredMessage[Booking](content=BOOKING, source="a"), m.MessageFactory()
    with pytest.raises(ValueError, match="custom_message_types"):
        factory.create(message.dump())
    factory.register(m.StructuredMessage[Booking])
    assert factory.create(through_json(message.dump())) == message


def test_a_format_string_cannot_read_private_attributes():
    message = m.StructuredMessage[Booking](content=BOOKING, source="a", format_string="{day.__class__}")
    with pytest.raises(ValueError, match="private"):
        message.to_text()
