from datetime import date
from functools import reduce
from typing import Literal

import PIL.Image
import pytest
from pydantic import BaseModel, Field, ValidationError

from greenroom.agents import content_to_str, extract_json_from_str, remove_images
from greenroom.agents.messages import StructuredMessageFactory, schema_to_pydantic_model
from greenroom.agents.models import Image, UserMessage


class Part(BaseModel):
    count: int = Field(ge=1)
    parts: list["Part"] = []


class Order(BaseModel):
    part: Part
    size: Literal["S", "L"] = "S"
    due: date | None = None
    code: str = Field("a", pattern="^a")
    prices: dict[str, float] = {}
    spot: tuple[int, str] = (0, "")


def test_a_model_from_a_schema_reads_what_the_original_reads():
    factory = StructuredMessageFactory(json_schema=Order.model_json_schema(), content_model_name="Order")
    data = {"part": {"count": 2, "parts": [{"count": 1}]}, "due": "2030-01-02", "spot": [1, "x"]}
    message = factory.StructuredMessage(source="a", content=data)
    assert message.type == "StructuredMessage[Order]"
    assert message.content.model_dump() == Order(**data).model_dump()
    deep = {"count": 1, "parts": [{"count": 0}]}
    for bad in ({"part": deep}, {"part": None}, {"size": "M"}, {"code": "b"}, {"prices": {"a": "b"}}):
        with pytest.raises(ValidationError):
            factory.ContentModel(**data | bad)
    assert StructuredMessageFactory(input_model=Order).ContentModel is Order
    with pytest.raises(ValueError, match="input_model"):
        StructuredMessageFactory()


@pytest.mark.parametrize(
    ("properties", "problem"),
    [
        ({"a": {"$ref": "other.json"}}, "does not hold 'other.json'"),
        ({"a": {"type": "print(1)"}}, "unknown type"),
        ({"a": {"not": {}}}, "not supported"),
        ({"a": 1}, "must be an object"),
        ({"__base__": {}}, "field named '__base__'"),
        (reduce(lambda inner, _: {"a": {"properties": inner}}, range(999), {}), "64 deep"),
    ],
)
def test_a_schema_that_cannot_be_a_model_is_refused(properties, problem):
    with pytest.raises(ValueError, match=problem):
        schema_to_pydantic_model({"type": "object", "properties": properties})


def test_content_as_text():
    content = ["See:", Image(PIL.Image.new("RGB", (1, 1)))]
    [blind] = remove_images([UserMessage(content=content, source="user")])
    assert content_to_str(content) == content_to_str(blind.content) == "See:\n<image>"
    assert content_to_str(Part(count=1)) == '{"count":1,"parts":[]}'


def test_json_from_a_reply():
    assert extract_json_from_str('{"a": 1}') == [{"a": 1}]
    assert extract_json_from_str('One ```json\n{"a": 1}\n``` two ```\n[2]\n```') == [{"a": 1}, [2]]
    with pytest.raises(ValueError, match="language: python"):
        extract_json_from_str("```python\n{}\n```")
