"""A message writes what it changed in a large state, and the state comes back whole."""

import random
import subprocess
import sys
import tracemalloc
from collections import Counter, OrderedDict
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from enum import StrEnum
from uuid import UUID

import msgpack
import pytest

from greenroom.runtime import AgentId, BaseAgent, LocalRuntime, SerializationError, pack, unpack
from greenroom.state import open_store
from support.programs import child_environment
from support.stores import execute
from support.values import anatomy, draw

A = AgentId("keeper", "1")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@dataclass(frozen=True)
class Seat:
    number: int


class Colour(StrEnum):
    RED = "red"


class Text(str):
    pass


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=2)


class Keeper(BaseAgent):
    """A message is the number of a change to make."""

    durable = True

    def __init__(self, changes):
        super().__init__("Keeps a state")
        self.changes, self.state = changes, {}

    async def on_message_impl(self, message, ctx):
        self.changes[message](self.state)

    async def save_state(self):
        return self.state

    async def load_state(self, state):
        self.state = state


class Kept:
    """An actor's state in a store, beside a twin that had the same changes and was never stored."""

    def __init__(self, folder):
        self.location, self.twin = str(folder / "states.db"), {}

    async def change(self, *changes):
        """On a runtime of their own, so that the state is loaded first."""
        async with open_store(self.location) as store, LocalRuntime(store=store) as runtime:
            await Keeper.register(runtime, A.type, lambda: Keeper(changes))
            for number, change in enumerate(changes):
                await runtime.send_message(number, A)
                change(self.twin)
            stored = (await store.actors.read(A)).state
        assert stored == self.twin
        assert pack(stored) == pack(self.twin)

    async def patches(self):
        rows = await execute(self.location, "SELECT data FROM greenroom_durable_states ORDER BY position")
        return [len(data) for [data] in rows[1:]]


@pytest.fixture
def kept(tmp_path):
    return Kept(tmp_path)


def row(number):
    return {"name": f"customer {number}", "visits": 0, "tags": ["new", "web"], "note": " " * 40}


def fill(state):
    state.update(
        rows={f"key {n}": row(n) for n in range(2_000)},
        numbers=list(range(20_000)),
        zeros=[0] * 5_000,
        text="".join(f"Line {n}.\n" for n in range(5_000)),
        recent=OrderedDict((n, f"{n:40}") for n in range(500)),
    )


def scatter(state):
    for number in random.Random(1).sample(range(2_000), 50):
        state["rows"][f"key {number}"]["visits"] += 1_000


def slide(state):
    state["numbers"] = [*state["numbers"][10:], *range(10)]


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda state: state["rows"]["key 700"].update(visits=1), 30),
        (scatter, 50 * 20),
        (lambda state: state["rows"].pop("key 700"), 50),
        (lambda state: state["rows"].update(new=row(0)), 150),
        (lambda state: state["numbers"].insert(9_000, -1), 50),
        (lambda state: state["zeros"].insert(2_000, 1), 50),
        (lambda state: state.update(text=state["text"].replace("Line 2500.", "Another line.")), 60),
        (lambda state: state["recent"].move_to_end(100), 100),
        (slide, 60),
    ],
)
async def test_a_small_change_writes_a_small_row(kept, change, most):
    await kept.change(fill, change)
    [size] = await kept.patches()
    assert size <= most


MEMBERS = {
    "text": lambda n: f"{n:032}",
    "int": lambda n: n * 7_919**3 % 2**40,
    "uuid": lambda n: UUID(int=n * 7_919**9 % 2**128),
    "tuple": lambda n: (f"user {n}", n),
    "mixed": lambda n: n if n % 2 else str(n),
    "record": Seat,
}


@pytest.mark.slow
@pytest.mark.parametrize("member", MEMBERS.values(), ids=MEMBERS)
async def test_a_set_takes_small_patches_as_it_grows_and_after_it_is_loaded(kept, member):
    def add(*numbers):
        def change(state):
            for number in numbers:
                state.setdefault("seen", set()).add(member(number))

        return change

    # CPython moves a set to a larger table, in another order, at its 4,915th member.
    await kept.change(add(*range(4_910)), *map(add, range(4_910, 4_920)))
    await kept.change(add(4_920), lambda state: state["seen"].remove(member(7)))
    sizes = await kept.patches()
    assert len(sizes) == 12
    assert max(sizes) < 200


