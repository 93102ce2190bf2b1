import json
import random

import pytest

from greenroom.agents.models import (
    RequestUsage,
    TopLogprob,
)
from support.model_calls import answered, ask, complete, streamed
from support.model_server import DONE, USAGE, ModelServer, Raw, calls, chunk

NOISE = [
    None,
    {},
    {"choices": []},
    {"choices": None},
    {"choices": [None]},
    {"choices": [{"index": 0}]},
    chunk(None),
    chunk({}, ""),
    chunk({"content": None, "tool_calls": None}, usage=None),
    chunk({"content": "", "tool_calls": [{}]}),
    {"choices": [{"index": 1, "delta": {"content": "another answer"}}]},
    b": keep-alive\n\n",
    b"data:\n\n",
]


def split(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(4)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def call_deltas(rng, wanted):
    """The calls in pieces, with indexes, ids and names in one of the styles that servers have."""
    indexes = rng.choice(["counted", "from one", "all zero", "none"])
    ids = rng.choice(["first", "every", "none"])
    repeat_names = rng.random() < 0.3
    each = []
    for position, (id, name, arguments) in enumerate(wanted):
        index = {"counted": position, "from one": position + 1, "all zero": 0, "none": None}[indexes]
        if arguments == "{}" and ids != "none":
            arguments = rng.choice(["{}", ""])
        each.append(
            [
                {
                    "index": index,
                    "id": id if ids == "every" or (ids == "first" and not n) else rng.choice([None, ""]),
                    "function": {"name": name if repeat_names or not n else None, "arguments": piece},
                }
                for n, piece in enumerate(piece for piece in split(rng, arguments) if piece or not arguments)
            ]
        )
    deltas = [delta for pieces in each for delta in pieces]
    if indexes in ("counted", "from one") and rng.random() < 0.5:
        deltas = [pieces[n] for n in range(4) for pieces in each if n < len(pieces)]
    return deltas, ids != "none"


def bent_stream(rng, reasoning, text, deltas):
    """The reply as bytes, with its fields mixed into chunks, noise between them, and cuts anywhere."""
    queues = {
        rng.choice(["reasoning", "reasoning_content"]): split(rng, reasoning),
        "content": split(rng, text),
        "tool_calls": [[delta] for delta in deltas],
    }
    events = [chunk({"role": "assistant"})]
    while any(queues.values()):
        events.append(
            chunk({name: queue.pop(0) for name, queue in queues.items() if queue and rng.random() < 0.6})
        )
    ending = rng.choice(["same chunk", "own chunk", "only done"])
    if ending == "own chunk":
        events.append(chunk({}))
    if ending != "only done":
        events[-1]["choices"][0]["finish_reason"] = rng.choice(["stop", "tool_calls", "STOP"])
    events.append({"choices": []})
    rng.choice(events)["usage"] = USAGE
    for _ in range(rng.randrange(5)):
        events.insert(rng.randrange(len(events) + 1), rng.choice(NOISE))
    if ending == "only done" or rng.random() < 0.5:
        events.append(DONE)
    data = b"".join(
        e if isinstance(e, bytes) else f"data: {json.dumps(e, ensure_ascii=False)}\n\n".encode()
        for e in events
    )
    return Raw([piece for piece in split(rng, data) if piece])


@pytest.mark.slow
async def test_any_split_of_a_reply_gives_the_same_result():
    with ModelServer() as server:
        client = server.client()
        for seed in range(400):
            rng = random.Random(seed)
            reasoning, text = (
                rng.choice(["", "think of the night"]),
                rng.choice(["", " naïve\u2028🙂\n\ndata: x "]),
            )
            wanted = [
                (f"id{n}", rng.choice(["look", "listen"]), rng.choice(["{}", '{"a": {"b": "}é"}}']))
                for n in range(rng.randrange(4))
            ]
            deltas, has_ids = call_deltas(rng, wanted)
            server.replies.append(bent_stream(rng, reasoning, text, deltas))
            chunks, result = await streamed(client)

            assert all(chunks) and result.usage == RequestUsage(11, 7), seed
            assert result.thought == ((text if wanted else "") or reasoning or None), seed
            assert (result.finish_reason == "function_calls") == bool(wanted), seed
            if not reasoning:
                assert "".join(chunks) == text, seed
            if not wanted:
                assert result.content == text, seed
                continue
            assert [(call.name, call.arguments) for call in result.content] == [w[1:] for w in wanted], seed
            ids = [call.id for call in result.content]
            assert all(ids) and len(set(ids)) == len(ids), seed
            assert not has_ids or ids == [w[0] for w in wanted], seed


async def test_reasoning_is_streamed_between_tags():
    with ModelServer({"reasoning_content": "hm", "content": "a b"}) as server:
        chunks, result = await streamed(server.client())
    assert chunks == ["<think>hm", "</think>", "a ", "b"]
    assert (result.thought, result.content) == ("hm", "a b")


async def test_r1_reasoning_in_the_text_becomes_the_thought():
    with ModelServer("<think>\nhm\n</think>\n\nYes.") as server:
        result = await server.client(model="deepseek-r1:8b").create(ask())
    assert (result.thought, result.content) == ("hm", "Yes.")


async def test_a_stream_labelled_as_json():
    with ModelServer(Raw(f"data: {json.dumps(chunk({'content': 'a'}))}\n\n".encode() + DONE)) as server:
        assert (await streamed(server.client()))[1].content == "a"


async def test_a_whole_reply_to_a_request_for_a_stream():
    content = [{"type": "thinking", "thinking": [{"text": "hm"}]}, {"type": "text", "text": "Yes."}]
    logprobs = {
        "content": [{"token": "Yes", "logprob": -1, "top_logprobs": [{"token": "No", "logprob": -2}]}]
    }
    choice = {"message": {"content": content}, "finish_reason": "length", "logprobs": logprobs}
    with ModelServer(Raw({"choices": [choice]})) as server:
        chunks, result = await streamed(server.client(), include_usage=False)
    assert (chunks[-1], result.content, result.thought, result.finish_reason) == (
        "Yes.",
        "Yes.",
        "hm",
        "length",
    )
    assert result.logprobs[0].top_logprobs == [TopLogprob(-2)]
    assert "stream_options" not in server.requests[0]


@pytest.mark.parametrize("stream", [False, True])
async def test_calls_with_one_id_and_parsed_arguments_are_made_valid(stream):
    call = {"id": "same", "function": {"name": "look", "arguments": {"a": 1}}}
    with ModelServer({"tool_calls": [call, call]}, "ok") as server:
        client = server.client()
        result = await complete(client, stream)
        await client.create([*ask(), *answered(result.content)])
    assert [call.arguments for call in result.content] == ['{"a": 1}'] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_opaque_fields_are_sent_back_after_a_save_and_a_load(stream):
    message = calls(("look", {}), ("listen", {}))
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "sig"}}
    message |= {
        "reasoning_content": "hm",
        "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}],
    }
    with ModelServer(
        message, "ok", allow=["extra_content", "reasoning_content", "reasoning_details"]
    ) as server:
        client = server.client()
        result = await complete(client, stream)
        await client.create([*ask(), *answered(result.content, thought=result.thought)])
    assert server.requests[1]["messages"][1] == {"role": "assistant", **message}


@pytest.mark.parametrize("delta", [None, {"role": "assistant", "content": "", "tool_calls": None}])
async def test_a_whole_reply_beside_a_blank_delta(delta):
    choice = {"message": {"role": "assistant", "content": "Yes."}, "delta": delta, "finish_reason": "stop"}
    with ModelServer(Raw({"choices": [choice]})) as server:
        assert (await server.client().create(ask())).content == "Yes."
