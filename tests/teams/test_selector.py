import pytest

from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.messages import HandoffMessage
from greenroom.agents.models import AssistantMessage, ModelRequestError, ModelUnavailableError, UserMessage
from greenroom.teams import AgentError, SelectorGroupChat
from support.chat import Model, Talker, calls, failing, kinds, through_json

NAMES = ["ann", "bob", "web_surfer"]


def team(model, during=None, max_turns=1, **options):
    return SelectorGroupChat([Talker(name, during) for name in NAMES], model, max_turns=max_turns, **options)


async def speakers(chat, task="go"):
    return [message.source for message in (await chat.run(task=task, output_task_messages=False)).messages]


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (['{"speaker": "bob"}'], "bob"),
        (["I pick bob."], "bob"),
        (["web surfer"], "web_surfer"),
        (["bobby", "ann or bob", "bob"], "bob"),
        (["?", "?", "?"], "ann"),
        ([ModelRequestError("no schemas here"), "bob"], "bob"),
    ],
)
async def test_the_models_reply_is_read_or_asked_for_again(replies, expected):
    model = Model(*replies)
    assert await speakers(team(model)) == [expected]
    assert len(model.prompts) == len(replies)


@pytest.mark.parametrize(("repeats", "expected"), [(False, ["ann", "bob"]), (True, ["ann", "ann"])])
async def test_a_speaker_repeats_only_if_allowed(repeats, expected):
    model = Model(*["ann"] * 4)
    assert await speakers(team(model, max_turns=2, allow_repeated_speaker=repeats)) == expected


@pytest.mark.parametrize("structured", [False, True])
async def test_a_schema_holds_the_model_to_the_candidates(structured):
    model = Model("web_surfer", "bob", structured_output=structured)
    assert await speakers(team(model, candidate_func=lambda thread: ["ann", "bob"])) == ["bob"]
    schema = model.create_calls[0]["json_output"]
    offered = schema and schema.model_json_schema()["properties"]["speaker"]["enum"]
    assert offered == (["ann", "bob"] if structured else None)


async def test_the_function_wins_and_none_defers():
    async def choose(thread):
        return "bob" if len(thread) < 3 else None

    chat = team(Model(), max_turns=3, selector_func=choose, candidate_func=lambda thread: ["ann"])
    assert await speakers(chat) == ["bob", "bob", "ann"]


@pytest.mark.parametrize(
    "options", [{"selector_func": lambda thread: "eve"}, {"candidate_func": lambda thread: ["eve"]}]
)
async def test_an_unknown_speaker_is_named(options):
    with pytest.raises(ValueError, match="eve"):
        await speakers(team(Model(), **options))


async def test_a_choice_outlives_a_failed_turn_and_a_load():
    first, second = team(Model(ModelUnavailableError(), "bob"), failing(1)), team(Model())
    for _ in range(2):
        with pytest.raises(AgentError):
            await speakers(first)
    await second.load_state(through_json(await first.save_state()))
    assert await speakers(second, None) == ["bob"]


async def test_the_prompt_holds_this_conversation_only():
    model = Model("ann", "ann", "bob")
    chat = team(model, selector_prompt="{participants} {history}")
    await speakers(chat, "first")
    state = await chat.save_state()
    await chat.reset()
    await speakers(chat, "second")
    await chat.load_state(state)
    await speakers(chat, None)
    assert [" ".join(prompt[0].split()) for prompt in model.prompts[1:]] == [
        f"{NAMES} user: second",
        f"{NAMES[1:]} user: first ann: ann1",
    ]


async def test_a_context_limits_the_history():
    model = Model("ann", "bob")
    context = BufferedChatCompletionContext(1)
    await speakers(team(model, max_turns=2, selector_prompt="{history}", model_context=context))
    assert model.prompts[1][0].strip() == "ann: ann1"


async def test_the_choice_can_be_streamed():
    chat = team(Model("bob"), model_client_streaming=True, emit_team_events=True)
    items = [item async for item in chat.run_stream(task="go")]
    assert kinds(items[1:4]) == ["ModelClientStreamingChunkEvent", "SelectorEvent", "SelectSpeakerEvent"]


async def test_a_streamed_choice_is_shown_only_with_team_events():
    chat = team(Model("bob"), model_client_streaming=True)
    items = [item async for item in chat.run_stream(task="go")]
    assert [item.source for item in items[:-1]] == ["user", "bob"]


async def test_the_history_drops_the_white_space_that_ends_a_message():
    model = Model("ann")
    await team(model, selector_prompt="{history}").run(task="go \n")
    assert model.prompts[0] == ["user: go\n\n"]


async def test_the_history_shows_the_calls_that_travel_with_a_handoff_as_one_list():
    model, made = Model("ann"), calls(("add", {}), ("sub", {})).content
    context = [AssistantMessage(content=made, source="bob")]
    task = HandoffMessage(content="Yours.", source="bob", target="ann", context=context)
    await team(model, selector_prompt="{history}").run(task=task)
    assert model.prompts[0][0].startswith(f"bob: {made}\n")


async def test_a_contexts_first_messages_outlast_a_load():
    model = Model("ann", "bob", "bob")
    context = BufferedChatCompletionContext(9, [UserMessage(content="Prefer ann.", source="boss")])
    chat = team(model, selector_prompt="{history}", model_context=context)
    await chat.run(task="go")
    state = await chat.save_state()
    await chat.run()
    await chat.load_state(state)
    await chat.run()
    assert model.prompts[2] == model.prompts[1]
    assert model.prompts[2][0].startswith("boss: Prefer ann.")


async def test_a_context_that_fails_part_way_holds_nothing_twice():
    fail = failing(2)

    class Flaky(BufferedChatCompletionContext):
        async def add_message(self, message):
            await fail()
            await super().add_message(message)

    model, passed = Model("ann"), [UserMessage(content="earlier", source="user")]
    chat = team(model, selector_prompt="{history}", model_context=Flaky(9))
    with pytest.raises(AgentError, match="boom"):
        await chat.run(task=HandoffMessage(content="go", source="user", target="ann", context=passed))
    await chat.run()
    assert model.prompts[0][0].count("earlier") == 1
