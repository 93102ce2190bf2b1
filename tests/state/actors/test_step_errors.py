"""A step's error is the same on a handler's first run as on its later ones."""

from greenroom import Actor, LocalRuntime, handler, open_store, step, wait_for


class Refused(Exception):
    def __init__(self):
        self.status, self.response = 404, object()


async def test_no_run_sees_an_attribute_that_is_not_recorded():
    seen = []

    @step
    async def fetch() -> None:
        raise Refused

    class Reader(Actor):
        @handler
        async def read(self) -> None:
            try:
                await fetch()
            except Refused as error:
                seen.append((error.status, hasattr(error, "response"), error.__notes__))
            await wait_for("go")

    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await Reader.register(runtime, "reader")
        reader = Reader.ref(runtime, "1")
        call = await reader.read.send()
        await runtime.advance_clock(0)
        await runtime.signal(reader.id, "go")
        await call.result()
    note = "A step's error is recorded without response. Read that inside the step."
    assert seen == [(404, False, [note])] * 2
