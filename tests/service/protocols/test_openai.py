"""Chat completions, through the `openai` SDK."""

import json
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from pydantic import BaseModel

from greenroom.agents import AssistantAgent
from greenroom.teams import RoundRobinGroupChat
from support.desk import RuleModel
from support.served import PATIENCE, SECRET, gate, read
from support.till import ANSWER, REASONING, TENANTS, THOUGHTS, paid, serving, till_process


def connect(url, token="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0, timeout=PATIENCE)


def history(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def chat(client, team, *texts, **options):
    return (
        client.chat.completions.create(model=team, messages=history(*texts), **options)
        .choices[0]
        .message.content
    )


def visible(text):
    return "".join(each for each in text if unicodedata.category(each) != "Cf").rstrip()


def conversations(page):
    return [each["id"] for each in page.get("/conversations").json()["conversations"]]


def test_an_approval_survives_a_kill_and_a_repeat_pays_once():
    once = {"extra_headers": {"Idempotency-Key": "k"}}
    with till_process("openai") as server, connect(server.url) as client:
        first = chat(client, "till", "Refund 7 8", **once)
    assert "Answer yes or no" in first
    with till_process("openai") as server, connect(server.url) as client:
        assert chat(client, "till", "Refund 7 8", **once) == first
        second = chat(client, "till", "Refund 7 8", first, "yes")
        assert second != first
        assert chat(client, "till", "Refund 7 8", first, "yes") == second  # and not a yes to the second
        texts = "Refund 7 8", first, "yes", second, "no"
        with ThreadPoolExecutor() as pool:
            [done] = set(pool.map(lambda _: chat(client, "till", *texts), range(4)))
        assert visible(chat(client, "till", "Refund 7 8", **once)) == done
    [order] = paid()
    assert f": {order}" in first or f"={order}" in first
    assert f"refunded {order}" in done


def test_it_lists_teams_and_streams_tokens():
    with serving("openai") as (_, url), connect(url) as client:
        assert "teller" in [model.id for model in client.models.list()]
        assert client.models.retrieve("teller").id == "teller"
        options = {"stream": True, "stream_options": {"include_usage": True}}
        stream = client.chat.completions.create(model="teller", messages=history("A story"), **options)
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "Once upon "]
        Path("story").touch()
        Path("ending").touch()
        *rest, stop, usage = stream
    assert [visible(chunk.choices[0].delta.content) for chunk in rest] == ["a time", ""]
    assert (stop.choices[0].finish_reason, usage.usage.total_tokens) == ("stop", 10)


def test_equal_words_never_join_two_chats():
    with serving("openai") as (page, url), connect(url) as client:
        alice, bob = (chat(client, "interview", "Hi") for _ in range(2))
        assert chat(client, "interview", "Hi", alice, "Alice").startswith("Hello, Alice")
        assert "Alice" not in chat(client, "interview", "Hi")
        assert chat(client, "interview", "Hi", bob, "Bob").startswith("Hello, Bob")

        alice, bob = (chat(client, "parrot", "Hi") for _ in range(2))
        assert visible(alice) == visible(bob) == "Hi"
        count = len(conversations(page))
        for reply in alice, bob:
            assert visible(chat(client, "parrot", "Hi", reply, "More")) == "Hi|More"
        assert len(conversations(page)) == count == 5
        assert visible(chat(client, "parrot", "Hi", "Hi", "More")) == "Hi|Hi|More"


def test_an_idempotency_key_makes_a_repeat_and_nothing_else_does():
    with serving("openai") as (page, url), connect(url) as client:

        def say(text, key, **options):
            return chat(client, "parrot", text, extra_headers={"Idempotency-Key": key}, **options)

        assert say("a", "monday") == say("a", "monday") != say("a", "tuesday")
        with pytest.raises(openai.UnprocessableEntityError, match="different message"):
            say("b", "monday")
        assert visible(say("b", "monday", safety_identifier="bob")) == "b"
        assert len(conversations(page)) == 3


@pytest.mark.parametrize("field", ["user", "safety_identifier"])
def test_a_reply_is_no_use_to_another_user(field):
    with serving("openai") as (_, url), connect(url) as client:
        asked = chat(client, "interview", "Hi", **{field: "alice"})
        assert "Your name?" in chat(client, "interview", "Hi", asked, "Bob", **{field: "bob"})
        assert "Hello, Alice" in chat(client, "interview", "Hi", asked, "Alice", **{field: "alice"})


def test_a_mark_reaches_no_team():
    with serving("openai") as (page, url), connect(url) as client:
        reply = chat(client, "interview", "Hi")
        chat(client, "parrot", "Hi", reply, f"It said: {chat(client, 'parrot', 'a')}")  # with another model
        for id in conversations(page):
            texts = [each["content"] for each in page.messages(id)]
            assert [visible(text) for text in texts] == [text.rstrip() for text in texts]


def test_an_ask_is_answered_by_a_client_that_drops_invisible_characters():
    with serving("openai") as (page, url), connect(url) as client:
        chat(client, "till", "Refund 8")
        asked = visible(chat(client, "till", "Refund 7"))
        assert visible(chat(client, "till", "Refund 7", asked, "yes")) == "Done: refunded 7"
        assert len(conversations(page)) == 2
    assert paid() == [7]


class City(BaseModel):
    name: str


class Pausing(RuleModel):
    async def create_stream(self, messages, **options):
        result = await self.create(messages)
        yield result.content
        await gate("go")
        yield result


def atlas():
    model = Pausing(lambda _: '{\n  "name": "Paris"\n}')
    agent = AssistantAgent("atlas", model, output_content_type=City, model_client_stream=True)
    return RoundRobinGroupChat([agent], max_turns=1)


def deltas(client, team, *texts, touch):
    """A streamed reply's text and reasoning. Once it has begun, the file `touch` lets its model go on."""
    text = reasoning = ""
    for chunk in client.chat.completions.create(model=team, messages=history(*texts), stream=True):
        text += chunk.choices[0].delta.content or ""
        reasoning += getattr(chunk.choices[0].delta, "reasoning_content", "")
        if text or reasoning:
            Path(touch).touch()
    return text, reasoning


def test_a_structured_reply_is_json_and_nothing_more():
    with serving("openai", teams=[atlas]) as (_, url), connect(url) as client:
        for reply in deltas(client, "atlas", "?", touch="go")[0], chat(client, "atlas", "?"):
            assert json.loads(reply) == {"name": "Paris"}


def test_reasoning_is_not_the_answer_and_each_comes_once():
    with serving("openai") as (_, url), connect(url) as client:
        for way in THOUGHTS:
            text, reasoning = deltas(client, "thinker", way, touch=way)
            assert (visible(text), reasoning) == (ANSWER, REASONING)
            whole = client.chat.completions.create(model="thinker", messages=history(way)).choices[0].message
            assert (visible(whole.content), whole.reasoning_content) == (ANSWER, REASONING)
        text, reasoning = deltas(client, "slow_till", "Refund 7", touch="announced")
        assert (text.count("Let me see."), reasoning) == (1, "")


def with_passages(text):
    """As Open WebUI sends the newest message of a chat that has a file."""
    return f"### Task:\nRespond to the query.\n\n<context>\n<chat_history>\n</context>\n\n{text}"


def test_a_chat_with_a_file_stays_one_conversation_and_can_approve():
    with serving("openai") as (page, url), connect(url) as client:
        texts = []
        for typed in "Refund 7", "yes", "Refund 8", "no", "Refund 9", "yes":
            texts += [typed, chat(client, "till", *texts, with_passages(typed))]
        [id] = conversations(page)
        assert page.messages(id)[0]["content"] == with_passages("Refund 7")
    assert paid() == [7, 9]


def test_open_webuis_requests_for_titles_and_tags_start_no_run():
    title = "### Task:\nGenerate a title.\n### Chat History:\n<chat_history>\nUSER: Refund 7\n</chat_history>"
    with serving("openai") as (page, url), connect(url) as client:
        assert chat(client, "till", title) == "{}"
        assert (
            chat(client, "till", "Name this", extra_headers={"X-OpenWebUI-Task": "title_generation"}) == "{}"
        )
        assert conversations(page) == []
        assert visible(chat(client, "parrot", "a", extra_headers={"X-OpenWebUI-Task": ""})) == "a"


def test_the_message_after_a_stop_cancels_the_run():
    with serving("openai") as (page, url), connect(url) as client:
        Path("story").touch()
        Path("ending").touch()
        texts = ["One", chat(client, "teller", "One"), "Two"]
        Path("story").unlink()
        with client.chat.completions.create(model="teller", messages=history(*texts), stream=True) as stream:
            assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "Once upon "]
        text, _ = deltas(client, "teller", *texts, "Once upon ", "Three", touch="story")
        [id] = conversations(page)
        assert (visible(text), read("story.calls"), page.summary(id)["turns"]) == (
            "Once upon a time",
            "...",
            2,
        )


