"""Puppets that have state."""

from datetime import date

from support.actors import Puppet


class Counter(Puppet):
    count = 0
    closed = False

    async def save_state(self):
        return {"count": self.count, "since": (date(2020, 1, 1), b"\xff")}

    async def load_state(self, state):
        assert state["since"] == (date(2020, 1, 1), b"\xff")
        self.count = state["count"]

    async def close(self):
        self.closed = True


class Durable(Counter):
    durable = True


async def add(self, ctx):
    self.count += 1
    return self.count


async def count(self, ctx):
    return self.count