def test_a_set_packs_alike_in_every_process():
    program = (
        "from datetime import date; from greenroom.runtime import pack; names = set(map(str, range(500)));"
        "print(pack([names, {'a', 'b', 'c', 1}, {(n, date.max) for n in names}, {frozenset('xyz'): 1}]))"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", program], env=child_environment(PYTHONHASHSEED=seed))
        for seed in "123"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("seed", range(10))
def test_a_large_set_is_packed_as_it_is_now(seed):
    source, members = random.Random(seed), set(range(1_000))
    for _ in range(30):
        members ^= set(source.sample(range(2_000), source.choice([0, 1, 5, 300])))
        if source.random() < 0.3:  # an equal member of another type
            number = source.randrange(2_000)
            members.discard(number)
            members.add(source.choice([float, Decimal, int])(number))
        elif source.random() < 0.5:
            whole = list(map(int, members))
            members.clear()
            members.update(whole)
        assert sorted(map(repr, unpack(pack(members)))) == sorted(map(repr, members))
        assert pack(members) == pack(set(members))


def test_a_set_that_is_gone_leaves_nothing_behind():
    pack(set(range(1_000)))
    tracemalloc.start()
    try:
        pack(set(range(50_000)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 50_000


def random_change(seed):
    def change(state):
        source = random.Random(seed)
        for _ in range(source.choice([1, 1, 3, 40])):
            items = state[source.choice("abc")]
            start = source.randrange(len(items) + 1)
            stop = start + source.choice([0, 1, 1, 2, 30])
            makers = [
                lambda: source.randbytes(source.choice([1, 50, 50, 3_000])),
                lambda: row(source.randrange(5)),
                lambda: {source.randrange(99) for _ in range(9)},
                lambda: (date.fromordinal(source.randrange(1, 9_999)), Decimal("1.00"), Seat(1)),
                lambda: 0,
            ]
            moved, items[start:stop] = items[start:stop], [source.choice(makers)() for _ in range(seed % 4)]
            if source.random() < 0.3:
                items += moved
        if source.random() < 0.1:  # which makes the state grow or shrink by a good part
            state["bulk"] = state.pop("bulk", b"")[:100_000] + source.randbytes(source.choice([0, 300_000]))

    return change


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
async def test_a_state_comes_back_after_random_changes(kept, seed):
    def start(state):
        state.update(a=list(map(row, range(seed * 400))), b=[0] * 3_000, c=[f"{n:300}" for n in range(500)])

    await kept.change(start)
    patched = 0
    for first in range(seed * 100, seed * 100 + 40, 8):
        await kept.change(*map(random_change, range(first, first + 8)))
        patched += len(await kept.patches())
    assert patched


async def test_a_state_that_its_patches_outweigh_is_written_whole(kept):
    def rewrite(number):
        return lambda state: state.update(part=random.Random(number).randbytes(3_000))

    await kept.change(lambda state: state.update(rest=bytes(7_000)))
    for number in range(10):
        await kept.change(rewrite(number))
        assert sum(await kept.patches()) < 10_100


async def test_a_patch_from_a_newer_release_is_refused(kept):
    await kept.change(fill, scatter)
    await execute(kept.location, "UPDATE greenroom_durable_states SET data = x'c19102' WHERE position = 1")
    async with open_store(kept.location) as store:
        with pytest.raises(SerializationError, match="version 2, which needs a newer release"):
            await store.actors.read(A)


def hiding_places(value):
    """In plain data, at each kind of place where it could be passed over."""
    padding = list(range(50))
    yield {"a": value}
    yield [*padding, {"a": [(value,)]}]
    yield [Seat(1), [*padding, UUID(int=1), [value]]]
    yield {(1, 2): [padding, padding, value]}


@pytest.mark.parametrize(
    "value",
    [bytearray(b"ab"), Colour.RED, Counter("aab"), {"$greenroom": "x"}, {Seat(1): 2}, {Colour.RED: 1}],
    ids=repr,
)
def test_what_msgpack_would_retype_comes_back_from_among_plain_data(value):
    for state in hiding_places(value):
        assert repr(unpack(pack(state))) == repr(state)


@pytest.mark.parametrize(
    "value",
    [
        memoryview(b"ab"),
        {memoryview(b"ab")},
        {memoryview(b"ab"): 1},
        msgpack.Timestamp(1),
        Text("a"),
        {Text("a"): 1},
        datetime(2030, 1, 1, tzinfo=Summer()),
    ],
)
def test_what_msgpack_would_let_pass_is_refused_among_plain_data(value):
    for state in hiding_places(value):
        with pytest.raises(SerializationError, match=r"Cannot encode (dict|list)\["):
            pack(state)


@pytest.mark.parametrize("seed", range(100))
def test_a_generated_value_comes_back_from_among_plain_data(seed):
    value, is_spoilt = draw(seed)
    if is_spoilt:
        with pytest.raises(SerializationError):
            pack([*range(50), value])
    else:
        assert anatomy(unpack(pack([*range(50), value]))[-1]) == anatomy(value)


@pytest.mark.parametrize("beside", [0, Seat(1)])
def test_plain_data_may_be_nested_100_deep_and_no_deeper(beside):
    value = []
    for _ in range(98):
        value = [*range(40), value]
    assert unpack(pack([beside, value])) == [beside, value]
    with pytest.raises(SerializationError, match="nested more than 100"):
        pack([beside, [value]])


def test_a_cycle_in_a_large_state_is_refused_in_little_memory():
    root = {"text": "x" * 1_000_000}
    root["children"] = [{"parent": root} for _ in range(300)]
    tracemalloc.start()
    try:
        with pytest.raises(SerializationError, match="nested more than 100"):
            pack(root)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20_000_000
