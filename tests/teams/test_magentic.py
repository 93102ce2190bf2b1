import pytest

from greenroom.agents import UserProxyAgent
from greenroom.agents.executors import LocalCommandLineCodeExecutor
from greenroom.agents.models import ModelRequestError
from greenroom.agents.tools import AgentTool
from greenroom.state import open_store
from greenroom.teams import (
    AgentError,
    Conversation,
    MagenticOne,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SpeakerError,
    replay,
)
from greenroom.teams.conditions import MaxMessageTermination
from support.chat import Model, Talker, assistant, calls, failing, said, thread
from support.kinds import ledger

PLANNING = ("Facts {x}.", "Plan.")
ENDING = (ledger(None, done=True), "Answer.")


def led(*replies, members=None, **options):
    return MagenticOneGroupChat(members or [Talker("a"), Talker("b")], Model(*replies), **options)


async def test_it_plans_instructs_and_answers():
    a, b = Talker("a"), Talker("b")
    model = Model(*PLANNING, ledger("b"), ledger("a", instruction="Check."), *ENDING)
    result = await MagenticOneGroupChat([a, b], model, final_answer_prompt="End {task}").run(task="Do {it}")
    _, brief, *rest = said(result)
    assert (rest, result.stop_reason) == (["Go on.", "b2", "Check.", "a4", "Answer."], "because")
    assert all(text in brief for text in ("Do {it}", "a: The talker a.", *PLANNING))
    assert a.heard == [brief, "Go on.", "b2", "Check."]
    assert model.prompts[-1] == [brief, *rest[:-1], "End Do {it}"]


async def test_the_orchestrator_does_not_read_the_talk_inside_a_tool():
    tool = AgentTool(assistant("aide", "Private."))
    a = assistant("a", calls(("aide", {"task": "Errand."})), "Done.", tools=[tool], reflect_on_tool_use=True)
    model = Model(*PLANNING, ledger("a"), *ENDING)
    await MagenticOneGroupChat([a], model).run(task="go")
    assert model.prompts[-1][1:-1] == ["Go on.", "Done."]


async def test_a_stall_brings_a_new_plan_and_resets_everyone():
    a, stuck = Talker("a"), ledger("a", stuck=True)
    team = led(*PLANNING, stuck, stuck, "More.", "Better.", ledger("a"), *ENDING, members=[a], max_stalls=2)
    messages = said(await team.run(task="go"))
    assert "More." in messages[4] and "Better." in messages[4]
    assert a.heard == messages[4:6]
    assert thread(await team.save_state()) == messages[4:]


async def test_each_task_has_its_own_rounds():
    team = led(*[*PLANNING, ledger("a"), ledger("b"), "Partly."] * 2, max_turns=1)
    for task in ("one", "two"):
        result = await team.run(task=task)
        assert said(result)[2:] == ["Go on.", "a2", "Go on.", "b4", "Partly."]
        assert result.stop_reason == "Max rounds reached."


async def test_the_condition_sees_only_the_participants():
    team = led(*PLANNING, ledger("a"), *ENDING, termination_condition=MaxMessageTermination(1))
    assert said(await team.run(task="go"))[-1] == "a2"
    assert said(await team.run()) == ["Answer."]


async def test_a_failed_turn_is_not_instructed_twice():
    team = led(*PLANNING, ledger("a"), *ENDING, members=[Talker("a", failing(1))])
    with pytest.raises(AgentError, match="boom"):
        await team.run(task="go")
    assert said(await team.run()) == ["a2", "Answer."]


async def test_a_bad_ledger_is_asked_for_again_up_to_a_limit():
    bad = ["No.", "[" * 9999, '{"is_in_loop": 1}', ledger("nobody"), ModelRequestError("no schemas")]
    team = led(*PLANNING, *bad, f"Here:\n```json\n{ledger('b')}\n```", *ENDING)
    assert said(await team.run(task="go"))[-2:] == ["b2", "Answer."]
    with pytest.raises(SpeakerError, match="10 attempts: next_speaker must be one of"):
        await led(*PLANNING, *[ledger("nobody")] * 10).run(task="go")


@pytest.mark.parametrize("reopen", [False, True])
async def test_a_conversation_waits_for_a_person_and_does_not_plan_again(reopen):
    def team(*replies):
        return led(*replies, members=[UserProxyAgent("person"), Talker("a")])

    async with open_store(":memory:") as store:
        async with Conversation(team(*PLANNING, ledger("person"), *ENDING), store, "c") as chat:
            first = said(await chat.run(task="go"))
            await chat.answer(chat.waiting[0].id, "Yes.")
            if not reopen:
                rest = said(await chat.run())
        if reopen:
            async with Conversation(team(*ENDING), store, "c") as chat:
                rest = said(await chat.run())
        assert rest == ["Yes.", "Answer."]
        assert said(await replay(team(), store, "c")) == first + rest
        assert (await replay(team(), await chat.team.save_state())).unchecked == ["MagenticOneOrchestrator"]


async def test_what_it_cannot_lead_is_refused():
    with pytest.raises(TypeError, match="ChatAgent"):
        led(members=[RoundRobinGroupChat([Talker("a")])])
    with pytest.raises(ValueError, match="needs a task"):
        await led().run()
    with pytest.raises(ValueError, match="greater than 0"):
        await led(max_turns=0).run(task="go")


async def test_the_preset_writes_code_runs_it_and_asks(tmp_path):
    coding = ledger("Coder"), "```python\nprint(6 * 7)\n```", ledger("ComputerTerminal")
    model = Model(*PLANNING, *coding, ledger("User"), *ENDING)
    async with MagenticOne(model, True, lambda _: "Fine.", LocalCommandLineCodeExecutor(9, tmp_path)) as team:
        _, brief, *rest = said(await team.run(task="go"))
    assert "FileSurfer: " in brief and "WebSurfer: " in brief
    assert [text.strip() for text in rest[3:]] == ["42", "Go on.", "Fine.", "Answer."]


@pytest.mark.parametrize(("options", "is_read"), [({}, False), ({"base_path": "."}, True)])
async def test_the_preset_reads_the_current_folder_only_if_told_to(tmp_path, monkeypatch, options, is_read):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.txt").write_text("hunter2")
    model = Model(*PLANNING, ledger("FileSurfer"), calls(("open_path", {"path": "keys.txt"})), *ENDING)
    async with MagenticOne(model, **options) as team:
        shown = said(await team.run(task="go"))[-2]
    assert ("hunter2" if is_read else "There is no 'keys.txt'") in shown


async def test_a_final_answer_prompt_may_hold_braces():
    model = Model(*PLANNING, *ENDING)
    prompt = 'Answer {task} as {"answer": text}'
    await MagenticOneGroupChat([Talker("a")], model, final_answer_prompt=prompt).run(task="it")
    assert model.prompts[-1][-1] == 'Answer it as {"answer": text}'


async def test_a_ledger_is_found_after_other_braces():
    chat = led(*PLANNING, 'The code printed {"n": 1}, in {braces}. So: ' + ENDING[0], "Answer.")
    assert said(await chat.run(task="go"))[-1] == "Answer."
