"""A2A, through the SDK's client."""

from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from a2a.client import A2AClientError, ClientConfig, ClientFactory
from a2a.types import a2a_pb2 as pb
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic import BaseModel

from greenroom.agents import BaseChatAgent, Response
from greenroom.agents.messages import MultiModalMessage, StructuredMessage, TextMessage
from greenroom.agents.models import Image
from greenroom.teams import RoundRobinGroupChat
from support.served import PATIENCE, SECRET
from support.till import ANSWER, TENANTS, THOUGHTS, paid, serving, till_process


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def connect(url, team, token=None, streaming=False):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with httpx.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False) as http:
        factory = ClientFactory(ClientConfig(httpx_client=http, streaming=streaming))
        yield await factory.create_from_url(f"{url}/a2a/{team}")


def request(text, id=None, **fields):
    message = pb.Message(
        message_id=id or uuid4().hex, role=pb.ROLE_USER, parts=[pb.Part(text=text)], **fields
    )
    return pb.SendMessageRequest(message=message)


async def send(client, text, id=None, **fields):
    [reply] = [each async for each in client.send_message(request(text, id, **fields))]
    return reply.task


def said(task):
    return [(artifact.name, artifact.parts[0].text) for artifact in task.artifacts]


async def test_an_approval_survives_a_kill_and_a_repeat_pays_once():
    with till_process("a2a") as server:
        async with connect(server.url, "till") as client:
            task = await send(client, "Refund 7 8", "m1")
    assert task.status.state == pb.TASK_STATE_INPUT_REQUIRED
    with till_process("a2a") as server:
        async with connect(server.url, "till") as client:
            assert await client.get_task(pb.GetTaskRequest(id=task.id)) == task
            assert await send(client, "Refund 7 8", "m1") == task
            second = await send(client, "yes", "m2", task_id=task.id)
            assert second.status.message.message_id != task.status.message.message_id
            assert await send(client, "yes", "m2", task_id=task.id) == second  # and not a yes to the second
            with pytest.raises(errors.InvalidParamsError, match="does not answer the open ask"):
                await send(client, f"yes {task.status.message.message_id}", task_id=task.id)
            done = await send(client, "No", "m3", task_id=task.id)
            assert done.status.state == pb.TASK_STATE_COMPLETED
            assert await send(client, "yes", "m2", task_id=task.id) == done
            assert await send(client, "Refund 7 8", "m1") == done
    [order] = paid()
    assert str(order) in task.status.message.parts[0].text and f"refunded {order}" in said(done)[0][1]


async def test_a_task_that_waits_can_be_cancelled_and_then_takes_no_yes():
    with serving("a2a") as (_, url):
        async with connect(url, "till") as client:
            task = await send(client, "Refund 7")
            for _ in range(2):
                cancelled = await client.cancel_task(pb.CancelTaskRequest(id=task.id))
                assert cancelled.status.state == pb.TASK_STATE_CANCELED
            later = await send(client, "Refund 8", context_id=task.context_id)
            with pytest.raises(errors.UnsupportedOperationError, match="not waiting"):
                await send(client, "yes", task_id=task.id)
            await client.cancel_task(pb.CancelTaskRequest(id=task.id))
            assert await client.get_task(pb.GetTaskRequest(id=later.id)) == later
    assert paid() == []


