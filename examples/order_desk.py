"""An order desk of durable actors that call a model, on several web workers that share one store.

    pip install ".[service]"
    MODEL=name uvicorn examples.order_desk:app --workers 2
    curl -X PUT localhost:8000/orders/7 --json '{"text": "Two boxes of tea, please"}'
    curl -X POST localhost:8000/orders/7/payment

Either worker may take any request, and `kill -9` loses no stock and oversells none. An order that is not
paid within HOLD_SECONDS lapses, and its stock goes back. STORE may be a PostgreSQL URL. The model is on the
server that OPENAI_API_KEY and OPENAI_BASE_URL name.
"""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, PositiveInt, ValidationError

from greenroom.agents.models import (
    ChatCompletionClient,
    OpenAIChatCompletionClient,
    SystemMessage,
    UserMessage,
)
from greenroom.runtime import (
    AgentId,
    LocalRuntime,
    MessageContext,
    RoutedAgent,
    TopicId,
    event,
    rpc,
    type_subscription,
)
from greenroom.state import open_store

HOLD_SECONDS = float(os.environ.get("HOLD_SECONDS", 900))
Product = Literal["tea", "coffee"]


class Place(BaseModel):
    text: str


class Line(BaseModel):
    product: Product
    boxes: PositiveInt


class Pay(BaseModel):
    pass


class Lapse(BaseModel):
    pass


class Look(BaseModel):
    pass


class Status(BaseModel):
    stage: Literal["new", "held", "paid", "lapsed"] = "new"
    line: Line | None = None


class Refused(Exception):
    pass


@type_subscription("returns")
class Stock(RoutedAgent):
    """One product's shelf. It handles one message at a time across all workers, so it needs no lock."""

    durable = True
    boxes = 10

    @rpc
    async def on_take(self, message: Line, ctx: MessageContext) -> None:
        if message.boxes > self.boxes:
            raise Refused(f"Only {self.boxes} boxes of {message.product} are left")
        self.boxes -= message.boxes

    @event
    async def on_return(self, message: Line, ctx: MessageContext) -> None:
        self.boxes += message.boxes

    @rpc
    async def on_look(self, message: Look, ctx: MessageContext) -> int:
        return self.boxes

    async def save_state(self) -> Mapping[str, Any]:
        return {"boxes": self.boxes}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self.boxes = state["boxes"]


class Order(RoutedAgent):
    durable = True

    def __init__(self, model: ChatCompletionClient) -> None:
        super().__init__("One customer's order.")
        self.model, self.status = model, Status()

    @rpc
    async def on_place(self, message: Place, ctx: MessageContext) -> Status:
        if self.status.stage == "new":  # so a client may safely send it again
            # Once stock is asked for, a worker finishes this after any crash, and repeats neither call.
            line = await self.read(message.text)
            await self.send_message(line, AgentId("stock", line.product))
            self.status = Status(stage="held", line=line)
            await self.schedule("lapse", Lapse(), after=HOLD_SECONDS)
        return self.status

    async def read(self, text: str) -> Line:
        brief = SystemMessage(content="Say which product the customer wants, and how many boxes.")
        reply = await self.model.create(
            [brief, UserMessage(content=text, source="customer")], json_output=Line
        )
        try:
            return Line.model_validate_json(str(reply.content))
        except ValidationError:
            raise Refused("That is not an order for tea or coffee") from None

    @rpc
    async def on_pay(self, message: Pay, ctx: MessageContext) -> Status:
        if self.status.stage not in ("held", "paid"):
            raise Refused(f"A {self.status.stage} order can't be paid")
        self.status = Status(stage="paid", line=self.status.line)
        await self.unschedule("lapse")
        return self.status

    @rpc
    async def on_lapse(self, message: Lapse, ctx: MessageContext) -> None:
        if line := self.status.line:  # the new stage and the publish are one commit
            self.status = Status(stage="lapsed", line=line)
            await self.publish_message(line, TopicId("returns", line.product))

    @rpc
    async def on_look(self, message: Look, ctx: MessageContext) -> Status:
        return self.status

    async def save_state(self) -> Mapping[str, Any]:
        return self.status.model_dump()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self.status = Status.model_validate(state)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, LocalRuntime]]:
    model = OpenAIChatCompletionClient(model=os.environ["MODEL"])
    async with (
        open_store(os.environ.get("STORE", "orders.db")) as store,
        LocalRuntime(store=store, idle_timeout=300) as runtime,
    ):
        await Stock.register(runtime, "stock", Stock)
        await Order.register(runtime, "order", lambda: Order(model))
        yield {"runtime": runtime}
    await model.close()


app = FastAPI(lifespan=lifespan)


async def ask(request: Request, message: BaseModel, type: str, key: str) -> Any:
    try:
        return await request.state.runtime.send_message(message, AgentId(type, key))
    except Refused as error:
        raise HTTPException(409, str(error)) from None


@app.put("/orders/{id}", response_model=Status)
async def place(id: str, body: Place, request: Request) -> Any:
    return await ask(request, body, "order", id)


@app.post("/orders/{id}/payment", response_model=Status)
async def pay(id: str, request: Request) -> Any:
    return await ask(request, Pay(), "order", id)


@app.get("/orders/{id}", response_model=Status)
async def look(id: str, request: Request) -> Any:
    return await ask(request, Look(), "order", id)


@app.get("/stock/{product}")
async def stock(product: Product, request: Request) -> dict[str, int]:
    return {"boxes": await ask(request, Look(), "stock", product), "worker": os.getpid()}
