import random
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

import msgpack
import pytest
from pydantic import BaseModel, ConfigDict, Field

from greenroom.runtime import (
    Codec,
    LocalRuntime,
    MessageContext,
    RoutedAgent,
    SerializationError,
    UnknownPayload,
    message_handler,
    try_get_known_serializers_for_type,
)


class Colour(Enum):
    RED = 1


@dataclass(frozen=True)
class Point:
    x: float
    raw: bytes


class Order(BaseModel):
    model_config = ConfigDict(strict=True)

    placed: datetime | str = Field(alias="placedAt")
    colour: Colour
    path: Path
    points: dict[int, tuple[Point, ...]]
    corners: set[tuple[int, int]]


@dataclass
class Box:
    content: Any = None
    orders: list[Order] = field(default_factory=list)


class Shop(RoutedAgent):
    @message_handler
    async def on_box(self, message: Box, ctx: MessageContext) -> Order: ...


@pytest.fixture
async def codec():
    runtime = LocalRuntime()
    await Shop.register(runtime, "shop", Shop)
    return runtime.codec


@pytest.fixture
def anyio_backend():
    return "asyncio"


ORDER = Order(
    placedAt=datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
    colour=Colour.RED,
    path=Path("a/b"),
    points={1: (Point(0.5, b"\xff\x00"),)},
    corners={(0, 1)},
)
LOOSE = [
    date.max,
    time(1, 2),
    datetime.min,
    timedelta(-1, 1, 1),
    Decimal("1.10"),
    UUID(int=7),
    -(2**70),
    {(1, 2): {3}},
]


@pytest.mark.parametrize("message", [ORDER, Box(LOOSE, [ORDER]), Box(((), [], {}, frozenset("a"))), None])
async def test_annotated_types_round_trip(codec, message):
    assert codec.decode(codec.encode(message)) == message


async def test_an_unknown_type_passes_through_unread(codec):
    data = codec.encode(ORDER)
    unknown = Codec().decode(data)
    assert (type(unknown), unknown.type_name, Codec().encode(unknown)) == (UnknownPayload, "Order", data)


async def test_what_cannot_be_encoded_is_named(codec):
    deep = []
    for _ in range(150):
        deep = [deep]
    loop = []
    loop.append(loop)
    for message, cause in [
        (Point(1, b""), "Point is not registered"),
        (Box(object()), "object"),
        (Box(deep), "nested more than 100"),
        (Box(loop), "Box"),
        (Box(bytes(65 * 2**20)), "over the limit"),
    ]:
        with pytest.raises(SerializationError, match=cause):
            codec.encode(message)


async def test_bad_bytes_are_refused(codec):
    def framed(payload):
        return msgpack.packb(["Box", "application/msgpack", payload])

    for data, cause in [
        (b"\x01", "not an encoded message"),
        (framed(b"\x91" * 200 + b"\x01"), "nested more than 100"),
        (framed(b"\x91" * 100_000), "Cannot decode"),
        (framed(b"\xdd\xff\xff\xff\xff"), "Cannot decode"),
        (framed(msgpack.packb({"orders": 1})), "orders"),
        (framed(msgpack.packb({"content": msgpack.ExtType(99, b"")})), "99 is unknown"),
        (bytes(65 * 2**20), "over the limit"),
    ]:
        with pytest.raises(SerializationError, match=cause):
            codec.decode(data)


async def test_damage_raises_nothing_but_serialization_error(codec):
    rng, data, refused = random.Random(0), codec.encode(Box(LOOSE, [ORDER])), 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            codec.decode(bytes(damaged))
        except SerializationError:
            refused += 1
    assert refused > 300


async def test_two_classes_of_one_name_are_refused_only_when_encoded(codec):
    namesake = dataclass(type("Box", (), {"__module__": "elsewhere"}))
    codec.add(try_get_known_serializers_for_type(namesake))
    with pytest.raises(SerializationError, match="ambiguous"):
        codec.encode(Box())


def test_json_and_custom_serializers():
    class Text:
        type_name, data_content_type = "str", "text/plain"
        serialize, deserialize = staticmethod(str.encode), staticmethod(bytes.decode)

    json, _ = try_get_known_serializers_for_type(Point)
    assert json.serialize(Point(1.5, b"a")) == b'{"x":1.5,"raw":"a"}'
    codec = Codec()
    codec.add([json, Text()])
    for message in Point(1.5, b"a"), "text":
        assert codec.decode(codec.encode(message)) == message
