"""What the page is told, and who may be told it."""

import pytest

from greenroom.agents import AssistantAgent
from greenroom.runtime import AgentId, BaseAgent
from greenroom.service import ANY_OWNER
from greenroom.teams import RoundRobinGroupChat
from support.browser import serving
from support.model_server import DROP, ModelServer, Raw, chunk, error
from support.served import SECRET, Client


class Keeper(BaseAgent):
    durable = True

    def __init__(self):
        super().__init__("Keeps nothing.")

    async def on_message_impl(self, message, ctx):
        pass

    async def save_state(self):
        return {}

    async def load_state(self, state):
        pass


async def actors(runtime):
    await Keeper.register(runtime, "keeper", Keeper)
    await runtime.schedule("later", "Wake up", AgentId("keeper", "k"), after=3600)


def test_a_tenant_sees_no_ask_prompt_or_actor_of_another():
    def owner(request):
        return request.headers.get("x-tenant", ANY_OWNER)

    with (
        serving(owner=owner, actors=actors) as operator,
        Client(operator.base_url, headers={"x-tenant": "acme"}) as acme,
        Client(operator.base_url, headers={"x-tenant": "globex"}) as globex,
    ):
        [ask] = acme.finish("t", "careful")["waiting"]
        call = acme.get("/conversations/t/timeline").json()["sections"][-1]["model_calls"][0]["number"]
        for path in "timeline", "chart", "actors?full=clerk", f"prompt?call={call}", f"answers/{ask['id']}":
            codes = [each.get(f"/conversations/t/{path}").status_code for each in (acme, operator, globex)]
            assert codes == [200, 200, 404], path
        assert globex.post("/conversations/t/rerun", json={}).status_code == 404
        assert [len(each.get("/asks").json()["asks"]) for each in (acme, operator, globex)] == [1, 1, 0]
        assert acme.get("/conversations/t/prompt?call=0").status_code == 404

        assert [each["id"] for each in operator.get("/actors").json()["actors"]] == ["keeper/k"]
        assert operator.get("/actor?id=hosted.careful/t").status_code == 404
        assert operator.get("/actor?id=keeper").status_code == 422
        assert [acme.get(path).status_code for path in ("/actors", "/actor?id=keeper/k")] == [403, 404]


@pytest.mark.parametrize(
    ("authorize", "codes"),
    [
        (lambda request, id: True, [403, 200, 404, 404]),
        (lambda request, id, action: action in ("read", "send"), [403, 403, 404, 404]),
        (
            lambda request, id, action: action in ("read", "send", "inspect", "read_actor"),
            [200, 403, 200, 403],
        ),
    ],
)
def test_prompts_reruns_and_actors_each_need_their_own_leave(authorize, codes):
    with serving(authorize=authorize, actors=actors) as client:
        client.finish("t", "echo")
        call = client.get("/conversations/t/timeline?start=1").json()["sections"][0]["model_calls"][0]
        replies = [
            client.get(f"/conversations/t/prompt?call={call['number']}"),
            client.post("/conversations/t/rerun", json={}),
            client.get("/actor?id=keeper/k"),
            client.post("/actor/retry?id=keeper/k&letter=1"),
        ]
        assert [each.status_code for each in replies] == codes


def test_a_rerun_refuses_a_bad_edit_and_hides_a_models_error():
    with serving() as client:
        client.finish("t", "plain")
        request = client.messages("t")[1]["id"]
        for body, code in (
            ({"edit": {request: "x"}}, 422),
            ({"edit": {"none": "x"}}, 404),
            ({"from_turn": 9}, 404),
        ):
            assert client.post("/conversations/t/rerun", json=body).status_code == code
        client.finish("k", "locked_out")
        reply = client.post("/conversations/k/rerun", json={})
        assert (reply.status_code, reply.json()["detail"][:36]) == (
            502,
            "The model of oracle refused the key.",
        )


def test_marks_inside_code_paths_and_sums_stay_as_they_are(client):
    kept = r"2*3*4, x**2 + y**2, __init__.py, C:\Users\_me\.config, src/*/*.py, **/*.js, f(*a)*g(*b), &lt;"
    client.finish("t", "echo", f"{kept}\n\n**Note:** *one*, (**two**) and 这是**重点**吗")
    [html] = client.get("/conversations/t/markdown?start=1").json()[0]
    assert html.splitlines() == [
        f"<p>{kept.replace('&', '&amp;')}</p>",
        "<p><strong>Note:</strong> <em>one</em>, (<strong>two</strong>) and 这是<strong>重点</strong>吗</p>",
    ]


def test_each_way_for_a_model_to_be_unavailable_has_its_own_cause():
    causes = {
        "answered with the server error 500": error(500, SECRET),
        "broke off its reply": Raw([chunk({"content": "Hel"}), DROP]),
        "broke off its reply.": Raw([chunk({"content": "Hel"})]),
    }

    def team():
        agent = AssistantAgent("clerk", server.client(max_retries=0), model_client_stream=True)
        return RoundRobinGroupChat([agent], max_turns=1)

    with ModelServer(*causes.values()) as server, serving({"desk": team}) as client:
        for number, cause in enumerate(causes):
            reason = client.finish(f"t{number}", None)["reason"]
            assert reason.startswith(f"The model of clerk {cause}") and SECRET not in reason


@pytest.mark.parametrize(
    "text",
    ["[" * 49_000, "|a" * 1000 + "\n" + "|-" * 1000 + "\na" * 1000, "- " * 10 + "pay 5"],
    ids=["brackets", "a wide table", "a deep list"],
)
def test_text_that_would_parse_slowly_or_in_part_stays_plain(client, text):
    client.finish("t", "echo", text)
    assert client.get("/conversations/t/markdown").json() == [[None], [None]]
