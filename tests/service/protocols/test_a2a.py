"""A2A, through the SDK's client."""

from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from a2a.client import A2AClientError, ClientConfig, ClientFactory
from a2a.types import a2a_pb2 as pb
from a2a.utils import errors

from support.served import PATIENCE, SECRET
from support.till import TENANTS, paid, serving, till_process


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


async def test_a_failed_task_hides_its_text_and_stays_failed_while_its_context_goes_on():
    with serving("a2a") as (_, url):
        async with connect(url, "fragile") as client:
            failed = await send(client, "Hi", context_id="c")
            assert failed.status.state == pb.TASK_STATE_FAILED and SECRET not in str(failed)
            Path("mended").touch()
            assert said(await send(client, "Again", context_id="c")) == [("oracle", "Mended.")]
            assert await client.get_task(pb.GetTaskRequest(id=failed.id)) == failed