async def test_it_streams_tokens_and_cancels():
    with serving("a2a") as (_, url):
        async with connect(url, "teller", streaming=True) as client:
            stream = client.send_message(request("A story"))
            task = (await anext(stream)).task
            assert (await anext(stream)).artifact_update.artifact.parts[0].text == "Once upon "
            cancelled = await client.cancel_task(pb.CancelTaskRequest(id=task.id))
            assert cancelled.status.state == pb.TASK_STATE_CANCELED
            assert [each async for each in stream][-1].status_update.status.state == pb.TASK_STATE_CANCELED

            stream = client.send_message(request("Another", context_id=task.context_id))
            other = (await anext(stream)).task
            first = (await anext(stream)).artifact_update
            watcher = client.subscribe(pb.SubscribeToTaskRequest(id=other.id))
            assert (await anext(watcher)).task.status.state == pb.TASK_STATE_WORKING
            Path("story").touch()
            assert (await anext(stream)).artifact_update.append
            Path("ending").touch()
            for each in stream, watcher:
                *_, whole, end = [update async for update in each]
                assert whole.artifact_update.artifact.artifact_id == first.artifact.artifact_id
                assert whole.artifact_update.artifact.parts[0].text == "Once upon a time"
                assert end.status_update.status.state == pb.TASK_STATE_COMPLETED
            assert await client.get_task(pb.GetTaskRequest(id=task.id)) == cancelled
            with pytest.raises(errors.TaskNotCancelableError):
                await client.cancel_task(pb.CancelTaskRequest(id=other.id))


async def test_input_is_answered_with_text_and_bad_messages_are_refused():
    with serving("a2a") as (_, url):
        async with connect(url, "interview") as client:
            task = await send(client, "Hi", "m1", context_id="c")
            for error, text, fields in [
                (errors.InvalidParamsError, "Ada", {"task_id": task.id, "context_id": "other"}),
                (errors.InvalidParamsError, " ", {"task_id": task.id}),
                (errors.InvalidParamsError, "Bye", {"id": "m1", "context_id": "c"}),
                (errors.TaskNotFoundError, "Ada", {"task_id": "nothing"}),
                (errors.UnsupportedOperationError, "Ada", {"context_id": "c"}),
            ]:
                with pytest.raises(error):
                    await send(client, text, **fields)
            done = await send(client, "Ada", task_id=task.id)
            assert said(done) == [("host", "Your name?"), ("greeter", "Hello, Ada"), ("closer", "Bye")]
            with pytest.raises(errors.UnsupportedOperationError):
                await send(client, "More", task_id=task.id)


async def test_a_yes_is_not_taken_for_an_ask_that_the_client_has_not_seen():
    with serving("a2a") as (page, url):
        async with connect(url, "till") as client:
            task = await send(client, "Refund 7 8", context_id="c")
            with pytest.raises(errors.InvalidParamsError):
                await send(client, "yes, but only half", task_id=task.id)
            page.answer("c", {"id": task.status.message.message_id}, False).raise_for_status()
            with pytest.raises(errors.InvalidParamsError, match="does not answer the open ask"):
                await send(client, "yes", task_id=task.id)
            assert paid() == []
            ask = (await client.get_task(pb.GetTaskRequest(id=task.id))).status.message
            await send(client, f"yes {ask.message_id}", task_id=task.id)
    assert len(paid()) == 1


async def test_only_the_owners_manager_approves():
    with serving("a2a", **TENANTS) as (_, url):
        async with connect(url, "till", "acme-clerk") as client:
            task = await send(client, "Refund 7", "m1")
            with pytest.raises(A2AClientError, match="403"):
                await send(client, "yes", task_id=task.id)
        async with connect(url, "till", "rival-manager") as client:
            with pytest.raises(errors.TaskNotFoundError):
                await send(client, "yes", task_id=task.id)
            with pytest.raises(errors.TaskNotFoundError):
                await client.get_task(pb.GetTaskRequest(id=task.id))
            with pytest.raises(errors.TaskNotFoundError):
                await client.cancel_task(pb.CancelTaskRequest(id=task.id))
            assert (await send(client, "Refund 7", "m1")).context_id != task.context_id
        assert paid() == []
        async with connect(url, "till", "acme-manager") as client:
            await send(client, "yes", task_id=task.id)
    assert paid() == [7]


