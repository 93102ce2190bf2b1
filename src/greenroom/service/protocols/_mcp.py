"""MCP over streamable HTTP. A team is a tool, a call is an exchange, and an ask is an elicitation."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from secrets import token_hex
from typing import Any, Literal

import anyio
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ConfigDict, Field
from sse_starlette.sse import AppStatus
from starlette.types import Message, Receive, Scope, Send

from greenroom.state import AlreadyAnsweredError, Ask
from greenroom.teams._internal import Exchange, Token

from .._errors import explain
from .._routes import Here, Visit
from .._shapes import Text
from ._requests import checked_json, first_of, shutdown, validated
from ._session import ProtocolSession, digest
from ._text import Replies, task_of

router = APIRouter()
Context = ServerRequestContext[Any, Request]

_STOPPING = "The server is shutting down. The run is kept, so call again with its conversation and no task."
_FORMS = {  # for each kind of ask, its form's one field
    "approval": ("approved", {"type": "boolean", "title": "Approve"}),
    "outcome": ("tookEffect", {"type": "boolean", "title": "It took effect"}),
    "input": ("text", {"type": "string", "title": "Your answer"}),
}


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: Text | None = Field(None, description="What the team should do, or the answer to its question.")
    conversation: str | None = Field(
        None,
        description="From an earlier result, to go on with that conversation. Leave it out to start one. "
        "Give it with no task to see where it stands.",
    )


class OpenAsk(BaseModel):
    id: str
    kind: str
    prompt: str


class Result(BaseModel):
    conversation: str
    status: Literal["done", "asking", "cancelled", "failed"]
    reply: str
    asks: list[OpenAsk]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """A client from before 2026 can only be asked within a session, which ties it to this process."""
    server = Server("greenroom", version=version("greenroom"), on_list_tools=_list, on_call_tool=_call)
    size = 2**62  # the service has a limit of its own
    stateless = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=size)
    stateful = StreamableHTTPSessionManager(server, max_request_body_size=size)
    async with stateless.run(), stateful.run():
        app.state.mcp, app.state.mcp_is_open = (stateless, stateful), True
        try:
            yield
        finally:
            app.state.mcp_is_open = False


@router.api_route("/mcp", methods=["GET", "POST", "DELETE"])
@router.api_route("/mcp/", methods=["GET", "POST", "DELETE"])
async def serve(here: Here, request: Request) -> Response:
    if request.method == "GET":  # for messages outside any call, of which there are none
        raise HTTPException(405, "There is no event stream here", {"Allow": "POST, DELETE"})
    needs_session = "mcp-session-id" in request.headers
    match await checked_json(request) if request.method == "POST" else None:
        case {"method": "initialize", "params": {"capabilities": {"elicitation": {}}}}:
            needs_session = True
    request.state.visit, request.state.has_hung_up = here, False
    stateless, stateful = request.app.state.mcp
    return _Handover(stateful if needs_session else stateless, await request.body())


class _Handover(Response):
    """Lets the SDK answer a request whose body has been read."""

    def __init__(self, manager: StreamableHTTPSessionManager, body: bytes) -> None:
        super().__init__()
        self._manager = manager
        self._unread: list[Message] = [{"type": "http.request", "body": body}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_again() -> Message:
            message = self._unread.pop() if self._unread else await receive()
            scope["state"]["has_hung_up"] |= message["type"] == "http.disconnect"
            return message

        await self._manager.handle_request(scope, receive_again, send)


def _visit(context: Context) -> Visit:
    """Each request is judged by its own headers, also within a session."""
    assert context.request is not None
    visit: Visit = context.request.state.visit
    return visit


def _is_clients_doing(context: Context) -> bool:
    """Whether a call that was cancelled was cancelled by its client. A server that stops keeps its runs."""
    request = context.request
    assert request is not None
    if AppStatus.should_exit or not request.app.state.mcp_is_open:
        return False
    return request.state.has_hung_up or "mcp-session-id" in request.headers


def _teams_by_tool(visit: Visit) -> dict[str, str]:
    """A client passes a tool's name on to its model, whose provider allows only plain ones."""

    def plain(team: str) -> str:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", team)
        return name if name == team and len(name) <= 64 else f"{name[:57]}_{digest(team)[:6]}"

    return {plain(team): team for team in visit.backend.host.teams}


