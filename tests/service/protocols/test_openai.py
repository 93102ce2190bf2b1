"""Chat completions, through the `openai` SDK."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from support.served import PATIENCE, SECRET
from support.till import TENANTS, paid, serving, till_process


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


def test_an_approval_survives_a_kill_and_a_repeat_pays_once():
    with till_process("openai") as server, connect(server.url) as client:
        first = chat(client, "till", "Refund 7 8")
    assert "Answer yes or no" in first
    with till_process("openai") as server, connect(server.url) as client:
        assert chat(client, "till", "Refund 7 8") == first
        second = chat(client, "till", "Refund 7 8", first, "yes")
        assert second != first
        assert chat(client, "till", "Refund 7 8", first, "yes") == second  # and not a yes to the second
        texts = "Refund 7 8", first, "yes", second, "no"
        with ThreadPoolExecutor() as pool:
            [done] = set(pool.map(lambda _: chat(client, "till", *texts), range(4)))
        assert chat(client, "till", "Refund 7 8") == done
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
    assert [chunk.choices[0].delta.content for chunk in rest] == ["a time"]
    assert (stop.choices[0].finish_reason, usage.usage.total_tokens) == ("stop", 10)


def test_history_is_not_doubled_and_chats_that_part_do_not_mix():
    with serving("openai") as (page, url), connect(url) as client:
        assert chat(client, "parrot", "a") == "a"
        assert chat(client, "parrot", "a", "a", "b") == "a|b"
        assert chat(client, "parrot", "a", "a", "x") == "a|x"
        assert chat(client, "parrot", "a", "a", "b", "a|b", "c") == "a|b|c"
        assert chat(client, "parrot", "a", "a", "x", "a|x", "y") == "a|x|y"
        assert chat(client, "parrot", "a", "a", "b") == "a|b"
        assert len(page.get("/conversations").json()["conversations"]) == 2

        assert chat(client, "parrot", "begun", "elsewhere", "d") == "begun|elsewhere|d"
        assert chat(client, "parrot", "begun", "elsewhere", "d", "…", "e") == "begun|elsewhere|d|e"

        for key, reply in ("1", "a"), ("2", "a|a"), ("2", "a|a"):
            headers = {"X-Conversation-Id": "mine", "Idempotency-Key": key}
            assert chat(client, "parrot", "a", extra_headers=headers) == reply
        assert page.summary("mine")["turns"] == 2


def test_a_prompt_that_never_arrived_goes_with_the_next():
    with serving("openai") as (_, url), connect(url) as client:
        assert chat(client, "parrot", "a") == "a"
        messages = history([{"type": "text", "text": "a"}], "a", "lost")  # parts count as their text
        for text, heard in ("b", "a|lost|b"), ("c", "a|lost|b|c"):
            messages += history(text)
            reply = client.chat.completions.create(model="parrot", messages=messages)
            assert reply.choices[0].message.content == heard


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
    with serving("openai") as (_, url), connect(url) as client:
        with pytest.raises(openai.NotFoundError, match="no team"):
            chat(client, "gpt", "Hi")
        with pytest.raises(openai.UnprocessableEntityError, match="last message"):
            chat(client, "parrot", "Hi", "Hello")
        with pytest.raises(openai.BadRequestError, match="data:"):
            chat(client, "parrot", [{"type": "image_url", "image_url": {"url": f"{url}/a.png"}}])
        with pytest.raises(openai.APIError, match="PermissionError") as caught:
            list(client.chat.completions.create(model="fragile", messages=history("Hi"), stream=True))
        assert SECRET not in str(caught.value)
        Path("mended").touch()
        assert chat(client, "fragile", "Hi") == "Mended."
