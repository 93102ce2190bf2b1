"""A2A over JSON-RPC. A context is a conversation, and a task is one exchange in it."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from importlib.metadata import version
from typing import Any, NoReturn, cast

from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import a2a_pb2 as pb
from a2a.utils import errors
from fastapi import APIRouter, HTTPException, Request, Response
from sse_starlette.sse import EventSourceResponse

from greenroom.agents.models import Image
from greenroom.teams._internal import Exchange

from .._errors import explain
from .._routes import Here, Visit
from .._shapes import Reply, as_json
from ._a2a_tasks import Update, needs_naming, task_id, task_view, updates
from ._requests import STOPPING, ReplyStream, checked_json, while_connected
from ._session import ProtocolSession, caller, digest, require_team
from ._text import answer_of, image_of, question, task_of

router = APIRouter()
_CARD = "/.well-known/agent-card.json"


@router.get(f"/a2a/{{team}}{_CARD}")
async def card(team: str, here: Here, request: Request) -> Response:
    require_team(here, team)
    about, url = f"The team {team}.", str(request.url.replace(query="")).removesuffix(_CARD)
    card = pb.AgentCard(
        name=team,
        description=about,
        version=version("greenroom"),
        supported_interfaces=[pb.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=pb.AgentCapabilities(streaming=True),
        default_input_modes=["text/plain", "image/png", "image/jpeg", "image/gif", "image/webp"],
        default_output_modes=["text/plain"],
        skills=[pb.AgentSkill(id=team, name=team, description=about, tags=["team"])],
    )
    if request.headers.get("authorization", "").lower().startswith("bearer "):
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    return Reply(agent_card_to_dict(card))


@router.post("/a2a/{team}")
async def call(team: str, here: Here, request: Request) -> Response:
    require_team(here, team)
    try:
        body = await checked_json(request)
    except HTTPException as problem:
        if problem.status_code != 400:
            raise
        return Reply(build_error_response(None, JSONParseError(message=problem.detail)))
    dispatcher = JsonRpcDispatcher(_Handler(here, team))
    response = await while_connected(request, lambda: dispatcher.handle_requests(request))
    if isinstance(response, EventSourceResponse):
        farewell = build_error_response(body.get("id"), errors.InternalError(message=STOPPING))
        events = cast(AsyncGenerator[Any], response.body_iterator)
        return ReplyStream(here.backend, events, {"event": "error", "data": as_json(farewell)})
    return response


@contextmanager
def _explained() -> Iterator[None]:
    """The dispatcher would tell the client any exception's text."""
    try:
        yield
    except errors.A2AError:
        raise
    except Exception as error:
        problem = explain(error)
        kinds = {
            404: errors.TaskNotFoundError,
            409: errors.UnsupportedOperationError,
            422: errors.InvalidParamsError,
        }
        if kind := kinds.get(problem.status_code):
            raise kind(message=problem.detail) from None
        raise problem from None


class _Handler(RequestHandler):
    """For one request. The SDK's own handler would run tasks itself, and keep paused ones in memory."""

    def __init__(self, visit: Visit, team: str) -> None:
        self._visit, self._team = visit, team

    @validate_request_params
    async def on_message_send(self, params: pb.SendMessageRequest, context: ServerCallContext) -> pb.Task:
        with _explained(), self._visit.backend.reader():
            session, exchange = await self._take(params)
            if not params.configuration.return_immediately:
                async for _ in session.follow(exchange, exchange.replies):
                    pass
            return _with_history(task_view(session, exchange), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: pb.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        with _explained():
            with self._visit.backend.reader():
                session, exchange = await self._take(params)
            async with aclosing(updates(session, exchange)) as stream:
                async for update in stream:
                    yield (
                        _with_history(update, params.configuration) if isinstance(update, pb.Task) else update
                    )

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: pb.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        with _explained():
            session, exchange = await self._find(params.id)
            if exchange.is_over:
                raise errors.UnsupportedOperationError(message="The task is over. Use GetTask.")
            async with aclosing(updates(session, exchange)) as stream:
                async for update in stream:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: pb.GetTaskRequest, context: ServerCallContext) -> pb.Task:
        with _explained():
            return _with_history(task_view(*await self._find(params.id)), params)

    @validate_request_params
    async def on_cancel_task(self, params: pb.CancelTaskRequest, context: ServerCallContext) -> pb.Task:
        with _explained():
            session, exchange = await self._find(params.id)
            if not exchange.is_over:
                await session.cancel()
            if session.outcome(exchange).state != "cancelled":
                raise errors.TaskNotCancelableError(message="The task is over")
            return task_view(session, exchange)

    async def _find(self, id: str) -> tuple[ProtocolSession, Exchange]:
        if conversation := id.partition(":")[2]:
            session = await ProtocolSession.open(self._visit, self._team, conversation)
            for exchange in session.exchanges:
                if task_id(session, exchange) == id:
                    return session, exchange
        raise errors.TaskNotFoundError

    async def _take(self, params: pb.SendMessageRequest) -> tuple[ProtocolSession, Exchange]:
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        message = params.message
        if message.role != pb.ROLE_USER:
            raise errors.InvalidParamsError(message="A message's role must be ROLE_USER")
        task, key = task_of([_part(each) for each in message.parts]), f"a2a {digest(message.message_id)}"
        if not message.task_id:
            id = message.context_id or f"a2a-{digest(await caller(self._visit), self._team, key)}"
            session = await ProtocolSession.open(self._visit, self._team, id)
            return session, await session.send([task], key)
        session, exchange = await self._find(message.task_id)
        if message.context_id not in ("", session.id):
            raise errors.InvalidParamsError(message="The task belongs to another context")
        if not session.find(key):  # a yes that is sent again must not approve the next ask
            if not all(part.HasField("text") for part in message.parts):
                raise errors.ContentTypeNotSupportedError(message="An answer is text")
            await _answer(session, exchange, task.to_text(), key)
        return session, exchange

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_list_tasks(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError(message="Tasks are not listed. Use GET /conversations.")

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError(message="There is no extended card")


async def _answer(session: ProtocolSession, exchange: Exchange, text: str, key: str) -> None:
    if not (asks := session.outcome(exchange).asks):
        raise HTTPException(409, "The task is not waiting for input. Send a new one, with no taskId.")
    ask = asks[0]
    is_named = text.rstrip().endswith(f" {ask.id}")
    value = answer_of(ask, text.rstrip().removesuffix(f" {ask.id}") if is_named else text)
    by_name = needs_naming(exchange, asks)
    if value is None or (by_name and not is_named):
        raise HTTPException(422, f"That does not answer the open ask. {question(ask, by_name=by_name)}")
    await session.answer((ask, value, key))


def _part(part: pb.Part) -> str | Image:
    if part.HasField("text"):
        return part.text
    if part.HasField("raw") and part.media_type.startswith("image/"):
        return image_of(part.raw)
    raise errors.ContentTypeNotSupportedError(message="A message holds only text, and images as bytes")


def _with_history(task: pb.Task, wish: pb.SendMessageConfiguration | pb.GetTaskRequest) -> pb.Task:
    if wish.HasField("history_length"):
        del task.history[: max(0, len(task.history) - wish.history_length)]
    return task
