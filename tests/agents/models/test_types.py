import copy
import io

import PIL.Image
import pytest
from pydantic import TypeAdapter, ValidationError

from greenroom.agents.models import (
    AssistantMessage,
    CreateResult,
    FunctionCall,
    Image,
    LLMMessage,
    ReplayChatCompletionClient,
    RequestUsage,
    UserMessage,
    validate_model_info,
)
from support.model_calls import PIXEL, ask, streamed


def test_images_round_trip_beside_text():
    message = UserMessage(content=["look", Image.from_base64(PIXEL), PIXEL], source="user")
    dump = message.model_dump(mode="json")
    assert dump == {"content": ["look", {"data": PIXEL}, PIXEL], "source": "user", "type": "UserMessage"}
    assert TypeAdapter(LLMMessage).validate_python(dump) == message == copy.deepcopy(message)
    assert UserMessage.model_validate_json(message.model_dump_json()) == message


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_an_image_keeps_its_encoding(kind, tmp_path):
    PIL.Image.new("RGB", (3, 2)).save(tmp_path / f"a.{kind}")
    image = Image.from_file(tmp_path / f"a.{kind}")
    assert image.data_uri.startswith(f"data:image/{kind};base64,")
    assert Image.from_uri(image.data_uri) == image
    assert Image.from_pil(image.image).image.size == (3, 2)


def test_what_is_not_an_image_is_refused():
    bitmap = io.BytesIO()
    PIL.Image.new("RGB", (1, 1)).save(bitmap, "bmp")
    with pytest.raises(ValueError, match="from_pil"):
        Image(bitmap.getvalue())
    with pytest.raises(ValueError, match="data:image"):
        Image.from_uri("cat.png")
    with pytest.raises(ValidationError, match="not a PNG"):
        UserMessage(content=[{"data": "AAAA"}], source="user")


def test_provider_data_is_dumped_only_when_there_is_some():
    message = AssistantMessage(
        content=[FunctionCall("1", "{}", "f"), FunctionCall("2", "{}", "f", {"k": 1})], source="a"
    )
    assert message.model_dump(mode="json")["content"] == [
        {"id": "1", "arguments": "{}", "name": "f"},
        {"id": "2", "arguments": "{}", "name": "f", "provider_data": {"k": 1}},
    ]


def test_model_info_names_what_it_lacks():
    with pytest.raises(ValueError, match="family, json_output"):
        validate_model_info({"vision": True, "function_calling": True})
    older = {"vision": True, "function_calling": True, "json_output": True, "family": "unknown"}
    assert ReplayChatCompletionClient([], older).model_info["structured_output"] is False


async def test_replay_gives_its_script_in_order():
    scripted = CreateResult(finish_reason="stop", content="x", usage=RequestUsage(5, 5), cached=False)
    client = ReplayChatCompletionClient([" one  two\n", scripted])
    chunks, result = await streamed(client, ask("a b c"))
    assert chunks == [" ", "one  ", "two\n"]
    assert (result.content, result.usage) == (" one  two\n", RequestUsage(3, 2))
    assert await client.create(ask()) == scripted
    assert (client.actual_usage(), client.total_usage()) == (RequestUsage(5, 5), RequestUsage(8, 7))
    assert [call["messages"] for call in client.create_calls] == [ask()]
    with pytest.raises(ValueError, match="No more mock responses"):
        await client.create(ask())
    client.reset()
    client.set_cached_bool_value(False)
    assert (await client.create(ask())).cached is False
