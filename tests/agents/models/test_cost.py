"""Usage, prices, and a client's description of itself."""

import json

import pytest
from pydantic import BaseModel

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import ChatCompletionCache, OpenAIChatCompletionClient, RequestUsage
from greenroom.teams import RoundRobinGroupChat
from greenroom.teams.conditions import CostTermination
from support.model_calls import ask
from support.model_server import DONE, ModelServer, Raw, chunk

USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 400},
    "completion_tokens_details": {"reasoning_tokens": 30},
}
# gpt-4o's list prices for a million: $2.50 read, $1.25 from the cache and $10 written.
COST = (600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6


@pytest.fixture
def anyio_backend():
    return "asyncio"


def reply(model="gpt-4o-2024-08-06", usage=USAGE):
    return Raw([chunk({"content": "Hi."}, "stop", model=model, usage=usage), DONE])


async def test_usage_has_its_details_the_model_that_answered_and_a_price():
    with ModelServer(reply(), reply()) as server:
        client = server.client(model="my-deployment")
        usage = (await client.create(ask())).usage
        await client.create(ask())
    assert (usage.cached_tokens, usage.reasoning_tokens, usage.model) == (400, 30, "gpt-4o-2024-08-06")
    assert (usage.cost_usd, client.total_usage().cost_usd) == pytest.approx((COST, 2 * COST))
    message = TextMessage(content="", source="a", models_usage=usage)
    assert vars(TextMessage.load(json.loads(json.dumps(message.dump()))).models_usage) == vars(usage)


@pytest.mark.parametrize("unpriced", [reply("home-made"), reply(usage=None)])
async def test_an_unknown_price_is_none_and_so_is_a_sum_with_it(unpriced):
    with ModelServer(reply(), unpriced, reply()) as server:
        client = server.client()
        costs = [(await client.create(ask())).usage.cost_usd for _ in range(3)]
    assert costs[1] is None and costs[2] and client.total_usage().cost_usd is None


async def test_prices_of_ones_own_and_a_free_hit_in_the_cache():
    with ModelServer(reply()) as server:
        client = ChatCompletionCache(server.client(prices={"input": 1, "output": 20, "cache_read": 0.5}))
        costs = [(await client.create(ask())).usage.cost_usd for _ in range(2)]
    assert costs == pytest.approx([0.0028, 0])


@pytest.mark.parametrize(
    "prices", [{"input": 1}, {"input": 1, "output": -1}, {"input": 1, "output": 1, "x": 1}]
)
def test_bad_prices_are_refused(prices):
    with pytest.raises(ValueError, match="price"):
        OpenAIChatCompletionClient("m", prices=prices)


def test_plain_usage_is_stored_as_it_always_was():
    dump = TextMessage(content="", source="a", models_usage=RequestUsage(1, 2)).dump()
    assert dump["models_usage"] == {"prompt_tokens": 1, "completion_tokens": 2}


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        ([reply()] * 3, "Cost limit of $0.007 reached, cost: $0.009"),
        ([reply(), reply("home-made")], "Cost unknown"),
    ],
)
async def test_a_run_ends_at_its_cost_or_where_that_is_unknown(replies, reason):
    with ModelServer(*replies) as server:
        agent = AssistantAgent("a", server.client())
        result = await RoundRobinGroupChat([agent], termination_condition=CostTermination(0.007)).run(
            task="Go"
        )
    assert result.stop_reason.startswith(reason) and len(server.requests) == len(replies)


def test_a_description_has_the_settings_and_no_secret():
    class Answer(BaseModel):
        text: str

    client = OpenAIChatCompletionClient(
        "m",
        base_url="http://me:hush@127.0.0.1:0/v1?key=hush",
        api_key="hush",
        temperature=0.5,
        response_format=Answer,
        default_headers={"X-A": "hush"},
        extra_headers={"X-B": "hush"},
        extra_body={"top_k": 3, "api_key": "hush"},
    )
    description = ChatCompletionCache(client).describe_model()
    assert "hush" not in json.dumps(description)
    assert (description["model"], description["server"]) == ("m", "http://127.0.0.1:0/v1")
    assert (description["settings"]["temperature"], description["settings"]["extra_body"]["top_k"]) == (
        0.5,
        3,
    )