def test_history_is_not_doubled_and_chats_that_part_do_not_mix():
    with serving("openai") as (page, url), connect(url) as client:

        def say(earlier, text, heard):
            reply = chat(client, "parrot", *earlier, text)
            assert visible(reply) == heard
            return [*earlier, text, reply]

        a = say([], "a", "a")
        b, x = say(a, "b", "a|b"), say(a, "x", "a|x")
        c = say(b, "c", "a|b|c")
        say(x, "y", "a|x|y")
        assert (say(a, "b", "a|b"), say(a, "x", "a|x")) == (b, x)
        say(c[-2:], "trimmed", "a|b|c|trimmed")
        assert len(conversations(page)) == 2

        changed = say([*a, "B", b[-1]], "d", "a|B|a|b|d")
        say(changed, "e", "a|B|a|b|d|e")
        say(say(["begun", "elsewhere"], "d", "begun|elsewhere|d"), "e", "begun|elsewhere|d|e")
        assert len(conversations(page)) == 4

        for key, reply in ("1", "a"), ("2", "a|a"), ("2", "a|a"):
            headers = {"X-Conversation-Id": "mine", "Idempotency-Key": key}
            assert chat(client, "parrot", "a", extra_headers=headers) == reply
        assert page.summary("mine")["turns"] == 2