async def _list(context: Context, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
    visit = _visit(context)
    tools = [
        types.Tool(
            name=name,
            description=visit.backend.parts.factories.describe(team) or f"Give a task to the team {team}.",
            input_schema=Arguments.model_json_schema(),
            output_schema=Result.model_json_schema(),
        )
        for name, team in _teams_by_tool(visit).items()
    ]
    return types.ListToolsResult(tools=tools)


async def _call(
    context: Context, params: types.CallToolRequestParams
) -> types.CallToolResult | types.InputRequiredResult:
    visit = _visit(context)
    teams = _teams_by_tool(visit)
    if params.name not in teams:
        raise MCPError(types.INVALID_PARAMS, f"There is no team {params.name!r:.80}. Choose from {[*teams]}.")
    notes = []
    try:
        with visit.backend.reader():
            session, exchange, start = await _begin(visit, teams[params.name], params)
            notes.append(f"Conversation: {session.name}")
            call = _Call(context, session, exchange, start)
            return await first_of(partial(call.run, params), partial(shutdown, _STOPPING))
    except Exception as error:  # the SDK would tell the client any exception's text
        text = "\n".join([explain(error).detail, *notes])
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


async def _begin(
    visit: Visit, team: str, params: types.CallToolRequestParams
) -> tuple[ProtocolSession, Exchange, int]:
    """Act on a call's arguments. Gives the exchange to follow, and from where."""
    if params.request_state:  # the same call again, with answers. Access is checked as for any id
        request, _, name = params.request_state.partition(":")
        session = await ProtocolSession.open(visit, team, name)
        for exchange in session.exchanges:
            if exchange.request == request:
                return session, exchange, exchange.replies
        raise HTTPException(404, "The call that this one repeats is not known")
    given = validated(params.arguments or {}, Arguments)
    if given.task is None and given.conversation is None:
        raise HTTPException(422, "Give a task, or the conversation of an earlier result")
    session = await ProtocolSession.open(visit, team, given.conversation or f"mcp-{token_hex(16)}")
    if given.conversation and not session.exchanges:  # a model that makes ids up would share "1" with others
        raise HTTPException(404, f"There is no conversation {session.name!r}. Leave it out to start one.")
    if given.task is None:
        return session, session.exchanges[-1], session.exchanges[-1].replies
    task = task_of([given.task])
    # The caller is a model, so its text may answer a question, but never approve.
    if session.asks and session.asks[0].kind == "input":
        exchange, start = session.exchanges[-1], session.end_of(session.exchanges[-1])
        await session.answer((session.asks[0], given.task, token_hex(16)))
        return session, exchange, start
    exchange = await session.send([task], token_hex(16))
    return session, exchange, exchange.replies


class _Call:
    def __init__(self, context: Context, session: ProtocolSession, exchange: Exchange, start: int) -> None:
        self._context, self._session, self._exchange, self._start = context, session, exchange, start
        self._note, self._progress = "", 0

    async def run(
        self, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        client = self._context.session.client_capabilities
        has_forms = client and client.elicitation and (client.elicitation.form or not client.elicitation.url)
        is_willing = await self._answer(params.input_responses or {})
        is_only_looking = not (params.request_state or (params.arguments or {}).get("task"))
        while (asks := await self._wait(may_cancel=not is_only_looking)) and has_forms and is_willing:
            if self._context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return types.InputRequiredResult(
                    input_requests={ask.id: types.ElicitRequest(params=self._form(ask)) for ask in asks},
                    request_state=f"{self._exchange.request}:{self._session.name}",
                )
            form = self._form(asks[0])
            response = await self._context.session.elicit_form(
                form.message, form.requested_schema, self._context.request_id
            )
            is_willing = await self._answer({asks[0].id: response})
        return self._result()

    async def _answer(self, responses: dict[str, Any]) -> bool:
        """False if the person has left an ask open, which is then not put to them again."""
        is_willing = True
        for ask in self._session.outcome(self._exchange).asks:
            if isinstance(response := responses.get(ask.id), types.ElicitResult):
                value = _value(ask, response)
                try:
                    if value is not None:
                        with suppress(AlreadyAnsweredError):  # the first answer stands
                            await self._session.answer((ask, value, f"mcp answer {ask.id}"))
                except HTTPException as refusal:
                    if refusal.status_code != 403:
                        raise
                    self._note, value = f"{refusal.detail}.", None
                is_willing &= value is not None
        return is_willing

    async def _wait(self, *, may_cancel: bool) -> list[Ask]:
        """Until the exchange is over or asks something. Cancelling a call cancels the run that it began."""
        try:
            async with aclosing(self._session.follow(self._exchange, self._start)) as items:
                async for item in items:
                    if not isinstance(item, Token):
                        self._progress += 1
                        await self._context.session.report_progress(self._progress, message=item["source"])
        except anyio.get_cancelled_exc_class():
            if may_cancel and _is_clients_doing(self._context):
                with anyio.CancelScope(shield=True):
                    await self._session.cancel_unattended(self._exchange)
            raise
        return self._session.outcome(self._exchange).asks

    def _form(self, ask: Ask) -> types.ElicitRequestFormParams:
        """The person has seen none of the run, so a request for input starts with the team's last words."""
        name, field = _FORMS[ask.kind]
        lead = [text for _, text in self._said()[-1:]] if ask.kind == "input" else []
        return types.ElicitRequestFormParams(
            message="\n\n".join([*lead, ask.prompt]),
            requested_schema={"type": "object", "properties": {name: field}, "required": [name]},
        )

    def _said(self) -> list[tuple[str, str]]:
        """The team's replies to this call, each with its speaker."""
        replies = Replies(self._session.messages(self._exchange.replies, self._start))
        messages = self._session.messages(self._start, self._exchange.end)
        return [(each["source"], text) for each in messages if (text := replies.said_in(each).text)]

    def _result(self) -> types.CallToolResult:
        session, outcome, said = self._session, self._session.outcome(self._exchange), self._said()
        is_solo = len({source for source, _ in said}) == 1
        reply = "\n\n".join(text if is_solo else f"{source}: {text}" for source, text in said)
        asks = [OpenAsk(id=ask.id, kind=ask.kind, prompt=ask.prompt) for ask in outcome.asks]
        result = Result.model_validate(
            {"conversation": session.name, "status": outcome.state, "reply": reply, "asks": asks}
        )
        notes = [self._note, outcome.failure, *map(_pending, outcome.asks)]
        notes += ["The run was cancelled."] * (outcome.state == "cancelled") + [
            f"Conversation: {session.name}"
        ]
        return types.CallToolResult(
            content=[
                types.TextContent(text=text) for text in (reply, "\n".join(filter(None, notes))) if text
            ],
            structured_content=result.model_dump(),
            is_error=outcome.state == "failed",
        )


def _value(ask: Ask, response: types.ElicitResult) -> str | bool | None:
    """None leaves the ask open. Declining is a no only for an approval: a no to an outcome runs a call."""
    if response.action != "accept":
        return False if (response.action, ask.kind) == ("decline", "approval") else None
    match ask.kind, (response.content or {}).get(name := _FORMS[ask.kind][0]):
        case ("input", str(text)) if text.strip():
            return text
        case ("approval" | "outcome", bool(verdict)):
            return verdict
    raise HTTPException(422, f"The answer to the ask {ask.id!r} needs the field {name!r}, as its form says")


def _pending(ask: Ask) -> str:
    if ask.kind == "input":
        return (
            f"The team asks: {ask.prompt.strip()}\nCall again with this conversation, and answer as the task."
        )
    return (
        f"The team is waiting for a person to decide: {ask.prompt.strip()}\n"
        "They can answer on the team's page. Then call again with this conversation and no task."
    )
