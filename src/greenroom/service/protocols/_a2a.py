"""A2A over JSON-RPC. A context is a conversation, and a task is one exchange in it."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from email.utils import formatdate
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
from google.protobuf.json_format import MessageToDict
from sse_starlette.sse import EventSourceResponse

from greenroom.agents.messages import BaseChatMessage
from greenroom.agents.models import Image
from greenroom.teams import KeyReusedError
from greenroom.teams._internal import Exchange, request_id

from .._errors import explain
from .._routes import Here, Visit
from .._shapes import Reply, as_json
from ._a2a_listing import list_tasks
from ._a2a_tasks import Update, direct_reply, needs_naming, task_id, task_view, updates
from ._requests import STOPPING, ReplyStream, checked_json, while_connected
from ._session import ProtocolSession, caller, digest, require_team
from ._text import answer_of, image_of, question, task_of

router = APIRouter()
_CARD = "/.well-known/agent-card.json"
_IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"]
_STARTED = formatdate(usegmt=True)  # a card changes only with the code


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
        default_input_modes=["text/plain", "application/json", *_IMAGES],
        default_output_modes=["text/plain", "application/json", *_IMAGES],
        skills=[pb.AgentSkill(id=team, name=team, description=about, tags=["team"])],
    )
    if request.headers.get("authorization", "").lower().startswith("bearer "):
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    content = agent_card_to_dict(card)
    headers = {
        "Cache-Control": "private, max-age=300",
        "Vary": "Authorization",
        "ETag": f'"{digest(content)}"',
        "Last-Modified": _STARTED,
    }
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Reply(content, headers=headers)


@router.post("/a2a/{team}")
@router.post("/a2a/{team}/")  # some clients join a path to the card's URL, and follow no redirect
async def call(team: str, here: Here, request: Request) -> Response:
    require_team(here, team)
    try:
        body = await checked_json(request)
    except HTTPException as problem:
        if problem.status_code != 400:
            raise
        if "json" not in request.headers.get("content-type", "json").lower():
            unsupported = errors.ContentTypeNotSupportedError(
                message=f"{problem.detail}. Send application/json."
            )
            return Reply(build_error_response(None, unsupported))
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
    async def on_message_send(
        self, params: pb.SendMessageRequest, context: ServerCallContext
    ) -> pb.Task | pb.Message:
        with _explained(), self._visit.backend.reader():
            session, exchange = await self._take(params)
            if not params.configuration.return_immediately:
                async for _ in session.follow(exchange, exchange.replies):
                    pass
            return direct_reply(session, exchange) or _with_history(
                task_view(session, exchange), params.configuration
            )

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
            async with aclosing(updates(session, exchange, past_asks=True)) as stream:
                async for update in stream:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: pb.GetTaskRequest, context: ServerCallContext) -> pb.Task:
        with _explained():
            return _with_history(task_view(*await self._find(params.id)), params)

    @validate_request_params
    async def on_list_tasks(
        self, params: pb.ListTasksRequest, context: ServerCallContext
    ) -> pb.ListTasksResponse:
        with _explained(), self._visit.backend.reader():
            page = await list_tasks(self._visit, self._team, params)
            for task in page.tasks:
                _with_history(task, params)
            return page

    @validate_request_params
    async def on_cancel_task(self, params: pb.CancelTaskRequest, context: ServerCallContext) -> pb.Task:
        with _explained():
            session, exchange = await self._find(params.id)
            await session.cancel(exchange)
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
            return await self._start(message.context_id, task, key)
        session, exchange = await self._find(message.task_id)
        if message.context_id not in ("", session.name):
            raise errors.InvalidParamsError(message="The task belongs to another context")
        # A yes that is sent again must not approve the next ask, so a verdict goes by its id alone.
        # A person's input goes by its words too, or a second one under the same id would be dropped.
        input_key, asks = f"{key} {digest(task.to_text())}", session.outcome(exchange).asks
        is_input = bool(asks) and asks[0].kind == "input"
        is_tasks_key = exchange.request == request_id(session.id, key)
        if not (session.find(input_key) or (session.find(key) and not (is_input and is_tasks_key))):
            if not all(part.HasField("text") for part in message.parts):
                raise errors.ContentTypeNotSupportedError(message="An answer is text")
            await _answer(session, exchange, task.to_text(), input_key if is_input else key)
        return session, exchange

    async def _start(
        self, context_id: str, task: BaseChatMessage, key: str
    ) -> tuple[ProtocolSession, Exchange]:
        async def start_in(name: str) -> tuple[ProtocolSession, Exchange]:
            session = await ProtocolSession.open(self._visit, self._team, name)
            return session, await session.send([task], key)

        if context_id:
            return await start_in(context_id)
        who = await caller(self._visit)
        try:
            return await start_in(f"a2a-{digest(who, self._team, key)}")
        except KeyReusedError:  # clients that share a token may number their messages alike
            return await start_in(f"a2a-{digest(who, self._team, key, task.dump()['content'])}")

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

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
    if part.HasField("data"):
        return json.dumps(_whole_numbers(MessageToDict(part.data)), ensure_ascii=False)
    kind = part.media_type.partition(";")[0].strip().lower()
    if part.HasField("raw") and kind.startswith("image/"):
        return image_of(part.raw)
    if part.HasField("raw") and (kind.startswith("text/") or kind == "application/json"):
        try:
            text = part.raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise errors.InvalidParamsError(message="A text file must be in UTF-8") from None
        return f"{part.filename}:\n{text}" if part.filename else text
    raise errors.ContentTypeNotSupportedError(
        message="A message holds only text, data, and the bytes of images and text files"
    )


def _whole_numbers(value: Any) -> Any:
    """Protobuf has only floats, and order 7 must not reach a model as 7.0."""
    if isinstance(value, dict):
        return {name: _whole_numbers(each) for name, each in sorted(value.items())}
    if isinstance(value, list):
        return [_whole_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_history(
    task: pb.Task, wish: pb.SendMessageConfiguration | pb.GetTaskRequest | pb.ListTasksRequest
) -> pb.Task:
    if wish.HasField("history_length"):
        del task.history[: max(0, len(task.history) - wish.history_length)]
    return task
