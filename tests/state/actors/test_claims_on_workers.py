"""The claim example on two worker processes, through a kill, a cancel and a rolling deploy."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from subprocess import PIPE

import anyio
import pytest

from greenroom import LocalRuntime, open_store
from support.examples import EXAMPLES, load_example
from support.programs import child_environment

DEPLOY = {
    '("customer", "status")': '("claimant", "status")',
    "self.state.customer": "self.state.claimant",
    '    customer: str = ""': '    claimant: str = ""',
    "    open_store,\n": "    open_store,\n    patched,\n",
    "class Claim(Actor[ClaimState]):\n": """class Claim(Actor[ClaimState]):
    version = 2

    @classmethod
    def upgrade(cls, state, version):
        return {"claimant": state.pop("customer"), **state}

    @query
    async def claimant(self) -> str:
        return self.state.claimant

""",
    '        self.state.status = "being assessed"\n': """        if await patched("fraud check"):
            await send(f"check {customer}")
        self.state.status = "being assessed"
""",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def until(look):
    """Another process tells of its progress only through the store and its requests."""
    while not (found := await look()):
        await asyncio.sleep(0.05)
    return found


async def test_claims_outlast_a_kill_a_cancel_and_a_rolling_deploy(postgres, tmp_path):
    source, location, log = (EXAMPLES / "claims.py").read_text(), postgres.new_database(), tmp_path / "log"
    for old, new in DEPLOY.items():
        assert old in source
        source = source.replace(old, new)
    (tmp_path / "next_claims.py").write_text(source)
    log.touch()
    workers = {}

    async def start(file):
        command = sys.executable, "-m", "support.claims_worker", file, location, log
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, env=child_environment()
        )
        workers[worker.pid] = worker
        stack.push_async_callback(kill, worker)
        assert await worker.stdout.readline() == b"ready\n"

    async def kill(worker):
        if worker.returncode is None:
            worker.kill()
        await worker.wait()

    async def requests():
        return [json.loads(line) for line in log.read_text().splitlines()]

    async def submit(name):
        async def waits():
            return [ask for ask in (await store.actors.read(claims[name].id)).waiting if ask.signal]

        call = await claims[name].submit.send(name, "A flood.", 5_000)
        await until(waits)
        return call

    async def document(name):
        await runtime.signal(claims[name].id, "document", "scan")
        [asked] = await until(lambda: store.actors.asks(claims[name].id))
        return asked

    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(location))
        runtime = await stack.enter_async_context(LocalRuntime(store=store))
        with anyio.fail_after(120):
            await asyncio.gather(start(EXAMPLES / "claims.py"), start(EXAMPLES / "claims.py"))
            old_class = load_example("claims.py").Claim
            claims = {name: old_class.ref(runtime, name, type="claim") for name in ("ann", "bob", "cy")}
            calls = {name: await submit(name) for name in claims}

            await calls["bob"].cancel()
            assert await calls["bob"].result() == "withdrawn"
            calls["bob"] = await submit("bob")  # so the state from before this message needs an upgrade too

            anns, cys = await asyncio.gather(document("ann"), document("cy"))
            await runtime.answer(anns.actor, anns.id, True)
            [(_, key, pid)] = await until(requests)
            await kill(workers.pop(pid))
            assert await calls["ann"].result() == "paid 4450"
            [survivor] = workers.values()
            assert (await requests())[1] == ["pay ann 4450", key, survivor.pid]

            # Cy's claim is past the place of the new step, and Bob's is not.
            await start(tmp_path / "next_claims.py")
            survivor.stdin.close()
            assert await survivor.wait() == 0
            await start(tmp_path / "next_claims.py")
            bobs = await document("bob")
            for name, asked in ("cy", cys), ("bob", bobs):
                await runtime.answer(asked.actor, asked.id, True)
                assert await calls[name].result() == "paid 4450"

            new_class = load_example("next_claims.py", tmp_path).Claim
            for name in claims:
                assert await new_class.ref(runtime, name, type="claim").claimant() == name
            state = (await store.actors.read(claims["bob"].id)).state
            assert (state["$version"], "customer" in state) == (2, False)
            assert await store.actors.dead_letters() == []
    assert [request for request, *_ in await requests()] == [
        *["pay ann 4450", "pay ann 4450", "file ann scan", "check bob"],
        *["pay cy 4450", "file cy scan", "pay bob 4450", "file bob scan"],
    ]