async def test_tasks_are_listed_newest_first_in_pages_and_by_filter():
    with serving("a2a") as (_, url):
        async with connect(url, "till") as client, connect(url, "parrot") as other:
            await send(other, "Of another team")
            one, two = await send(client, "Refund 1", context_id="a"), await send(client, "Refund 2")
            await send(client, "yes", task_id=one.id)
            three = await send(client, "Refund 3", context_id="a")

            async def listed(**wish):
                return [each.id for each in (await client.list_tasks(pb.ListTasksRequest(**wish))).tasks]

            assert await listed() == [three.id, one.id, two.id]
            assert await listed(context_id="a") == [three.id, one.id]
            assert await listed(context_id="nothing") == []
            assert await listed(status=pb.TASK_STATE_INPUT_REQUIRED) == [three.id, two.id]
            assert await listed(status_timestamp_after=three.status.timestamp) == [three.id]

            page = await client.list_tasks(pb.ListTasksRequest(page_size=2, history_length=0))
            assert (page.total_size, said(page.tasks[1]), len(page.tasks[1].history)) == (3, [], 0)
            last = await client.list_tasks(pb.ListTasksRequest(page_size=2, page_token=page.next_page_token))
            assert (list(last.tasks), last.next_page_token) == ([two], "")
            whole = await client.list_tasks(pb.ListTasksRequest(include_artifacts=True))
            assert said(whole.tasks[1]) == [("clerk", "Done: refunded 1")]
            for bad in {"page_token": "abcd"}, {"page_size": 0}, {"page_size": 101}, {"history_length": -1}:
                with pytest.raises(errors.InvalidParamsError):
                    await listed(**bad)


async def test_pages_reach_every_task_though_only_the_latest_are_counted(monkeypatch):
    monkeypatch.setattr("greenroom.service.protocols._a2a_listing._COUNTED", 2)
    with serving("a2a") as (_, url):
        async with connect(url, "parrot") as client:
            sent = [(await send(client, "Hi", context_id=context)).id for context in "abcadefb"]
            pages = [await client.list_tasks(pb.ListTasksRequest(page_size=2))]
            while token := pages[-1].next_page_token:
                pages.append(await client.list_tasks(pb.ListTasksRequest(page_size=2, page_token=token)))
    assert [task.id for page in pages for task in page.tasks] == sent[::-1]
    assert 2 < pages[0].total_size < pages[-1].total_size == 8


async def test_a_subscriber_follows_a_task_through_its_asks_and_the_history_has_the_answers():
    with serving("a2a") as (_, url):
        async with connect(url, "interview") as client, connect(url, "interview", streaming=True) as watcher:
            task = await send(client, "Hi", "m")
            updates = watcher.subscribe(pb.SubscribeToTaskRequest(id=task.id))
            assert (await anext(updates)).task == task
            done = await send(client, "Ada", "m", task_id=task.id)  # a careless client's id, used again
            *changes, end = [each async for each in updates]
    texts = [part.text for each in changes for part in each.artifact_update.artifact.parts]
    assert (texts, end.status_update.status) == (["Hello, Ada", "Bye"], done.status)
    assert [each.role for each in done.history] == [pb.ROLE_USER, pb.ROLE_AGENT, pb.ROLE_USER]
    assert done.history[-1].parts[0].text == "Ada"


async def test_other_words_under_a_used_id_start_their_own_context():
    with serving("a2a") as (_, url):
        async with connect(url, "parrot") as client:
            a, b = await send(client, "a", "m1"), await send(client, "b", "m1")
            assert (said(a), said(b)) == ([("parrot", "a")], [("parrot", "b")])
            assert (await send(client, "a", "m1"), await send(client, "b", "m1")) == (a, b)


