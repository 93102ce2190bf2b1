from greenroom.agents import MagenticOneCoderAgent
from support.chat import Model


async def test_the_coder_is_asked_for_scripts_unless_told_otherwise():
    model = Model("print(1)", "SELECT 1")
    await MagenticOneCoderAgent("coder", model).run(task="Count.")
    other = MagenticOneCoderAgent("coder", model, system_message="Write SQL.", description="Knows SQL.")
    await other.run(task="Count.")
    assert "fenced block" in model.prompts[0][0]
    assert (model.prompts[1][0], other.description) == ("Write SQL.", "Knows SQL.")
