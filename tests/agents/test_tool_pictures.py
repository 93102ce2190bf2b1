import PIL.Image
import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.models import Image
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from support import model_server
from support.chat import CAPABLE, Model, calls

RED, BLUE = (Image(PIL.Image.new("RGB", (2, 2), colour)) for colour in ("red", "blue"))
BOTH = calls(("chart", {}), ("photo", {}))


def painter(model):
    async def chart() -> list[str | Image]:
        return ["Sales:", RED]

    async def photo():
        return BLUE

    return AssistantAgent("painter", model, tools=[chart, photo], system_message=None, max_tool_iterations=2)


@pytest.mark.parametrize("vision", [True, False])
async def test_pictures_follow_the_results_for_a_model_that_sees(vision):
    model = Model(BOTH, "Done.", vision=vision)
    await painter(model).run(task="Draw.")
    _, _, results, *after = model.prompts[1]
    assert [each.content for each in results] == ["Sales:\n<image>", "<image>"]
    assert [part for each in after for part in each if isinstance(part, Image)] == (
        [RED, BLUE] if vision else []
    )
    assert len(after) == vision


async def test_a_server_gets_them_after_every_result():
    with model_server.ModelServer(model_server.calls(("chart", {}), ("photo", {})), "Done.") as server:
        await painter(server.client(model_info=CAPABLE)).run(task="Draw.")
    messages = server.requests[1]["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant", "tool", "tool", "user"]
    assert messages[-1]["content"][-1]["image_url"]["url"] == BLUE.data_uri


async def test_they_are_recorded_whether_or_not_the_tool_declares_them(tmp_path):
    live, again = painter(Model(BOTH, "Done.")), painter(Model())
    async with open_store(tmp_path / "runs.db") as store:
        async with Conversation(RoundRobinGroupChat([live], max_turns=1), store, "chat") as chat:
            await chat.run(task="Draw.")
        await replay(RoundRobinGroupChat([again], max_turns=1), store, "chat")
    assert await again.model_context.get_messages() == await live.model_context.get_messages()