def test_a_prompt_that_never_arrived_goes_with_the_next():
    with serving("openai") as (_, url), connect(url) as client:
        messages = history([{"type": "text", "text": "a"}], chat(client, "parrot", "a"), "lost")
        for text, heard in ("b", "a|lost|b"), ("c", "a|lost|b|c"):
            messages += history(text)
            reply = client.chat.completions.create(model="parrot", messages=messages)
            assert visible(reply.choices[0].message.content) == heard


def test_input_is_the_next_message_and_a_change_of_speaker_is_marked():
    with serving("openai") as (_, url), connect(url) as client:
        asked = chat(client, "interview", "Hi")
        assert asked.startswith("Your name?")
        assert chat(client, "interview", "Hi", asked, "Ada") == "Hello, Ada\n\n**closer:** Bye"


def test_only_a_plain_yes_to_the_ask_that_was_shown_approves():
    with serving("openai") as (page, url), connect(url) as client:
        named = {"extra_headers": {"X-Conversation-Id": "c"}}
        asked = chat(client, "till", "Refund 7 8", **named)
        assert "not a yes or a no" in chat(client, "till", "Refund 7 8", asked, "yes, half", **named)
        assert "not passed on" in chat(client, "till", "yes", **named)
        page.answer("c", page.summary("c")["waiting"][0], False).raise_for_status()
        assert "settled already" in chat(client, "till", "Refund 7 8", asked, "yes", **named)
        assert len(page.summary("c")["waiting"]) == 1
    assert paid() == []


def test_only_the_owners_manager_approves():
    named = {"extra_headers": {"X-Conversation-Id": "c"}}
    with serving("openai", **TENANTS) as (_, url):
        clerk, rival, manager = (
            connect(url, name) for name in ("acme-clerk", "rival-manager", "acme-manager")
        )
        with clerk, rival, manager:
            asked = chat(clerk, "till", "Refund 7", **named)
            with pytest.raises(openai.PermissionDeniedError, match="not approve"):
                chat(clerk, "till", "Refund 7", asked, "yes", **named)
            with pytest.raises(openai.NotFoundError):
                chat(rival, "till", "Refund 7", asked, "yes", **named)
            assert chat(clerk, "till", "Refund 8") != chat(rival, "till", "Refund 8")
            assert paid() == []
            assert chat(manager, "till", "Refund 7", asked, "yes", **named) == "Done: refunded 7"
    assert paid() == [7]


def test_errors_name_their_cause_and_a_repeat_tries_again():
    with serving("openai") as (page, url), connect(url) as client:
        with pytest.raises(openai.NotFoundError, match="no team"):
            chat(client, "gpt", "Hi")
        with pytest.raises(openai.UnprocessableEntityError, match="last message"):
            chat(client, "parrot", "Hi", "Hello")
        with pytest.raises(openai.BadRequestError, match="data:"):
            chat(client, "parrot", [{"type": "image_url", "image_url": {"url": f"{url}/a.png"}}])
        once = {"extra_headers": {"Idempotency-Key": "k"}}
        with pytest.raises(openai.APIError, match="PermissionError") as caught:
            list(client.chat.completions.create(model="fragile", messages=history("Hi"), stream=True, **once))
        assert SECRET not in str(caught.value)
        Path("mended").touch()
        assert visible(chat(client, "fragile", "Hi", **once)) == "Mended."
        assert len(conversations(page)) == 1
