"""The service keeps its latest long conversations in memory, and must not show one that has changed."""

import gc

from greenroom.agents import AssistantAgent
from greenroom.service import create_app
from greenroom.state import Recording
from greenroom.teams import RoundRobinGroupChat
from support.desk import RuleModel
from support.served import hosting, until


def parrot():
    return RoundRobinGroupChat(
        [AssistantAgent("parrot", RuleModel(lambda said: said[1].content))], max_turns=50
    )


def is_kept():
    gc.collect()
    return any(type(each) is Recording and each.id == "long" for each in gc.get_objects())


def test_a_long_conversation_is_kept_up_to_date_until_it_is_deleted():
    def thread():
        return client.get("/conversations/long/actors", params={"full": ""}).json()["message_thread"]

    with hosting(create_app({"parrot": parrot}, store="runs.db")) as client:
        for length in 51, 102:
            client.finish("long", "parrot", "Polly")
            assert [each["content"] for each in thread()] == ["Polly"] * length
        assert is_kept()
        assert client.delete("/conversations/long").status_code == 204
        until(lambda: not is_kept())
        client.finish("long", "parrot", "Cracker")
        assert [each["content"] for each in thread()] == ["Cracker"] * 51