async def test_reasoning_is_no_artifact():
    with serving("a2a") as (_, url):
        async with connect(url, "thinker", streaming=True) as client:
            for way in THOUGHTS:
                stream = client.send_message(request(way))
                task = (await anext(stream)).task
                Path(way).touch()
                texts = [part.text async for each in stream for part in each.artifact_update.artifact.parts]
                assert texts[-1] == ANSWER and ANSWER.startswith("".join(texts[:-1]))
                assert said(await client.get_task(pb.GetTaskRequest(id=task.id))) == [("thinker", ANSWER)]


class Order(BaseModel):
    number: int


GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00,\x00\x00\x00\x00\x01\x00\x01\x00\x00\x02\x02D\x01\x00;"
REPLIES = {
    "data": StructuredMessage[Order](source="maker", content=Order(number=7)),
    "image": MultiModalMessage(source="maker", content=["Look", Image(GIF)]),
    "file": TextMessage(source="maker", content="a,b", metadata={"filename": "a.csv"}),
    "link": TextMessage(source="maker", content="Here", metadata={"filename": "a.pdf", "url": "/a.pdf"}),
    "direct": TextMessage(source="maker", content="Hello", metadata={"a2a": "message"}),
}


class Maker(BaseChatAgent):
    produced_message_types = tuple({type(each) for each in REPLIES.values()})

    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=REPLIES[messages[-1].content])

    async def on_reset(self, cancellation_token):
        pass


def maker():
    return RoundRobinGroupChat([Maker("maker", "Makes things.")], max_turns=1)


async def test_data_images_and_files_travel_as_parts():
    with serving("a2a", teams=[maker]) as (_, url):
        async with connect(url, "maker") as client, connect(url, "parrot") as parrot:
            data, image, file, link = [
                (await send(client, kind)).artifacts[0].parts for kind in list(REPLIES)[:4]
            ]
            assert MessageToDict(data[0].data) == {"number": 7}
            assert list(image) == [pb.Part(text="Look"), pb.Part(raw=GIF, media_type="image/gif")]
            assert list(file) == [pb.Part(raw=b"a,b", filename="a.csv", media_type="text/csv")]
            assert link[0] == pb.Part(url="/a.pdf", filename="a.pdf", media_type="application/pdf")
            [direct] = [each async for each in client.send_message(request("direct"))]
            assert direct.message.parts[0].text == "Hello"

            sent = request("See")
            sent.message.parts.extend([ParseDict({"data": {"order": 7}}, pb.Part()), file[0]])
            [reply] = [each async for each in parrot.send_message(sent)]
            assert said(reply.task) == [("parrot", 'See\n{"order": 7}\na.csv:\na,b')]
            sent.message.parts.append(link[0])
            with pytest.raises(errors.ContentTypeNotSupportedError):
                await anext(parrot.send_message(sent))


def test_the_card_may_be_cached_and_its_url_takes_a_slash():
    with serving("a2a") as (client, _):
        card = client.get(path := "/a2a/parrot/.well-known/agent-card.json")
        assert card.headers["Cache-Control"] == "private, max-age=300"
        assert client.get(path, headers={"If-None-Match": card.headers["ETag"]}).status_code == 304
        url, version = card.json()["supportedInterfaces"][0]["url"] + "/", {"A2A-Version": "1.0"}
        listed = client.post(
            url, json={"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}, headers=version
        )
        assert (listed.json()["result"]["tasks"], listed.headers["Cache-Control"]) == ([], "no-store")
        assert (
            client.post(url, content="Hi", headers={"Content-Type": "text/plain"}).json()["error"]["code"]
            == -32005
        )


async def test_a_failed_task_hides_its_text_and_stays_failed_while_its_context_goes_on():
    with serving("a2a") as (_, url):
        async with connect(url, "fragile") as client:
            failed = await send(client, "Hi", context_id="c")
            assert failed.status.state == pb.TASK_STATE_FAILED and SECRET not in str(failed)
            Path("mended").touch()
            assert said(await send(client, "Again", context_id="c")) == [("oracle", "Mended.")]
            assert await client.get_task(pb.GetTaskRequest(id=failed.id)) == failed
